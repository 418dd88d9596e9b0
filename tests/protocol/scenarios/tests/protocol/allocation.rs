//! Once connected, nothing allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use crate::app::{Load, Run};
use crate::rig::Config;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system allocator does the work. Growing a block goes through `alloc` too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub(crate) fn allocations_in(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn the_counter_sees_an_allocation() {
    assert_eq!(allocations_in(|| drop(black_box(Box::new(1)))), 1);
}

/// With no allocation at all, memory cannot grow with the stream either.
#[test]
fn a_stream_of_any_length_allocates_nothing() {
    for config in Config::each() {
        for messages in [10, 10_000] {
            let rig = config.unruly(3).connect();
            let mut run = Run::new(&rig, Load { longest: 300, ..Load::both_ways(messages) });
            assert_eq!(allocations_in(|| run.finish()), 0);
            assert_eq!(rig.b.stats().messages_received, messages.into());
        }
    }
}
