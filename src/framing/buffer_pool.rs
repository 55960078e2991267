//! Buffers that a thread's connections pass among themselves, so that an idle connection holds none
//! and a busy one allocates none.

use std::cell::RefCell;

/// Capacities are powers of two from 256 bytes up, so a small frame never pins a large buffer.
const SMALLEST_LOG: u32 = 8;
/// Up to 2 MiB, which holds a frame of the default `max_frame`.
const CLASSES: usize = 14;
/// A class keeps buffers until they add up to this.
const CLASS_BYTES: usize = 256 << 10;

thread_local! {
    static SPARE: RefCell<[Vec<Vec<u8>>; CLASSES]> = RefCell::default();
}

fn class_of(capacity: usize) -> Option<usize> {
    let class = capacity.checked_ilog2()?.checked_sub(SMALLEST_LOG)? as usize;
    (class < CLASSES).then_some(class)
}

/// An empty buffer with room for `len` bytes.
pub fn take(len: usize) -> Vec<u8> {
    let capacity = len.next_power_of_two().max(1 << SMALLEST_LOG);
    class_of(capacity)
        .and_then(|class| SPARE.with_borrow_mut(|spare| spare[class].pop()))
        .unwrap_or_else(|| Vec::with_capacity(capacity))
}

pub fn give(mut buffer: Vec<u8>) {
    let Some(class) = class_of(buffer.capacity()) else { return };
    buffer.clear();
    SPARE.with_borrow_mut(|spare| {
        if spare[class].len() * buffer.capacity() < CLASS_BYTES {
            spare[class].push(buffer);
        }
    });
}

/// Appends `bytes`, trading `buffer` for a larger one if need be.
pub fn extend(buffer: &mut Vec<u8>, bytes: &[u8]) {
    let len = buffer.len() + bytes.len();
    if len > buffer.capacity() {
        let mut larger = take(len);
        larger.extend_from_slice(buffer);
        give(std::mem::replace(buffer, larger));
    }
    buffer.extend_from_slice(bytes);
}
