//! The bytes that transfers have posted and not finished.

#![forbid(unsafe_code)]

use core::hash::{Hash, Hasher};

use heapless::Deque;

/// Enough for each slot of a default send queue to end a transfer.
const MAX_CHECKPOINTS: usize = 128;
/// A checkpoint is a sign of life, so even a slow path must pass one well within a peer timeout.
const MAX_CHECKPOINT_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    size: u64,
    /// What transfers are cut into.
    pub(crate) fragment: u32,
    /// The longest request that the device is known to carry.
    device_limit: u32,
    /// After this many bytes comes a checkpoint. It is within `size`, so a full window has one.
    checkpoint_bytes: u32,
    unfinished_bytes: u64,
    bytes_since_checkpoint: u32,
    /// The link's unfinished requests up to and including the newest checkpoint.
    until_newest: u32,
    checkpoints: Checkpoints,
}

/// A signalled request, and all since the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Checkpoint {
    pub(super) bytes: u32,
    /// Those that are unfinished, messages included. A send queue has at most 2^15.
    requests: u16,
    pub(super) ends_transfer: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Checkpoints(Deque<Checkpoint, MAX_CHECKPOINTS>);

impl Eq for Checkpoints {}

impl Hash for Checkpoints {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|checkpoint| checkpoint.hash(state));
    }
}

impl Window {
    /// `fragment` is from 1 to 2^31, and at most `size`.
    pub(super) const fn new(size: u64, fragment: u64, device_limit: u32) -> Self {
        Self {
            size,
            fragment: fragment as u32,
            device_limit,
            checkpoint_bytes: clamp(clamp(size / 16, fragment, size), 1, MAX_CHECKPOINT_BYTES)
                as u32,
            unfinished_bytes: 0,
            bytes_since_checkpoint: 0,
            until_newest: 0,
            checkpoints: Checkpoints(Deque::new()),
        }
    }

    #[inline(always)]
    pub(crate) fn has_room_for_checkpoint(&self) -> bool {
        !self.checkpoints.0.is_full()
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.unfinished_bytes < self.size
    }

    #[inline(always)]
    pub(crate) fn admits_request(&self) -> bool {
        self.is_open() && self.has_room_for_checkpoint()
    }

    /// This many bytes neither close the window, which is open, nor need a checkpoint or cutting.
    #[inline(always)]
    pub(crate) fn uneventful_bytes(&self) -> u32 {
        let until_checkpoint = self.checkpoint_bytes - self.bytes_since_checkpoint;
        let until_event = (self.size - self.unfinished_bytes).min(until_checkpoint.into()) as u32;
        (until_event - 1).min(self.device_limit)
    }

    /// Counts bytes as posted, and returns whether they call for a checkpoint.
    #[inline(always)]
    pub(crate) fn post(&mut self, bytes: u32) -> bool {
        self.unfinished_bytes += u64::from(bytes);
        self.bytes_since_checkpoint += bytes;
        self.bytes_since_checkpoint >= self.checkpoint_bytes
    }

    /// Makes a checkpoint of the link's `position`-th unfinished request. There is room for one.
    #[inline(always)]
    pub(crate) fn add_checkpoint(&mut self, position: u32, ends_transfer: bool) {
        let bytes = core::mem::take(&mut self.bytes_since_checkpoint);
        let requests = (position - self.until_newest) as u16;
        self.until_newest = position;
        _ = self.checkpoints.0.push_back(Checkpoint { bytes, requests, ends_transfer });
    }

    /// Counts the link's oldest requests as finished, and reports each checkpoint among them.
    #[inline(always)]
    pub(super) fn retire(&mut self, mut requests: u32, mut passed: impl FnMut(Checkpoint)) {
        self.until_newest = self.until_newest.saturating_sub(requests);
        while requests > 0
            && let Some(oldest) = self.checkpoints.0.front_mut()
        {
            let Some(beyond) = requests.checked_sub(oldest.requests.into()) else {
                return oldest.requests -= requests as u16;
            };
            requests = beyond;
            self.unfinished_bytes -= u64::from(oldest.bytes);
            passed(*oldest);
            self.checkpoints.0.pop_front();
        }
    }

    /// Forgets what is under way, on a device that has stopped.
    pub(super) fn abandon(&mut self) {
        self.checkpoints.0.clear();
    }
}

pub(super) const fn clamp(value: u64, least: u64, most: u64) -> u64 {
    let value = if value < least { least } else { value };
    if value > most { most } else { value }
}
