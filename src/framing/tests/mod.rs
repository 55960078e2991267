//! Tests of all framers together, since they share one contract.

mod edge_cases;
mod limits;
mod properties;
mod senders;
mod vectors;

use std::sync::Arc;

use serde_json::Value;

use super::*;
use crate::engine::Frames;

/// Builds a framer from its entry in a pipeline.
fn try_build(mut entry: Value) -> Result<Arc<dyn Codec>, String> {
    fn build<T: FramerOptions + serde::de::DeserializeOwned>(
        options: Value,
    ) -> Result<Arc<dyn Codec>, String> {
        serde_json::from_value::<T>(options).map_err(|error| error.to_string())?.build()
    }
    let name = entry.as_object_mut().unwrap().remove("type").unwrap();
    match name.as_str().unwrap() {
        "line" => build::<Line>(entry),
        "delimiter" => build::<Delimiter>(entry),
        "fixed_length" => build::<FixedLength>(entry),
        "length_field" => build::<LengthField>(entry),
        "varint" => build::<Varint>(entry),
        "json" => build::<Json>(entry),
        "syslog" => build::<Syslog>(entry),
        "mllp" => build::<Mllp>(entry),
        "modbus" => build::<Modbus>(entry),
        "dns" => build::<Dns>(entry),
        "redis" => build::<Redis>(entry),
        other => panic!("no framer is called {other}"),
    }
}

/// Reads a type and options, such as `line ending = 'crlf', max_frame = 9`.
fn entry(text: &str) -> Value {
    let (name, options) = text.split_once(' ').unwrap_or((text, ""));
    let mut table: Value = toml::from_str(&format!("entry = {{ {options} }}")).unwrap();
    table["entry"]["type"] = name.into();
    table["entry"].take()
}

pub fn framer(text: &str) -> Arc<dyn Codec> {
    try_build(entry(text)).unwrap()
}

fn encode(codec: &dyn Codec, payload: &[u8]) -> Option<Vec<u8>> {
    let mut out = b"before".to_vec();
    let Ok(span) = codec.encode(payload, &mut out) else {
        assert_eq!(out, b"before");
        return None;
    };
    assert!(span.payload().len() <= codec.rules().max_frame);
    assert_eq!(span.wire(), "before".len()..out.len());
    Some(out[span.wire()].to_vec())
}

/// The result of decoding a stream.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    payloads: Vec<Vec<u8>>,
    /// Each with the number of frames before it.
    faults: Vec<(usize, Fault)>,
    /// What the same framer writes when it is inherited.
    inherited: Vec<u8>,
}

impl Outcome {
    /// Returns whether decoding continues.
    fn record(&mut self, codec: &dyn Codec, decoded: Result<Frames<'_>, Fault>) -> bool {
        match decoded {
            Ok(frames) => {
                self.payloads.extend(frames.payloads().map(<[u8]>::to_vec));
                if frames.framing == codec.id() {
                    self.inherited.extend(frames.wire_runs().flatten());
                } else {
                    let encoded = frames.payloads().filter_map(|payload| encode(codec, payload));
                    self.inherited.extend(encoded.flatten());
                }
                true
            }
            Err(fault) => {
                self.faults.push((self.payloads.len(), fault));
                fault.kind.is_skipped(codec.rules())
            }
        }
    }
}

fn decode<'a>(codec: &dyn Codec, reads: impl IntoIterator<Item = &'a [u8]>) -> Outcome {
    let (mut decoder, mut batch, mut outcome) =
        (Decoder::default(), Batch::new(3), Outcome::default());
    for mut read in reads {
        while let Some(decoded) = codec.decode(&mut decoder, &mut read, &mut batch) {
            if !outcome.record(codec, decoded) {
                return outcome;
            }
        }
    }
    if let Some(decoded) = codec.finish(&mut decoder, codec.rules().flush_partial, &mut batch) {
        outcome.record(codec, decoded);
    }
    assert_eq!(decoder.held_bytes(), 0);
    outcome
}

/// Decodes `input` whole, byte by byte, and split in two at every offset (for a long input, only
/// near its ends). All results must agree.
#[track_caller]
fn decode_every_way(codec: &dyn Codec, input: &[u8]) -> Outcome {
    let whole = decode(codec, [input]);
    assert_eq!(decode(codec, input.chunks(1)), whole, "bytewise");
    let is_tried = |at: &usize| input.len() < 2000 || *at < 80 || input.len() - at < 80;
    for at in (1..input.len()).filter(is_tried) {
        assert_eq!(decode(codec, [&input[..at], &input[at..]]), whole, "split at {at}");
    }
    whole
}
