//! The order in which a payload's bytes appear.

use core::ops::Range;
use core::sync::atomic::{Ordering, fence};

use immring_core::racy;

use crate::dice::Dice;

/// A longer payload is scattered in pieces of several bytes.
const MAX_PIECES: u32 = 128;
/// Primes above `MAX_PIECES`: stepping by one visits every piece once.
const STRIDES: [u32; 8] = [131, 149, 167, 191, 211, 233, 251, 257];

/// One payload and its destination.
pub(crate) struct Payload {
    pub(crate) from: *const u8,
    pub(crate) to: *mut u8,
    pub(crate) len: u32,
    /// Store in ascending order, each byte once.
    pub(crate) ascending: bool,
}

impl Payload {
    /// # Safety
    ///
    /// `from` is readable and `to` writable for `len` bytes.
    pub(crate) unsafe fn place_all(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.place(0..self.len) }
    }

    /// # Safety
    ///
    /// As for `place_all`, and `range` lies within `len`.
    unsafe fn place(&self, range: Range<u32>) {
        let (start, len) = (range.start as usize, range.len());
        // SAFETY: the caller's promise. Single bytes that are not the same do not overlap.
        unsafe {
            let (from, to) = (self.from.add(start), self.to.add(start));
            if self.ascending || self.len == 1 || from.addr().abs_diff(to.addr()) < len {
                for at in (0..len).filter(|_| from != to) {
                    // Another thread may be polling for a marker or a trailer.
                    fence(Ordering::Release);
                    racy::copy(from.add(at), to.add(at), 1);
                }
            } else {
                racy::copy(from, to, len);
            }
        }
    }
}

/// How far a payload that takes several steps has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    /// Bytes if ascending, and otherwise pieces.
    placed: u32,
    first: u32,
    stride: u32,
}

impl Placement {
    /// Stores some more, and returns whether the device is done with the payload.
    ///
    /// # Safety
    ///
    /// As for [`Payload::place_all`], with the same `len` and `ascending` at each call.
    pub(crate) unsafe fn advance(&mut self, payload: &Payload, dice: &mut Dice) -> bool {
        if payload.len == 0 {
            return true;
        }
        if payload.ascending {
            let end = self.placed.saturating_add(1 + dice.below(payload.len)).min(payload.len);
            // SAFETY: the caller's promise, and `end` is within `len`.
            unsafe { payload.place(self.placed..end) };
            self.placed = end;
            return end == payload.len;
        }

        let piece_len = payload.len.div_ceil(MAX_PIECES);
        let pieces = payload.len.div_ceil(piece_len);
        if self.placed == 0 {
            self.first = dice.below(pieces);
            self.stride = STRIDES[dice.below(STRIDES.len() as u32) as usize];
        }
        // Like an overlapping vector copy or a retransmission, go over some old ground.
        let resume = if dice.flip() { self.placed } else { dice.below(self.placed) };
        self.placed = (self.placed + 1 + dice.below(pieces)).min(pieces);
        for nth in resume..self.placed {
            let start = (self.first + nth * self.stride) % pieces * piece_len;
            // SAFETY: the caller's promise, and the piece is cut off at `len`.
            unsafe { payload.place(start..start.saturating_add(piece_len).min(payload.len)) };
        }
        self.placed == pieces && dice.below(4) != 0
    }
}
