//! Describing a transfer.

#![forbid(unsafe_code)]

use std::mem;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use immring_core::provider::Atomic;
use immring_core::transfer::{self as core, Direction, Operation, Page};

use super::buffer::resolve;
use super::sinks::Sinks;
use super::{Buffer, Refusal, Rejected, Slice, Token, TransferId, pages};
use crate::transport::{Domain, Registration};

const WORD: usize = size_of::<u64>();

/// One operation between this end's memory and memory that the peer has granted.
///
/// By default it covers the whole buffer or slice, or for an atomic the first 8 bytes, and starts
/// at the beginning of the grant. It is checked when it is [started](crate::Channel::start).
#[derive(Debug)]
#[must_use = "a transfer does nothing until it is started"]
pub struct Transfer {
    pub(super) buffer: Buffer,
    /// On the heap, so that a plain transfer is cheap to move.
    lists: Option<Box<Lists>>,
    operation: Operation,
    range: Result<Range<usize>, Refusal>,
    token: Token,
    offset: u64,
}

#[derive(Debug, Default)]
struct Lists {
    /// They end before the slices can be lent again.
    sinks: Sinks,
    slices: Vec<Slice>,
    /// In place of the range. The link reads it while the transfer is in flight.
    pages: Option<Vec<Page>>,
}

/// What is kept of a transfer once it has started.
#[derive(Debug)]
pub(super) struct Lent {
    buffer: Buffer,
    lists: Option<Box<Lists>>,
    /// Where in the buffer an atomic stores the word's earlier value.
    word_at: Option<usize>,
}

/// What to ask of the link.
pub(super) enum Request<'a> {
    Range(core::Transfer),
    Pages(Direction, Token, &'a [Page]),
}

impl Transfer {
    /// Copies the buffer to the peer's memory.
    #[inline]
    pub fn write(from: Buffer, to: Token) -> Self {
        Self::new(Operation::Write, from, to)
    }

    /// Copies the peer's memory to the buffer.
    #[inline]
    pub fn read(from: Token, into: Buffer) -> Self {
        Self::new(Operation::Read, into, from)
    }

    /// Copies a slice of a region to the peer's memory.
    pub fn write_slice(from: Slice, to: Token) -> Self {
        Self::write(Buffer::NONE, to).with_slices(vec![from], None)
    }

    /// Copies the peer's memory to a slice of a region.
    pub fn read_slice(from: Token, into: Slice) -> Self {
        Self::read(from, Buffer::NONE).with_slices(vec![into], None)
    }

    /// Copies each page to its offset in the grant, as one transfer. The pages may differ in length
    /// and in region. Those that are adjacent at both ends travel as one.
    pub fn write_pages(pages: Vec<Slice>, to: Token, offsets: &[u64]) -> Self {
        Self::write(Buffer::NONE, to).with_slices(pages, Some(offsets))
    }

    /// Fills each page from its offset in the grant, as one transfer.
    pub fn read_pages(from: Token, offsets: &[u64], pages: Vec<Slice>) -> Self {
        Self::read(from, Buffer::NONE).with_slices(pages, Some(offsets))
    }

    /// Adds to a 64-bit word of the peer's, wrapping. Its
    /// [earlier value](super::Finished::previous) lands in the buffer.
    pub fn fetch_add(word: Token, add: u64, into: Buffer) -> Self {
        Self::new(Operation::Atomic(Atomic::FetchAdd(add)), into, word).range(..WORD)
    }

    /// Sets a 64-bit word of the peer's to `new` if it is `expected`. Its
    /// [earlier value](super::Finished::previous) lands in the buffer.
    pub fn compare_swap(word: Token, expected: u64, new: u64, into: Buffer) -> Self {
        Self::new(Operation::Atomic(Atomic::CompareSwap { expected, new }), into, word)
            .range(..WORD)
    }

