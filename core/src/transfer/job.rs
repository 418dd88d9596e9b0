//! Cutting one transfer into requests.

use core::ptr::NonNull;

use super::{Operation, Refusal, Token, Transfer};
use crate::provider::{Direction, Local, Page, Remote};

/// What is left to post of one transfer: the rest of `span`, and then `pages`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Job {
    pub(crate) operation: Operation,
    /// What offsets count from.
    pub(crate) grant: Remote,
    span: Span,
    pages: PageList,
    pub(crate) stage: Stage,
    /// Whether a READ follows the last fragment, to show that it has been placed.
    pub(crate) needs_confirming: bool,
    /// The ring offset of the message that waits for this transfer.
    pub(crate) note: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    /// Nothing has been posted.
    Waiting,
    Posting,
    /// Every fragment has been posted.
    Posted,
}

/// Bytes that are contiguous at both ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Span {
    local_addr: u64,
    offset: u64,
    len: u64,
    local_key: u32,
}

/// The caller's list, whose lifetime [`Job::paged`] vouches for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PageList(NonNull<[Page]>);

// SAFETY: it stands for a shared slice of plain data.
unsafe impl Send for PageList {}
// SAFETY: as above.
unsafe impl Sync for PageList {}

impl Job {
    /// The grant allows the transfer at `remote`.
    #[inline(always)]
    pub(crate) fn contiguous(transfer: &Transfer, remote: Remote) -> Self {
        let &Transfer { operation, local_addr, local_key, len, .. } = transfer;
        let span = Span { local_addr, offset: 0, len, local_key };
        Self::new(operation, remote, span, &[])
    }

    /// # Safety
    ///
    /// `pages` stays where and as it is for as long as the job is asked for requests.
    #[inline]
    pub(crate) unsafe fn paged(
        direction: Direction,
        token: &Token,
        mut pages: &[Page],
    ) -> Result<Self, Refusal> {
        let operation = match direction {
            Direction::Write => Operation::Write,
            Direction::Read => Operation::Read,
        };
        let grant = token.locate(0, 0, operation.needs())?;
        let ends = pages.iter().map(|page| page.offset.saturating_add(page.len.into()));
        if ends.fold(0, u64::max) > token.size().min(u64::MAX - 1) {
            return Err(Refusal::OutsideGrant);
        }
        // They would make the last request an empty one.
        while let [rest @ .., Page { len: 0, .. }] = pages {
            pages = rest;
        }
        Ok(Self::new(operation, grant, Span::default(), pages))
    }

    #[inline(always)]
    fn new(operation: Operation, grant: Remote, span: Span, pages: &[Page]) -> Self {
        let (pages, stage) = (PageList(pages.into()), Stage::Waiting);
        Self { operation, grant, span, pages, stage, needs_confirming: false, note: None }
    }

    #[inline(always)]
    fn pages<'a>(&self) -> &'a [Page] {
        // SAFETY: it is part of the list that `paged` was promised, or empty.
        unsafe { self.pages.0.as_ref() }
    }

    /// Whether the next request starts a page, and is not the last.
    #[inline(always)]
    pub(crate) fn is_between_pages(&self) -> bool {
        self.pages.0.len() > 1 && self.span.len == 0
    }

    /// Takes up to `most` pages that are one request each as they stand, and together at most
    /// `bytes` long. Returns them with their length. The job [is between pages](Self::is_between_pages).
    #[inline]
    pub(crate) fn take_pages(&mut self, most: u32, bytes: u32) -> (&[Page], u32) {
        let pages = self.pages();
        let mut left = bytes;
        let mut take = |page: &Page, next: &Page| {
            let is_plain = page.len.wrapping_sub(1) < left && !Span::from(page).runs_into(next);
            if is_plain {
                left -= page.len;
            }
            is_plain
        };
        let mut rest = pages.get(..=most as usize).unwrap_or(pages);
        let candidates = rest.len();
        let count = 'count: {
            // In fours, which the compiler unrolls.
            while let Some(five) = rest.first_chunk::<5>() {
                if let Some(nth) = (0..4).position(|nth| !take(&five[nth], &five[nth + 1])) {
                    break 'count candidates - rest.len() + nth;
                }
                rest = &rest[4..];
            }
            candidates - rest.len() + rest.array_windows().take_while(|[a, b]| take(a, b)).count()
        };
        let (taken, rest) = pages.split_at(count.min(pages.len()));
        self.pages = PageList(rest.into());
        if count > 0 {
            self.stage = Stage::Posting;
        }
        (taken, bytes - left)
    }

    /// Takes the next request, of up to `fragment` bytes, merging pages as far as they adjoin.
    #[inline(always)]
    pub(crate) fn take_fragment(&mut self, fragment: u32) -> (Local, Remote) {
        let whole = matches!(self.operation, Operation::Atomic(_));
        let most = if whole { u64::MAX } else { fragment.into() };
        while let [page, rest @ ..] = self.pages()
            && self.span.len < most
            && self.span.absorb(page)
        {
            self.pages = PageList(rest.into());
        }
        let span = &mut self.span;
        let len = span.len.min(most);
        let local = Local { addr: span.local_addr, len: len as u32, key: span.local_key };
        let remote = self.grant.offset(span.offset);
        span.local_addr = span.local_addr.wrapping_add(len);
        span.offset += len;
        span.len -= len;
        let is_last = span.len == 0 && self.pages.0.is_empty();
        self.stage = if is_last { Stage::Posted } else { Stage::Posting };
        (local, remote)
    }
}

impl Span {
    #[inline(always)]
    fn runs_into(&self, page: &Page) -> bool {
        self.local_addr.wrapping_add(self.len) == page.local_addr
            && self.offset + self.len == page.offset
            && self.local_key == page.local_key
    }

    /// Returns whether the page could become part of it.
    #[inline(always)]
    fn absorb(&mut self, page: &Page) -> bool {
        if self.len == 0 {
            *self = page.into();
        } else if page.len == 0 || self.runs_into(page) {
            self.len += u64::from(page.len);
        } else {
            return false;
        }
        true
    }
}

impl From<&Page> for Span {
    #[inline(always)]
    fn from(&Page { local_addr, offset, len, local_key }: &Page) -> Self {
        Self { local_addr, offset, len: len.into(), local_key }
    }
}
