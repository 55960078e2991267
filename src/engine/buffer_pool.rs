//! Each thread's cache of empty buffers, under one limit. Connections take a buffer only while they
//! need it, so an idle connection holds none and a busy one allocates none.
//!
//! - [`take`] and [`give`] keep one free list for each type, such as `Vec<u8>` or `Vec<Span>`. A
//!   buffer comes with whatever capacity its last user left.
//! - [`take_sized`], [`give_sized`] and [`extend_sized`] keep byte buffers by capacity, for data
//!   that may be held for long, so that a few bytes never pin a large buffer.

use std::any::{Any, TypeId};
use std::cell::RefCell;

/// The most that one thread caches. Past it, the largest free list loses buffers first. Each list
/// also has a share, so that closing many clients at once frees their memory instead of caching it.
const LIMIT: usize = 12 << 20;
/// A larger buffer is freed, because caching it would evict many others.
const LARGEST: usize = 4 << 20;

/// Size classes are powers of two, from 256 bytes.
const SMALLEST_CLASS_LOG: u32 = 8;
/// The last class is 2 MiB, which holds a frame of the default `max_frame`.
const CLASSES: usize = 14;
/// A class takes no more buffers once it holds this much.
const CLASS_SHARE: usize = 256 << 10;

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

/// A value that is worth caching for the heap memory that it owns.
pub trait Reusable: Default + 'static {
    /// The most of the pool, in bytes, that values of this type may take.
    const SHARE: usize = 8 << 20;

    /// Empties the value, and keeps its memory.
    fn reset(&mut self);

    /// The bytes of heap memory that it owns.
    fn footprint(&self) -> usize;
}

impl<T: 'static> Reusable for Vec<T> {
    #[inline]
    fn reset(&mut self) {
        self.clear();
    }

    #[inline]
    fn footprint(&self) -> usize {
        self.capacity() * size_of::<T>()
    }
}

/// Returns the value of this type that was given back last, or a new one. Either is empty.
#[inline]
pub fn take<T: Reusable>() -> T {
    with_pool(Pool::take).unwrap_or_default()
}

/// Empties `value`, and caches it for [`take`] if the limit allows.
#[inline]
pub fn give<T: Reusable>(mut value: T) {
    value.reset();
    if (1..=LARGEST).contains(&value.footprint()) {
        with_pool(|pool| pool.give(value));
    }
}

/// Returns an empty buffer with room for `len` bytes, rounded up to a size class.
pub fn take_sized(len: usize) -> Vec<u8> {
    let capacity = len.next_power_of_two().max(1 << SMALLEST_CLASS_LOG);
    class_of(capacity)
        .and_then(|class| with_pool(|pool| pool.sized[class].pop(&mut pool.bytes)))
        .unwrap_or_else(|| Vec::with_capacity(capacity))
}

/// Empties `buffer`, and caches it for [`take_sized`] if the limit allows.
#[inline]
pub fn give_sized(mut buffer: Vec<u8>) {
    let Some(class) = class_of(buffer.capacity()) else { return };
    buffer.clear();
    with_pool(|pool| {
        if pool.sized[class].bytes < CLASS_SHARE {
            pool.sized[class].push(buffer, &mut pool.bytes);
            pool.enforce_limit();
        }
        Some(())
    });
}

/// Appends `bytes`. If they do not fit, `buffer` is first exchanged for one of a larger class.
pub fn extend_sized(buffer: &mut Vec<u8>, bytes: &[u8]) {
    let len = buffer.len() + bytes.len();
    if len > buffer.capacity() {
        let mut larger = take_sized(len);
        larger.extend_from_slice(buffer);
        give_sized(std::mem::replace(buffer, larger));
    }
    buffer.extend_from_slice(bytes);
}

#[inline]
fn class_of(capacity: usize) -> Option<usize> {
    let class = capacity.checked_ilog2()?.checked_sub(SMALLEST_CLASS_LOG)? as usize;
    (class < CLASSES).then_some(class)
}

/// Does nothing while the thread exits, or when called from the `Drop` of an evicted value.
#[inline]
fn with_pool<R>(job: impl FnOnce(&mut Pool) -> Option<R>) -> Option<R> {
    POOL.try_with(|pool| job(&mut *pool.try_borrow_mut().ok()?)).ok()?
}

#[derive(Default)]
struct Pool {
    /// Each is a `FreeList<T>`, beside the id of its `T`. There are only a few.
    typed: Vec<(TypeId, Box<dyn Evict>)>,
    sized: [FreeList<Vec<u8>>; CLASSES],
    /// The sum over all lists.
    bytes: usize,
}

impl Pool {
    #[inline]
    fn take<T: Reusable>(&mut self) -> Option<T> {
        list_of::<T>(&mut self.typed)?.pop(&mut self.bytes)
    }

