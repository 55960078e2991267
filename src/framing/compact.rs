//! Removes the white space between the tokens of a JSON value.

pub fn is_white_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// Whether `byte` may be part of a number or of a word such as `true`.
fn is_in_word(byte: u8) -> bool {
    !matches!(byte, b'{' | b'}' | b'[' | b']' | b',' | b':' | b'"')
}

/// Calls `keep` with each piece of `value` that stays.
pub fn compact(value: &[u8], mut keep: impl FnMut(&[u8])) {
    let (mut kept_from, mut at) = (0, 0);
    while let Some(&byte) = value.get(at) {
        if byte == b'"' {
            at = end_of_string(value, at + 1);
        } else if is_white_space(byte) {
            keep(&value[kept_from..at]);
            let after = at + value[at..].iter().take_while(|&&byte| is_white_space(byte)).count();
            // Nothing is validated, and the invalid `[1 2]` must not become the valid `[12]`.
            let neighbours = [value[..at].last(), value.get(after)];
            if neighbours.iter().all(|byte| byte.is_some_and(|&byte| is_in_word(byte))) {
                keep(b" ");
            }
            (kept_from, at) = (after, after);
        } else {
            at += 1;
        }
    }
    keep(&value[kept_from..]);
}

/// The position after the closing quote of the string whose text begins at `at`.
fn end_of_string(value: &[u8], mut at: usize) -> usize {
    while let Some(found) = value.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if value[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    value.len()
}
