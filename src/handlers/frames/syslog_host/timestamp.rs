//! The timestamps of syslog headers. Only those that rsyslog reads count, because a host name after
//! any other would not be found.

use std::cell::RefCell;
use std::io::Write;
use std::ops::RangeInclusive;
use std::time::{SystemTime, UNIX_EPOCH};

const MONTHS: [&[u8]; 12] = [
    b"jan", b"feb", b"mar", b"apr", b"may", b"jun", b"jul", b"aug", b"sep", b"oct", b"nov", b"dec",
];
const YEARS: RangeInclusive<u32> = 1970..=2099;

/// What follows the timestamp at the start of `text`, which is nothing or begins with a space.
pub fn skip(text: &[u8]) -> Option<&[u8]> {
    let rest = skip_bsd(text.strip_prefix(b" ").unwrap_or(text)).or_else(|| skip_rfc3339(text))?;
    matches!(rest, [] | [b' ', ..]).then_some(rest)
}

/// `Mar  1 10:00:00`. Appliances add a year before the month or the time, a fraction, and a colon.
fn skip_bsd(text: &[u8]) -> Option<&[u8]> {
    let (month, text) = skip_year(text).split_at_checked(3)?;
    MONTHS.iter().find(|known| known.eq_ignore_ascii_case(month))?;
    let text = text.strip_prefix(b" ")?;
    let text = field(text.strip_prefix(b" ").unwrap_or(text), 1..=31, b" ")?;
    let text = skip_time(skip_year(text))?;
    Some(text.strip_prefix(b":").unwrap_or(text))
}

/// `2024-03-01T10:00:00.123+01:00`
fn skip_rfc3339(text: &[u8]) -> Option<&[u8]> {
    let text = field(field(field(text, YEARS, b"-")?, 1..=12, b"-")?, 1..=31, b"T")?;
    match skip_time(text)? {
        [b'Z', rest @ ..] => Some(rest),
        [b'+' | b'-', offset @ ..] => field(field(offset, 0..=23, b":")?, 0..=59, b""),
        _ => None,
    }
}

fn skip_year(text: &[u8]) -> &[u8] {
    field(text, YEARS, b" ").unwrap_or(text)
}

fn skip_time(text: &[u8]) -> Option<&[u8]> {
    match field(field(field(text, 0..=23, b":")?, 0..=59, b":")?, 0..=60, b"")? {
        [b'.', fraction @ ..] => Some(&fraction[count_digits(fraction)..]),
        rest => Some(rest),
    }
}

fn count_digits(text: &[u8]) -> usize {
    text.iter().take_while(|byte| byte.is_ascii_digit()).count()
}

/// What follows a number in `range` and then `end`.
pub fn field<'a>(text: &'a [u8], range: RangeInclusive<u32>, end: &[u8]) -> Option<&'a [u8]> {
    let (digits, rest) = text.split_at(count_digits(text));
    if !(1..=4).contains(&digits.len()) {
        return None;
    }
    let number = digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'));
    rest.strip_prefix(end).filter(|_| range.contains(&number))
}

pub const NOW_LENGTH: usize = "2024-03-01T10:00:00.123Z".len();

/// The present time in UTC. RFC 3164's own format has no zone, so a collector would misread it.
pub fn now() -> [u8; NOW_LENGTH] {
    thread_local! {
        static LAST: RefCell<(Option<u128>, [u8; NOW_LENGTH])> =
            const { RefCell::new((None, [b'0'; NOW_LENGTH])) };
    }
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    LAST.with_borrow_mut(|(millis, text)| {
        if millis.replace(since_epoch.as_millis()) != *millis {
            // Linux's clock ends in 2262, so the year always has four digits.
            let time = humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch);
            let _ = write!(&mut text[..], "{time}");
        }
        *text
    })
}
