//! A check with no protocol: connect, and if the config says so, send and expect.

use std::io;

use bytes::{Buf, BytesMut};

use super::dialogue::{Dialogue, Progress};
use super::options::HealthOptions;
use crate::values::ByteString;

pub struct Expect {
    send: Option<ByteString>,
    expect: Option<ByteString>,
}

impl Expect {
    pub fn new(options: &HealthOptions) -> Self {
        Self { send: options.send.clone(), expect: options.expect.clone() }
    }
}

impl Dialogue for Expect {
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        out.extend_from_slice(&self.send.take().unwrap_or_default());
        let Some(expect) = &self.expect else { return Ok(Progress::Passed("connected".into())) };
        if memchr::memmem::find(reply, expect).is_some() {
            return Ok(Progress::Passed("the reply is as expected".into()));
        }
        // Its end may be the start of what is expected.
        reply.advance(reply.len().saturating_sub(expect.len()));
        Ok(Progress::Waiting)
    }
}
