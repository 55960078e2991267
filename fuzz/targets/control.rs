//! A control request is refused with a reason, or parses to a request that survives a JSON round
//! trip.
#![no_main]

use pipewright::daemon::admin::control::parse_request;

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    match parse_request(line) {
        Ok(request) => {
            let written = serde_json::to_vec(&request).unwrap();
            assert_eq!(serde_json::from_slice(&written).ok(), Some(request));
        }
        Err(reason) => assert!(reason.contains("request"), "{reason}"),
    }
});
