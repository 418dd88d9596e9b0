//! Telling a dead peer from a quiet one.
//!
//! It counts timer ticks that this end was there to take, and not elapsed time. A tick that is taken
//! late counts twice, so that infrequent calls keep the pace, but never more: a pause of this process
//! must not look like the peer's death.

#![forbid(unsafe_code)]

use std::time::Duration;

use crate::transport::PeerState;

const TICKS_PER_TIMEOUT: u32 = 8;
const PROBE_AT: u32 = 2;
/// The last sign of life came up to one tick before counting began.
const DEAD_AT: u32 = TICKS_PER_TIMEOUT - 1;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Liveness {
    signs: u64,
    quiet_ticks: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Alive,
    Probe,
    Dead,
}

impl Liveness {
    pub(super) fn tick_period(timeout: Duration) -> Duration {
        timeout / TICKS_PER_TIMEOUT
    }

    /// `signs` is the link's count of signs of life, just after a poll.
    pub(super) fn tick(&mut self, signs: u64, peer: PeerState) -> Verdict {
        let is_quiet = signs == self.signs && peer != PeerState::Alive;
        self.quiet_ticks = if is_quiet { self.quiet_ticks.saturating_add(1) } else { 0 };
        self.signs = signs;
        match self.quiet_ticks {
            _ if peer == PeerState::Dead => Verdict::Dead,
            DEAD_AT.. => Verdict::Dead,
            PROBE_AT.. => Verdict::Probe,
            _ => Verdict::Alive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{Alive, Dead, Probe};
    use super::*;

    #[test]
    fn silence_is_probed_and_then_fatal_within_the_timeout() {
        let mut liveness = Liveness::default();
        let verdicts =
            [1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2].map(|signs| liveness.tick(signs, PeerState::Unknown));
        assert_eq!(
            verdicts,
            [Alive, Alive, Probe, Alive, Alive, Probe, Probe, Probe, Probe, Probe, Dead]
        );
    }
}
