//! An upstream's `spool`, and where its folder is.

use crate::{assert_errors, assert_valid, assert_warning, check_with, listener};

fn config(name: &str, keys: &str) -> String {
    let pipeline = format!("['line', {{ type = 'forward', to = '{name}', per = 'frame' }}]");
    listener("in", "'127.0.0.1:80'", &pipeline)
        + &format!("[upstream.'{name}']\nservers = 'a:1'\n{keys}\n")
}

#[test]
fn the_folder_is_dir_or_else_in_the_state_directory() {
    let state_dir = "spool.size = '10GiB'\n[runtime]\nstate_dir = '/own'";
    for (keys, folder) in [
        ("spool.size = '10GiB'", "/state/out"),
        (state_dir, "/own/out"),
        ("spool = { size = '10GiB', dir = '${DISK}/./logs' }", "/disk/logs"),
    ] {
        let outcome = check_with(
            config("out", keys),
            &[("STATE_DIRECTORY", "/state:/more"), ("DISK", "/disk")],
        );
        assert!(
            outcome.stdout.contains(&format!("spools up to 10GiB in {folder})")),
            "{}",
            outcome.stdout
        );
    }
}

#[test]
fn a_spool_that_cannot_work_is_refused() {
    for (keys, reason) in [
        ("§spool.size = '1GiB'", "`state_dir` under [runtime]"),
        ("spool = §{ dir = '/a' }", "`size` is missing"),
        ("spool = { size = §'64KiB', dir = '/a' }", "from 1MiB to"),
        ("spool = { size = '1GiB', dir = §'' }", "cannot be empty"),
        ("spool = { size = '1GiB', dir = §'~/a' }", "${HOME}"),
        ("spool = { size = '1GiB', dir = '/a', sync = §'off' }", "cannot be turned off"),
        ("spool = { size = '1GiB', dir = '/a' }\nresend = §false", "always resends"),
        ("spool.size = '1GiB'\n[runtime]\nstate_dir = §5", "a path such as"),
        (
            "spool = { size = '1GiB', dir = '/a' }\n[upstream.b]\nservers = 'b:1'\nspool = { size = '1GiB', dir = §'/a/' }",
            "upstream `out` has its spool in this folder",
        ),
    ] {
        assert_errors(&config("out", keys), reason);
    }
    for name in ["..", "a/b"] {
        let keys = "§spool.size = '1GiB'\n[runtime]\nstate_dir = '/a'";
        assert_errors(&config(name, keys), "give this spool a `dir`");
        assert_valid(&config(name, "spool = { size = '1GiB', dir = '/a' }"));
    }
}

#[test]
fn a_spool_has_no_effect_on_whole_connections() {
    let config =
        config("out", "§spool = { size = '1GiB', dir = '/a' }").replace("'frame'", "'connection'");
    assert_warning(&config, "`spool` has no effect");
}

#[test]
fn a_spool_should_hold_the_largest_frame() {
    assert_warning(&config("out", "spool = { size = §'1MiB', dir = '/a' }"), "`max_frame`, 1MiB,");
    assert_valid(&config("out", "spool = { size = '2MiB', dir = '/a' }"));
}
