//! One connection's state, and the calls that drive it.

#![forbid(unsafe_code)]

use core::mem;

use immring_core::Role;
use immring_core::provider::{Completion, Event};

use crate::failure::Failure;
use crate::io::Io;
use crate::opening::{Opening, Terms};
use crate::queues::{Queues, Slot};
use crate::receive::Inbound;
use crate::transmit::Cursor;
use crate::wire::MAX_SEGMENT;

/// The choices of one end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Options {
    /// The number that completions carry.
    pub id: u32,
    /// Whether to ask for CRCs. They are used in both directions if either end asks, and need
    /// [`Stream::staging`](crate::Stream::staging).
    pub crc: bool,
    /// The longest segment to send, with its header. It is held to the range from 128 to 64,768,
    /// which is the default.
    pub max_segment: u16,
    /// Private data for MPA's request or reply. See [`Connection::peer_private_data`].
    pub private_data: Option<[u8; 8]>,
}

impl Default for Options {
    fn default() -> Self {
        Self { id: 0, crc: false, max_segment: MAX_SEGMENT, private_data: None }
    }
}

/// One end of an iWARP connection, from the first byte of its stream on.
///
/// Requests can be posted at once. They leave when MPA's request and reply have crossed, and at the
/// accepting end only after the peer's first frame.
#[derive(Debug)]
pub struct Connection<S> {
    pub(crate) id: u32,
    pub(crate) role: Role,
    pub(crate) max_segment: u16,
    pub(crate) opening: Opening,
    pub(crate) terms: Option<Terms>,
    pub(crate) queues: Queues<S>,
    pub(crate) inbound: Inbound,
    pub(crate) sent: Cursor,
    /// Whether frames may be sent yet.
    pub(crate) may_speak: bool,
    pub(crate) can_write: bool,
    pub(crate) failure: Option<Failure>,
    is_failure_unreported: bool,
    is_stopped: bool,
    /// Whether the completions being polled came from a read that emptied the stream.
    pub(crate) is_caught_up: bool,
}

impl<S: AsRef<[Slot]> + AsMut<[Slot]>> Connection<S> {
    /// The largest power of two of `slots` is the depth of both queues.
    pub fn new(role: Role, slots: S, options: Options) -> Self {
        Self {
            id: options.id,
            role,
            max_segment: options.max_segment.clamp(128, MAX_SEGMENT),
            opening: Opening::new(role, options.crc, options.private_data),
            terms: None,
            queues: Queues::new(slots),
            inbound: Inbound::NEW,
            sent: Cursor::default(),
            may_speak: false,
            can_write: true,
            failure: None,
            is_failure_unreported: false,
            is_stopped: false,
            is_caught_up: false,
        }
    }

    /// Does a bounded amount of what a NIC does by itself: places what has arrived, answers it, and
    /// sends what waits. Returns whether the stream was left empty.
    ///
    /// Polling calls this. Anyone else may too, to keep the peer served in between.
    pub fn serve(&mut self, mut io: Io<'_>) -> bool {
        let is_empty = self.receive(&mut io);
        self.transmit(&mut io);
        is_empty
    }

    /// Sends an empty WRITE, unless other bytes are waiting. The peer's TCP acknowledges it, even
    /// while nothing there reads, and its application sees nothing.
    pub fn heartbeat(&mut self, mut io: Io<'_>) {
        self.sent.owes_heartbeat |= self.may_speak && !self.has_output();
        self.transmit(&mut io);
    }

    /// Ends all reading and writing, and shuts the stream down. Nothing more completes.
    pub fn stop(&mut self, mut io: Io<'_>) {
        self.is_stopped = true;
        self.shut_down(&mut io);
    }

    /// Whether MPA's request and reply have been agreed on.
    pub fn is_open(&self) -> bool {
        self.terms.is_some()
    }

    /// The first 8 bytes of the peer's private data, if it has sent that many.
    pub fn peer_private_data(&self) -> Option<[u8; 8]> {
        self.terms?.private_data
    }

    /// Whether it has failed or been stopped, and so reads no more.
    pub fn has_ended(&self) -> bool {
        self.failure.is_some() || self.is_stopped
    }

    /// Why it has failed. The last completion says the same in fewer words.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// A wrapping count of the completions that there have been, polled or not. A change is what
    /// wakes an armed queue.
    pub fn completions(&self) -> u32 {
        self.queues.events().wrapping_add(self.failure.is_some().into())
    }

    /// A failure comes after all that was delivered before it.
    pub(crate) fn take_completion(&mut self) -> Option<Completion> {
        let event = self.queues.take_event().or_else(|| {
            let failure = self.failure.filter(|_| mem::take(&mut self.is_failure_unreported))?;
            Some(Event::Failed(failure.status()))
        })?;
        Some(Completion { queue: self.id, event })
    }

    pub(crate) fn terms(&self) -> Terms {
        self.terms.unwrap_or_default()
    }

    pub(crate) fn fail(&mut self, failure: Failure) {
        self.failure = Some(failure);
        self.is_failure_unreported = true;
    }
}
