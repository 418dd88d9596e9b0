//! Receive rings, private and shared.

use crate::Violation;
use crate::dma::Span;
use crate::keys::Keyed;
use crate::wqe::{UNIT, require};

/// Ends a scatter list that does not fill its WQE.
const END_OF_LIST: u32 = 0x100;

/// Where a ring of receive WQEs is.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveRing {
    /// The first WQE.
    pub start: *mut u8,
    /// WQEs in the ring: a power of two, or zero.
    pub entries: u32,
    /// Bytes from one WQE to the next: a multiple of 16.
    pub stride: u32,
}

/// The NIC's state for one shared receive queue.
#[derive(Debug)]
pub struct Srq(pub(crate) ReceiveQueue);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Plain,
    /// Each WQE starts with a signature segment.
    Signed,
    /// Each WQE starts with the index of the next.
    Linked,
}

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    ring: Span,
    stride: usize,
    entries: u32,
    record: Span,
    format: Format,
    pd: u32,
    taken: u16,
    next: u16,
}

/// A receive WQE that a message has claimed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receive {
    pub(crate) counter: u16,
    pub(crate) pd: u32,
    list: Span,
}

impl ReceiveQueue {
    /// # Safety
    /// The ring and the record's first word outlive the queue.
    pub(crate) unsafe fn new(ring: ReceiveRing, record: *mut u32, format: Format, pd: u32) -> Self {
        let ReceiveRing { start, entries, stride } = ring;
        let stride = stride as usize;
        // SAFETY: the caller vouches for both.
        let (ring, record) =
            unsafe { (Span::new(start, entries as usize * stride), Span::new(record.cast(), 4)) };
        Self { ring, stride, entries, record, format, pd, taken: 0, next: 0 }
    }

    /// The number of receives that wait for a message. An overrun discards them.
    pub(crate) fn posted(&mut self) -> Result<u16, Violation> {
        let record = self.record.record(0) as u16;
        let posted = record.wrapping_sub(self.taken);
        if u32::from(posted) > self.entries {
            self.taken = record;
            return Err(Violation::ReceiveQueueOverrun);
        }
        Ok(posted)
    }

    pub(crate) fn take(&mut self) -> Result<Option<Receive>, Violation> {
        if self.posted()? == 0 {
            return Ok(None);
        }
        let counter = if self.format == Format::Linked { self.next } else { self.taken };
        let slot = (u32::from(counter) % self.entries) as usize;
        let wqe = self.ring.part(slot * self.stride, self.stride);
        self.taken = self.taken.wrapping_add(1);
        self.next = u16::from_be_bytes(wqe.read(2));
        let header = if self.format == Format::Plain { 0 } else { UNIT };
        Ok(Some(Receive { counter, pd: self.pd, list: wqe.part(header, self.stride - header) }))
    }
}

impl Receive {
    pub(crate) fn segments(self) -> impl Iterator<Item = Result<Keyed, Violation>> {
        (0..self.list.len() / UNIT)
            .map(move |unit| Keyed::from_data_segment(self.list.part(unit * UNIT, UNIT)))
            .take_while(|range| range.key != END_OF_LIST)
            .map(|range| require(range.len > 0, Violation::EmptySegment).map(|()| range))
    }
}