    /// Uses only this part of the buffer or slice. A transfer that has pages is refused.
    pub fn range(self, range: impl RangeBounds<usize>) -> Self {
        let whole = self.whole().filter(|_| self.page_list().is_none());
        let range =
            whole.ok_or(Refusal::OutsideBuffer).and_then(|(_, it)| resolve(range, it.len()));
        Self { range, ..self }
    }

    /// Starts this many bytes into the grant. The offsets of pages count from there.
    pub fn offset(self, offset: u64) -> Self {
        Self { offset, ..self }
    }

    /// Moves only pages of `len` bytes: from or to each offset in `local`, which counts from the
    /// start of the buffer, slice or [`range`](Self::range), and its counterpart in `remote`.
    pub fn pages(mut self, len: usize, local: &[usize], remote: &[u64]) -> Self {
        let listed = self.range.clone().and_then(|range| {
            let (registration, whole) = self.whole().ok_or(Refusal::OutsideBuffer)?;
            let within = whole.start + range.start..whole.start + range.end;
            match self.operation {
                _ if self.page_list().is_some() => Err(Refusal::UnequalLists),
                Operation::Atomic(_) => Err(Refusal::Misaligned),
                Operation::Read if pages::overlap(len, local) => {
                    Err(Refusal::OverlappingDestinations)
                }
                _ => pages::within(registration, within, len, local, remote),
            }
        });
        self.set_pages(listed);
        self
    }

    /// Gives the buffer back. A transfer of slices has an empty one.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// Gives the slices back, in their order. A transfer of a buffer has none.
    pub fn into_slices(self) -> Vec<Slice> {
        self.lend().into_memory().1
    }

    #[inline]
    fn new(operation: Operation, buffer: Buffer, token: Token) -> Self {
        Self { range: Ok(0..buffer.len()), buffer, lists: None, operation, token, offset: 0 }
    }

    fn with_slices(mut self, slices: Vec<Slice>, offsets: Option<&[u64]>) -> Self {
        self.range = Ok(0..slices.first().map_or(0, Slice::len));
        if let Some(offsets) = offsets {
            self.set_pages(pages::of_slices(&slices, offsets));
        }
        self.lists.get_or_insert_default().slices = slices;
        self
    }

    fn set_pages(&mut self, pages: Result<Vec<Page>, Refusal>) {
        match pages {
            Ok(pages) => self.lists.get_or_insert_default().pages = Some(pages),
            Err(refusal) => self.range = Err(refusal),
        }
    }

    #[inline]
    fn slices(&self) -> &[Slice] {
        self.lists.as_ref().map_or(&[], |lists| &lists.slices)
    }

    #[inline]
    fn page_list(&self) -> Option<&[Page]> {
        self.lists.as_ref()?.pages.as_deref()
    }

    /// The buffer or the first slice, as a range of its registration.
    #[inline]
    fn whole(&self) -> Option<(&Registration, Range<usize>)> {
        match &self.buffer.registration {
            Some(registration) => Some((registration, 0..self.buffer.len())),
            None => self.slices().first().map(|slice| (slice.registration(), slice.range())),
        }
    }

    /// Gives the transfer back if `start` fails, and so has not taken it.
    #[inline]
    pub(crate) fn offer(
        self,
        start: impl FnOnce(&mut Option<Self>) -> crate::Result<TransferId>,
    ) -> Result<TransferId, Rejected> {
        let mut offered = Some(self);
        start(&mut offered).map_err(|error| Self::rejected(offered, error))
    }

    #[cold]
    pub(crate) fn rejected(offered: Option<Self>, error: crate::Error) -> Rejected {
        Rejected { error, transfer: offered.expect("only a start that succeeds takes it") }
    }

