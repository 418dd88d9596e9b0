//! Sorting completions by their queue pair.
//!
//! Every list and the hash table are chains of indices through two tables. [`NONE`] is beyond any
//! table, so the bounds check of each step is also the test for a chain's end.

#![forbid(unsafe_code)]

use core::mem;
use core::ops::DerefMut;

use crate::provider::{Completion, CompletionQueue, Event, Imm, Ticket};

const NONE: u32 = u32::MAX;

/// Memory for [`Inboxes`]. It has fewer than 2^32 elements.
pub trait Table<T>: DerefMut<Target = [T]> {
    /// Appends more elements, each made by `empty`, if it can. The others stay as they are.
    fn grow(&mut self, empty: fn() -> T) {
        let _ = empty;
    }
}

impl<T> Table<T> for &mut [T] {}

/// Room for one completion that awaits its link.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    completion: Completion,
    next: u32,
}

impl Entry {
    /// An unused one.
    pub const EMPTY: Self =
        Self { completion: Completion { queue: 0, event: Event::Finished(Ticket(0)) }, next: NONE };
}

/// Room for one link's share of a queue. `R` says who reads it.
#[derive(Clone, Copy, Debug)]
pub struct Inbox<R = usize> {
    /// `None` while it is vacant.
    reader: Option<R>,
    waiting: Chain,
    route: Option<Route>,
    /// The next inbox in its bucket, or the next vacant one.
    next: u32,
    /// The first inbox of the bucket with this one's index.
    bucket: u32,
    /// An inbox stays in the list of ready ones until its turn, even if it is closed.
    listed: bool,
    next_ready: u32,
}

impl<R> Inbox<R> {
    /// An unused one.
    pub const EMPTY: Self = Self {
        reader: None,
        waiting: Chain::EMPTY,
        route: None,
        next: NONE,
        bucket: NONE,
        listed: false,
        next_ready: NONE,
    };
}

/// A queue pair's number holds within one device, so its completion queue is part of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Route {
    source: u32,
    number: u32,
}

impl Route {
    /// Numbers mostly run in a row, which Fibonacci hashing spreads best.
    #[inline(always)]
    fn bucket(self, buckets: usize) -> usize {
        let hash = self.number.wrapping_add(self.source).wrapping_mul(0x9e37_79b9);
        ((u64::from(hash) * buckets as u64) >> 32) as usize
    }
}

/// First in, first out. `last` means nothing while `first` is [`NONE`].
#[derive(Clone, Copy, Debug)]
struct Chain {
    first: u32,
    last: u32,
}

impl Chain {
    const EMPTY: Self = Self { first: NONE, last: NONE };

    /// Makes `index` the last, and returns the element that has to point to it.
    #[inline(always)]
    fn append(&mut self, index: u32) -> Option<usize> {
        let before = mem::replace(&mut self.last, index);
        if self.first == NONE {
            self.first = index;
            return None;
        }
        Some(before as usize)
    }
}

/// The entries, and those of them that are free.
#[derive(Debug)]
struct Pool<E> {
    entries: E,
    free: u32,
}

impl<E: Table<Entry>> Pool<E> {
    fn free_from(&mut self, start: usize) {
        for (index, entry) in self.entries.iter_mut().enumerate().skip(start).rev() {
            entry.next = mem::replace(&mut self.free, index as u32);
        }
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let len = self.entries.len();
        self.entries.grow(|| Entry::EMPTY);
        self.free_from(len);
        self.free != NONE
    }

    /// An entry is free.
    #[inline(always)]
    fn push(&mut self, chain: &mut Chain, completion: Completion) {
        let (index, entries) = (self.free, &mut *self.entries);
        let Some(entry) = entries.get_mut(index as usize) else { return };
        self.free = mem::replace(entry, Entry { completion, next: NONE }).next;
        if let Some(before) = chain.append(index).and_then(|before| entries.get_mut(before)) {
            before.next = index;
        }
    }

    /// Takes the chain's first completion, if `accept` makes anything of it.
    #[inline(always)]
    fn pop<T>(&mut self, chain: &mut Chain, accept: impl Fn(Completion) -> Option<T>) -> Option<T> {
        let entry = self.entries.get_mut(chain.first as usize)?;
        let taken = accept(entry.completion)?;
        chain.first = mem::replace(&mut entry.next, mem::replace(&mut self.free, chain.first));
        Some(taken)
    }
}

