//! Keeps the posting rules for a program: room, shapes, and memory that outlives its work.

use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use immring_core::Params;
use immring_core::provider::{
    self, Access, Capabilities, CompletionQueue, Event, Flags, Gather, Imm, Limits, Local,
    QueuePair, Remote, Report, Source, Status, Work,
};

use super::request::Operation;
use super::staging::Staging;
use super::{Completion, Failure, Payload, Request, Span};
use crate::connection::transfer::Refusal;
use crate::transport::{AnyCq, AnyQp, DeviceInfo, Domain, Generation, Registration};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct Queues {
    pub(super) qp: ManuallyDrop<AnyQp>,
    pub(super) cq: ManuallyDrop<AnyCq>,
    domain: Arc<dyn Domain>,
    reads_land_as_writes: bool,
    /// The depths that the completion queue has room for. A device may have granted more.
    send_depth: u32,
    recv_depth: u32,
    /// Only for a device that has no inline payloads.
    staging: Option<Arc<Staging>>,
    posted: u64,
    /// From when they are posted until they have been reported.
    requests: VecDeque<Posted>,
    /// How many of the oldest the device has finished.
    finished: u32,
    /// What they name, in their order.
    held: VecDeque<Arc<Registration>>,
    is_nudging: bool,
    receives: VecDeque<(u64, Arc<Registration>)>,
    /// Reused for each request's spans.
    list: Vec<Local>,
    pub(super) failure: Option<Failure>,
    pub(super) generation: Generation,
}

#[derive(Debug)]
struct Posted {
    /// A nudge has none.
    tag: Option<u64>,
    spans: usize,
}

impl Queues {
    /// # Safety
    ///
    /// The queues are new, and were made with `params` by an endpoint on `device`. If it is ever
    /// [nudged](Self::nudge), they have room for one more request than `params` says.
    pub(super) unsafe fn new(
        qp: AnyQp,
        cq: AnyCq,
        device: &DeviceInfo,
        params: &Params,
    ) -> Result<Self> {
        let granted = qp.limits();
        let lacks_inline = granted.max_inline == 0 && params.max_inline > 0;
        let staging = lacks_inline.then(|| Staging::new(&device.domain, params).map(Arc::new));
        let staging = staging.transpose()?;
        Ok(Self {
            qp: ManuallyDrop::new(qp),
            cq: ManuallyDrop::new(cq),
            domain: device.domain.clone(),
            reads_land_as_writes: device.reads_land_as_writes,
            send_depth: params.send_depth.min(granted.send_depth),
            recv_depth: params.receives.min(granted.recv_depth),
            staging,
            posted: 0,
            requests: VecDeque::new(),
            finished: 0,
            held: VecDeque::new(),
            is_nudging: false,
            receives: VecDeque::new(),
            list: Vec::new(),
            failure: None,
            generation: Generation::current(),
        })
    }

    pub(super) fn limits(&self) -> Limits {
        let mut limits = self.qp.limits();
        (limits.send_depth, limits.recv_depth) = (self.send_depth, self.recv_depth);
        limits.max_inline = self.staging.as_ref().map_or(limits.max_inline, |it| it.max_inline);
        limits
    }

    /// # Safety
    ///
    /// The queue pair has not been stopped.
    pub(super) unsafe fn post(&mut self, tag: u64, request: Request<'_>) -> Result<()> {
        let mut request = request;
        match self.send_depth as usize + usize::from(self.is_nudging) - self.requests.len() {
            0 => return Err(Error::WOULD_BLOCK),
            // Or no completion might ever come to make room.
            1 => request.flags |= Flags::SIGNALLED,
            _ => {}
        }
        let (staging, staged);
        match &mut request.operation {
            Operation::Give { from, .. } => {
                if let (Payload::Inline(bytes), Some(shared)) = (*from, &self.staging) {
                    staging = shared.clone();
                    staged = [staging.stage(self.posted, bytes).map_err(refused)?];
                    *from = Payload::Gather(&staged);
                }
            }
            Operation::Fetch { atomic: None, into, .. } if self.reads_land_as_writes => {
                let reason = "on this device, a READ needs memory that the peer may write";
                *into = into.as_granted().ok_or_else(|| refused(reason))?;
            }
            _ => {}
        }
        self.list.clear();
        for span in request.spans() {
            self.list.push(span.locate(&self.domain)?);
        }
        // SAFETY: there is room, and the memory is held from here until the request has finished.
        unsafe { self.post_checked(request.operation, request.flags) }?;
        self.posted += 1;
        self.held.extend(request.spans().iter().map(|span| span.hold()));
        self.requests.push_back(Posted { tag: Some(tag), spans: self.list.len() });
        Ok(())
    }