    /// Checks all that concerns this end's memory, for a channel in `domain`.
    #[inline(always)]
    pub(super) fn describe(&self, domain: &Arc<dyn Domain>) -> Result<Request<'_>, Refusal> {
        let is_write = self.operation == Operation::Write;
        if self.buffer.registration.as_ref().is_some_and(|it| !Arc::ptr_eq(&it.domain, domain)) {
            return Err(Refusal::ForeignBuffer);
        }
        if !self.slices().is_empty() {
            pages::check_regions(self.slices(), domain, is_write)?;
        }
        let range = self.range.clone()?;
        if let Some(pages) = self.page_list() {
            let direction = if is_write { Direction::Write } else { Direction::Read };
            return Ok(Request::Pages(direction, self.remote()?, pages));
        }
        let (registration, whole) = self.whole().ok_or(Refusal::OutsideBuffer)?;
        Ok(Request::Range(core::Transfer {
            operation: self.operation,
            local_addr: registration.remote().offset((whole.start + range.start) as u64).addr,
            local_key: registration.keys.local,
            len: range.len() as u64,
            token: self.token,
            offset: self.offset,
        }))
    }

    #[inline(always)]
    pub(super) fn is_read(&self) -> bool {
        self.operation == Operation::Read
    }

    /// Registers the destination of a READ, which has been described as `request`.
    pub(super) fn open_sinks(&self, request: &Request<'_>) -> crate::Result<Sinks> {
        let (whole, pages) = match request {
            Request::Pages(_, _, pages) => (Vec::new(), *pages),
            Request::Range(_) => {
                let (registration, whole) = self.whole().ok_or(Refusal::OutsideBuffer)?;
                let range = self.range.clone()?;
                let start = whole.start + range.start;
                (pages::within(registration, start..whole.end, range.len(), &[0], &[0])?, &[][..])
            }
        };
        let pages = if whole.is_empty() { pages } else { &whole };
        let spans = match (self.whole(), self.slices()) {
            // Of one piece of memory, no more than lies between the first byte and the last.
            (Some((registration, _)), [] | [_]) => {
                let starts = |page: &Page| (page.local_addr - registration.keys.addr) as usize;
                let start = pages.iter().map(starts).min().unwrap_or(0);
                let end = pages.iter().map(|page| starts(page) + page.len as usize).max();
                vec![(registration, start..end.unwrap_or(0))]
            }
            (_, slices) => slices.iter().map(|it| (it.registration(), it.range())).collect(),
        };
        Sinks::open(spans, pages)
    }

    /// The peer's range, from where offsets count.
    pub(super) fn remote(&self) -> Result<Token, Refusal> {
        self.token.part(self.offset..)
    }

    pub(super) fn with_sinks(mut self, sinks: Sinks) -> Self {
        self.lists.get_or_insert_default().sinks = sinks;
        self
    }

    #[inline(always)]
    pub(super) fn lend(self) -> Lent {
        let is_atomic = matches!(self.operation, Operation::Atomic(_));
        let word_at = self.range.ok().filter(|_| is_atomic).map(|range| range.start);
        Lent { buffer: self.buffer, lists: self.lists, word_at }
    }
}

impl Lent {
    /// What an atomic has stored, once it has succeeded.
    #[inline(always)]
    pub(super) fn previous(&self) -> Option<u64> {
        let start = self.word_at?;
        self.buffer.get(start..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    #[inline(always)]
    pub(super) fn has_sinks(&self) -> bool {
        self.lists.as_ref().is_some_and(|lists| lists.sinks.are_open())
    }

    /// Ends the peer's access to a READ's destination. If that fails, the memory is leaked.
    pub(super) fn close_sinks(&mut self) -> crate::Result<()> {
        let Some(lists) = &mut self.lists else { return Ok(()) };
        lists.sinks.close().inspect_err(|_| {
            mem::forget((
                mem::replace(&mut self.buffer, Buffer::NONE),
                mem::take(&mut lists.slices),
            ));
        })
    }

    #[inline(always)]
    pub(super) fn into_memory(self) -> (Buffer, Vec<Slice>) {
        (self.buffer, self.lists.map(|lists| lists.slices).unwrap_or_default())
    }
}
