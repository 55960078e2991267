//! How fast each framer decodes and encodes, with no sockets involved:
//! `cargo bench --bench framers`.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use pipewright::framing::{
    Batch, Codec, Decoder, Delimiter, FixedLength, FramerOptions, Json, LengthField, Line, Mllp,
    Syslog, Varint,
};
use serde::de::DeserializeOwned;

/// The daemon's largest read.
const READ: usize = 256 << 10;
const ROUNDS: usize = 9;
const BYTES_A_ROUND: usize = 64 << 20;

fn build<T: FramerOptions + DeserializeOwned>(options: &str) -> Arc<dyn Codec> {
    toml::from_str::<T>(options).unwrap().build().unwrap()
}

/// `line` comes first, as the baseline.
fn framers(len: usize) -> [(&'static str, Arc<dyn Codec>); 10] {
    [
        ("line", build::<Line>("")),
        ("delimiter, 1 byte", build::<Delimiter>("delimiters = '|'")),
        ("delimiter, 5 bytes", build::<Delimiter>("delimiters = '<END>'")),
        ("fixed_length", build::<FixedLength>(&format!("length = {len}"))),
        ("length_field", build::<LengthField>("")),
        ("varint", build::<Varint>("")),
        ("json", build::<Json>("")),
        ("syslog, octet_count", build::<Syslog>("")),
        ("syslog, line", build::<Syslog>("output = 'line'")),
        ("mllp", build::<Mllp>("")),
    ]
}

/// A JSON object of short fields, which every framer can encode.
fn payload(len: usize) -> Vec<u8> {
    let fields = br#""level":"info","status":200,"path":"/index.html","#;
    let mut payload = b"{".to_vec();
    while payload.len() + fields.len() + br#""":0}"#.len() <= len {
        payload.extend(fields);
    }
    payload.push(b'"');
    payload.resize(len - br#"":0}"#.len(), b'x');
    payload.extend(br#"":0}"#);
    payload
}

/// Payload bytes per CPU-second. `work` returns how many bytes it handled.
fn rate(mut work: impl FnMut() -> usize) -> f64 {
    let cpu_time = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let (started, mut bytes) = (cpu_time(), 0);
    while bytes < BYTES_A_ROUND {
        bytes += work();
    }
    bytes as f64 / (cpu_time() - started).as_secs_f64()
}

/// The rates of decoding and of encoding.
fn measure(codec: &dyn Codec, payload: &[u8]) -> [f64; 2] {
    let count = (2 * READ).div_ceil(payload.len());
    let mut wire = Vec::new();
    let encoding = rate(|| {
        wire.clear();
        for _ in 0..count {
            black_box(codec.encode(black_box(payload), &mut wire).unwrap());
        }
        count * payload.len()
    });
    let mut decoder = Decoder::default();
    let decoding = rate(|| {
        let mut frames = 0;
        for mut read in wire.chunks(READ) {
            let mut batch = Batch::new(1024);
            while let Some(decoded) = codec.decode(&mut decoder, &mut read, &mut batch) {
                frames += black_box(decoded.unwrap()).len();
            }
        }
        assert_eq!(frames, count);
        count * payload.len()
    });
    [decoding, encoding]
}

fn median(mut rates: Vec<f64>) -> f64 {
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2]
}

fn main() {
    for len in [100, 1 << 20] {
        let (payload, framers) = (payload(len), framers(len));
        // Each round measures every framer, so that a drift in machine speed affects all equally.
        let round = |_| framers.each_ref().map(|(_, codec)| measure(&**codec, &payload));
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect();

        let title = format!("{len}-byte frames");
        println!(
            "\n{title:<22}{:>12}{:>8}{:>14}{:>8}",
            "decode GB/s", "x line", "encode GB/s", "x line"
        );
        for (index, (name, _)) in framers.iter().enumerate() {
            print!("{name:<22}");
            for (job, width) in [12, 14].into_iter().enumerate() {
                let of = |framer: usize| median(rounds.iter().map(|r| r[framer][job]).collect());
                print!("{:>width$.1}{:>8.2}", of(index) / 1e9, of(index) / of(0));
            }
            println!();
        }
    }
}
