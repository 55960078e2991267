//! An HTTP request, judged by its status and its body.

use std::borrow::Cow;
use std::io;

use bytes::{Buf, BytesMut};
use httparse::{Header, Response, Status};

use super::dialogue::{Dialogue, Progress, not_in};
use super::options::{HealthOptions, Statuses};
use crate::values::{Address, ByteString, List};

const MOST_HEADERS: usize = 128;

pub struct Http {
    request: String,
    wanted: List<Statuses>,
    expect: Option<ByteString>,
    /// Set once the head has passed.
    head: Option<(u16, Length)>,
}

#[derive(Clone, Copy)]
enum Length {
    Known(usize),
    Chunked,
    UntilClose,
}

impl Http {
    pub fn new(options: &HealthOptions, address: &Address) -> Self {
        let own = || address.endpoint().map_or("localhost".into(), ToString::to_string);
        let (host, path) = (options.host.clone().unwrap_or_else(own), &options.path);
        let method = options.method.name().to_ascii_uppercase();
        let length = if method == "POST" { "Content-Length: 0\r\n" } else { "" };
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: pipewright\r\nConnection: close\r\n{length}\r\n"
        );
        let wanted = if options.status.is_empty() {
            List(vec![Statuses(200..=299)])
        } else {
            options.status.clone()
        };
        Self { request, wanted, expect: options.expect.clone(), head: None }
    }

    /// Takes the head of the final response, once it is whole.
    fn read_head(&self, reply: &mut BytesMut) -> io::Result<Option<(u16, Length)>> {
        loop {
            let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
            let mut response = Response::new(&mut headers);
            let Status::Complete(end) = response.parse(reply).map_err(|_| not_in("HTTP"))? else {
                return Ok(None);
            };
            let status = response.code.unwrap_or_default();
            let length = if matches!(status, 204 | 304) {
                Length::Known(0)
            } else {
                length_in(response.headers)
            };
            reply.advance(end);
            match status {
                100..200 if status != 101 => {}
                _ if self.wanted.iter().any(|it| it.0.contains(&status)) => {
                    return Ok(Some((status, length)));
                }
                _ => return Err(io::Error::other(format!("HTTP {status}"))),
            }
        }
    }
}

impl Dialogue for Http {
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        out.extend_from_slice(std::mem::take(&mut self.request).as_bytes());
        if self.head.is_none() {
            self.head = self.read_head(reply)?;
        }
        let Some((status, length)) = self.head else { return Ok(Progress::Waiting) };
        let passed = Progress::Passed(format!("HTTP {status}"));
        let Some(expect) = &self.expect else { return Ok(passed) };
        match body_so_far(reply, length)? {
            (body, _) if memchr::memmem::find(&body, expect).is_some() => Ok(passed),
            (_, true) => {
                Err(io::Error::other(format!("HTTP {status}, but the body lacks `expect`")))
            }
            (_, false) => Ok(Progress::Waiting),
        }
    }
}

fn length_in(headers: &[Header<'_>]) -> Length {
    let value = |name: &str| {
        let header = headers.iter().rfind(|header| header.name.eq_ignore_ascii_case(name))?;
        Some(String::from_utf8_lossy(header.value).trim().to_ascii_lowercase())
    };
    match value("transfer-encoding") {
        Some(codings) if codings.ends_with("chunked") => Length::Chunked,
        _ => value("content-length")
            .and_then(|it| it.parse().ok())
            .map_or(Length::UntilClose, Length::Known),
    }
}

/// With whether it is whole.
fn body_so_far(mut rest: &[u8], length: Length) -> io::Result<(Cow<'_, [u8]>, bool)> {
    let mut body = Vec::new();
    match length {
        Length::Known(length) => {
            return Ok((rest[..length.min(rest.len())].into(), length <= rest.len()));
        }
        Length::UntilClose => return Ok((rest.into(), false)),
        Length::Chunked => {}
    }
    while let Status::Complete((start, size)) =
        httparse::parse_chunk_size(rest).map_err(|_| not_in("HTTP"))?
    {
        if size == 0 {
            return Ok((body.into(), true));
        }
        let (chunk, after) = rest[start..].split_at(size.min((rest.len() - start) as u64) as usize);
        body.extend_from_slice(chunk);
        rest = after.get("\r\n".len()..).unwrap_or_default();
    }
    Ok((body.into(), false))
}
