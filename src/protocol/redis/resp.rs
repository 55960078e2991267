//! Reads and writes whole RESP values.

use super::scanner::{Scanned, Scanner};

pub const OK: &[u8] = b"+OK\r\n";

/// `text` starts with the error's code, such as `ERR`.
pub fn error(text: &str) -> Vec<u8> {
    format!("-{text}\r\n").into()
}

pub fn is_error(reply: &[u8]) -> bool {
    matches!(reply.first(), Some(b'-' | b'!'))
}

pub fn push_header(out: &mut Vec<u8>, kind: u8, number: impl itoa::Integer) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.extend_from_slice(b"\r\n");
}

pub fn push_string(out: &mut Vec<u8>, bytes: &[u8]) {
    push_header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

pub fn string(bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    push_string(&mut out, bytes);
    out
}

pub fn command(words: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    push_header(&mut out, b'*', words.len());
    words.iter().for_each(|word| push_string(&mut out, word));
    out
}

/// Takes a line of this kind that holds a count, spelt in the one way that Redis accepts.
#[inline]
pub fn take_header(input: &mut &[u8], kind: u8) -> Option<usize> {
    let mut rest = input.strip_prefix(&[kind])?;
    let (mut number, mut digits) = (0usize, 0);
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        if digits > 0 && number == 0 {
            return None;
        }
        number = number.checked_mul(10)?.checked_add(usize::from(digit - b'0'))?;
        (digits, rest) = (digits + 1, after);
    }
    *input = rest.strip_prefix(b"\r\n").filter(|_| digits > 0)?;
    Some(number)
}

#[inline]
pub fn take_string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_header(input, b'$')?;
    let (string, rest) = input.split_at_checked(length)?;
    *input = rest.strip_prefix(b"\r\n")?;
    Some(string)
}

/// Takes one value of any type, as it is written.
pub fn take_value<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let Scanned::End(length) = Scanner::default().scan(input) else { return None };
    input.split_off(..length)
}
