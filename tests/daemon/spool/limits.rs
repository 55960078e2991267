//! A spool that is full, and a disk that is full, fails or hangs.

use nix::sys::signal::Signal::SIGTERM;
use nix::sys::stat::Mode;

use super::*;
use crate::frames::numbered::{expect_each_once, numbers_in};
use crate::frames::traffic::{
    all_written, dropped, send_in_background, wait_for_received, wait_until_drained,
    wait_until_paused,
};
use crate::proxying::helpers::{in_namespace, run};
use crate::support::{MIB, wait_until};

const LINES: usize = 300_000;
const SMALL: &str = "spool.size = '2MiB'";

#[test]
fn a_full_spool_pauses_the_client_and_says_so_once() {
    for keys in ["", "balance = 'all'", super::owners::SHARDED] {
        let (state, mut collector) = (State::new(), down());
        let daemon = state.start(&config([&collector], &format!("{SMALL}\n{keys}")));
        let sending = send_in_background(daemon.connect("in"), numbered(0..LINES));
        wait_until_paused(&daemon, 1);
        wait_until("the spool to fill", || state.size() > 3 * MIB as u64 / 2);
        assert!(spool_of(&daemon).full && state.size() <= 2 * MIB as u64);
        collector.server.restart();
        collector.expect(numbered(0..LINES));
        assert!(sending.join().unwrap());
        all_written(&daemon, LINES);
        let full = daemon.log_lines(&["the spool is full"]).len();
        wait_until("the recovery", || daemon.log_lines(&["has room again"]).len() == full);
        // A machine that stalls can make it twice.
        assert!((1..=2).contains(&full) && !spool_of(&daemon).full, "{full}");
    }
}

#[test]
fn a_full_spool_drops_the_newest_or_the_oldest() {
    for (policy, reason) in [("drop_newest", "queue_full"), ("drop_oldest", "evicted")] {
        for keys in ["", super::owners::SHARDED] {
            let (state, mut collector) = (State::new(), down());
            let keys = format!("{SMALL}\nwhen_full = '{policy}'\n{keys}");
            let daemon = state.start(&config([&collector], &keys));
            send(&daemon, numbered(0..LINES));
            wait_until("the writes", || daemon.upstream("out").bytes_queued == 0);
            assert!(state.size() <= 2 * MIB as u64);
            collector.server.restart();
            let status = wait_until_drained(&daemon, "out", LINES);
            assert_eq!(status.frames_dropped[reason] as usize, dropped(&status));
            let kept = status.frames_written as usize;
            assert!((30_000..70_000).contains(&kept), "{kept}");
            wait_until("the lines", || collector.line_count() == kept);
            let numbers = numbers_in(&collector.bytes());
            match policy {
                "drop_oldest" => assert!(numbers.into_iter().eq(LINES - kept..LINES)),
                _ => {
                    assert!(numbers.is_sorted() && numbers[..30_000].iter().copied().eq(0..30_000))
                }
            }
        }
    }
}

#[test]
fn a_stop_puts_what_a_paused_client_had_sent_into_the_reserve() {
    let (state, mut collector) = (State::new(), down());
    let config = config([&collector], "spool.size = '16MiB'")
        .replace("[upstream", "socket.recv_buffer = '64KiB'\n[upstream");
    let mut first = state.start(&config);
    let sending = send_in_background(first.connect("in"), long_lines(0..LINES));
    wait_until_paused(&first, 1);
    let read = first.listener("in").frames_in as usize;
    first.stop();
    assert!(!sending.join().unwrap() && state.size() <= 16 * MIB as u64);
    collector.server.restart();
    let second = state.start(&config);
    let kept = spool_of(&second).frames_recovered as usize;
    assert!(kept >= read, "{kept} of {read}");
    collector.expect(long_lines(0..kept));
}

