//! What edits may say about a client.

use std::net::IpAddr;

use crate::engine::Channel;

/// Eight groups of four digits, and the colons between them.
pub const LONGEST_IP: usize = 39;

/// A client's texts, formatted at their first use. That is after any PROXY header, which comes
/// before the first frame.
#[derive(Default)]
pub struct ClientText(Option<Box<Texts>>);

pub struct Texts {
    /// `None` for a client that has no address, such as that of a Unix socket.
    pub ip: Option<IpText>,
    pub port: Box<str>,
}

pub struct IpText {
    pub plain: Box<str>,
    /// For where a host name must stand: `-` for each `:`, and a digit at both ends.
    pub as_name: Box<str>,
}

/// One client, during one edit.
pub struct Client<'a> {
    channel: &'a Channel,
    text: &'a mut ClientText,
}

impl<'a> Client<'a> {
    pub fn new(channel: &'a Channel, text: &'a mut ClientText) -> Self {
        Self { channel, text }
    }

    pub fn texts(&mut self) -> &Texts {
        self.text.0.get_or_insert_with(|| {
            let peer = self.channel.peer().0;
            Box::new(Texts {
                ip: peer.map(|peer| IpText::new(peer.ip())),
                port: peer.map_or(0, |peer| peer.port()).to_string().into(),
            })
        })
    }

    pub fn listener(&self) -> &str {
        self.channel.group().name()
    }
}

impl IpText {
    fn new(ip: IpAddr) -> Self {
        let plain = ip.to_string();
        let zero_if = |is_needed| if is_needed { "0" } else { "" };
        let (first, last) = (zero_if(plain.starts_with(':')), zero_if(plain.ends_with(':')));
        let as_name = [first, &plain.replace(':', "-"), last].concat();
        Self { plain: plain.into(), as_name: as_name.into() }
    }
}
