//! Inputs with the frames that Netty 4.1.48 decodes from them.

use serde::Deserialize;

use super::*;

#[derive(Deserialize)]
struct Vector {
    name: String,
    handler: Value,
    input: String,
    frames: Vec<String>,
    error: Option<String>,
}

#[test]
fn frames_and_errors_match_netty() {
    let lines = include_str!("../../../tests/data/netty-frames.jsonl").lines();
    let vectors: Vec<Vector> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(vectors.len(), 120);
    for Vector { name, handler, input, frames, error } in vectors {
        println!("{name}");
        let codec = try_build(handler).unwrap();
        let outcome = decode_every_way(&*codec, &hex::decode(input).unwrap());
        assert_eq!(outcome.payloads.iter().map(hex::encode).collect::<Vec<_>>(), frames);
        let closed_by = outcome.faults.iter().find_map(|(_, fault)| match fault.kind {
            FaultKind::Oversize if !codec.rules().skip_oversize => Some("oversize"),
            FaultKind::Corrupt(_) => Some("corrupt"),
            _ => None,
        });
        assert_eq!(closed_by, error.as_deref());
    }
}