/// Fills the disk's spool with the server down, and then lets the server read.
fn pauses_and_recovers(daemon: &Daemon, collector: &mut Collector, error: &str) {
    let sending = send_in_background(daemon.connect("in"), long_lines(0..LINES));
    daemon.wait_for_log(&["cannot write the spool", error]);
    wait_until_paused(daemon, 1);
    assert!(spool_of(daemon).full);
    assert_eq!(
        daemon.log_lines(&["spool", "ERROR"]).len() + daemon.log_lines(&["is full"]).len(),
        1
    );
    collector.server.restart();
    collector.expect(long_lines(0..LINES));
    assert!(sending.join().unwrap());
    all_written(daemon, LINES);
    wait_until("the recovery", || !spool_of(daemon).full);
}

#[test]
fn frames_that_cannot_be_written_still_reach_a_server_that_returns() {
    let (state, mut collector) = (State::new(), down());
    let limited = state.launch(&config([&collector], "")).prefix(&["prlimit", "--fsize=65536"]);
    pauses_and_recovers(&limited.start(), &mut collector, "too large");
}

#[test]
fn frames_that_cannot_be_written_at_a_stop_are_counted() {
    let (state, collector) = (State::new(), down());
    let config = config([&collector], "").replace("'10m'", "'100ms'");
    let mut daemon = state.launch(&config).prefix(&["prlimit", "--fsize=65536"]).start();
    send(&daemon, "x".repeat(100_000) + "\n");
    daemon.wait_for_log(&["cannot write the spool"]);
    daemon.stop();
    assert_eq!(daemon.log_lines(&["spooled frames dropped", "frames=1 ", "shutdown"]).len(), 1);
}

#[test]
#[ignore = "needs user namespaces and iproute2"]
fn a_full_disk_is_a_full_spool() {
    in_namespace(|| {
        let (state, mut collector) = (State::new(), down());
        let path = state.path().to_str().unwrap();
        run("mount", &["-t", "tmpfs", "-o", "size=4m", "none", path]);
        pauses_and_recovers(
            &state.start(&config([&collector], "")),
            &mut collector,
            "No space left",
        );

        let mut collector = down();
        let keys = "spool.size = '16MiB'\nwhen_full = 'drop_oldest'";
        let daemon = state.start(&config([&collector], keys));
        send(&daemon, long_lines(0..LINES));
        wait_until("the writes", || daemon.upstream("out").bytes_queued == 0);
        collector.server.restart();
        let kept = wait_until_drained(&daemon, "out", LINES).frames_written as usize;
        assert!((25_000..42_000).contains(&kept), "{kept}");
        collector.expect(long_lines(LINES - kept..LINES));
        drop(daemon);

        // Space that another program gives back is used again.
        fs::write(state.path().join("other"), vec![0; 4 * MIB]).unwrap();
        let daemon = state.start(&config([&down()], ""));
        send(&daemon, numbered(0..1000));
        daemon.wait_for_log(&["cannot write the spool"]);
        fs::remove_file(state.path().join("other")).unwrap();
        wait_for_spooled(&daemon, 1000);
        drop(daemon);
        run("umount", &[path]);
    });
}

#[test]
fn a_disk_that_hangs_stalls_no_loop_and_no_other_upstream() {
    let (state, collectors) = (State::new(), [down(), down()]);
    let other = format!(
        "when_full = 'drop_newest'\nspool.size = '1GiB'\n[listener.other]\nbind = '127.0.0.1:0'
        pipeline = ['line', {{ type = 'forward', to = 'other', per = 'frame' }}]
        [upstream.other]\nservers = '{}'\nspool.size = '1GiB'",
        collectors[1].address()
    );
    let config = config(&collectors[..1], &other);
    let mut daemon = state.start(&config);
    let client = daemon.connect("in");
    client.put("first\n");
    wait_for_spooled(&daemon, 1);
    // Opening a pipe that nobody else has open never returns.
    let pipe = state.path().join("pipe");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    fs::rename(pipe, &state.segments()[0]).unwrap();
    client.put(long_lines(0..LINES));
    assert!(wait_for_received(&daemon, "out", LINES + 1).frames_dropped["queue_full"] > 0);
    daemon.wait_for_log(&["disk does not keep up"]);
    assert!(daemon.peak_rss() < 80 * MIB, "{}", daemon.peak_rss());

    daemon.connect("other").put("spooled\n");
    wait_until("the other spool", || daemon.upstream("other").spool.unwrap().frames == 1);
    daemon.reload(&config.replace("1GiB", "2GiB")).unwrap();
    daemon.signal(SIGTERM);
    daemon.wait_for_log(&["stopping"]);
    daemon.stop();
    assert_eq!(daemon.log_lines(&["/out", "unwritten frames are lost"]).len(), 1);
}

