//! What one-way senders write, and how the backends know that it arrived intact.

use super::placement::Place;
use crate::framing::Framing;
use crate::scenario::{Addresses, Choice, FrameJob};
use crate::{Result, graphite};

/// Large enough for efficient writes, and small enough to stay in the cache. It is prime, so that a
/// lost or repeated buffer of any usual size is detected.
const CYCLE_LENGTH: usize = 262_139;

pub trait Pattern {
    /// Where one backend connection is in the pattern.
    type Position: Default;

    /// The bytes that each sender repeats.
    fn cycle(&self) -> &[u8];

    /// How many bytes one cycle becomes at the backends.
    fn delivered_length(&self) -> u64;

    fn check(&mut self, backend: usize, position: &mut Self::Position, bytes: &[u8]) -> Result<()>;

    /// Checks that exactly `cycles` cycles arrived since the last call, and returns their units of
    /// work.
    fn verify_totals(&mut self, cycles: u64) -> Result<u64>;
}

/// Random bytes, which must arrive in order.
pub struct RandomBytes {
    cycle: Vec<u8>,
    received: u64,
}

impl RandomBytes {
    pub fn new() -> Self {
        let mut cycle = vec![0; CYCLE_LENGTH];
        fastrand::Rng::with_seed(1).fill(&mut cycle);
        Self { cycle, received: 0 }
    }
}

impl Pattern for RandomBytes {
    type Position = usize;

    fn cycle(&self) -> &[u8] {
        &self.cycle
    }

    fn delivered_length(&self) -> u64 {
        self.cycle.len() as u64
    }

    fn check(&mut self, _: usize, offset: &mut usize, mut bytes: &[u8]) -> Result<()> {
        self.received += bytes.len() as u64;
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.cycle.len() - *offset));
            if !self.cycle[*offset..].starts_with(part) {
                return Err("a stream differs from what was sent".into());
            }
            *offset = (*offset + part.len()) % self.cycle.len();
            bytes = rest;
        }
        Ok(())
    }

    fn verify_totals(&mut self, cycles: u64) -> Result<u64> {
        let (sent, received) =
            (cycles * self.delivered_length(), std::mem::take(&mut self.received));
        if received != sent {
            return Err(format!("{sent} bytes were sent, and {received} arrived").into());
        }
        Ok(received)
    }
}

/// Numbered frames of one size, which may arrive in any order, but whole, once and in their place.
pub struct Frames {
    cycle: Vec<u8>,
    /// The same frames as the backends should see them.
    delivered: Vec<u8>,
    places: Vec<Place>,
    /// How many frames of a cycle have a place.
    expected: usize,
    frame_length: usize,
    numbering: Numbering,
    arrivals_by_number: Vec<u64>,
    arrivals_by_backend: Vec<u64>,
    must_spread: bool,
}

/// Where a delivered frame has its number, and in what digits.
struct Numbering {
    offset: usize,
    zero: u8,
    radix: usize,
}

/// A payload's number is four letters, one for each hexadecimal digit, at this offset.
const NUMBER_OFFSET: usize = 3;
const NUMBER_LENGTH: usize = 4;

impl Frames {
    pub fn new(frames: FrameJob, addresses: &Addresses) -> Result<Self> {
        let length = frames.payload_length;
        let as_json = frames.input == Framing::Json || frames.output == Framing::Json;
        let start = frames.output.envelope(length).0.len();
        let (payloads, numbering): (Vec<_>, _) = if frames.graphite {
            let lines = (0..graphite::LINES).map(|number| graphite::line(number, length));
            let offset = start + length - NUMBER_LENGTH;
            (lines.collect(), Numbering { offset, zero: b'0', radix: 10 })
        } else {
            let numbers = 0..(CYCLE_LENGTH / length).max(1);
            let payloads = numbers.map(|number| payload(number, length, as_json));
            (payloads.collect(), Numbering { offset: start + NUMBER_OFFSET, zero: b'a', radix: 16 })
        };
        let (count, places) = (payloads.len(), Place::of_each(frames, addresses, &payloads)?);
        let frame_all = |framing: Framing| {
            let (prefix, suffix) = framing.envelope(length);
            payloads
                .iter()
                .flat_map(|payload| [&prefix, payload, suffix].concat())
                .collect::<Vec<_>>()
        };
        let delivered = frame_all(frames.output);
        Ok(Self {
            cycle: frame_all(frames.input),
            frame_length: delivered.len() / count,
            delivered,
            expected: places.iter().filter(|&&place| place != Place::Nowhere).count(),
            places,
            numbering,
            arrivals_by_number: vec![0; count],
            arrivals_by_backend: vec![0; frames.backends.into()],
            must_spread: !matches!(frames.choice, Choice::Rules(_)),
        })
    }

