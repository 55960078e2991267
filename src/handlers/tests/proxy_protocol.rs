use super::*;
use crate::handlers::admission::proxy_protocol::Header;

const PROXY: &str = "10.0.0.1";
const IPV4_ENDS: [u8; 12] = [203, 0, 113, 9, 198, 51, 100, 1, 0, 5, 1, 187];

fn behind_proxy(peer: &str) -> (EmbeddedChannel, Spy) {
    spied(peer, &handlers(r#"[{ type = "proxy_protocol", trusted = "10.0.0.0/8" }]"#))
}

fn v2(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
    let length = (rest.len() as u16).to_be_bytes();
    [b"\r\n\r\n\0\r\nQUIT\n", &[command, family][..], &length, rest].concat()
}

/// With a CRC32C between two other TLVs.
fn checksummed() -> Vec<u8> {
    let checksum = 0x1c05_ff82_u32.to_be_bytes();
    v2(0x21, 0x11, &[&IPV4_ENDS[..], &[4, 0, 1, 7, 3, 0, 4], &checksum, &[4, 0, 1, 8]].concat())
}

#[test]
fn a_changed_address_or_tlv_fails_the_checksum() {
    for at in (16..28).chain([31, 35, 38, 42]) {
        let mut header = checksummed();
        header[at] ^= 1;
        assert_eq!(Header::parse(&header), Header::Invalid, "byte {at}");
    }
    let short = v2(0x21, 0x11, &[&IPV4_ENDS[..], &[3, 0, 1, 0]].concat());
    assert_eq!(Header::parse(&short), Header::Invalid);
}

/// Each with the peer and the local address that result from it.
fn valid_headers() -> Vec<(Vec<u8>, &'static str)> {
    let (kept, ipv4) = ("10.0.0.1:40000 192.0.2.2:80", "203.0.113.9:5 198.51.100.1:443");
    let tlvs = [&IPV4_ENDS[..], &[4, 8, 0], &[0; 2048]].concat();
    let ipv6 = [&[0; 15][..], &[1], &[0; 15], &[2], &[0, 5, 0, 6]].concat();
    vec![
        (b"PROXY TCP4 203.0.113.9 198.51.100.1 5 443\r\n".into(), ipv4),
        (b"PROXY TCP6 ::ffff:203.0.113.9 ::FFFF:c633:6401 5 443\r\n".into(), ipv4),
        (b"PROXY TCP6 2001:db8::1 ::2 0 65535\r\n".into(), "[2001:db8::1]:0 [::2]:65535"),
        (b"PROXY UNKNOWN\r\n".into(), kept),
        (b"PROXY UNKNOWN a b c d e f \xff \r g \n h\r\n".into(), kept),
        (format!("{:105}\r\n", "PROXY UNKNOWN").into(), kept),
        (v2(0x21, 0x11, &IPV4_ENDS), ipv4),
        (v2(0x21, 0x11, &tlvs), ipv4),
        (checksummed(), ipv4),
        (v2(0x21, 0x21, &ipv6), "[::1]:5 [::2]:6"),
        (v2(0x21, 0x31, &[0; 216]), kept),
        (v2(0x21, 0x00, b""), kept),
        (v2(0x21, 0x10, &IPV4_ENDS), kept),
        (v2(0x20, 0x11, &IPV4_ENDS), kept),
        (v2(0x20, 0x11, b""), kept),
    ]
}

#[test]
fn every_start_of_a_header_is_unfinished() {
    for (header, _) in valid_headers() {
        for split in 0..header.len() {
            let start = &header[..split];
            assert_eq!(Header::parse(start), Header::Unfinished, "{}", start.escape_ascii());
        }
    }
}

#[test]
fn any_split_gives_the_same_addresses_and_payload() {
    for (header, expected) in valid_headers() {
        let input = [&header[..], b"\r\npayload"].concat();
        for piece in [1, 2, 7, 16, header.len() - 1, header.len(), header.len() + 1, input.len()] {
            let (mut channel, spy) = behind_proxy(PROXY);
            input.chunks(piece).for_each(|piece| channel.feed(piece));
            channel.advance(60 * SECOND);
            let open = channel.channel().unwrap();
            let (peer, local) = (open.peer(), open.addresses().local.unwrap());
            assert_eq!(format!("{peer} {local}"), expected);
            assert_eq!(spy.take().concat(), format!(r"active {peer}\r\npayload"));
            assert_eq!((open.held(), open.pipeline().unwrap().names().count()), (0, 2));
        }
    }
}

#[test]
fn what_cannot_become_a_header_is_refused_at_once() {
    let too_long = format!("{:107}", "PROXY UNKNOWN");
    let lines = [
        "G",
        "proxy",
        "PROXY  ",
        "PROXY TCP5",
        "PROXY\r\n",
        "PROXY TCP4\r\n",
        "PROXY TCP4 host",
        "PROXY TCP4 1.2.3.4 1.2.3.4 1 2\n",
        "PROXY TCP4 1.2.3.4 1.2.3.4 1 2\rx",
        "PROXY TCP4 1.2.3.4 1.2.3.4 1 2 \r\n",
        "PROXY TCP4 1.2.3.4 1.2.3.4 1\r\n",
        "PROXY TCP4 1.2.3.4 1.2.3.4 +1",
        "PROXY TCP4 1.2.3.4 1.2.3.4 01 2\r\n",
        "PROXY TCP4 1.2.3.4 1.2.3.4 1 65536\r\n",
        "PROXY TCP4 1.2.3.04 1.2.3.4 1 2\r\n",
        "PROXY TCP4 ::1 ::1 1 2\r\n",
        "PROXY TCP6 1.2.3.4 1.2.3.4 1 2\r\n",
        "\r\n\r\nx",
        "\r\n\r\n\0\r\nQUIT\n\x22",
        "\r\n\r\n\0\r\nQUIT\n\x11",
        &too_long,
    ];
    let binary = [v2(0x21, 0x11, &[0; 11]), v2(0x21, 0x41, &[0; 12]), v2(0x21, 0x13, &[0; 12])];
    for input in lines.map(Vec::from).into_iter().chain(binary) {
        let (mut channel, spy) = behind_proxy(PROXY);
        channel.feed(&input);
        assert!(spy.take().is_empty() && channel.close_reason().is_some(), "{input:?}");
        assert_refused(&channel, Refusal::BadHeader);
    }
}

#[test]
fn an_untrusted_peer_is_closed_before_it_has_sent_anything() {
    for peer in ["11.0.0.1", "unix"] {
        let (mut channel, spy) = behind_proxy(peer);
        assert_refused(&channel, Refusal::UntrustedProxy);
        channel.feed(b"PROXY UNKNOWN\r\npayload");
        assert!(spy.take().is_empty());
    }
    let local = handlers(r#"[{ type = "proxy_protocol", trusted = "unix" }, "echo"]"#);
    assert_eq!(reply(&mut spied("unix", &local).0, "PROXY UNKNOWN\r\nhi"), "hi");
    assert_refused(&spied(PROXY, &local).0, Refusal::UntrustedProxy);
}

#[test]
fn a_trickle_does_not_put_off_the_timeout() {
    let (mut channel, _) = behind_proxy(PROXY);
    for byte in b"PROXY" {
        channel.feed(&[*byte]);
        assert!(channel.close_reason().is_none() && channel.channel().unwrap().held() > 0);
        channel.advance(SECOND);
    }
    assert_refused(&channel, Refusal::HeaderTimeout);
}

#[test]
fn a_truncated_header_is_refused_but_a_check_of_the_port_is_not() {
    let [mut truncated, mut check] = [(); 2].map(|()| behind_proxy(PROXY).0);
    truncated.feed(b"PROXY TCP4 1");
    truncated.end_input();
    assert_refused(&truncated, Refusal::BadHeader);
    check.end_input();
    assert_eq!(check.close_reason(), Some(CloseReason::ClientClosed));
}
