//! The ids that pipewright writes into requests in place of its clients'.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

/// Larger numbers would be rounded by a server that reads JSON as floats.
const MOST_DIGITS: usize = 15;
const MOST_BYTES: usize = 7;

/// Where an id lies, and how a number is written there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdField {
    pub range: Range<usize>,
    /// Decimal digits with no leading zero, which no text framing or JSON gives a meaning.
    pub is_text: bool,
    pub is_random: bool,
}

impl IdField {
    /// How many ids there are.
    pub fn space(&self) -> u64 {
        if self.is_text {
            9 * self.first_text()
        } else {
            1 << (8 * self.range.len().min(MOST_BYTES))
        }
    }

    /// The other half is for requests that have timed out, whose replies may still come.
    #[inline]
    pub fn most_in_flight(&self) -> usize {
        usize::try_from(self.space() / 2).unwrap_or(usize::MAX)
    }

    fn first_text(&self) -> u64 {
        10u64.pow(self.range.len().min(MOST_DIGITS) as u32 - 1)
    }

    /// False if the payload is too short.
    #[inline]
    pub fn write(&self, id: u64, payload: &mut [u8]) -> bool {
        let Some(field) = payload.get_mut(self.range.clone()) else { return false };
        if self.is_text {
            let mut digits = itoa::Buffer::new();
            let digits = digits.format(self.first_text() + id).as_bytes();
            field.fill(b'0');
            field[..digits.len()].copy_from_slice(digits);
        } else {
            let bytes = id.to_le_bytes().into_iter().chain(std::iter::repeat(0));
            field.iter_mut().rev().zip(bytes).for_each(|(place, byte)| *place = byte);
        }
        true
    }

    /// `None` if [`Self::write`] cannot have written it.
    #[inline]
    pub fn read(&self, payload: &[u8]) -> Option<u64> {
        let field = payload.get(self.range.clone())?;
        if !self.is_text {
            let add = |id: u64, &byte: &u8| Some(id.checked_mul(256)? + u64::from(byte));
            return field.iter().try_fold(0, add);
        }
        let (digits, padding) = field.split_at(field.len().min(MOST_DIGITS));
        let number: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
        number.checked_sub(self.first_text()).filter(|_| padding.iter().all(|&byte| byte == b'0'))
    }

    /// Copies the id from one payload to another, if both are long enough.
    #[inline]
    pub fn copy(&self, from: &[u8], to: &mut [u8]) {
        if let (Some(from), Some(to)) =
            (from.get(self.range.clone()), to.get_mut(self.range.clone()))
        {
            to.copy_from_slice(from);
        }
    }
}

/// One connection's source of ids. Counting puts off the reuse of an id for as long as possible.
pub struct IdSource {
    count: u64,
    space: u64,
    /// SipHash with keys from the system's generator, so that one id tells nothing of the next.
    keys: Option<RandomState>,
}

impl IdSource {
    pub fn new(field: &IdField) -> Self {
        Self { count: 0, space: field.space(), keys: field.is_random.then(RandomState::new) }
    }

    /// Some id must be free.
    #[inline]
    pub fn next(&mut self, is_taken: impl Fn(u64) -> bool) -> u64 {
        loop {
            self.count += 1;
            let id = self.keys.as_ref().map_or(self.count, |keys| keys.hash_one(self.count))
                % self.space;
            if !is_taken(id) {
                return id;
            }
        }
    }
}

/// How many requests a connection can have in flight with an id that lies here.
pub fn most_in_flight(range: Range<usize>, is_text: bool) -> usize {
    IdField { range, is_text, is_random: false }.most_in_flight()
}
