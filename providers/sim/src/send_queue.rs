//! Requests, from posting to retirement.

#![forbid(unsafe_code)]

use heapless::Deque;
use immring_core::provider::{Atomic, Flags, Imm, Local, Remote, Status, Ticket};

pub(crate) const MAX_DEPTH: usize = 128;
/// Shared out among the slots of a send queue.
pub(crate) const INLINE_BYTES: usize = 8192;
/// As on rxe, a span of a list takes the place of this many inline bytes.
pub(crate) const SPAN_BYTES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Write(Remote, Option<Imm>),
    Send(Option<Imm>),
    Read(Remote),
    Atomic(Remote, Atomic),
}

impl Operation {
    /// Whether the peer's device answers with data, which later requests need not wait for.
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }
}

/// The local end of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Data {
    Registered(Local),
    /// In the send queue's inline bytes.
    Inline {
        at: u32,
        len: u32,
    },
    /// Several spans, whose list is in the send queue's inline bytes.
    List {
        at: u32,
        spans: u32,
        len: u32,
    },
    /// In the socket buffer, where it outlives its request.
    Buffered {
        at: u32,
        len: u32,
    },
}

impl Data {
    pub(crate) fn len(self) -> u32 {
        match self {
            Self::Registered(Local { len, .. })
            | Self::Inline { len, .. }
            | Self::List { len, .. }
            | Self::Buffered { len, .. } => len,
        }
    }

    /// Its contiguous parts, in order. There is at least one.
    pub(crate) fn parts(self, inline: &[u8]) -> impl Iterator<Item = Self> + Clone {
        let (whole, list) = match self {
            Self::List { at, spans, .. } => {
                (None, &inline[at as usize..].as_chunks().0[..spans as usize])
            }
            whole => (Some(whole), &[][..]),
        };
        whole.into_iter().chain(list.iter().map(|&bytes| Self::Registered(unpack(bytes))))
    }
}

/// A span as it lies in a list.
pub(crate) fn pack(span: Local) -> [u8; SPAN_BYTES] {
    (u128::from(span.addr) << 64 | u128::from(span.len) << 32 | u128::from(span.key)).to_ne_bytes()
}

fn unpack(bytes: [u8; SPAN_BYTES]) -> Local {
    let packed = u128::from_ne_bytes(bytes);
    Local { addr: (packed >> 64) as u64, len: (packed >> 32) as u32, key: packed as u32 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Pending,
    Executed,
    /// Executed, and not worth a completion.
    Passed,
    /// The subject of the n-th completion of this queue.
    Reported(u32),
    /// Its ticket has come back.
    Retired,
    /// The subject of a failure or a flush.
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) operation: Operation,
    pub(crate) data: Data,
    pub(crate) flags: Flags,
    /// An injected failure.
    pub(crate) doom: Option<Status>,
}

/// The unfinished requests. Each cursor counts from the oldest of them.
#[derive(Debug)]
pub(crate) struct SendQueue {
    requests: Deque<(Request, Progress), MAX_DEPTH>,
    oldest: Ticket,
    rung: usize,
    started: usize,
    /// Everything before this has been passed or reported.
    settled: usize,
    /// Everything before this is covered by a ticket that has come back.
    covered: usize,
    reports: u32,
    reports_polled: u32,
    reports_retired: u32,
}

impl SendQueue {
    pub(crate) const fn new(first_ticket: u32) -> Self {
        Self {
            requests: Deque::new(),
            oldest: Ticket(first_ticket),
            rung: 0,
            started: 0,
            settled: 0,
            covered: 0,
            reports: 0,
            reports_polled: 0,
            reports_retired: 0,
        }
    }

    pub(crate) fn unfinished(&self) -> u32 {
        self.requests.len() as u32
    }

    pub(crate) fn unrung(&self) -> u32 {
        (self.requests.len() - self.rung) as u32
    }

    /// Rung requests that have not come to an end.
    pub(crate) fn outstanding(&self) -> u32 {
        (self.rung - self.settled) as u32
    }

    pub(crate) fn push(&mut self, request: Request) {
        let pushed = self.requests.push_back((request, Progress::Pending));
        debug_assert!(pushed.is_ok(), "the depth was checked");
    }

