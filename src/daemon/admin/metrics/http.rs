//! Just enough HTTP for a scraper or a probe: one request a connection, and no request body.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

use super::exposition;
use crate::daemon::admin::operations::Operations;
use crate::daemon::admin::server::{Client, Server};

const MAX_REQUEST: usize = 16 * 1024;
const MAX_HEADERS: usize = 100;

/// Serves `listener` until the returned handle is dropped.
pub fn serve(listener: TcpListener, operations: Arc<dyn Operations>) -> io::Result<Server> {
    Server::start("metrics", listener.into(), move |client| exchange(client, &operations))
}

fn exchange(client: &mut Client, daemon: &Arc<dyn Operations>) -> io::Result<()> {
    let request = match read_request(client)? {
        Ok(request) => request,
        Err(refusal) => return client.write_all(&refusal.encode(true)),
    };
    let (daemon, is_large) = (daemon.clone(), request.path == "/metrics");
    let build = move || respond(&request, &*daemon).encode(request.method != "HEAD");
    if is_large {
        return client.send_large(build);
    }
    // A probe does not wait behind scrapers.
    let message = client.without_eviction(|_| build())?;
    client.write_all(&message)
}

struct Request {
    method: String,
    path: String,
}

struct Response {
    status: &'static str,
    content_type: &'static str,
    body: String,
}

impl Response {
    fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }

    fn encode(self, with_body: bool) -> Vec<u8> {
        let Self { status, content_type, body } = self;
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        [head.as_bytes(), if with_body { body.as_bytes() } else { b"" }].concat()
    }
}

fn read_request(client: &mut Client) -> io::Result<Result<Request, Response>> {
    let mut buffer = vec![0; MAX_REQUEST];
    let mut filled = 0;
    while filled < MAX_REQUEST {
        match client.read(&mut buffer[filled..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..filled]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = path_of(request.path.unwrap_or_default()).into();
                return Ok(Ok(Request { method: request.method.unwrap_or_default().into(), path }));
            }
            Err(httparse::Error::TooManyHeaders) => break,
            Err(error) => return Ok(Err(Response::text("400 Bad Request", &error.to_string()))),
        }
    }
    let limits = format!("the limits are {MAX_REQUEST} bytes and {MAX_HEADERS} headers");
    Ok(Err(Response::text("431 Request Header Fields Too Large", &limits)))
}

/// A target may be a whole URL, which HTTP/1.1 requires every server to accept.
fn path_of(target: &str) -> &str {
    let target = target.split_once('?').map_or(target, |(before, _query)| before);
    match target.split_once("://") {
        Some((scheme, rest)) if matches!(&*scheme.to_ascii_lowercase(), "http" | "https") => {
            rest.find('/').map_or("/", |start| &rest[start..])
        }
        _ => target,
    }
}

fn respond(request: &Request, daemon: &dyn Operations) -> Response {
    if !matches!(&*request.method, "GET" | "HEAD") {
        return Response::text("405 Method Not Allowed", "this endpoint is read-only");
    }
    match &*request.path {
        "/metrics" => match exposition::render(daemon.status()) {
            Ok(body) => Response { status: "200 OK", content_type: CONTENT_TYPE, body },
            Err(error) => Response::text("500 Internal Server Error", &error.to_string()),
        },
        "/healthz" => match daemon.health() {
            Ok(()) => Response::text("200 OK", "ok"),
            Err(reason) => Response::text("503 Service Unavailable", &reason),
        },
        _ => Response::text("404 Not Found", "try /metrics or /healthz"),
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;
    use crate::daemon::admin::operations::fake::Fake;

    fn ask(daemon: Fake, request: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _server = serve(listener, Arc::new(daemon)).unwrap();
        stream.set_nodelay(true).unwrap();
        for piece in request.as_bytes().chunks(7) {
            stream.write_all(piece).unwrap();
        }
        io::read_to_string(stream).unwrap()
    }

    #[test]
    fn get_has_the_metrics_and_head_only_their_headers() {
        let response = ask(Fake::default(), "GET /metrics?x=1 HTTP/1.1\r\nHost: a\r\n\r\n");
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4"));
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())));
        assert_eq!(body, exposition::render(Fake::default().status()).unwrap());
        let only_head = ask(Fake::default(), "HEAD /metrics HTTP/1.0\r\n\r\n");
        assert_eq!(only_head, format!("{head}\r\n\r\n"));
    }

    #[test]
    fn healthz_follows_the_daemon() {
        let request = "GET /healthz HTTP/1.1\r\n\r\n";
        assert!(ask(Fake::default(), request).starts_with("HTTP/1.1 200 "));
        let unhealthy =
            Fake { health_error: Some("stopping".to_owned()).into(), ..Fake::default() };
        let response = ask(unhealthy, request);
        assert!(response.starts_with("HTTP/1.1 503 ") && response.ends_with("\r\nstopping\n"));
    }

    #[test]
    fn everything_else_is_refused() {
        for (request, status) in [
            ("GET /reload HTTP/1.1\r\n\r\n".to_owned(), "404"),
            ("POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi".to_owned(), "405"),
            ("\x16\x03\x01".to_owned(), "400"),
            (format!("GET /{}", "a".repeat(2 * MAX_REQUEST)), "431"),
            (format!("GET /metrics HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(MAX_HEADERS + 1)), "431"),
        ] {
            assert_eq!(&ask(Fake::default(), &request)[9..12], status);
        }
    }
}
