//! What NICs say to each other. This is the model's own protocol, not InfiniBand's.
//!
//! The wire is ordered and lossless. Where hardware would drop a packet and
//! leave the sender to time out, the responder says [`Answer::Dropped`].

use crate::Path;
use crate::keys::Keyed;
use crate::wqe::Opcode;

/// The most payload that one packet carries.
pub(crate) const MAX_PAYLOAD: usize = 32 << 10;

/// A packet's header: plain data, with no pointers.
#[derive(Clone, Copy, Debug)]
pub struct Packet(pub(crate) Body);

impl Packet {
    /// The queue pair that it is for.
    pub fn destination(&self) -> u32 {
        match self.0 {
            Body::Request(request) => request.to,
            Body::Response(response) => response.to,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Body {
    Request(Request),
    Response(Response),
}

/// The requester's note to itself, which the response repeats.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    /// Changes when the requester starts over, which voids what is in flight.
    pub(crate) attempt: u32,
    pub(crate) index: u16,
    pub(crate) next_index: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// A piece of the message with this sequence number.
    Message(u32),
    /// A call for the data of a READ that has been accepted.
    Fetch,
    /// A piece of a datagram with this Q_Key.
    Datagram(u32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) to: u32,
    pub(crate) from: u32,
    pub(crate) tag: Tag,
    pub(crate) path: Path,
    pub(crate) first_psn: u32,
    pub(crate) part: Part,
    pub(crate) offset: u32,
    pub(crate) opcode: Opcode,
    pub(crate) solicited: bool,
    pub(crate) immediate: [u8; 4],
    pub(crate) remote: Keyed,
    pub(crate) operands: [u64; 2],
}

impl Request {
    pub(crate) fn answer(&self, answer: Answer) -> Response {
        Response { to: self.from, tag: self.tag, answer }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Response {
    pub(crate) to: u32,
    pub(crate) tag: Tag,
    pub(crate) answer: Answer,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Answer {
    Done,
    /// An atomic is done, and this was the value before it.
    Original(u64),
    /// The payload is the next piece of a READ.
    Data,
    /// No receive is posted. Carries the responder's `min_rnr_timer`.
    NotReady(u8),
    /// Carries the syndrome for the requester's completion.
    Refused(u8),
    Dropped,
}
