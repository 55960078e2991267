//! A peer's words, made safe for a log or a terminal.

/// Keeps at most `most` bytes, with a space in place of each character that is not plainly visible.
pub fn printable(words: &[u8], most: usize) -> String {
    String::from_utf8_lossy(&words[..words.len().min(most)])
        .replace(|it: char| !(it.is_alphanumeric() || it.is_ascii_graphic()), " ")
}
