//! Names that a config gives to things.

const MAX_NAME: usize = 128;

/// Names end up in logs, metrics and tables.
pub fn check_name(name: &str) -> Result<(), String> {
    match (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control) {
        true => Ok(()),
        false => Err(format!("a name has 1 to {MAX_NAME} bytes, and no control characters")),
    }
}
