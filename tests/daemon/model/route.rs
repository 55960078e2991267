//! The transports and framing of a scenario, and the config for them.

use fastrand::Rng;

use super::payload::Framing;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    Unix,
    Udp,
    /// TCP to a listener that forwards to the scenario's main listener on a `local:` address.
    Local,
}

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
        routes
    }

    /// The name of both its listener and its upstream.
    pub fn name(&self) -> String {
        format!("{}-{:?}-{:?}-{:?}", self.kind, self.front, self.back, self.handling).to_lowercase()
    }

    /// The listener that has the scenario's pipeline.
    pub fn inner_name(&self) -> String {
        self.name() + if self.front == Transport::Local { "-inner" } else { "" }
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
        };
        let first = match self.handling {
            Handling::Spliced => "",
            Handling::Copied => "{ type = 'throttle', read = '1GiB', write = '1GiB' }, ",
            Handling::Framed | Handling::Converted => "'line', ",
        };
        config += &format!(
            "[listener.{inner}]\nbind = '{bind}'\n{}\
             pipeline = [{first}{{ type = 'forward', to = '{name}', per = '{per}' }}]\n\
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
        if self.back != Transport::Udp {
            // Small, so that a stalled server soon makes writes stop inside a frame.
            config += "socket.send_buffer = '64KiB'\n";
        }
        config
    }
}

fn water_marks(transport: Transport, rng: &mut Rng) -> &'static str {
    let is_tight = matches!(transport, Transport::Tcp | Transport::Unix) && rng.bool();
    if is_tight { "socket.low_water = '1KiB'\nsocket.high_water = '4KiB'\n" } else { "" }
}
