//! Once connected, messages allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use immring::{Channel, Interest};

use crate::rig::Rig;
use crate::support::{alone, both, done};

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system allocator does the work. Growing a block goes through `alloc` too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub(crate) fn heap_bytes() -> usize {
    HEAP_BYTES.load(Relaxed)
}

fn allocations_in(work: impl FnOnce()) -> u64 {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn the_counter_sees_an_allocation() {
    assert_eq!(allocations_in(|| drop(black_box(Box::new(1)))), 1);
}

everywhere!(blocking_calls_allocate_nothing, calls_that_would_block_allocate_nothing);

/// Nothing is left for a call to set up, where no other test has done so.
#[test]
fn the_first_channel_of_a_process_allocates_nothing() {
    if alone() {
        blocking_calls_allocate_nothing(&Rig::sim());
    }
}

fn blocking_calls_allocate_nothing(rig: &Rig) {
    const ROUNDS: usize = 50;
    let (a, b) = rig.pair(&rig.sleepy());
    let send = move || {
        for _ in 0..ROUNDS {
            a.send(&[1; 700]).unwrap();
            a.reserve(30).unwrap().commit();
            a.flush().unwrap();
        }
        a.close().unwrap();
    };
    let receive = move || {
        let mut total = 0;
        while let Some(message) = b.recv().unwrap() {
            total += message.copy_to(0, &mut [0; 1024]);
        }
        assert_eq!(total, ROUNDS * 730);
        b.close().unwrap();
    };
    assert_eq!(both(|| allocations_in(send), || allocations_in(receive)), (0, 0));
}

fn calls_that_would_block_allocate_nothing(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small());
    let round = |a: &Channel, b: &Channel| {
        assert!(done(b.try_recv()).is_none());
        assert!(b.arm(Interest::READABLE).unwrap().is_empty());
        let sent = (0..).take_while(|_| done(a.try_send(&[1; 1000])).is_some()).count();
        (0..sent).for_each(|_| drop(b.recv().unwrap()));
    };
    assert_eq!(allocations_in(|| (0..50).for_each(|_| round(&a, &b))), 0);
    assert!(b.stats().messages_received >= 4);
}
