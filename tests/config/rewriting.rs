//! What `check` says about `replace` and `syslog_host`.

use crate::{assert_errors, assert_valid, listener};

fn with_pipeline(handlers: &str) -> String {
    listener("a", "'127.0.0.1:80'", &format!("[{handlers}]"))
}

#[test]
fn a_bad_template_is_an_error_at_with() {
    for (with, reason) in [
        ("$3", "there is no group `$3`: `regex` has 2 groups"),
        ("${3}", "there is no group `$3`"),
        ("$10", "write `${1}0`"),
        ("$99999999999999999999999", "there is no group"),
        ("$host_x", "write `${host}_x`"),
        ("${hots}", "no group named `hots`"),
        ("${}", "no group named ``"),
        ("${1", "has no `}`"),
        ("5$", "write `$$`"),
        (r"a.\1", r"`\1` is not a group here; write `$1`, or `\\1`"),
    ] {
        let replace = format!("{{ type = 'replace', regex = '(a)(?<host>b)',\nwith = §'{with}' }}");
        assert_errors(&with_pipeline(&format!("'line', {replace}, 'echo'")), reason);
    }
}

#[test]
fn a_rewrite_needs_frames_and_a_framer_that_can_write_them() {
    for (name, options) in [("replace", ", regex = 'a', with = ''"), ("syslog_host", "")] {
        let rewrite = |mark| format!("{{ type = {mark}'{name}'{options} }}");
        assert_errors(&with_pipeline(&format!("{}, 'echo'", rewrite("§"))), "works on frames");
        let read_only = "{ type = 'length_field', offset = 1, strip = 2 }";
        let handlers = format!("{read_only}, {}, §'echo'", rewrite(""));
        assert_errors(&with_pipeline(&handlers), "changed frames need framing");
    }
}

#[test]
fn what_an_insert_breaks_a_replace_may_mend() {
    assert_valid(&with_pipeline(
        r#"'line', { type = 'insert', text = "\n" }, { type = 'replace', regex = '\n', with = '' },
           'echo'"#,
    ));
}
