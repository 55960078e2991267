//! Frames over TLS: each arrives, or is counted.

use std::thread;

use super::*;

fn lines(numbers: std::ops::Range<usize>) -> String {
    numbers.map(|number| format!("{number:099}\n")).collect()
}

fn wait_for_written(daemon: &Daemon, frames: u64) {
    wait_until("the frames to be written", || daemon.upstream("pool").frames_written == frames);
}

#[test]
fn whole_frames_arrive_without_close_notify_and_the_last_is_flushed_only_with_it() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let forward = format!("{{ type = 'forward', to = '{}', per = 'frame' }}", server.address());
    let config =
        listener(&format!("{TLS}, {{ type = 'line', flush_partial = true }}, {forward}"), "");
    let daemon = start(&pki, &config.replace("worker_threads = 2", "worker_threads = 1"));
    client(&pki, &daemon).put("one\ncu");
    let link = server.accept();
    link.expect("one\n");
    daemon.wait_for_closed("in", "no_close_notify", 1);
    let mut complete = client(&pki, &daemon);
    complete.put("two");
    complete.finish();
    link.expect("two\n");
    assert_eq!(count(&daemon.listener("in").frames_dropped, "unfinished"), 1);
}

#[test]
fn a_paused_sender_that_has_closed_loses_no_frame() {
    let (pki, mut server) = (Pki::new(), Server::tcp());
    server.stop();
    let config = per_frame(&format!("servers = '{}'\nqueue = '4KiB'", server.address()));
    let daemon = start(&pki, &config.replace("'line'", &format!("{TLS}, 'line'")));
    client(&pki, &daemon).put(lines(0..400));
    wait_until("the queue to fill", || daemon.connections().iter().any(|it| it.stalled.is_some()));
    server.restart();
    server.accept().expect(lines(0..400));
}

#[test]
fn a_stop_delivers_what_has_been_received_and_ends_with_close_notify() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let config =
        per_frame(&format!("servers = '{}'\nqueue = '4KiB'\n{VERIFIED}", server.address()));
    let mut daemon = start(&pki, &config.replace("'line'", &format!("{TLS}, 'line'")));
    let mut sender = client(&pki, &daemon);
    sender.put(lines(0..400));
    wait_until("the queue to fill", || daemon.connections().iter().any(|it| it.stalled.is_some()));
    daemon.signal(nix::sys::signal::SIGTERM);
    wait_until("the stop to begin", || daemon.status().stopping);
    let mut link = Tls::server(server.accept(), pki.server("good", false, &TLS13));
    assert!(link.drain() == (lines(0..400).into(), None));
    drop(link);
    assert_eq!(sender.drain(), (Vec::new(), None));
    assert_eq!(daemon.wait_for_exit().code(), Some(0));
}

#[test]
fn frames_that_a_dark_server_has_not_acknowledged_are_counted_or_resent() {
    for resend in [false, true] {
        let pki = Pki::new();
        let recorder = Recorder::new(pki.server("good", false, &TLS13), false);
        let keys = format!(
            "{}{VERIFIED}\nsocket.ack_timeout = '300ms'\nresend = {resend}",
            recorder.servers()
        );
        let daemon = start(&pki, &per_frame(&keys));
        let sender = daemon.connect("in");
        sender.put(lines(0..300));
        wait_for_written(&daemon, 300);
        recorder.server.set_dark(true);
        sender.put(lines(300..310));
        wait_for_state(&daemon, 0, ServerState::Down);
        recorder.server.set_dark(false);
        sender.put(lines(310..320));
        wait_for_written(&daemon, if resend { 320 } else { 310 });
        recorder.expect(lines(0..if resend { 310 } else { 300 }) + &lines(310..320));
        assert_eq!(
            count(&daemon.upstream("pool").frames_dropped, "unacknowledged"),
            if resend { 0 } else { 10 }
        );
    }
}

#[test]
fn frames_wait_in_the_spool_while_the_certificate_is_refused() {
    let pki = Pki::new();
    let recorder = Recorder::new(pki.server("good", true, &TLS13), false);
    let config = |identity: &str| {
        let tls = format!("tls = {{ ca = '@/ca.pem', cert = '@/{identity}.pem' }}");
        pki.fill(&per_frame(&format!(
            "{}{tls}\nspool = {{ size = '32MiB', dir = 'spool' }}",
            recorder.servers()
        )))
    };
    let mut daemon = Daemon::start(&config("foreign"));
    daemon.connect("in").put(lines(0..1000));
    wait_for_error(&daemon, 0, "it refused our certificate");
    wait_until("the frames to be spooled", || {
        daemon.upstream("pool").spool.unwrap().frames == 1000
    });
    daemon.reload(&config("client")).unwrap();
    recorder.expect(lines(0..1000));
    daemon.stop();
}

/// The server looks at the certificate only once the frames are in its kernel's buffer.
#[test]
fn frames_written_before_a_late_refusal_are_counted_or_resent() {
    for resend in [false, true] {
        let (pki, server) = (Pki::new(), Server::tcp());
        let daemon = start(
            &pki,
            &per_frame(&format!("servers = '{}'\n{VERIFIED}\nresend = {resend}", server.address())),
        );
        let sender = daemon.connect("in");
        sender.put(lines(0..10));
        let mut link = Tls::server(server.accept(), pki.server("good", true, &TLS13));
        link.session.read_tls(&mut &link.socket).unwrap();
        link.session.process_new_packets().unwrap();
        link.flush().unwrap();
        wait_until("the frames to be sent", || server_status(&daemon, 0).bytes_sent == 1000);
        // The server is this slow, so that the daemon sees the frames acknowledged by TCP.
        thread::sleep(Duration::from_millis(300));
        link.handshake().unwrap_err();
        drop(link);
        wait_for_error(&daemon, 0, "it requires a client certificate");
        let status = daemon.upstream("pool");
        assert_eq!(
            (status.frames_written, count(&status.frames_dropped, "unacknowledged")),
            (0, if resend { 0 } else { 10 })
        );
        if resend {
            wait_until("the frames to come again", || {
                let mut link = Tls::server(server.accept(), pki.server("good", false, &TLS13));
                link.read_exact(&mut [0; 1000]).is_ok()
            });
        }
    }
}

#[test]
fn frames_count_as_written_in_the_end_if_the_server_accepts_in_silence() {
    let pki = Pki::new();
    let mut config = pki.server("good", true, &TLS13);
    config.send_tls13_tickets = 0;
    let recorder = Recorder::new(config, false);
    let tls = "tls = { ca = '@/ca.pem', cert = '@/client.pem' }\nconnect_timeout = '1s'";
    let daemon = start(&pki, &per_frame(&format!("{}{tls}", recorder.servers())));
    daemon.connect("in").put(lines(0..10));
    recorder.expect(lines(0..10));
    wait_for_written(&daemon, 10);
}

#[test]
fn a_reload_that_turns_it_on_replaces_the_plain_connection() {
    let (pki, server) = (Pki::new(), Server::tcp());
    let config =
        |tls: &str| pki.fill(&per_frame(&format!("servers = '{}'\n{tls}", server.address())));
    let daemon = Daemon::start(&config(""));
    let sender = daemon.connect("in");
    sender.put("plain\n");
    let plain = server.accept();
    plain.expect("plain\n");
    daemon.reload(&config(VERIFIED)).unwrap();
    sender.put("secret\n");
    assert_eq!(plain.rest(), b"");
    Tls::server(server.accept(), pki.server("good", false, &TLS13)).expect("secret\n");
}
