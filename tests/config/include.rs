//! `include`, and the commands that write a config.

use crate::*;

const UP: &str = "[upstream.up]\nservers = 'h:2'\n";

/// Checks `etc[1]/main.toml` from the folder above it.
fn check_files(main: &str, others: &[(&str, &str)]) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir_all(directory.path().join("etc[1]/d")).unwrap();
    for (name, text) in [("main.toml", main)].iter().chain(others) {
        fs::write(directory.path().join("etc[1]").join(name), text).unwrap();
    }
    run(pipewright(&["check", "-c", "etc[1]/main.toml"]).current_dir(&directory))
}

#[test]
fn included_files_add_tables_in_the_order_of_their_names() {
    let [a, b] = [("a", "':1'"), ("b", "':2'")]
        .map(|(name, bind)| listener(name, bind, "{ type = 'forward', to = 'up' }"));
    let windows = format!("\u{feff}format = 1\n{b}").replace('\n', "\r\n");
    let files = [
        ("d/2.toml", &*a),
        ("d/1.toml", &windows),
        ("d/.#1.toml", "junk"),
        ("d/1.toml~", "junk"),
        ("d/0.toml", ""),
        ("up.toml", UP),
    ];
    let Outcome { code, stdout, stderr } =
        check_files("include = ['d/*.toml', '*.toml', 'd/1.toml']", &files);
    assert_eq!((code, &*stderr), (0, ""));
    let listeners = stdout.lines().filter(|line| line.starts_with("listener"));
    assert_eq!(Vec::from_iter(listeners), ["listener b on :2", "listener a on :1"]);
}

#[test]
fn each_error_names_its_own_file_and_line() {
    let main = format!(
        "include = 'd/*.toml'\n{}{UP}",
        listener("a", "':1'", "{ type = 'forward', to = 'up' }")
    );
    for (text, place, reason) in [
        (
            "\n[upstream.up]\nservers = 'h:3'",
            "2:11",
            "upstream `up` is defined at etc[1]/main.toml:5:11 too",
        ),
        ("[listener.b]\nbind = ':2'\npipeline = 'ecko'", "3:12", "did you mean `echo`?"),
        ("\n\nx = 'open", "3:10", "string"),
        ("include = 'more.toml'", "1:1", "do not nest"),
        ("[runtime]\nio_ratio = 1", "1:2", "belongs in the main file"),
        ("[listeners.b]", "1:2", "did you mean `listener`?"),
        ("listener = 1", "1:1", "one table with a name"),
        ("format = 2", "1:10", "reads format 1"),
    ] {
        let Outcome { code, stderr, .. } =
            check_files(&main, &[("d/a.toml", "# é\n"), ("d/b.toml", text)]);
        let is_right =
            stderr.contains(&format!("--> etc[1]/d/b.toml:{place}\n")) && stderr.contains(reason);
        assert!(code == 78 && is_right && stderr.ends_with("has 1 error\n"), "{stderr}");
    }
}

#[test]
fn a_named_file_must_exist_and_a_pattern_need_not_match() {
    let config =
        |include: &str| format!("include = {include}\n{}", listener("a", "':1'", "'echo'"));
    assert_errors(&config("§'none.toml'"), "cannot read none.toml");
    assert_errors(&config("§'/dev/zero'"), "not a regular file");
    assert_errors(&config("§'**/*.toml'"), "`**` is not supported");
    assert_errors(&config("[§1]"), "expected a string");
    assert_warning(&config("§'cnof.d/*.toml'"), "there is no folder cnof.d");
    assert_valid(&config("'*.none'"));
}

#[test]
fn print_config_writes_a_config_that_is_valid() {
    let framer = "{ type = \"length_field\", width = 2 }";
    for (words, expected) in [
        (&["echo", "unix:/run/a$b\"c"][..], "listener echo on unix:/run/a$b\"c"),
        (&["forward", "udp://:54", "udp://[::1]:53"], "server udp://[::1]:53"),
        (
            &[
                "forward",
                ":1",
                "a:2",
                "b:2",
                "--framer",
                framer,
                "--per",
                "Frame",
                "--balance",
                "all",
            ],
            "(width = 2)",
        ),
    ] {
        let Outcome { code, stdout, stderr } = run(pipewright(words).arg("--print-config"));
        assert_eq!((code, &*stderr), (0, ""));
        assert!(assert_valid(&stdout).contains(expected), "{stdout}");
    }
}

#[test]
fn wrong_arguments_are_wrong_usage() {
    for (words, reason) in [
        ("forward 5432 a:2", "a port alone"),
        ("forward :1", "<SERVERS>"),
        ("forward :1 a:2 --per frame", "framer"),
        ("forward :1 a:2 --balance frist", "did you mean `first`?"),
        ("echo :1 --framer lin", "did you mean `line`?"),
        ("echo :1 --framer logging", "takes a framer"),
        ("echo :1 -c x.toml", "reads no --config"),
    ] {
        let Outcome { code, stdout, stderr } =
            run(pipewright(&Vec::from_iter(words.split(' '))).arg("--print-config"));
        assert!(code == 2 && stdout.is_empty() && stderr.contains(reason), "{words}: {stderr}");
    }
}
