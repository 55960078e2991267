//! The opening bytes of TLS and of the PROXY protocol, built without the daemon's own libraries.

use std::net::{IpAddr, SocketAddr};

fn prefixed(width: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat()
}

/// A ClientHello in records of up to `record` bytes, whose name comes after `padding` bytes.
pub fn client_hello(name: &str, protocols: &[&str], padding: usize, record: usize) -> Vec<u8> {
    let extension = |kind: u8, body: &[u8]| [&[0, kind][..], &prefixed(2, body)].concat();
    let mut extensions = extension(21, &vec![0; padding]);
    if !name.is_empty() {
        let entry = [&[0][..], &prefixed(2, name.as_bytes())].concat();
        extensions.extend(extension(0, &prefixed(2, &entry)));
    }
    if !protocols.is_empty() {
        let list: Vec<_> = protocols.iter().flat_map(|name| prefixed(1, name.as_bytes())).collect();
        extensions.extend(extension(16, &prefixed(2, &list)));
    }
    let (version, random, no_session) = ([3, 3], [7; 32], [0]);
    let (ciphers, compressions) = (prefixed(2, &[0x13, 1]), prefixed(1, &[0]));
    let body =
        [&version[..], &random, &no_session, &ciphers, &compressions, &prefixed(2, &extensions)];
    let message = [&[1][..], &prefixed(3, &body.concat())].concat();
    message.chunks(record).flat_map(|part| [&[22, 3, 1][..], &prefixed(2, part)].concat()).collect()
}

fn parse(client: &str, server: &str) -> (SocketAddr, SocketAddr) {
    (client.parse().unwrap(), server.parse().unwrap())
}

pub fn proxy_v1(client: &str, server: &str) -> Vec<u8> {
    let (from, to) = parse(client, server);
    let family = if from.is_ipv4() { 4 } else { 6 };
    format!("PROXY TCP{family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()).into()
}

/// With a no-op TLV of `padding` bytes, unless that is 0.
pub fn proxy_v2(client: &str, server: &str, padding: usize) -> Vec<u8> {
    let (from, to) = parse(client, server);
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let mut body = [octets(from.ip()), octets(to.ip())].concat();
    body.extend([from.port(), to.port()].into_iter().flat_map(u16::to_be_bytes));
    if padding > 0 {
        body.push(4);
        body.extend(prefixed(2, &vec![b'x'; padding]));
    }
    let family = if from.is_ipv4() { 0x11 } else { 0x21 };
    [&b"\r\n\r\n\0\r\nQUIT\n\x21"[..], &[family], &prefixed(2, &body)].concat()
}
