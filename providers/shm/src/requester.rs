//! This end's requests that could not be done on the spot, and all that were posted behind them.

use core::mem;

use immring_core::provider::{Access, Atomic, Flags, Imm, Local, Remote, Status};

use crate::GARBLED;
use crate::keys::{self, Keys};
use crate::lane::{Consumer, Header, Producer};
use crate::outlet::Outlet;
use crate::segment::{Notice, Segment};

/// Storage for one unfinished request.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    operation: Operation,
    flags: Flags,
    /// What is left of both spans.
    local: Local,
    remote: Remote,
    /// Once it is issued: where the request lane ended then.
    end: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Write(Option<Imm>),
    Send,
    /// What a SEND becomes once it is announced as a long one.
    LongSend,
    Read,
    Atomic(Atomic),
}

impl Request {
    /// Storage that is not in use.
    pub const EMPTY: Self = Self::new(Operation::Send, NOTHING, NOWHERE, Flags::empty());

    pub(crate) const fn new(
        operation: Operation,
        local: Local,
        remote: Remote,
        flags: Flags,
    ) -> Self {
        Self { operation, flags, local, remote, end: 0 }
    }

    fn header(&self, kind: u32, payload: u32) -> Header {
        let Remote { addr, key } = self.remote;
        Header { kind, payload, addr, key, len: self.local.len, ..Header::default() }
    }

    fn skip(&mut self, len: u32) {
        self.local = keys::skip(self.local, len);
        self.remote = self.remote.offset(len.into());
    }

    fn awaits_answer(&self) -> bool {
        matches!(self.operation, Operation::Read | Operation::Atomic(_)) && self.local.len > 0
    }
}

pub(crate) const NOTHING: Local = Local { addr: 0, len: 0, key: 0 };
pub(crate) const NOWHERE: Remote = Remote { addr: 0, key: 0 };

/// Finished requests that have not been reported.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Finished {
    pub(crate) requests: u32,
    pub(crate) signalled: u32,
}

/// The send queue. From its oldest request on, the first `issued` of `len` are with the peer.
#[derive(Debug)]
pub(crate) struct Requester<S> {
    storage: S,
    oldest: usize,
    issued: usize,
    len: usize,
    pub(crate) outlet: Option<Outlet>,
    pub(crate) finished: Finished,
    pub(crate) lanes: Lanes,
}

#[derive(Debug)]
pub(crate) struct Lanes {
    pub(crate) requests: Producer,
    pub(crate) answers: Consumer,
    /// How many READs and atomics are with the peer.
    pub(crate) unanswered: u32,
    /// Where the newest frame with a payload ends.
    writes_end: u32,
    /// The same, leaving out WRITEs to the window.
    private_end: u32,
}

impl<S: AsMut<[Request]>> Requester<S> {
    pub(crate) fn new(storage: S, own: &Segment) -> Self {
        let lanes = Lanes {
            // Nothing is issued before `connect`.
            requests: Producer(own.requests()),
            answers: Consumer(own.answers()),
            unanswered: 0,
            writes_end: 0,
            private_end: 0,
        };
        let finished = Finished::default();
        Self { storage, oldest: 0, issued: 0, len: 0, outlet: None, finished, lanes }
    }

    pub(crate) fn connect(&mut self, peer: &Segment) {
        self.lanes.requests = Producer(peer.requests());
    }

    pub(crate) fn depth(&mut self) -> usize {
        self.storage.as_mut().len()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.len == 0
    }

    /// The queue has room.
    pub(crate) fn push(&mut self, request: Request) {
        if let Some(slot) = nth(self.storage.as_mut(), self.oldest + self.len) {
            *slot = request;
            self.len += 1;
        }
    }

    /// Places the answers that have come, and finishes what the peer has carried out.
    pub(crate) fn collect(&mut self, keys: &impl Keys) -> Result<(), Status> {
        // In this order, all that precedes an answered request is seen to be carried out.
        self.lanes.answers.refresh()?;
        self.lanes.requests.refresh()?;
        self.retire();
        while let Some((header, payload)) = self.lanes.answers.peek()? {
            let request = nth(self.storage.as_mut(), self.oldest)
                .filter(|request| self.issued > 0 && request.awaits_answer())
                .filter(|request| {
                    header.kind == Header::ANSWER && header.payload <= request.local.len
                })
                .ok_or(GARBLED)?;
            let into = (request.local, Access::LOCAL_WRITE);
            // SAFETY: the payload is in the lane, and no longer than the span.
            unsafe { keys::place(keys, payload, into, header.payload) }?;
            request.skip(header.payload);
            self.lanes.unanswered -= u32::from(!request.awaits_answer());
            self.lanes.answers.pop(&header);
            self.retire();
        }
        Ok(())
    }

