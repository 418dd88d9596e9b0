//! Queues in plain memory, and a platform that records what it is asked to do.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::RefCell;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::LazyLock;

use immring_core::provider::{Fault, Flags, Local, QueuePair, Remote, Source};
use immring_mlx5::{
    CompletionQueueDescription, Mlx5CompletionQueue, Mlx5QueuePair, Platform, QueuePairDescription,
};

pub(crate) const REMOTE: Remote = Remote { addr: 0x1122_3344_5566_7788, key: 0xa1a2_a3a4 };
pub(crate) const LOCAL: Local =
    Local { addr: 0x0102_0304_0506_0708, len: 0x1234, key: 0xb1b2_b3b4 };

/// Where each part lies in a bench's memory.
pub(crate) const REGISTER: usize = 0;
pub(crate) const ARM_REGISTER: usize = 0x200;
pub(crate) const QP_RECORD: usize = 0x240;
pub(crate) const CQ_RECORD: usize = 0x280;
pub(crate) const RECV_RING: usize = 0x300;
pub(crate) const CQ_RING: usize = 0x400;
pub(crate) const SEND_RING: usize = 0x1000;
const MEMORY: Layout = match Layout::from_size_align(0x2000, 0x1000) {
    Ok(layout) => layout,
    Err(_) => unreachable!(),
};

/// What the platform was asked to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    WriteBarrier,
    ReadBarrier,
    ReleaseBarrier,
    Flush,
    Stop(u32),
}

/// The memory of one queue pair and one completion queue.
pub(crate) struct Memory(NonNull<u8>);

impl Memory {
    pub(crate) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= MEMORY.size());
        // SAFETY: the range is within the allocation, and the slice ends with the statement.
        unsafe { std::slice::from_raw_parts(self.0.add(offset).as_ptr(), len) }.to_vec()
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY.size());
        // SAFETY: the range is within the allocation, which no reference covers.
        unsafe { ptr::copy(bytes.as_ptr(), self.0.add(offset).as_ptr(), bytes.len()) };
    }

    fn address(&self, offset: usize) -> u64 {
        (self.0.as_ptr().expose_provenance() + offset) as u64
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.0.as_ptr(), MEMORY) };
    }
}

type Observer = Box<dyn FnMut(Step, &Memory)>;

/// The platform of every queue here. It keeps the memory alive, and writes registers in the
/// provided way.
#[derive(Clone)]
pub(crate) struct Bench {
    pub(crate) memory: Rc<Memory>,
    observer: Rc<RefCell<Observer>>,
}

impl Bench {
    pub(crate) fn new() -> Self {
        // SAFETY: the layout is not empty.
        let memory = Memory(NonNull::new(unsafe { alloc_zeroed(MEMORY) }).unwrap());
        Self { memory: Rc::new(memory), observer: Rc::new(RefCell::new(Box::new(|_, _| {}))) }
    }

    /// From now on, collects what `look` makes of each step.
    pub(crate) fn observe<T: 'static>(
        &self,
        look: impl Fn(Step, &Memory) -> T + 'static,
    ) -> Rc<RefCell<Vec<T>>> {
        let seen = Rc::new(RefCell::new(Vec::new()));
        let log = seen.clone();
        *self.observer.borrow_mut() =
            Box::new(move |step, memory| log.borrow_mut().push(look(step, memory)));
        seen
    }

    /// A fresh queue pair of 64 blocks, for four requests of the largest size.
    pub(crate) fn qp_description(&self) -> QueuePairDescription {
        QueuePairDescription {
            send_ring: self.memory.address(SEND_RING),
            recv_ring: self.memory.address(RECV_RING),
            record: self.memory.address(QP_RECORD),
            register: self.memory.address(REGISTER),
            number: 0xab_cdef,
            send_blocks: 64,
            send_depth: 4,
            max_inline: 972,
            recv_entries: 4,
            recv_entry_bytes: 16,
            blueflame_bytes: 256,
            capabilities: 7,
            ..Default::default()
        }
    }

    /// A fresh completion queue of four 64-byte entries.
    pub(crate) fn cq_description(&self) -> CompletionQueueDescription {
        CompletionQueueDescription {
            ring: self.memory.address(CQ_RING),
            record: self.memory.address(CQ_RECORD),
            register: self.memory.address(ARM_REGISTER),
            number: 0x12_3456,
            entries: 4,
            entry_bytes: 64,
            ..Default::default()
        }
    }

    pub(crate) fn qp(&self, change: impl FnOnce(&mut QueuePairDescription)) -> Mlx5QueuePair<Self> {
        let mut description = self.qp_description();
        change(&mut description);
        // SAFETY: the platform keeps the memory alive, and no device exists.
        unsafe { Mlx5QueuePair::attach(&description, self.clone()) }.unwrap()
    }

    /// A queue pair whose send counters stand at `counter`.
    pub(crate) fn qp_at(&self, counter: u16) -> Mlx5QueuePair<Self> {
        self.qp(|qp| (qp.send_posted, qp.send_retired) = (counter.into(), counter.into()))
    }

    pub(crate) fn cq(
        &self,
        change: impl FnOnce(&mut CompletionQueueDescription),
    ) -> Mlx5CompletionQueue<Self> {
        let mut description = self.cq_description();
        change(&mut description);
        for entry in 1..=description.entries {
            self.memory.write(CQ_RING + (entry * description.entry_bytes) as usize - 1, &[0xf0]);
        }
        // SAFETY: as above.
        unsafe { Mlx5CompletionQueue::attach(&description, self.clone()) }.unwrap()
    }

    /// `len` bytes of the send ring from the block that `counter` names, across the ring's end.
    pub(crate) fn entry(&self, counter: u16, len: usize) -> Vec<u8> {
        let ring = self.memory.read(SEND_RING, 64 * 64);
        ring.repeat(2)[usize::from(counter % 64) * 64..][..len].to_vec()
    }

    fn step(&self, step: Step) {
        self.observer.borrow_mut()(step, &self.memory);
    }
}

// SAFETY: the test plays the device on the same thread, so there is nothing to order.
unsafe impl Platform for Bench {
    fn write_barrier(&self) {
        self.step(Step::WriteBarrier);
    }

    fn read_barrier(&self) {
        self.step(Step::ReadBarrier);
    }

    fn release_barrier(&self) {
        self.step(Step::ReleaseBarrier);
    }

    fn flush_writes(&self) {
        self.step(Step::Flush);
    }

    fn stop(&mut self, queue_pair: u32) -> Result<(), Fault> {
        self.step(Step::Stop(queue_pair));
        Ok(())
    }
}

/// Posts an inline WRITE of `len` bytes, and returns the blocks that it should take.
pub(crate) fn write_inline(qp: &mut impl QueuePair, len: usize) -> u16 {
    // SAFETY: no device executes it.
    unsafe { qp.write(Source::Inline(payload(len)), REMOTE, None, Flags::empty()) };
    (36 + len).div_ceil(64) as u16
}

/// Bytes that are never zero, and differ from their neighbours.
pub(crate) fn payload(len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (1..=251).cycle().take(1024).collect());
    &BYTES[..len]
}

pub(crate) fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect()
}
