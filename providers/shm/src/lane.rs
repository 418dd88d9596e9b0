//! A queue of frames in shared memory, from one end to the other.
//!
//! A frame is a header on a cache line of its own, and a payload that starts on the next and never
//! wraps. Positions count bytes for ever, modulo 2^32. Each end works from private copies of both,
//! and takes up the other's only in `refresh`. So the peer cannot prolong a loop over a lane.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use immring_core::provider::{Local, Status};
use immring_core::racy;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::GARBLED;
use crate::segment::Line;

const UNIT: u32 = 64;
/// Short enough for the two ends' copies to overlap, and for a revoke not to wait long.
const LONGEST_PAYLOAD: u32 = 16 << 10;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: u32,
    pub(crate) payload: u32,
    /// With `key` and `len`: all of the consumer's memory that the request has yet to touch.
    pub(crate) addr: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
    /// What an atomic adds or stores.
    pub(crate) operand: u64,
    pub(crate) expected: u64,
}

impl Header {
    pub(crate) const WRITE: u32 = 1;
    pub(crate) const SEND: u32 = 2;
    pub(crate) const READ: u32 = 3;
    pub(crate) const FETCH_ADD: u32 = 4;
    pub(crate) const COMPARE_SWAP: u32 = 5;
    pub(crate) const ANSWER: u32 = 6;

    pub(crate) fn span(&self) -> Local {
        Local { addr: self.addr, len: self.len, key: self.key }
    }

    fn frame_bytes(&self) -> u32 {
        UNIT + self.payload.next_multiple_of(UNIT)
    }
}

#[repr(C)]
pub(crate) struct Cursors {
    tail: Line<AtomicU32>,
    /// Passes a frame only once that has been carried out, and so acknowledges it.
    head: Line<AtomicU32>,
}

impl Cursors {
    #[inline(always)]
    pub(crate) fn differ(&self) -> bool {
        self.tail.0.load(Relaxed) != self.head.0.load(Relaxed)
    }
}

/// One end's view of a lane. The tail is never more than the size ahead of the head.
#[derive(Debug)]
pub(crate) struct Lane {
    cursors: NonNull<Cursors>,
    bytes: NonNull<u8>,
    size: u32,
    head: u32,
    tail: u32,
}

// SAFETY: the memory is only ever accessed atomically, from whichever thread.
unsafe impl Send for Lane {}

impl Lane {
    /// # Safety
    ///
    /// Both are parts of a segment. `size` is a power of two, and at least eight units.
    pub(crate) unsafe fn new(cursors: NonNull<Cursors>, bytes: NonNull<u8>, size: u32) -> Self {
        Self { cursors, bytes, size, head: 0, tail: 0 }
    }

    fn cursors(&self) -> &Cursors {
        // SAFETY: the segment is mapped, and they have only atomic fields.
        unsafe { self.cursors.as_ref() }
    }

    fn at(&self, position: u32) -> *mut u8 {
        self.bytes.as_ptr().wrapping_add((position & (self.size - 1)) as usize)
    }

    fn used(&self) -> u32 {
        self.tail.wrapping_sub(self.head)
    }

    /// The longest payload of a frame at `position`.
    fn capacity(&self, position: u32) -> u32 {
        let before_end = self.size - (position.wrapping_add(UNIT) & (self.size - 1));
        before_end.min(self.size / 4).min(LONGEST_PAYLOAD)
    }

    /// Whether a frame that ends at `position` has yet to be carried out.
    fn is_pending(&self, position: u32) -> bool {
        self.tail.wrapping_sub(position) < self.used()
    }
}

/// Takes up a cursor that stood at `from`, and may have moved on by up to `most`.
fn advance(cursor: &Line<AtomicU32>, from: u32, most: u32) -> Result<u32, Status> {
    let to = cursor.0.load(Acquire);
    if to.wrapping_sub(from) <= most && to.is_multiple_of(UNIT) { Ok(to) } else { Err(GARBLED) }
}

#[derive(Debug)]
pub(crate) struct Producer(pub(crate) Lane);

impl Producer {
    pub(crate) fn refresh(&mut self) -> Result<(), Status> {
        let lane = &mut self.0;
        lane.head = advance(&lane.cursors().head, lane.head, lane.used())?;
        Ok(())
    }

