//! Send-queue slots, and selective signalling.

use core::hint::cold_path;

use crate::provider::Flags;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SendQueue {
    pub(crate) free: u32,
    /// Unfinished requests up to and including the probe, or zero without one.
    pub(crate) until_probe: u32,
    /// How many requests from now, at the latest, one is signalled.
    pub(crate) until_signal: u32,
    /// The control buffer to fill next. There is one for each slot, so it is never in use.
    pub(crate) next_control: u32,
}

impl SendQueue {
    pub(crate) fn new(depth: u32, signal_interval: u32) -> Self {
        Self { free: depth, until_signal: signal_interval, ..Self::default() }
    }

    /// Takes a free slot, and returns the flags for its request.
    #[inline(always)]
    pub(crate) fn take(&mut self, flags: Flags, signal_interval: &u32) -> Flags {
        self.free -= 1;
        self.until_signal -= 1;
        if self.until_signal == 0 || flags.contains(Flags::SIGNALLED) {
            cold_path();
            self.until_signal = *signal_interval;
            flags | Flags::SIGNALLED
        } else {
            flags
        }
    }

    /// Takes `count` free slots, which are fewer than `until_signal`.
    #[inline(always)]
    pub(crate) fn take_unsignalled(&mut self, count: u32) {
        self.free -= count;
        self.until_signal -= count;
    }

    /// Frees slots, and returns whether the probe had one of them.
    pub(crate) fn retire(&mut self, finished: u32) -> bool {
        let probing = self.until_probe > 0;
        self.free += finished;
        self.until_probe = self.until_probe.saturating_sub(finished);
        probing && self.until_probe == 0
    }
}
