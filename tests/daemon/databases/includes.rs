//! What a running daemon reads besides its config file, and a daemon that has none.

use std::fs;

use super::*;

#[test]
fn watch_sees_an_included_file_come_change_and_go() {
    let launch = Launch::new(&format!("include = 'conf.d/*.toml'\n{}", listener("'echo'", "")));
    let folder = launch.dir().join("conf.d");
    fs::create_dir(&folder).unwrap();
    let daemon = launch.arg("--watch").start();
    let names =
        || Vec::from_iter(daemon.status().listeners.into_iter().map(|it| it.name)).join(" ");
    for name in ["one", "two"] {
        fs::write(
            folder.join("a.toml"),
            format!("[listener.{name}]\nbind = '127.0.0.1:0'\npipeline = 'echo'"),
        )
        .unwrap();
        wait_until(name, || names() == format!("in {name}"));
    }
    fs::write(folder.join("a.toml"), "").unwrap();
    daemon.wait_for_log(&["a.toml is empty now"]);
    daemon.connect("two").round_trip("still here");
    fs::remove_file(folder.join("a.toml")).unwrap();
    wait_until("the listener to go", || names() == "in");
}

#[test]
fn a_reload_takes_new_bytes_for_a_framer_and_a_handler() {
    let config = listener(
        "{ type = 'delimiter', delimiters = { file = 'end' } }, { type = 'insert', text = { file = 'tag' } }, 'echo'",
        "",
    );
    let launch = Launch::new(&config);
    let dir = launch.dir().to_owned();
    let write = |end, tag| {
        [("end", end), ("tag", tag)].map(|(name, text)| fs::write(dir.join(name), text).unwrap())
    };
    write("\n", "-old");
    let daemon = launch.start();
    for (end, tag) in [("\n", "-old"), ("\n", "-new"), (";", "-new")] {
        write(end, tag);
        daemon.reload(&config).unwrap();
        let client = daemon.connect("in");
        client.put(format!("x{end}"));
        client.expect(format!("x{tag}{end}"));
    }
}

#[test]
fn forward_and_echo_run_with_no_file() {
    let (program, ports) = (env!("CARGO_BIN_EXE_pipewright"), [(); 2].map(|()| Port::reserve()));
    let [inner, outer] = ports.each_ref().map(Port::address);
    let (_echo, other) = (Program::serving(program, &["echo", &inner], &inner), Server::tcp());
    let words = [
        "forward",
        &outer,
        &inner,
        other.address(),
        "--framer",
        "line",
        "--per",
        "request",
        "--balance",
        "first",
    ];
    let forward = Program::serving(program, &words, &outer);
    connect(&outer).round_trip("one\ntwo\nthree\n");
    nix::sys::signal::kill(forward.pid(), nix::sys::signal::SIGTERM).unwrap();
    assert!(forward.finish().contains("stopped"));
}
