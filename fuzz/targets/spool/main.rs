//! A spool's reader finds what is whole in a damaged segment, and survives any that is forged.
//! Random bytes never pass a checksum, so both kinds are built from the input.
#![no_main]

mod damaged;
mod forged;
mod format;
mod reading;

use libfuzzer_sys::arbitrary::{self, Arbitrary};

#[derive(Arbitrary, Debug)]
enum Input {
    Damaged(damaged::Segment),
    Forged(Vec<forged::Segment>),
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Damaged(segment) => segment.check(),
    Input::Forged(segments) => forged::check(&segments),
});