    /// Where the newest frame ends.
    pub(crate) fn position(&self) -> u32 {
        self.0.tail
    }

    pub(crate) fn is_pending(&self, position: u32) -> bool {
        self.0.is_pending(position)
    }

    /// Appends a frame with the first bytes of the `header.payload` that are on offer, and returns
    /// how many, or `None` if there is no room. `fill` is given a place for them and their number.
    /// Up to a unit always goes in one piece.
    pub(crate) fn push(
        &mut self,
        mut header: Header,
        fill: impl FnOnce(*mut u8, u32) -> Result<(), Status>,
    ) -> Result<Option<u32>, Status> {
        let lane = &mut self.0;
        header.payload = header.payload.min(lane.capacity(lane.tail));
        if header.frame_bytes() > lane.size - lane.used() {
            return Ok(None);
        }
        fill(lane.at(lane.tail.wrapping_add(UNIT)), header.payload)?;
        // SAFETY: a position is a multiple of the unit, which holds a header.
        unsafe { racy::copy(header.as_bytes().as_ptr(), lane.at(lane.tail), size_of::<Header>()) };
        lane.tail = lane.tail.wrapping_add(header.frame_bytes());
        lane.cursors().tail.0.store(lane.tail, Release);
        Ok(Some(header.payload))
    }
}

#[derive(Debug)]
pub(crate) struct Consumer(pub(crate) Lane);

impl Consumer {
    pub(crate) fn refresh(&mut self) -> Result<(), Status> {
        let lane = &mut self.0;
        lane.tail = advance(&lane.cursors().tail, lane.tail, lane.size - lane.used())?;
        Ok(())
    }

    /// Where the oldest frame starts.
    pub(crate) fn position(&self) -> u32 {
        self.0.head
    }

    pub(crate) fn is_pending(&self, position: u32) -> bool {
        self.0.is_pending(position)
    }

    /// A copy of the oldest frame's header, and its payload, which lies within the lane.
    pub(crate) fn peek(&self) -> Result<Option<(Header, *const u8)>, Status> {
        let lane = &self.0;
        if lane.used() == 0 {
            return Ok(None);
        }
        let mut header = Header::new_zeroed();
        let copy = header.as_mut_bytes();
        // SAFETY: a position is a multiple of the unit, which holds a header.
        unsafe { racy::copy(lane.at(lane.head), copy.as_mut_ptr(), copy.len()) };
        if header.payload > lane.capacity(lane.head) || header.frame_bytes() > lane.used() {
            return Err(GARBLED);
        }
        Ok(Some((header, lane.at(lane.head.wrapping_add(UNIT)))))
    }

    /// `header` is what [`peek`](Self::peek) has just returned.
    pub(crate) fn pop(&mut self, header: &Header) {
        let lane = &mut self.0;
        lane.head = lane.head.wrapping_add(header.frame_bytes());
        lane.cursors().head.0.store(lane.head, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_cross_the_wrap_of_positions() {
        const START: u32 = 0u32.wrapping_sub(5 * UNIT);
        let cursors = Cursors { tail: Line(START.into()), head: Line(START.into()) };
        let mut bytes = [0u8; 512];
        let bytes = NonNull::from(&mut bytes).cast();
        // SAFETY: both outlive the lanes.
        let lane = || unsafe { Lane::new((&cursors).into(), bytes, 512) };
        let lane = || Lane { head: START, tail: START, ..lane() };
        let (mut producer, mut consumer) = (Producer(lane()), Consumer(lane()));
        for (offered, fitted) in [(200, 128), (200, 64), (1, 1), (0, 0), (65, 65)] {
            let header = Header { payload: offered, ..Header::default() };
            assert_eq!(producer.push(header, |_, _| Ok(())), Ok(Some(fitted)));
            let end = producer.position();
            consumer.refresh().unwrap();
            assert!(producer.is_pending(end) && consumer.is_pending(end));
            let (header, _) = consumer.peek().unwrap().unwrap();
            assert_eq!(header.payload, fitted);
            consumer.pop(&header);
            producer.refresh().unwrap();
            assert!(!producer.is_pending(end) && !consumer.is_pending(end));
        }
    }
}