/// An inbox for each link of one or more completion queues, and the list of those with news.
///
/// Inboxes go by their index in the table `I`. One that is not open has no completions, and is
/// otherwise ignored. The caller tells its completion queues apart by a number, the `source`.
#[derive(Debug)]
pub struct Inboxes<R, I, E> {
    inboxes: I,
    vacant: u32,
    ready: Chain,
    pool: Pool<E>,
    strays: Chain,
    readers: core::marker::PhantomData<R>,
}

impl<R, I: Table<Inbox<R>>, E: Table<Entry>> Inboxes<R, I, E> {
    /// Starts with no inbox open, whatever the tables held.
    pub fn new(mut inboxes: I, entries: E) -> Self {
        inboxes.fill_with(|| Inbox::EMPTY);
        let mut new = Self {
            inboxes,
            vacant: NONE,
            ready: Chain::EMPTY,
            pool: Pool { entries, free: NONE },
            strays: Chain::EMPTY,
            readers: core::marker::PhantomData,
        };
        new.pool.free_from(0);
        new.rechain();
        new
    }

    /// Opens an inbox for `reader`, unless the table is full.
    pub fn open(&mut self, reader: R) -> Option<usize> {
        if self.vacant == NONE {
            self.inboxes.grow(|| Inbox::EMPTY);
            self.rechain();
        }
        let index = self.vacant as usize;
        let inbox = self.inboxes.get_mut(index)?;
        (inbox.reader, self.vacant) = (Some(reader), inbox.next);
        Some(index)
    }

    /// Closes an inbox, and discards what is in it.
    pub fn close(&mut self, index: usize) {
        self.unroute(index);
        while self.take(index).is_some() {}
        if let Some(inbox) = self.inboxes.get_mut(index)
            && inbox.reader.take().is_some()
        {
            inbox.next = mem::replace(&mut self.vacant, index as u32);
        }
    }

    /// Who reads an inbox.
    #[inline(always)]
    pub fn reader(&mut self, index: usize) -> Option<&mut R> {
        self.inboxes.get_mut(index)?.reader.as_mut()
    }

    /// Sends the completions of the queue pair `number` to an inbox, and no longer to any other.
    /// That includes its [strays](Self::take_stray).
    pub fn route(&mut self, index: usize, source: u32, number: u32) {
        if self.reader(index).is_none() {
            return;
        }
        self.unroute(index);
        self.unroute(self.find(source, number).unwrap_or(index));
        self.chain(index, Route { source, number });

        let mut strays = mem::replace(&mut self.strays, Chain::EMPTY);
        while let Some(stray) = self.pool.pop(&mut strays, Some) {
            let owner = self.inboxes.get_mut(index).filter(|_| stray.queue == number);
            self.pool.push(owner.map_or(&mut self.strays, |inbox| &mut inbox.waiting), stray);
        }
    }

    /// The inbox that the completions of the queue pair `number` go to.
    #[inline(always)]
    pub fn find(&self, source: u32, number: u32) -> Option<usize> {
        let (route, inboxes) = (Route { source, number }, &*self.inboxes);
        let mut index = inboxes.get(route.bucket(inboxes.len()))?.bucket as usize;
        loop {
            let inbox = inboxes.get(index)?;
            if inbox.route == Some(route) {
                return Some(index);
            }
            index = inbox.next as usize;
        }
    }

    /// Moves the completions of `queue` to their inboxes, and returns whether there was any.
    /// `should_list` is asked for each, with its reader, whether that inbox is now ready.
    ///
    /// If the entries run out, the rest stays in `queue`.
    #[inline(always)]
    pub fn sort(
        &mut self,
        source: u32,
        queue: &mut impl CompletionQueue,
        mut should_list: impl FnMut(&R) -> bool,
    ) -> bool {
        let mut any = false;
        while (self.pool.free != NONE || self.pool.grow())
            && let Some(completion) = queue.poll()
        {
            any = true;
            let index = self.find(source, completion.queue).unwrap_or(usize::MAX);
            let Some(inbox) = self.inboxes.get_mut(index) else {
                core::hint::cold_path();
                self.pool.push(&mut self.strays, completion);
                continue;
            };
            self.pool.push(&mut inbox.waiting, completion);
            if inbox.reader.as_ref().is_some_and(&mut should_list) {
                self.list(index);
            }
        }
        any
    }

