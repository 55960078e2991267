//! Turns signals into requests. As PID 1, a process gets only the signals that it handles.

use std::io;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::admin::inspector::Request;

/// After a second signal, the main thread has this long to count and log what is left.
const EXIT_DELAY: Duration = Duration::from_millis(500);

pub fn forward_to(requests: SyncSender<Request>) -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    thread::Builder::new().name("signals".into()).spawn(move || {
        let mut is_stopping = false;
        for signal in signals.forever() {
            // A full queue already holds a reload, which will read the same file, so this one may
            // be dropped.
            if signal == SIGHUP {
                let _ = requests.try_send(Request::Reload { text: None, reply: None });
            } else if !std::mem::replace(&mut is_stopping, true) {
                let requests = requests.clone();
                thread::spawn(move || requests.send(Request::Stop).is_ok());
            } else {
                let _ = requests.try_send(Request::Stop);
                thread::sleep(EXIT_DELAY);
                std::process::exit(0);
            }
        }
    })?;
    Ok(())
}
