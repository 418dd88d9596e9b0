//! A link's transfers, from their start to their report.

#![forbid(unsafe_code)]

use core::num::NonZeroU32;

use heapless::Vec;

use super::job::{Job, Stage};
use super::window::{Window, clamp};
use crate::stats::Stats;

const MAX_UNPOSTED: usize = 16;
const MAX_CANCELLED: usize = 16;
/// A window of this many fragments leaves half of a default send queue to messages.
const FRAGMENTS_PER_WINDOW: u64 = 64;

/// The transfers of one link. They finish in the order started.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Transfers {
    pub(crate) window: Window,
    pub(crate) unposted: Vec<Job, MAX_UNPOSTED>,
    /// Started, and neither finished nor cancelled.
    pub(crate) active: usize,
    /// Finished, and not reported.
    finished: usize,
    /// For each cancelled one, how many reports come before its own.
    cancelled: Vec<usize, MAX_CANCELLED>,
}

/// How the oldest transfer has ended, on a link that has not failed first.
pub(crate) enum Outcome {
    Finished,
    Cancelled,
}

impl Default for Transfers {
    /// With the [default window](Self::DEFAULT_WINDOW), in fragments of 64 KiB.
    fn default() -> Self {
        Self::with_window(Self::DEFAULT_WINDOW)
    }
}

impl Transfers {
    /// 4 MiB.
    pub const DEFAULT_WINDOW: u64 = 4 << 20;

    /// Posts requests while fewer than `bytes` are unfinished, and always at least one.
    ///
    /// That much moves without a further call, and a message or a probe may find that much ahead
    /// of it. The send queue is a limit too: pages that do not adjoin take a request each, and
    /// long ranges are cut into fragments of a 64th of the window, from 64 KiB to 1 MiB.
    pub const fn with_window(bytes: u64) -> Self {
        let size = clamp(bytes, 1, u64::MAX);
        let fragment = clamp(size / FRAGMENTS_PER_WINDOW, 64 << 10, 1 << 20);
        // A small window still has several requests under way.
        Self::new(Window::new(size, clamp(size / 4, 1, fragment), u32::MAX))
    }

    /// Cuts transfers into requests of at most `bytes`, which the device must be able to carry.
    /// The window is 64 of them.
    pub const fn with_fragment(bytes: NonZeroU32) -> Self {
        let fragment = clamp(bytes.get() as u64, 1, 1 << 31);
        Self::new(Window::new(fragment * FRAGMENTS_PER_WINDOW, fragment, bytes.get()))
    }

    const fn new(window: Window) -> Self {
        Self { window, unposted: Vec::new(), active: 0, finished: 0, cancelled: Vec::new() }
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.active == 0
    }

    /// Whether the oldest transfer has an outcome to take.
    #[inline]
    pub(crate) fn has_outcome(&self) -> bool {
        self.finished > 0 || self.is_oldest_cancelled()
    }

    #[inline]
    fn is_oldest_cancelled(&self) -> bool {
        self.cancelled.first() == Some(&0)
    }

    /// The ring offset from which records must wait.
    #[inline]
    pub(crate) fn first_held_note(&self) -> Option<u32> {
        self.unposted.iter().find_map(|job| job.note)
    }

    /// Returns whether a checkpoint was among the requests.
    #[inline]
    pub(crate) fn retire(&mut self, requests: u32, stats: &mut Stats) -> bool {
        let mut any = false;
        self.window.retire(requests, |checkpoint| {
            any = true;
            stats.bytes_transferred += u64::from(checkpoint.bytes);
            if checkpoint.ends_transfer {
                stats.transfers += 1;
                self.active -= 1;
                self.finished += 1;
            }
        });
        any
    }

    /// Returns whether the `nth` unreported transfer could be cancelled. `withdraw` takes a note out
    /// of the ring, and says where each later one then starts.
    pub(crate) fn cancel<F: Fn(u32) -> u32>(
        &mut self,
        nth: usize,
        withdraw: impl FnOnce(u32) -> F,
    ) -> bool {
        let Err(cancelled_before) = self.cancelled.binary_search(&nth) else { return false };
        let posted = self.finished + self.active - self.unposted.len();
        let Some(index) = nth.checked_sub(cancelled_before + posted) else { return false };
        let is_free = |job: &Job| job.stage == Stage::Waiting;
        let cancelled = self.unposted.get(index).is_some_and(is_free)
            && self.cancelled.insert(cancelled_before, nth).is_ok();
        if cancelled {
            if let Some(moved) = self.unposted.remove(index).note.map(withdraw) {
                self.unposted
                    .iter_mut()
                    .skip(index)
                    .for_each(|job| job.note = job.note.map(&moved));
            }
            self.active -= 1;
        }
        cancelled
    }

    /// Takes the oldest outcome if it is a success, and none is cancelled.
    #[inline(always)]
    pub(crate) fn take_plainly_finished(&mut self) -> bool {
        let any = self.finished > 0 && self.cancelled.is_empty();
        if any {
            self.finished -= 1;
        }
        any
    }

    pub(crate) fn take_outcome(&mut self) -> Option<Outcome> {
        let outcome = if self.is_oldest_cancelled() {
            self.cancelled.remove(0);
            Outcome::Cancelled
        } else {
            self.finished = self.finished.checked_sub(1)?;
            Outcome::Finished
        };
        self.count_report();
        Some(outcome)
    }

    /// Gives up on the oldest active transfer. The device has stopped, so none will finish.
    pub(crate) fn abandon_oldest(&mut self) {
        self.unposted.clear();
        self.window.abandon();
        self.active -= 1;
        self.count_report();
    }

    #[inline]
    fn count_report(&mut self) {
        self.cancelled.iter_mut().for_each(|reports| *reports -= 1);
    }
}
