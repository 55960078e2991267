//! Standard input and output as a connection. They may be files or terminals, which cannot be polled,
//! so blocking copies bridge them to a socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::thread;

use socket2::Socket;

/// Copies both ways, and returns when the socket has nothing more to say.
pub fn bridge_stdio(socket: Socket) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    let input = socket.try_clone()?;
    let stdin_thread = thread::Builder::new().name("stdin".into()).spawn(move || {
        let outcome = copy(io::stdin(), &input);
        let _ = input.shutdown(Shutdown::Write);
        outcome
    })?;
    // Standard output itself would hold bytes back until a newline.
    let outcome = copy(&socket, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let _ = socket.shutdown(Shutdown::Both);
    // The feeder may be blocked on a terminal, and ends with the process then.
    if stdin_thread.is_finished() {
        outcome.and(stdin_thread.join().unwrap_or(Ok(())))
    } else {
        outcome
    }
}

/// The other side leaving early is an end like any other: the pipeline's log says why it left.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    match io::copy(&mut from, &mut to) {
        Err(error)
            if !matches!(
                error.kind(),
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
            ) =>
        {
            Err(error)
        }
        _ => Ok(()),
    }
}
