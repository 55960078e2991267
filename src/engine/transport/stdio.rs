//! Standard input and output as a connection. They may be files or terminals, which cannot be polled,
//! so blocking copies bridge them to a socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::thread;

use socket2::Socket;

/// Copies both ways, and returns when the socket's input ends.
pub fn bridge_stdio(socket: Socket) -> io::Result<()> {
    socket.set_nonblocking(false)?;
    let input = socket.try_clone()?;
    let stdin_thread = thread::Builder::new().name("stdin".into()).spawn(move || {
        let outcome = copy(io::stdin(), &input);
        let _ = input.shutdown(Shutdown::Write);
        outcome
    })?;
    // Write to the descriptor, because `io::stdout` buffers until a newline.
    let outcome = copy(&socket, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let _ = socket.shutdown(Shutdown::Both);
    // Do not wait for the input thread: it may be blocked on a terminal, and then ends with the
    // process.
    if stdin_thread.is_finished() {
        outcome.and(stdin_thread.join().unwrap_or(Ok(())))
    } else {
        outcome
    }
}

/// Treats an early close by the other side as a normal end, because the pipeline logs the reason.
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