    /// # Safety
    ///
    /// The posting rules that are about room and memory, for the spans in `self.list`.
    unsafe fn post_checked(&mut self, operation: Operation<'_>, flags: Flags) -> Result<()> {
        let listed: u64 = self.list.iter().map(|span| u64::from(span.len)).sum();
        match operation {
            Operation::Give { from, to, imm } => {
                let (from, len) = match from {
                    Payload::Inline(bytes) => (Gather::Inline(bytes), bytes.len() as u64),
                    Payload::Gather(_) => (Gather::List(&self.list), listed),
                };
                let mut request = provider::Request::send(from, imm.map(Imm::new), flags);
                request.to = to.map(|to| to.locate(0, len, Access::REMOTE_WRITE)).transpose()?;
                // SAFETY: passed on to the caller.
                unsafe { self.qp.post_request(request) }.map_err(refused)?;
            }
            Operation::Fetch { atomic: None, from, .. } => {
                let from = from.locate(0, listed, Access::REMOTE_READ)?;
                if flags.contains(Flags::FENCE) {
                    return Err(refused("a READ cannot be fenced"));
                }
                // SAFETY: passed on to the caller.
                unsafe { self.qp.read(from, self.list[0], flags) };
            }
            Operation::Fetch { atomic: Some(atomic), from, .. } => {
                if !self.qp.limits().capabilities.contains(Capabilities::ATOMICS) {
                    return Err(Refusal::NoAtomics.into());
                }
                let (at, into) = (from.locate(0, 8, Access::REMOTE_ATOMIC)?, self.list[0]);
                if !(at.addr | into.addr).is_multiple_of(8) || into.len != 8 {
                    return Err(Refusal::Misaligned.into());
                }
                // SAFETY: the words have been checked, and the rest is passed on to the caller.
                unsafe { self.qp.atomic(atomic, at, into, flags) };
            }
        }
        Ok(())
    }

    /// Posts an empty WRITE that the program never hears of, unless the last is still unfinished.
    ///
    /// # Safety
    ///
    /// The queue pair has not been stopped.
    pub(super) unsafe fn nudge(&mut self) {
        if !mem::replace(&mut self.is_nudging, true) {
            // An iWARP NIC may treat key 0 specially, even in an empty request.
            let nowhere = Remote { addr: 0, key: 1 };
            // SAFETY: `new` was promised a slot for it, and it touches no memory.
            unsafe { self.qp.write(Source::Inline(&[]), nowhere, None, Flags::SIGNALLED) };
            self.requests.push_back(Posted { tag: None, spans: 0 });
        }
    }

    /// # Safety
    ///
    /// The queue pair has not been stopped.
    pub(super) unsafe fn post_recv(&mut self, tag: u64, into: Span<'_>) -> Result<()> {
        let local = into.locate(&self.domain)?;
        if local.len == 0 {
            return Err(refused("a receive cannot be empty"));
        } else if self.receives.len() == self.recv_depth as usize {
            return Err(Error::WOULD_BLOCK);
        }
        self.receives.push_back((tag, into.hold()));
        // SAFETY: there is room, and the memory is held until the receive has completed.
        unsafe { self.qp.post_recv(local) };
        Ok(())
    }

    /// The next success. It looks past a failure, which can be reported ahead of earlier data.
    pub(super) fn poll(&mut self) -> Option<Completion> {
        loop {
            let completion = match self.finished {
                0 => self.cq.poll_report().map(|report| self.take(report))?,
                _ => self.take_finished(),
            };
            if completion.is_some() {
                return completion;
            }
        }
    }

    fn take_finished(&mut self) -> Option<Completion> {
        self.finished -= 1;
        let Posted { tag, spans } = self.requests.pop_front()?;
        self.held.drain(..spans);
        self.is_nudging &= tag.is_some();
        tag.map(|tag| Completion::Finished { tag })
    }

    fn take(&mut self, report: Report) -> Option<Completion> {
        match report.completion.event {
            // SAFETY: each ticket comes through here once, as it is polled.
            Event::Finished(ticket) => self.finished = unsafe { self.qp.retire(ticket) },
            Event::Received(len) => {
                let (tag, imm) = (self.receives.pop_front()?.0, report.imm.map(Imm::value));
                return Some(Completion::Received { tag, len: len as usize, imm });
            }
            Event::Immediate(imm) => {
                let (tag, len) = (self.receives.pop_front()?.0, report.len.map(|it| it as usize));
                return Some(Completion::Written { tag, len, imm: imm.value() });
            }
            Event::Failed(status) => self.note_failure(status, report),
            _ => self.note_failure(Status::Malformed, report),
        }
        None
    }

    /// Keeps the first, unless that was only a flush and this is its cause.
    fn note_failure(&mut self, status: Status, report: Report) {
        let is_cause = |status| status != Status::Flushed;
        if self.failure.is_some_and(|first| is_cause(first.status) || !is_cause(status)) {
            return;
        }
        let (request, receive) = match report.failed {
            Some(Work::Request(ticket)) => {
                let position = self.qp.position_of(ticket);
                (position.and_then(|it| self.requests.get(it as usize)?.tag), None)
            }
            Some(Work::Receive) => (None, self.receives.front().map(|receive| receive.0)),
            None => (None, None),
        };
        let vendor_syndrome = report.vendor_syndrome;
        self.failure = Some(Failure { status, request, receive, vendor_syndrome });
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // A forked child only closes its copies of the descriptors.
        if self.generation.is_current()
            && let Err(error) = self.qp.stop()
        {
            tracing::warn!(%error, "leaking a queue pair's memory");
            return mem::forget((mem::take(&mut self.held), mem::take(&mut self.receives)));
        }
        // SAFETY: neither is used again. They go before the memory that they name.
        unsafe {
            ManuallyDrop::drop(&mut self.qp);
            ManuallyDrop::drop(&mut self.cq);
        }
    }
}

fn refused(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::new(ErrorKind::Refused, cause)
}
