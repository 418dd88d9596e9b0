//! The fast path of the polled modes, which takes one call so that no other mode carries its code.

use core::ptr::NonNull;

use super::{NO_PLAIN_WRITE, NO_WRITING, Record, seldom};
use crate::error::Error;
use crate::flow::Phase;
use crate::link::engine::{Endpoint, Engine};
use crate::provider::{CompletionQueue, Flags, Padded, QueuePair};
use crate::terms::Mode;
use crate::transfer::Bulk;
use crate::wire::record;

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Engine<Q, C, T> {
    #[inline(always)]
    pub(super) fn send_by_mode(&mut self, message: &[u8]) -> Result<(), Error> {
        match self.end.terms.outgoing {
            Mode::Trailer => self.send_with_trailer(message),
            Mode::Marker => self.send_with_marker(message),
            Mode::Imm | Mode::Send => self.send_general(message),
        }
    }

    #[inline(never)]
    fn send_with_trailer(&mut self, message: &[u8]) -> Result<(), Error> {
        let Some((offset, size)) = self.take_room(Mode::Trailer, message.len()) else {
            return self.send_general(message);
        };
        // SAFETY: the record has room, and a slot is free.
        if !unsafe { self.write_record(Mode::Trailer, message, offset, size) } {
            return self.ring();
        }
        self.end.stats.doorbells += 1;
        Ok(())
    }

    #[inline(never)]
    fn send_with_marker(&mut self, message: &[u8]) -> Result<(), Error> {
        let Some((offset, size)) = self.take_room(Mode::Marker, message.len()) else {
            return self.send_general(message);
        };
        // SAFETY: the record has room, and a slot is free.
        unsafe { self.write_record(Mode::Marker, message, offset, size) };
        let (source, to) = self.end.set_markers(1);
        if self.end.terms.max_inline == 0 {
            self.write(source, 1, to);
        } else {
            let (flags, to) =
                (self.end.take_unfenced_slot(Flags::empty()), self.end.count_write(to));
            // SAFETY: a second slot was free.
            unsafe { self.qp.write(self.end.inline(source, 1), to, None, flags) };
        }
        self.ring_in_place()
    }

    /// Returns whether it has rung, which it may do only for a record with a trailer.
    ///
    /// # Safety
    ///
    /// [`take_room`](Self::take_room) has returned the offset and the size.
    #[inline(always)]
    unsafe fn write_record(&mut self, mode: Mode, message: &[u8], offset: u32, size: u32) -> bool {
        let Self { end, qp, .. } = self;
        let (flags, to) = (end.take_unfenced_slot(Flags::empty()), end.count_write(offset));
        let trailer = (mode == Mode::Trailer).then_some(record::PRESENT);
        let from = Padded { head: record::header(message.len() as u32), body: message, trailer };
        // SAFETY: a slot was free, the record has room, and the link's memory outlives the queue
        // pair's work.
        unsafe {
            if size <= end.terms.max_inline {
                match trailer {
                    Some(_) if qp.write_padded_and_ring(from, to, None, flags) => return true,
                    None if qp.write_padded(from, to, flags) => return false,
                    _ => {}
                }
            }
            end.copy_in(offset, size, message);
            if let Some(trailer) = trailer {
                end.areas.mirror(offset + size - 1).write(trailer);
            }
            qp.write(end.source(offset, size, qp.cache()), to, None, flags);
        }
        false
    }

    /// Counts a message as committed and written, if nothing else is due and it has room and slots.
    /// Returns its record's offset and size.
    #[inline(always)]
    fn take_room(&mut self, mode: Mode, len: usize) -> Option<(u32, u32)> {
        let (offset, size) = (self.end.state.outbox.tail, mode.record_size(len as u32));
        if seldom(!self.end.state.outbox.is_flushed())
            || !self.has_only_records_due(NO_WRITING.union(NO_PLAIN_WRITE))
            || seldom(self.end.is_too_large(len))
            || seldom(offset + size > self.end.state.outbox.limit)
            || seldom(offset + size >= self.end.terms.ring_size)
            || seldom(!self.end.can_announce(mode))
        {
            return None;
        }
        self.end.state.outbox.advance(size);
        self.end.count_message(len as u32);
        Some((offset, size))
    }

    /// The result is one that fits two registers.
    #[inline(never)]
    pub(super) fn receive_polled(&mut self) -> Option<(NonNull<u8>, usize)> {
        // After FIN, returning credits looks for a record too, and may just have found one.
        if seldom(self.end.is(Phase::DISTRUSTED | Phase::FIN_RECEIVED))
            || seldom(self.end.state.inbox.is_holding())
            || seldom(self.end.owes_bytes())
        {
            None
        } else if self.end.terms.incoming == Mode::Trailer {
            self.receive_by(Mode::Trailer)
        } else {
            self.receive_by(Mode::Marker)
        }
    }

    /// Less than a quarter of the ring is taken, so any record is within the window.
    #[inline(always)]
    fn receive_by(&mut self, mode: Mode) -> Option<(NonNull<u8>, usize)> {
        let (Self { end, qp, .. }, has_trailer) = (self, mode == Mode::Trailer);
        // SAFETY: a header at `next` lies within the ring.
        if !(if has_trailer { unsafe { end.is_present(record::HEADER) } } else { end.has_marker() })
        {
            return None;
        }
        qp.acquire_barrier();
        let (offset, len) = (end.state.inbox.next, end.peek_len());
        let size = mode.record_size(len);
        if seldom(end.is_too_large(len as usize)) || seldom(offset + size >= end.terms.ring_size) {
            return None;
        }
        if has_trailer {
            // SAFETY: the record ends within the ring.
            if !unsafe { end.is_present(size) } {
                return None;
            }
            qp.acquire_barrier();
        } else {
            end.pass_marker();
        }
        end.state.inbox.arrived = size;
        end.state.inbox.hand_out_only(size);
        let Record { payload, len } = end.count_record(end.areas.payload(offset), len);
        // SAFETY: it lies in the ring.
        Some((unsafe { NonNull::new_unchecked(payload.cast_mut()) }, len))
    }
}

impl Endpoint {
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    #[inline(never)]
    pub(super) unsafe fn release_by_mode(&mut self, record: Record) {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.terms.incoming != Mode::Trailer || seldom(self.state.inbox.also_held > 0) {
                return self.release_general(record);
            }
            self.state.inbox.release_only();
            self.clear(record);
        }
    }
}
