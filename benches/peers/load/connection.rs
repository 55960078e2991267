//! A client's connection, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustls::ClientConnection;

use super::{GRACE, if_ready};
use crate::{Result, tls};

pub struct Connection {
    pub socket: TcpStream,
    tls: Option<Box<ClientConnection>>,
}

impl Connection {
    /// Reads and writes carry the handshake on.
    pub fn new(socket: TcpStream, is_tls: bool) -> Result<Self> {
        Ok(Self { socket, tls: is_tls.then(tls::client).transpose()?.map(Box::new) })
    }

    /// Blocks until it is established.
    pub fn dial(address: SocketAddr, is_tls: bool) -> Result<Self> {
        let mut connection = Self::new(TcpStream::connect_timeout(&address, GRACE)?, is_tls)?;
        connection.socket.set_nodelay(true)?;
        if let Some(tls) = &mut connection.tls {
            connection.socket.set_read_timeout(Some(GRACE))?;
            tls.complete_io(&mut connection.socket)?;
        }
        Ok(connection)
    }

    /// Whether a write has left records that need a flush.
    pub fn has_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let Some(tls) = &mut self.tls else { return self.socket.read(buffer) };
            match tls.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            tls.read_tls(&mut self.socket)?;
            tls.process_new_packets().map_err(io::Error::other)?;
            self.flush()?;
        }
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        let Some(tls) = &mut self.tls else { return self.socket.write(bytes) };
        let length = tls.writer().write(bytes)?;
        if_ready(self.flush()).map(|_| length)
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.tls.iter_mut().for_each(|tls| tls.send_close_notify());
        // The server may have been stopped already.
        let _ = self.flush();
    }
}
