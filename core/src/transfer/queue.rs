//! Cutting transfers into fragments, and telling when each is finished.

use core::num::NonZeroU32;

use heapless::Vec;

use super::{Operation, Transfer};
use crate::provider::{Local, Remote};

const MAX_UNPOSTED: usize = 16;
/// Every fourth fragment is signalled, and so is the last. With the limit on such checkpoints,
/// this bounds the bytes that a message or a liveness probe can find ahead of it.
const FRAGMENTS_PER_CHECKPOINT: u32 = 4;
const MAX_CHECKPOINTS: usize = 16;

/// The transfers of one link. They finish in the order started.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Transfers {
    fragment: u32,
    unposted: Vec<Job, MAX_UNPOSTED>,
    checkpoints: Vec<Checkpoint, MAX_CHECKPOINTS>,
    /// Started, and not finished.
    active: usize,
    /// Finished, and not reported.
    finished: usize,
}

/// What is left to post of one transfer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Job {
    operation: Operation,
    local_addr: u64,
    local_key: u32,
    remote: Remote,
    /// `None` once only the confirming READ is left.
    remaining: Option<u64>,
    until_checkpoint: u32,
    needs_confirming: bool,
    /// The ring offset of the message that waits for this transfer.
    note: Option<u32>,
}

/// A signalled request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Checkpoint {
    /// Unfinished requests up to and including this one.
    position: u32,
    ends_transfer: bool,
}

/// One request to post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Fragment {
        operation: Operation,
        local: Local,
        remote: Remote,
        signalled: bool,
        last: bool,
    },
    /// A signalled READ, as for a probe. On iWARP nothing else shows that a WRITE was accepted.
    Confirm,
}

impl Default for Transfers {
    /// With fragments of 64 KiB.
    fn default() -> Self {
        Self::with_fragment(const { NonZeroU32::new(64 << 10).unwrap() })
    }
}

impl Transfers {
    /// Cuts transfers into requests of at most `bytes`, which the device must be able to carry.
    pub const fn with_fragment(bytes: NonZeroU32) -> Self {
        Self {
            fragment: bytes.get(),
            unposted: Vec::new(),
            checkpoints: Vec::new(),
            active: 0,
            finished: 0,
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.unposted.is_full()
    }

    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.active == 0
    }

    #[inline]
    pub(crate) fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.finished > 0
    }

    /// Returns whether there was room.
    pub(crate) fn push(
        &mut self,
        transfer: &Transfer,
        remote: Remote,
        note: Option<u32>,
        acknowledged: bool,
    ) -> bool {
        let job = Job {
            operation: transfer.operation,
            local_addr: transfer.local_addr,
            local_key: transfer.local_key,
            remote,
            remaining: Some(transfer.len),
            until_checkpoint: FRAGMENTS_PER_CHECKPOINT,
            needs_confirming: transfer.operation == Operation::Write && !acknowledged,
            note,
        };
        let pushed = self.unposted.push(job).is_ok();
        self.active += usize::from(pushed);
        pushed
    }

    /// The ring offset from which records must wait.
    #[inline]
    pub(crate) fn first_held_note(&self) -> Option<u32> {
        self.unposted.iter().find_map(|job| job.note)
    }

    /// The request to post as the `position`-th unfinished one.
    pub(crate) fn next_step(&mut self, position: u32) -> Option<Step> {
        let job = self.unposted.first_mut().filter(|_| !self.checkpoints.is_full())?;
        let step = job.advance(self.fragment);
        let (signalled, ends_transfer) = match step {
            Step::Fragment { signalled, last, .. } => (signalled, last),
            Step::Confirm => (true, true),
        };
        if signalled {
            // There is room: see above.
            _ = self.checkpoints.push(Checkpoint { position, ends_transfer });
        }
        if ends_transfer {
            self.unposted.remove(0);
        }
        Some(step)
    }

    /// Returns whether a checkpoint was among the requests.
    pub(crate) fn retire(&mut self, requests: u32) -> bool {
        let before = self.checkpoints.len();
        self.checkpoints.retain_mut(|checkpoint| {
            checkpoint.position = checkpoint.position.saturating_sub(requests);
            if checkpoint.position == 0 && checkpoint.ends_transfer {
                self.active -= 1;
                self.finished += 1;
            }
            checkpoint.position > 0
        });
        self.checkpoints.len() < before
    }

    pub(crate) fn take_finished(&mut self) -> bool {
        let any = self.has_finished();
        self.finished -= usize::from(any);
        any
    }

    /// Gives up on the oldest active transfer. The device has stopped, so none will finish.
    pub(crate) fn abandon_oldest(&mut self) {
        self.unposted.clear();
        self.checkpoints.clear();
        self.active -= 1;
    }
}

impl Job {
    fn advance(&mut self, fragment: u32) -> Step {
        let Some(remaining) = self.remaining else { return Step::Confirm };
        let whole = matches!(self.operation, Operation::Atomic(_));
        let len = if whole { remaining } else { remaining.min(fragment.into()) };
        let local = Local { addr: self.local_addr, len: len as u32, key: self.local_key };
        let remote = self.remote;
        self.local_addr = self.local_addr.wrapping_add(len);
        self.remote = remote.offset(len);
        self.remaining = Some(remaining - len).filter(|&left| left > 0);
        self.until_checkpoint -= 1;
        let last = self.remaining.is_none() && !self.needs_confirming;
        let signalled = last || self.until_checkpoint == 0;
        if signalled {
            self.until_checkpoint = FRAGMENTS_PER_CHECKPOINT;
        }
        Step::Fragment { operation: self.operation, local, remote, signalled, last }
    }
}