#[test]
fn a_folder_that_somebody_removes_costs_only_the_frames_in_it() {
    let (state, mut collector) = (State::new(), down());
    let daemon = state.start(&config([&collector], ""));
    let client = daemon.connect("in");
    client.put(numbered(0..1000));
    wait_for_spooled(&daemon, 1000);
    fs::remove_dir_all(state.folder()).unwrap();
    client.put(numbered(1000..2000));
    wait_for_spooled(&daemon, 2000);
    collector.server.restart();
    collector.expect(numbered(1000..2000));
    assert_eq!(wait_until_drained(&daemon, "out", 2000).frames_dropped["corrupt"], 1000);
}

#[test]
fn a_stop_fits_the_memory_queues_into_a_spool_that_is_not_full() {
    let (state, collector) = (State::new(), Collector::start());
    collector.freeze();
    let config =
        config([&collector], "spool.size = '16MiB'\nqueue = '64MiB'\nwhen_full = 'drop_newest'");
    let mut first = state.start(&config);
    send(&first, long_lines(0..LINES));
    let status = first.upstream("out");
    first.stop();
    assert!(status.frames_queued > 100_000 && state.size() <= 16 * MIB as u64, "{status:?}");
    assert_eq!(first.log_lines(&["dropped", "shutdown"]), [""; 0]);
}

#[test]
fn queues_that_would_reach_the_buffer_limit_count_as_full() {
    let (state, collectors) = (State::new(), Collector::several::<3>());
    collectors.iter().for_each(Collector::freeze);
    let config = config(&collectors, "").replace("[runtime]", "[runtime]\nbuffer_limit = '8MiB'");
    let daemon = state.start(&config.replace("socket.send_buffer = '64KiB'", ""));
    send(&daemon, numbered(0..2 * LINES));
    collectors.iter().for_each(Collector::thaw);
    expect_each_once(&collectors, 0..2 * LINES);
}

#[test]
fn a_frame_that_is_larger_than_the_spool_costs_no_other() {
    let (state, collector) = (State::new(), down());
    let mut daemon =
        state.start(&config([&collector], "spool.size = '1MiB'\nwhen_full = 'drop_oldest'"));
    send(&daemon, [numbered(0..100), vec![b'x'; MIB], b"\n".into(), numbered(100..2000)].concat());
    wait_for_spooled(&daemon, 2000);
    assert_eq!(daemon.upstream("out").frames_dropped["oversize"], 1);
    daemon.stop();
    assert!(spool_command(&["dump"], &state.folder()).1.as_bytes() == numbered(0..2000));
}

#[test]
fn copies_for_many_servers_do_not_pile_up_in_memory() {
    let (state, dead) = (State::new(), down());
    let server = |name| format!("{{ name = 's{name}', address = '{}' }}", dead.address());
    let servers = format!("[{}]", (0..100).map(server).collect::<Vec<_>>().join(", "));
    let daemon = state.start(&config([], "balance = 'all'").replace("[]", &servers));
    let client = daemon.connect("in");
    daemon.wait_for_log(&["cannot reach"]);
    client.put(long_lines(0..15_000));
    wait_for_spooled(&daemon, 1_500_000);
    assert!(daemon.peak_rss() < 100 * MIB, "{}", daemon.peak_rss());
}
