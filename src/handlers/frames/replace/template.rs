//! The `with` of a `replace`: text, and references to groups.

use std::mem;

use regex::bytes::Regex;

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Text(Vec<u8>),
    Group(usize),
}

/// Splits `text` at its references, each of which must be to a group of `regex`.
pub fn parse(mut text: &[u8], regex: &Regex) -> Result<Vec<Piece>, String> {
    let (mut pieces, mut literal) = (Vec::new(), Vec::new());
    loop {
        text = match text {
            [] => break,
            [b'$', b'$', rest @ ..] => {
                literal.push(b'$');
                rest
            }
            [b'$', rest @ ..] => {
                let (name, rest) = reference(rest)?;
                pieces.push(Piece::Text(mem::take(&mut literal)));
                pieces.push(Piece::Group(group(&String::from_utf8_lossy(name), regex)?));
                rest
            }
            [b'\\', b'\\', digit @ b'0'..=b'9', rest @ ..] => {
                literal.extend([b'\\', *digit]);
                rest
            }
            [b'\\', digit @ b'0'..=b'9', ..] => {
                let digit = char::from(*digit);
                return Err(format!(
                    "`\\{digit}` is not a group here; write `${digit}`, or `\\\\{digit}` for a \
                     backslash and a digit"
                ));
            }
            [byte, rest @ ..] => {
                literal.push(*byte);
                rest
            }
        };
    }
    pieces.push(Piece::Text(literal));
    pieces.retain(|piece| *piece != Piece::Text(Vec::new()));
    Ok(pieces)
}

/// Splits what follows a `$` into the group's name or number, and the rest.
fn reference(text: &[u8]) -> Result<(&[u8], &[u8]), String> {
    let length_of = |is_part: fn(&u8) -> bool| text.iter().take_while(|byte| is_part(byte)).count();
    let length = match text {
        [b'{', braced @ ..] => {
            let end = memchr::memchr(b'}', braced).ok_or("a `${` has no `}`")?;
            return Ok((&braced[..end], &braced[end + 1..]));
        }
        // No name begins with a digit, so `$1_x` can only mean a group and then text.
        [b'0'..=b'9', ..] => length_of(u8::is_ascii_digit),
        _ => length_of(|byte| byte.is_ascii_alphanumeric() || *byte == b'_'),
    };
    match length {
        0 => Err("a `$` begins a group, as in `$1` or `${name}`; write `$$` for the sign".into()),
        _ => Ok(text.split_at(length)),
    }
}

fn group(name: &str, regex: &Regex) -> Result<usize, String> {
    if !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_digit()) {
        let last = regex.captures_len() - 1;
        return name.parse().ok().filter(|&number| number <= last).ok_or_else(|| {
            let hint = match name.split_at(1) {
                (_, "") => String::new(),
                (first, rest) => {
                    format!("; for a group and then digits, write `${{{first}}}{rest}`")
                }
            };
            let plural = if last == 1 { "" } else { "s" };
            format!("there is no group `${name}`: `regex` has {last} group{plural}{hint}")
        });
    }
    regex.capture_names().position(|known| known == Some(name)).ok_or_else(|| {
        let hint = match regex.capture_names().flatten().find(|known| name.starts_with(known)) {
            Some(known) => {
                format!("for a group and then text, write `${{{known}}}{}`", &name[known.len()..])
            }
            None => "write `$$` for the sign".into(),
        };
        format!("`regex` has no group named `{}`; {hint}", name.escape_debug())
    })
}