    pub(crate) fn ring(&mut self) {
        self.rung = self.requests.len();
    }

    pub(crate) fn next_to_start(&self) -> Option<&Request> {
        let (request, _) = self.requests.get(self.started)?;
        (self.started < self.rung).then_some(request)
    }

    pub(crate) fn start(&mut self) -> Ticket {
        self.started += 1;
        self.ticket(self.started - 1)
    }

    pub(crate) fn executed(&mut self, ticket: Ticket) {
        self.set(self.index(ticket), Progress::Executed);
    }

    /// The request whose completion is next. With `overtake`, it may be behind a pending READ.
    pub(crate) fn next_to_settle(&self, overtake: bool) -> Option<usize> {
        for index in self.settled..self.started {
            match self.requests.get(index)? {
                (_, Progress::Executed) => return Some(index),
                (request, Progress::Pending) if !(overtake && request.operation.fetches()) => break,
                _ => {}
            }
        }
        None
    }

    /// Returns the ticket to report, if any. A READ that can be overtaken is always reported,
    /// since no other ticket vouches for it.
    pub(crate) fn settle(&mut self, index: usize, overtake: bool, all: bool) -> Option<Ticket> {
        let (request, _) = self.requests.get(index)?;
        let report = all
            || request.flags.contains(Flags::SIGNALLED)
            || (overtake && request.operation.fetches());
        self.set(index, if report { Progress::Reported(self.reports) } else { Progress::Passed });
        self.reports = self.reports.wrapping_add(report.into());
        while !matches!(
            self.progress(self.settled),
            None | Some(Progress::Pending | Progress::Executed)
        ) {
            self.settled += 1;
        }
        report.then(|| self.ticket(index))
    }

    pub(crate) fn report_polled(&mut self) {
        self.reports_polled = self.reports_polled.wrapping_add(1);
    }

    /// Returns `None` unless `ticket` is the oldest that was polled and has not come back.
    pub(crate) fn retire(&mut self, ticket: Ticket) -> Option<u32> {
        let index = self.index(ticket);
        if self.reports_retired == self.reports_polled
            || self.progress(index)? != Progress::Reported(self.reports_retired)
        {
            return None;
        }
        self.reports_retired = self.reports_retired.wrapping_add(1);
        self.set(index, Progress::Retired);
        self.covered = self.covered.max(index + 1);

        let mut finished = 0;
        while finished < self.covered
            && matches!(self.progress(0), Some(Progress::Passed | Progress::Retired))
        {
            self.requests.pop_front();
            finished += 1;
        }
        self.oldest = self.ticket(finished);
        for cursor in [&mut self.rung, &mut self.started, &mut self.settled, &mut self.covered] {
            *cursor -= finished;
        }
        Some(finished as u32)
    }

    /// Ends the request of `ticket` in failure, or else the oldest that has yet to end.
    pub(crate) fn fail(&mut self, ticket: Option<Ticket>) -> Option<Ticket> {
        let is_open = |&index: &usize| {
            matches!(self.progress(index), Some(Progress::Pending | Progress::Executed))
                && ticket.is_none_or(|ticket| self.index(ticket) == index)
        };
        let index = (self.settled..self.rung).find(is_open)?;
        self.set(index, Progress::Failed);
        Some(self.ticket(index))
    }

    pub(crate) fn position_of(&self, ticket: Ticket) -> Option<u32> {
        Some(self.index(ticket) as u32).filter(|&index| index < self.unfinished())
    }

    fn ticket(&self, index: usize) -> Ticket {
        Ticket(self.oldest.0.wrapping_add(index as u32))
    }

    fn index(&self, ticket: Ticket) -> usize {
        ticket.0.wrapping_sub(self.oldest.0) as usize
    }

    fn progress(&self, index: usize) -> Option<Progress> {
        self.requests.get(index).map(|&(_, progress)| progress)
    }

    fn set(&mut self, index: usize, to: Progress) {
        if let Some((_, progress)) = self.requests.get_mut(index) {
            *progress = to;
        }
    }
}
