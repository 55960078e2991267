//! A config loads, or is refused with an error position. Every message is safe to show on a
//! terminal.
#![no_main]

use pipewright::config::Source;

fn assert_plain(message: &str) {
    let is_plain = |character: char| character == '\n' || !character.is_control();
    assert!(message.chars().all(is_plain), "{message:?}");
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Source::Embedded.parse(text) {
        Ok(plan) => plan.warnings.iter().for_each(|warning| assert_plain(warning)),
        Err(error) => {
            let message = error.to_string();
            assert!(message.starts_with("error: ") && message.contains("--> "), "{message}");
            assert_plain(&message);
        }
    }
});