    fn check_frame(&mut self, backend: usize, frame: &[u8]) -> Result<()> {
        let Numbering { offset, zero, radix } = self.numbering;
        let number = frame[offset..][..NUMBER_LENGTH]
            .iter()
            .fold(0, |number, digit| number * radix + usize::from(digit.wrapping_sub(zero)));
        let shown = || frame[..frame.len().min(200)].escape_ascii();
        let start = number * self.frame_length;
        if self.delivered.get(start..start + self.frame_length) != Some(frame) {
            return Err(format!("a frame differs from all that were sent: {}", shown()).into());
        }
        if !self.places[number].admits(backend) {
            return Err(format!("a frame does not belong at backend {backend}: {}", shown()).into());
        }
        self.arrivals_by_number[number] += 1;
        self.arrivals_by_backend[backend] += 1;
        Ok(())
    }
}

/// A syslog-like message, or a JSON object of short strings. The text up to the first colon is
/// a key that no other payload has.
fn payload(number: usize, length: usize, as_json: bool) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let mut word = |length| (0..length).map(|_| random.lowercase()).collect::<String>();
    let letter = |digit| char::from(b'a' + (number >> (4 * digit) & 0xf) as u8);
    let key: String = (0..NUMBER_LENGTH).rev().map(letter).collect();
    let (mut text, end) =
        if as_json { (format!(r#"{{ "{key}":""#), r#""}"#) } else { (format!("<6>{key}: "), "") };
    while text.len() + 24 < length {
        text += &if as_json { format!(r#"{}","{}":""#, word(10), word(5)) } else { word(7) + " " };
    }
    text += &word(length - text.len() - end.len());
    (text + end).into_bytes()
}

impl Pattern for Frames {
    /// The start of a frame whose end has not arrived.
    type Position = Vec<u8>;

    fn cycle(&self) -> &[u8] {
        &self.cycle
    }

    fn delivered_length(&self) -> u64 {
        (self.expected * self.frame_length) as u64
    }

    fn check(&mut self, backend: usize, partial: &mut Vec<u8>, mut bytes: &[u8]) -> Result<()> {
        if !partial.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.frame_length - partial.len()));
            partial.extend_from_slice(part);
            if partial.len() < self.frame_length {
                return Ok(());
            }
            self.check_frame(backend, partial)?;
            partial.clear();
            bytes = rest;
        }
        let mut frames = bytes.chunks_exact(self.frame_length);
        frames.try_for_each(|frame| self.check_frame(backend, frame))?;
        partial.extend_from_slice(frames.remainder());
        Ok(())
    }

    fn verify_totals(&mut self, cycles: u64) -> Result<u64> {
        let mut frames = self.arrivals_by_number.iter().zip(&self.places);
        if let Some((arrivals, _)) =
            frames.find(|&(&arrivals, &place)| place != Place::Nowhere && arrivals != cycles)
        {
            return Err(
                format!("a frame was sent {cycles} times, and arrived {arrivals} times").into()
            );
        }
        self.arrivals_by_number.fill(0);
        // The shares add up over all runs. The bound is loose, for hashing and for full queues.
        let shares = &self.arrivals_by_backend;
        let even_share = shares.iter().sum::<u64>() / shares.len() as u64;
        if self.must_spread && shares.iter().any(|&share| share < even_share / 4) {
            return Err(format!("the frames were not spread over the backends: {shares:?}").into());
        }
        Ok(cycles * self.arrivals_by_number.len() as u64)
    }
}
