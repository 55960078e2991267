//! Numbered lines, which reveal a line that is truncated, joined, missing or repeated.

use std::io::Write;
use std::ops::Range;

use super::collector::{Collector, wait_for_lines};

const DIGITS: usize = 8;

/// What follows the number. Its length and its letters depend on the number.
fn tail(number: usize) -> &'static [u8] {
    &b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"[number % 7..][..number % 43]
}

/// The lines average 31 bytes.
pub fn numbered(numbers: Range<usize>) -> Vec<u8> {
    let mut lines = Vec::new();
    for number in numbers {
        write!(lines, "{number:0DIGITS$}:").unwrap();
        lines.extend_from_slice(tail(number));
        lines.push(b'\n');
    }
    lines
}

/// The numbers of the whole lines, each of which must be intact.
#[track_caller]
pub fn numbers_in(stream: &[u8]) -> Vec<usize> {
    let (mut numbers, mut start) = (Vec::new(), 0);
    for end in memchr::memchr_iter(b'\n', stream) {
        let line = &stream[start..end];
        let number =
            line.get(..DIGITS).and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
        match number {
            Some(number) if line.get(DIGITS + 1..) == Some(tail(number)) => numbers.push(number),
            _ => panic!("a damaged line at offset {start}: {}", line.escape_ascii()),
        }
        start = end + 1;
    }
    numbers
}

/// The sorted numbers of all collected lines. Asserts that none arrived twice.
#[track_caller]
pub fn numbers_at<'a>(collectors: impl IntoIterator<Item = &'a Collector>) -> Vec<usize> {
    let streams = collectors.into_iter().flat_map(Collector::streams);
    let mut numbers: Vec<_> = streams.flat_map(|stream| numbers_in(&stream)).collect();
    numbers.sort();
    let repeated = numbers.windows(2).find(|pair| pair[0] == pair[1]);
    assert_eq!(repeated, None, "a line came twice");
    numbers
}

/// Waits until each of the lines has arrived once, and no other.
#[track_caller]
pub fn expect_each_once<'a>(
    collectors: impl IntoIterator<Item = &'a Collector> + Copy,
    numbers: Range<usize>,
) {
    wait_for_lines(collectors, numbers.len());
    assert!(numbers_at(collectors).into_iter().eq(numbers), "other lines came than were sent");
}
