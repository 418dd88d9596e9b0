//! The requests and receives of this end, and the responses that it owes.
//!
//! Every counter counts up for ever, and wraps. Completions take no room of their own: they are
//! read off the counters.

#![forbid(unsafe_code)]

use immring_core::provider::{Atomic, Event, Flags, Imm, Local, Remote, Ticket};

use crate::failure::Breach;
use crate::keys::{index, usable};

/// How many READs and atomics may be in flight in each direction.
pub(crate) const READ_DEPTH: u32 = 32;

pub(crate) const NO_BYTES: Local = Local { addr: 0, len: 0, key: 0 };
pub(crate) const NOWHERE: Remote = Remote { addr: 0, key: 0 };

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Write(Option<Imm>),
    Send,
    Read,
    Atomic(Atomic),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) operation: Operation,
    pub(crate) local: Local,
    pub(crate) remote: Remote,
    pub(crate) flags: Flags,
}

impl Request {
    pub(crate) fn has_response(&self) -> bool {
        matches!(self.operation, Operation::Read | Operation::Atomic(_))
    }
}

#[derive(Clone, Copy, Debug)]
enum Receive {
    Posted(Local),
    Filled(Event),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Response {
    Read { sink: Remote, len: u32, source: Remote },
    Atomic { id: u32, earlier: u64 },
}

/// Room for one request and one receive of a [`Connection`](crate::Connection).
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    request: Request,
    receive: Receive,
}

impl Slot {
    /// An unused slot.
    pub const EMPTY: Self = Self {
        request: Request {
            operation: Operation::Send,
            local: NO_BYTES,
            remote: NOWHERE,
            flags: Flags::empty(),
        },
        receive: Receive::Posted(NO_BYTES),
    };
}

#[derive(Debug)]
pub(crate) struct Queues<S> {
    slots: S,
    // Requests, from the newest to the oldest:
    posted: u32,
    finished: u32,
    reported: u32,
    retired: u32,
    /// The READs and atomics among the finished ones.
    pub(crate) answered: u32,
    /// The signalled ones among them.
    signals: u32,
    // Receives, likewise:
    offered: u32,
    filled: u32,
    polled: u32,
    responses: [Response; READ_DEPTH as usize],
    owed: u32,
}

impl<S: AsRef<[Slot]> + AsMut<[Slot]>> Queues<S> {
    pub(crate) fn new(slots: S) -> Self {
        Self {
            slots,
            posted: 0,
            finished: 0,
            reported: 0,
            retired: 0,
            answered: 0,
            signals: 0,
            offered: 0,
            filled: 0,
            polled: 0,
            responses: [Response::Atomic { id: 0, earlier: 0 }; READ_DEPTH as usize],
            owed: 0,
        }
    }

    pub(crate) fn depth(&self) -> u32 {
        usable(self.slots.as_ref().len()) as u32
    }

    pub(crate) fn post(&mut self, request: Request) {
        if let Some(slot) = self.slot_mut(self.posted) {
            slot.request = request;
            step(&mut self.posted);
        }
    }

    /// The request with this number, if it has been posted.
    pub(crate) fn request(&self, number: u32) -> Option<&Request> {
        self.slot(number).filter(|_| number != self.posted).map(|slot| &slot.request)
    }

    /// Finishes the requests before number `sent`, up to one that awaits its response.
    pub(crate) fn finish(&mut self, sent: u32) {
        while self.oldest(sent).is_some_and(|(_, request)| !request.has_response()) {
            self.finish_oldest();
        }
    }

    fn finish_oldest(&mut self) {
        if self.is_signalled(self.finished) {
            step(&mut self.signals);
        }
        step(&mut self.finished);
    }

    fn is_signalled(&self, number: u32) -> bool {
        self.slot(number).is_some_and(|slot| slot.request.flags.contains(Flags::SIGNALLED))
    }

    /// The oldest unfinished request before number `sent`, which the next response is for.
    pub(crate) fn oldest(&self, sent: u32) -> Option<(u32, Request)> {
        let request = self.request(self.finished).filter(|_| self.finished != sent)?;
        Some((self.finished, *request))
    }

    /// The oldest request has had its response.
    pub(crate) fn answer(&mut self, sent: u32) {
        step(&mut self.answered);
        self.finish_oldest();
        self.finish(sent);
    }

    pub(crate) fn retire(&mut self, Ticket(finished): Ticket) -> u32 {
        finished.wrapping_sub(core::mem::replace(&mut self.retired, finished))
    }

    pub(crate) fn post_receive(&mut self, into: Local) {
        if let Some(slot) = self.slot_mut(self.offered) {
            slot.receive = Receive::Posted(into);
            step(&mut self.offered);
        }
    }

    /// The receive that the next message takes.
    pub(crate) fn receive(&self) -> Option<Local> {
        match self.slot(self.filled)?.receive {
            Receive::Posted(into) if self.filled != self.offered => Some(into),
            _ => None,
        }
    }

    pub(crate) fn fill_receive(&mut self, event: Event) {
        if let Some(slot) = self.slot_mut(self.filled) {
            slot.receive = Receive::Filled(event);
            step(&mut self.filled);
        }
    }

    /// Makes and queues a response if there is room, given that `sent` of them have left.
    pub(crate) fn owe(&mut self, sent: u32, make: impl FnOnce() -> Response) -> Result<(), Breach> {
        if self.owed.wrapping_sub(sent) >= READ_DEPTH {
            return Err(Breach::TooManyReads);
        }
        self.responses[(self.owed % READ_DEPTH) as usize] = make();
        step(&mut self.owed);
        Ok(())
    }

    /// The response with this number, if it is owed.
    pub(crate) fn response(&self, number: u32) -> Option<Response> {
        (number != self.owed).then(|| self.responses[(number % READ_DEPTH) as usize])
    }

    /// How many events there have been.
    pub(crate) fn events(&self) -> u32 {
        self.signals.wrapping_add(self.filled)
    }

    pub(crate) fn take_event(&mut self) -> Option<Event> {
        while self.reported != self.finished {
            let is_signalled = self.is_signalled(self.reported);
            step(&mut self.reported);
            if is_signalled {
                return Some(Event::Finished(Ticket(self.reported)));
            }
        }
        match self.slot(self.polled)?.receive {
            Receive::Filled(event) if self.polled != self.filled => {
                step(&mut self.polled);
                Some(event)
            }
            _ => None,
        }
    }

    fn slot(&self, number: u32) -> Option<&Slot> {
        let slots = self.slots.as_ref();
        slots.get(index(number, slots.len()))
    }

    fn slot_mut(&mut self, number: u32) -> Option<&mut Slot> {
        let slots = self.slots.as_mut();
        slots.get_mut(index(number, slots.len()))
    }
}

pub(crate) fn step(counter: &mut u32) {
    *counter = counter.wrapping_add(1);
}
