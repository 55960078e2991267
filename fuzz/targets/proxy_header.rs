//! A PROXY header parses the same wherever its input is split, and consumes no byte of the payload.
#![no_main]

use pipewright::handlers::proxy_protocol::Header;

/// The fixed part of a v2 header, and the most that its length can say.
const LONGEST: usize = 16 + u16::MAX as usize;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = Header::parse(input);
    let mut verdicts = (0..=input.len()).map(|split| (split, Header::parse(&input[..split])));
    let Some((split, first)) = verdicts.find(|(_, verdict)| *verdict != Header::Unfinished) else {
        return assert!(input.len() < LONGEST);
    };
    assert_eq!(first, whole, "split at {split}");
    if let Header::Complete { length, .. } = first {
        assert_eq!(length, split);
    }
});
