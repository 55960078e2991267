//! A build without the feature `tls`.

use crate::{assert_errors, listener};

#[test]
fn a_config_that_asks_for_tls_is_told_why_it_cannot_have_it() {
    let forward =
        listener("a", "':1'", "{ type = 'forward', to = 'b' }") + "[upstream.b]\nservers = 'b:1'\n";
    for config in [
        listener("a", "':1'", "[{ type = §'tls', cert = 'a.pem' }, 'echo']"),
        format!("{forward}tls = §{{}}"),
        format!("{forward}health.tls = §true"),
    ] {
        assert_errors(&config, "was built without TLS");
    }
}
