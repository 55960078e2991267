//! The transports and framing of a scenario, and the config for them.

use std::io::{Read, Write};
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use rustls::ServerConfig;
use rustls::version::TLS13;

use super::payload::Framing;
use crate::support::{Pki, Stream, Tls};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Unix,
    Udp,
    /// TCP to a listener that forwards to the scenario's main listener on a `local:` address.
    Local,
    /// In front, TCP to a listener that forwards with TLS to the main one. At the back, the server's own.
    Tls,
}

/// The servers' certificate is `good`. Reloads change the daemon's between that and `client`.
pub static PKI: LazyLock<Pki> = LazyLock::new(Pki::new);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handling {
    /// No handler needs the bytes.
    Spliced,
    Copied,
    /// Lines on both sides.
    Framed,
    /// Lines from the client, and a length prefix at the server.
    Converted,
}

#[derive(Clone, Copy)]
pub struct Route {
    pub kind: &'static str,
    pub front: Transport,
    pub back: Transport,
    pub handling: Handling,
}

impl Route {
    pub fn all(
        kind: &'static str,
        fronts: &[Transport],
        backs: &[Transport],
        handlings: &[Handling],
    ) -> Vec<Self> {
        let mut routes = Vec::new();
        for &front in fronts {
            for &back in backs {
                routes.extend(handlings.iter().map(|&handling| Self {
                    kind,
                    front,
                    back,
                    handling,
                }));
            }
        }
        routes.retain(|route| {
            cfg!(feature = "tls") || ![route.front, route.back].contains(&Transport::Tls)
        });
        routes
    }

    /// The name of both its listener and its upstream.
    pub fn name(&self) -> String {
        format!("{}-{:?}-{:?}-{:?}", self.kind, self.front, self.back, self.handling).to_lowercase()
    }

    /// The listener that has the scenario's pipeline.
    pub fn inner_name(&self) -> String {
        self.name()
            + if matches!(self.front, Transport::Local | Transport::Tls) { "-inner" } else { "" }
    }

    pub fn server_framing(&self) -> Framing {
        match (self.handling, self.front) {
            (Handling::Converted, Transport::Unix) => Framing::Digits,
            (Handling::Converted, _) => Framing::Prefixed,
            _ => Framing::Lines,
        }
    }

    /// The text ends inside the upstream's table, so the caller can append keys.
    pub fn config(&self, per: &str, servers: &[&str], rng: &mut Rng) -> String {
        let (name, inner) = (self.name(), self.inner_name());
        let mut config = String::new();
        let bind = match self.front {
            Transport::Tcp => "127.0.0.1:0".into(),
            Transport::Udp => "udp://127.0.0.1:0".into(),
            Transport::Unix => format!("unix:${{DIR}}/{name}"),
            Transport::Local => {
                config += &format!(
                    "[listener.{name}]\nbind = '127.0.0.1:0'\n\
                     pipeline = [{{ type = 'forward', to = 'local:{name}' }}]\n"
                );
                format!("local:{name}")
            }
            Transport::Tls => {
                config += &format!(
                    "[listener.{name}]\nbind = '127.0.0.1:0'\npipeline = [{{ type = 'forward', to = '{inner}' }}]\n\
                     [upstream.{inner}]\nservers = 'local:{name}'\nconnect_timeout = '1m'\n{}",
                    upstream_tls(rng)
                );
                format!("local:{name}")
            }
        };
        let first = match self.handling {
            Handling::Spliced => "",
            Handling::Copied => "{ type = 'throttle', read = '1GiB', write = '1GiB' }, ",
            Handling::Framed | Handling::Converted => "'line', ",
        };
        let tls = match self.front {
            Transport::Tls => {
                format!("{{ type = 'tls', {}, timeout = '1m' }}, ", own_certificate(rng))
            }
            _ => String::new(),
        };
        config += &format!(
            "[listener.{inner}]\nbind = '{bind}'\n{}\
             pipeline = [{tls}{first}{{ type = 'forward', to = '{name}', per = '{per}' }}]\n\
             [upstream.{name}]\nservers = {servers:?}\n{}connect_timeout = '{}s'\n",
            water_marks(self.front, rng),
            water_marks(self.back, rng),
            rng.u8(60..63),
        );
        config += match self.server_framing() {
            Framing::Lines => "",
            Framing::Prefixed => "pipeline = ['length_field']\n",
            Framing::Digits => {
                "pipeline = { type = 'length_field', encoding = 'ascii', width = 6 }\n"
            }
        };
        if self.back == Transport::Tls {
            config += &upstream_tls(rng);
        }
        if self.back != Transport::Udp {
            // Small, so that a stalled server soon makes writes stop inside a frame.
            config += "socket.send_buffer = '64KiB'\n";
        }
        config
    }
}

fn own_certificate(rng: &mut Rng) -> String {
    format!("cert = '{}'", PKI.path(["good.pem", "client.pem"][rng.usize(..2)]))
}

fn upstream_tls(rng: &mut Rng) -> String {
    format!(
        "tls = {{ ca = '{}', server_name = 'localhost', {} }}\n",
        PKI.path("ca.pem"),
        own_certificate(rng)
    )
}

/// Runs `serve` on a server's stream, under TLS if the route says so.
pub fn serve_stream(route: Route, stream: &Stream, serve: impl FnOnce(&mut dyn Duplex)) {
    static SERVER: LazyLock<Arc<ServerConfig>> =
        LazyLock::new(|| PKI.server("good", true, &TLS13).into());
    match route.back {
        Transport::Tls => serve(&mut Tls::server(stream, SERVER.clone())),
        _ => serve(&mut { stream }),
    }
}

pub trait Duplex: Read + Write {}

impl<T: Read + Write> Duplex for T {}

fn water_marks(transport: Transport, rng: &mut Rng) -> &'static str {
    let is_tight = matches!(transport, Transport::Tcp | Transport::Unix) && rng.bool();
    if is_tight { "socket.low_water = '1KiB'\nsocket.high_water = '4KiB'\n" } else { "" }
}