    /// Takes an inbox's oldest completion.
    #[inline(always)]
    pub fn take(&mut self, index: usize) -> Option<Completion> {
        self.pool.pop(&mut self.inboxes.get_mut(index)?.waiting, Some)
    }

    /// The same, if that is an [`Event::Immediate`].
    #[inline(always)]
    pub fn take_immediate(&mut self, index: usize) -> Option<Imm> {
        self.pool.pop(&mut self.inboxes.get_mut(index)?.waiting, |oldest| match oldest.event {
            Event::Immediate(imm) => Some(imm),
            _ => None,
        })
    }

    /// Takes the oldest completion that had no inbox. Each holds an entry until then. They do not
    /// keep their source, so with several sources take them all after each [`sort`](Self::sort).
    #[inline(always)]
    pub fn take_stray(&mut self) -> Option<Completion> {
        self.pool.pop(&mut self.strays, Some)
    }

    /// Whether an inbox has no completion.
    #[inline(always)]
    pub fn is_empty(&self, index: usize) -> bool {
        self.inboxes.get(index).is_none_or(|inbox| inbox.waiting.first == NONE)
    }

    /// Lists an inbox as ready, behind the others, unless it is listed.
    #[inline(always)]
    pub fn list(&mut self, index: usize) {
        let inboxes = &mut *self.inboxes;
        let Some(inbox) = inboxes.get_mut(index).filter(|inbox| !inbox.listed) else { return };
        (inbox.listed, inbox.next_ready) = (true, NONE);
        if let Some(before) = self.ready.append(index as u32).and_then(|it| inboxes.get_mut(it)) {
            before.next_ready = index as u32;
        }
    }

    /// Takes the inbox that has been listed for longest, with its reader. That is `None` if it has
    /// been closed since. If it has also been opened again, it may be empty.
    #[inline(always)]
    pub fn next_listed(&mut self) -> Option<(usize, Option<&R>)> {
        let index = self.ready.first as usize;
        let inbox = self.inboxes.get_mut(index)?;
        (inbox.listed, self.ready.first) = (false, inbox.next_ready);
        Some((index, inbox.reader.as_ref()))
    }

    /// Makes the buckets and the list of vacant inboxes anew, for the table's present length.
    fn rechain(&mut self) {
        self.vacant = NONE;
        self.inboxes.iter_mut().for_each(|inbox| inbox.bucket = NONE);
        for index in (0..self.inboxes.len()).rev() {
            match self.inboxes.get_mut(index) {
                Some(&mut Inbox { route: Some(route), .. }) => self.chain(index, route),
                Some(Inbox { reader: None, next, .. }) => {
                    *next = mem::replace(&mut self.vacant, index as u32);
                }
                _ => {}
            }
        }
    }

    fn chain(&mut self, index: usize, route: Route) {
        let inboxes = &mut *self.inboxes;
        let Some(head) = inboxes.get_mut(route.bucket(inboxes.len())) else { return };
        let next = mem::replace(&mut head.bucket, index as u32);
        if let Some(inbox) = inboxes.get_mut(index) {
            (inbox.route, inbox.next) = (Some(route), next);
        }
    }

    fn unroute(&mut self, index: usize) {
        let inboxes = &mut *self.inboxes;
        let Some(inbox) = inboxes.get_mut(index) else { return };
        let (Some(route), next) = (inbox.route.take(), inbox.next) else { return };
        let head = inboxes.get_mut(route.bucket(inboxes.len()));
        let mut pointer = head.map(|head| &mut head.bucket);
        while let Some(&mut other) = pointer.as_deref_mut()
            && other as usize != index
        {
            pointer = inboxes.get_mut(other as usize).map(|other| &mut other.next);
        }
        if let Some(pointer) = pointer {
            *pointer = next;
        }
    }
}