    /// Issues requests in order, until one has to wait.
    pub(crate) fn issue(&mut self, keys: &impl Keys) -> Result<(), Status> {
        while self.issued < self.len
            && let Some(outlet) = &mut self.outlet
            && let Some(request) = nth(self.storage.as_mut(), self.oldest + self.issued)
        {
            match self.lanes.issue(request, outlet, keys) {
                Ok(true) => request.end = self.lanes.requests.position(),
                // A bad request fails in its turn, so that those before it finish.
                Err(status) if self.issued == 0 => return Err(status),
                Ok(false) | Err(_) => break,
            }
            self.issued += 1;
            self.retire();
        }
        Ok(())
    }

    fn retire(&mut self) {
        while self.issued > 0
            && let Some(&mut request) = nth(self.storage.as_mut(), self.oldest)
            && !request.awaits_answer()
            && (matches!(request.operation, Operation::Read | Operation::Atomic(_))
                || !self.lanes.requests.is_pending(request.end))
        {
            self.oldest = if self.oldest + 1 == self.depth() { 0 } else { self.oldest + 1 };
            self.issued -= 1;
            self.len -= 1;
            self.finished.requests += 1;
            self.finished.signalled += u32::from(request.flags.contains(Flags::SIGNALLED));
        }
    }
}

/// `index` is less than twice the length.
fn nth(storage: &mut [Request], index: usize) -> Option<&mut Request> {
    storage.get_mut(index.checked_sub(storage.len()).unwrap_or(index))
}

/// Each method returns whether the request is now all with the peer. If not, it is tried again.
impl Lanes {
    fn issue(
        &mut self,
        request: &mut Request,
        outlet: &mut Outlet,
        keys: &impl Keys,
    ) -> Result<bool, Status> {
        if request.flags.contains(Flags::FENCE) && self.unanswered > 0 {
            return Ok(false);
        }
        match request.operation {
            Operation::Write(Some(_)) | Operation::Send if !outlet.has_receive() => {
                Err(Status::ReceiverNotReady)
            }
            Operation::Write(imm) => {
                let issued = self.write(request, outlet, keys)?;
                if issued && let Some(imm) = imm {
                    outlet.announce(Notice::IMMEDIATE, imm.value(), self.pending_writes());
                }
                Ok(issued)
            }
            Operation::Send if outlet.is_short(request.local.len) => {
                // SAFETY: it is short.
                unsafe { outlet.send(keys, request.local, self.pending_writes()) }.map(|()| true)
            }
            Operation::Send | Operation::LongSend => {
                if mem::replace(&mut request.operation, Operation::LongSend) == Operation::Send {
                    outlet.announce(Notice::LONG_SEND, request.local.len, None);
                }
                self.stream(Header::SEND, request, keys, true)
            }
            Operation::Read if request.local.len == 0 => Ok(true),
            Operation::Read => self.ask(request.header(Header::READ, 0)),
            Operation::Atomic(Atomic::FetchAdd(operand)) => {
                self.ask(Header { operand, ..request.header(Header::FETCH_ADD, 0) })
            }
            Operation::Atomic(Atomic::CompareSwap { expected, new: operand }) => {
                self.ask(Header { operand, expected, ..request.header(Header::COMPARE_SWAP, 0) })
            }
        }
    }

    fn pending_writes(&self) -> Option<u32> {
        self.requests.is_pending(self.writes_end).then_some(self.writes_end)
    }

    /// A WRITE to the window must not land ahead of those in the lane. Behind a transfer it takes
    /// the lane too, so that the transfer's message needs no further call. Behind nothing but such
    /// detours it waits, or a steady stream would never find its way back to the window.
    fn write(
        &mut self,
        request: &mut Request,
        outlet: &Outlet,
        keys: &impl Keys,
    ) -> Result<bool, Status> {
        match outlet.locate(request.remote, request.local.len) {
            Some(to) if self.pending_writes().is_none() => {
                // SAFETY: the place was just located.
                unsafe { Outlet::write(keys, request.local, to) }.map(|()| true)
            }
            Some(_) if !self.requests.is_pending(self.private_end) => Ok(false),
            in_window => self.stream(Header::WRITE, request, keys, in_window.is_none()),
        }
    }

    fn stream(
        &mut self,
        kind: u32,
        request: &mut Request,
        keys: &impl Keys,
        is_private: bool,
    ) -> Result<bool, Status> {
        while request.local.len > 0 {
            let from = (request.local, Access::empty());
            // SAFETY: the lane lends room for no more than it was offered.
            let fill = |to, len| unsafe { keys::fetch(keys, from, to, len) };
            let header = request.header(kind, request.local.len);
            let Some(len) = self.requests.push(header, fill)? else { return Ok(false) };
            request.skip(len);
            self.writes_end = self.requests.position();
            if is_private {
                self.private_end = self.writes_end;
            }
        }
        Ok(true)
    }

    fn ask(&mut self, header: Header) -> Result<bool, Status> {
        let asked = self.requests.push(header, |_, _| Ok(()))?.is_some();
        self.unanswered += u32::from(asked);
        Ok(asked)
    }
}