    #[inline]
    fn give<T: Reusable>(&mut self, value: T) -> Option<()> {
        let list = list_of::<T>(&mut self.typed)?;
        if list.bytes + value.footprint() <= T::SHARE {
            list.push(value, &mut self.bytes);
            self.enforce_limit();
        }
        Some(())
    }

    #[inline]
    fn enforce_limit(&mut self) {
        if self.bytes > LIMIT {
            self.evict();
        }
    }

    /// Evicts from the largest list, so that a past burst of one kind cannot keep the others out.
    #[cold]
    fn evict(&mut self) {
        while self.bytes > LIMIT {
            let typed = self.typed.iter_mut().map(|(_, list)| list.as_mut());
            let sized = self.sized.iter_mut().map(|list| list as &mut dyn Evict);
            let Some(largest) = typed.chain(sized).max_by_key(|list| list.bytes()) else { return };
            largest.evict_one(&mut self.bytes);
        }
    }
}

/// Finds the free list of a type, or adds it.
#[inline]
fn list_of<T: Reusable>(lists: &mut Vec<(TypeId, Box<dyn Evict>)>) -> Option<&mut FreeList<T>> {
    let index = lists.iter().position(|(id, _)| *id == TypeId::of::<T>()).unwrap_or_else(|| {
        lists.push((TypeId::of::<T>(), Box::<FreeList<T>>::default()));
        lists.len() - 1
    });
    (lists[index].1.as_mut() as &mut dyn Any).downcast_mut()
}

/// A stack, so that the next user gets the buffer most likely to be in the CPU's cache.
#[derive(Default)]
struct FreeList<T> {
    values: Vec<T>,
    bytes: usize,
}

impl<T: Reusable> FreeList<T> {
    #[inline]
    fn push(&mut self, value: T, total: &mut usize) {
        let cost = size_of::<T>() + value.footprint();
        self.bytes += cost;
        *total += cost;
        self.values.push(value);
    }

    #[inline]
    fn pop(&mut self, total: &mut usize) -> Option<T> {
        let value = self.values.pop()?;
        let cost = size_of::<T>() + value.footprint();
        self.bytes -= cost;
        *total -= cost;
        Some(value)
    }
}

/// What eviction needs of a free list of any type.
trait Evict: Any {
    fn bytes(&self) -> usize;
    fn evict_one(&mut self, total: &mut usize);
}

impl<T: Reusable> Evict for FreeList<T> {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn evict_one(&mut self, total: &mut usize) {
        self.pop(total);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Span;

    const SEGMENT: usize = 256 << 10;

    fn cached() -> usize {
        POOL.with_borrow(|pool| pool.bytes)
    }

    #[test]
    fn a_buffer_comes_back_empty_and_only_for_its_type() {
        give(vec![7u8; 100]);
        assert_eq!(take::<Vec<Span>>().capacity(), 0);
        let buffer = take::<Vec<u8>>();
        assert_eq!((buffer.len(), buffer.capacity(), cached()), (0, 100, 0));
    }

    #[test]
    fn all_kinds_share_one_limit() {
        for _ in 0..100 {
            give(Vec::<u8>::with_capacity(SEGMENT));
            give(Vec::<Span>::with_capacity(SEGMENT / size_of::<Span>()));
            give_sized(Vec::with_capacity(SEGMENT));
            assert!(cached() <= LIMIT);
        }
        assert!(cached() > LIMIT - 2 * SEGMENT);
    }

    #[test]
    fn a_full_pool_makes_room_for_another_kind() {
        (0..100).for_each(|_| give(Vec::<u8>::with_capacity(SEGMENT)));
        (0..100).for_each(|_| give(Vec::<u32>::with_capacity(SEGMENT / 4)));
        give(Vec::<Span>::with_capacity(SEGMENT / 8));
        assert_eq!(take::<Vec<Span>>().capacity(), SEGMENT / 8);
    }

    #[test]
    fn one_kind_takes_only_its_share() {
        (0..100).for_each(|_| give_sized(Vec::with_capacity(SEGMENT)));
        assert!(cached() < 2 * CLASS_SHARE);
        (0..100).for_each(|_| give(Vec::<u8>::with_capacity(SEGMENT)));
        assert!(cached() < Vec::<u8>::SHARE + 2 * CLASS_SHARE);
    }

    #[test]
    fn a_huge_buffer_is_freed() {
        give(Vec::<u8>::with_capacity(LARGEST + 1));
        give_sized(Vec::with_capacity(LARGEST));
        assert_eq!(cached(), 0);
    }

    #[test]
    fn a_small_request_never_gets_a_large_buffer() {
        give_sized(Vec::with_capacity(SEGMENT));
        assert_eq!(take_sized(10).capacity(), 256);
    }
}
