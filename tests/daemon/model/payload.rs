//! Payloads that are unique to each sender, and their framing.

use std::sync::LazyLock;

use fastrand::Rng;

use crate::support::*;

/// Any bytes but those that end a line.
static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    random_bytes(0, 256 * KIB).into_iter().filter(|byte| !b"\r\n".contains(byte)).collect()
});

/// Starts with `sender` and `number`, which determine the rest. `longest` is at most 128 KiB.
pub fn payload(sender: u64, number: usize, longest: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed(sender.wrapping_add(number as u64));
    let most = if rng.u8(..16) == 0 { longest } else { longest / 64 };
    let filler = &FILLER[rng.usize(..100 * KIB)..][..rng.usize(..=most)];
    [format!("{sender} {number} ").as_bytes(), filler].concat()
}

/// The sender and number that a payload claims.
pub fn origin(payload: &[u8]) -> Option<(u64, usize)> {
    let mut words = payload.splitn(3, |&byte| byte == b' ').map(str::from_utf8);
    Some((words.next()?.ok()?.parse().ok()?, words.next()?.ok()?.parse().ok()?))
}

#[derive(Clone, Copy)]
pub enum Framing {
    Lines,
    Prefixed,
    /// A prefix of six ASCII digits.
    Digits,
}

impl Framing {
    pub fn encode(self, payloads: &[Vec<u8>]) -> Vec<u8> {
        let frame = |payload: &Vec<u8>| match self {
            Self::Lines => [payload, &b"\n"[..]].concat(),
            Self::Prefixed => [&(payload.len() as u32).to_be_bytes()[..], payload].concat(),
            Self::Digits => [format!("{:06}", payload.len()).as_bytes(), payload].concat(),
        };
        payloads.iter().map(frame).collect::<Vec<_>>().concat()
    }

    /// The first payload if it is complete, and what follows its frame.
    pub fn decode(self, bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        match self {
            Self::Lines => {
                memchr::memchr(b'\n', bytes).map(|end| (&bytes[..end], &bytes[end + 1..]))
            }
            Self::Prefixed => {
                let (prefix, rest) = bytes.split_first_chunk()?;
                rest.split_at_checked(u32::from_be_bytes(*prefix) as usize)
            }
            Self::Digits => {
                let (prefix, rest) = bytes.split_at_checked(6)?;
                rest.split_at_checked(str::from_utf8(prefix).unwrap().parse().unwrap())
            }
        }
    }
}

/// Sends `bytes` on a new connection, in random pieces, and expects a clean end with no reply.
pub fn put_in_pieces(address: &str, mut bytes: &[u8], rng: &mut Rng) {
    let client = connect(address);
    while !bytes.is_empty() {
        let length = bytes.len().min(random_length(rng)).min(32 * KIB);
        client.put(bytes.split_off(..length).unwrap());
        std::thread::sleep(random_pause(rng) * 4);
    }
    client.finish();
    assert_eq!(client.rest(), b"");
}

/// The size of the next read or write. Each order of magnitude is about equally likely.
pub fn random_length(rng: &mut Rng) -> usize {
    let most = 1 << rng.u8(..20);
    rng.usize(1..=most)
}

/// Usually zero, and sometimes long enough for buffers to fill.
pub fn random_pause(rng: &mut Rng) -> std::time::Duration {
    std::time::Duration::from_millis(if rng.u8(..40) == 0 { rng.u64(..60) } else { 0 })
}
