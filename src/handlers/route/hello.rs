//! Reassembles a TLS ClientHello from its records, looking at each byte once.

use std::collections::BTreeSet;

use tls_parser::{
    SNIType, TlsExtension, TlsExtensionType, parse_tls_extension_alpn_content,
    parse_tls_extension_sni_content, parse_tls_extension_unknown, parse_tls_handshake_client_hello,
};

/// A handshake record, of any version from SSL 3.0 on.
const RECORD_START: [u8; 2] = [22, 3];
const RECORD_HEADER: usize = 5;
const LONGEST_RECORD: usize = 1 << 14;
const CLIENT_HELLO: u8 = 1;
const HANDSHAKE_HEADER: usize = 4;
/// Version, random, session id, cipher suites, compression methods and extensions, each as long as
/// the format allows. No record is empty, so this bounds the input too.
const LONGEST_HELLO: usize = 2 + 32 + (1 + 32) + (2 + 65_534) + (1 + 255) + (2 + 65_535);

pub enum Hello {
    Unfinished(Reassembler),
    /// The stream does not start with a well-formed ClientHello.
    Absent,
    Read(Offer),
}

#[derive(Default)]
pub struct Offer {
    /// In lower case, and without a final dot.
    pub name: Option<Vec<u8>>,
    pub protocols: BTreeSet<Vec<u8>>,
}

#[derive(Default)]
pub struct Reassembler {
    /// How much of the input has been looked at.
    position: usize,
    left_in_record: usize,
    handshake: Vec<u8>,
}

impl Default for Hello {
    fn default() -> Self {
        Self::Unfinished(Reassembler::default())
    }
}

impl Hello {
    /// `input` is the stream from its start, and only ever grows.
    pub fn advance(&mut self, input: &[u8]) {
        if let Self::Unfinished(reassembler) = self
            && let Some(outcome) = reassembler.advance(input)
        {
            *self = outcome;
        }
    }

    pub fn held(&self) -> usize {
        match self {
            Self::Unfinished(reassembler) => reassembler.handshake.capacity(),
            _ => 0,
        }
    }
}

impl Reassembler {
    /// `None` means that more input is needed.
    fn advance(&mut self, input: &[u8]) -> Option<Hello> {
        loop {
            let rest = input.get(self.position..).filter(|rest| !rest.is_empty())?;
            if self.left_in_record == 0 {
                if rest.iter().zip(RECORD_START).any(|(&byte, expected)| byte != expected) {
                    return Some(Hello::Absent);
                }
                let &[.., high, low] = rest.first_chunk::<RECORD_HEADER>()?;
                self.left_in_record = u16::from_be_bytes([high, low]).into();
                self.position += RECORD_HEADER;
                if !(1..=LONGEST_RECORD).contains(&self.left_in_record) {
                    return Some(Hello::Absent);
                }
                continue;
            }
            let fragment = &rest[..rest.len().min(self.left_in_record)];
            self.handshake.extend_from_slice(fragment);
            self.position += fragment.len();
            self.left_in_record -= fragment.len();
            if let Some(outcome) = self.outcome() {
                return Some(outcome);
            }
        }
    }

    fn outcome(&self) -> Option<Hello> {
        if *self.handshake.first()? != CLIENT_HELLO {
            return Some(Hello::Absent);
        }
        let (&[_, high, middle, low], body) =
            self.handshake.split_first_chunk::<HANDSHAKE_HEADER>()?;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > LONGEST_HELLO {
            return Some(Hello::Absent);
        }
        Some(Offer::parse(body.get(..length)?).map_or(Hello::Absent, Hello::Read))
    }
}

impl Offer {
    /// Parses only the SNI and ALPN extensions, so that a malformed other one cannot prevent a
    /// match.
    fn parse(body: &[u8]) -> Option<Self> {
        let mut rest = parse_tls_handshake_client_hello(body).ok()?.1.ext.unwrap_or_default();
        let (mut names, mut protocols) = (None, None);
        while !rest.is_empty() {
            let (after, TlsExtension::Unknown(kind, content)) =
                parse_tls_extension_unknown(rest).ok()?
            else {
                return None;
            };
            let earlier = match kind {
                TlsExtensionType::ServerName => names.replace(content),
                TlsExtensionType::ApplicationLayerProtocolNegotiation => protocols.replace(content),
                _ => None,
            };
            // TLS forbids a repeated extension, and the server might use a different copy than the
            // route did.
            if earlier.is_some() {
                return None;
            }
            rest = after;
        }

        let mut offer = Self::default();
        if let Some(content) = names
            && let TlsExtension::SNI(names) = parse_tls_extension_sni_content(content).ok()?.1
            && let [(SNIType::HostName, name)] = names[..]
        {
            offer.name = Some(name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase());
        }
        if let Some(content) = protocols
            && let TlsExtension::ALPN(names) = parse_tls_extension_alpn_content(content).ok()?.1
        {
            offer.protocols = names.into_iter().map(<[u8]>::to_vec).collect();
        }
        Some(offer)
    }
}
