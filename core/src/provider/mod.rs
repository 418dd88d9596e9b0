//! What the protocols ask of a device: one reliable queue pair and its completions.
//!
//! The caller checks for room once, posts without failure, and rings once, so a sequence of
//! requests is never half posted. Discovery and connection are outside these traits.

pub mod barrier;
mod cache;
mod completion;
mod limits;
mod request;
mod shape;

use core::sync::atomic::{Ordering, fence};

pub use cache::{CACHE_LINE, Cache};
pub use completion::{Completion, Event, Fault, Report, Status, Ticket, Work};
pub use limits::{Capabilities, Limits};
pub use request::{Access, Atomic, Direction, Flags, Imm, Local, Padded, Page, Remote, Source};
pub use shape::{Gather, Request, ShapeError, Shapes};

/// The send and receive queues of one reliable connection.
///
/// A request is *unfinished* from when it is posted until [`retire`](Self::retire) counts it.
/// Every posting method has the same duties for its caller, the **posting rules**:
///
/// - fewer than [`Limits::send_depth`] requests are unfinished;
/// - inline bytes are at most [`Limits::max_inline`];
/// - the operation is among [`Limits::capabilities`];
/// - registered memory stays mapped until the request is finished or [`stop`](Self::stop) has
///   succeeded, and no reference covers memory that the device will write.
///
/// An empty source or destination is legal, and reaches the device as no segment at all.
///
/// # Safety
///
/// The implementation touches only memory that was posted, and none once its request is
/// finished, its receive has completed or `stop` has succeeded. It executes requests in order,
/// except that a later one may overtake a READ or an atomic unless it has [`Flags::FENCE`].
/// No method calls back into the link that owns the queue pair.
pub unsafe trait QueuePair {
    /// The number that this queue pair's completions carry.
    fn id(&self) -> u32;

    /// What the device granted. Only [`Capabilities::IN_ORDER_PLACEMENT`] and
    /// [`Capabilities::UNORDERED_WRITES`] may change, when the connection is established.
    fn limits(&self) -> Limits;

    /// Posts an RDMA WRITE. With an immediate, it also consumes one of the peer's receives.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair).
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags);

    /// Posts a WRITE with an immediate, and [rings](Self::ring). This is all that most messages
    /// take, so a type that chooses among providers overrides it to choose once.
    ///
    /// # Errors
    ///
    /// Those of `ring`.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair).
    #[inline(always)]
    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        // SAFETY: passed on to the caller.
        unsafe { self.write(from, to, Some(imm), flags) };
        self.ring()
    }

    /// A cheaper way to an inline WRITE, which saves putting its bytes together first. It may post
    /// one, and otherwise does nothing and returns false.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair).
    #[inline(always)]
    unsafe fn write_padded(&mut self, from: Padded<'_>, to: Remote, flags: Flags) -> bool {
        let _ = (from, to, flags);
        false
    }

    /// The same for the commonest request, after which it [rings](Self::ring) without fail.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair).
    #[inline(always)]
    unsafe fn write_padded_and_ring(
        &mut self,
        from: Padded<'_>,
        to: Remote,
        imm: Option<Imm>,
        flags: Flags,
    ) -> bool {
        let _ = (from, to, imm, flags);
        false
    }

    /// Posts a SEND.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair).
    unsafe fn send(&mut self, from: Source<'_>, flags: Flags);

    /// Posts an RDMA READ of `into.len` bytes.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair), and `flags` has no [`Flags::FENCE`], which siw refuses.
    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags);

    /// Posts one WRITE or READ for each page, at its offset from `grant`, without flags. A provider
    /// overrides this if it can post a run of like requests more cheaply, and a type that chooses
    /// among providers to choose once.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair), for each request. No page is empty, though the list may be.
    #[inline]
    unsafe fn post_pages(&mut self, direction: Direction, grant: Remote, pages: &[Page]) {
        for page in pages {
            let (local, remote, flags) = (page.local(), grant.offset(page.offset), Flags::empty());
            // SAFETY: passed on to the caller.
            unsafe {
                match direction {
                    Direction::Write => self.write(Source::Registered(local), remote, None, flags),
                    Direction::Read => self.read(remote, local, flags),
                }
            }
        }
    }

    /// Posts an atomic operation, which stores the word's earlier value in `into`, in the CPU's
    /// byte order. A provider without [`Capabilities::ATOMICS`] is never asked.
    ///
    /// # Safety
    ///
    /// The [posting rules](QueuePair). Both addresses are multiples of 8, and `into.len` is 8.
    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        let _ = (operation, at, into, flags);
    }

    /// What [`post_request`](Self::post_request) takes. It never changes. A provider that
    /// overrides this overrides that too.
    fn shapes(&self) -> Shapes {
        Shapes::BASIC
    }

    /// Posts a SEND or WRITE of any shape: with an immediate, or gathered from several spans.
    /// Links never call it. The default passes what is [basic](Shapes::BASIC) on to
    /// [`send`](Self::send) and [`write`](Self::write).
    ///
    /// # Errors
    ///
    /// What [`Request::check`] finds. Nothing has then been posted.
    ///
    /// # Safety
    ///
    /// Those of the [posting rules](QueuePair) that are about room and memory.
    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        request.check(self.limits(), Shapes::BASIC)?;
        let from = match request.from {
            Gather::Inline(bytes) => Source::Inline(bytes),
            Gather::List([]) => Source::Inline(&[]),
            Gather::List([span, ..]) => Source::Registered(*span),
        };
        // SAFETY: the shape has been checked, and the rest is passed on to the caller.
        unsafe {
            match request.to {
                Some(to) => self.write(from, to, request.imm, request.flags),
                None => self.send(from, request.flags),
            }
        }
        Ok(())
    }

    /// Posts a receive, which takes effect without [`ring`](Self::ring). Receives complete in
    /// the order posted.
    ///
    /// # Safety
    ///
    /// Fewer than [`Limits::recv_depth`] receives await [`CompletionQueue::poll`]. `into` is not
    /// empty, and stays mapped and unreferenced until it completes or `stop` has succeeded.
    unsafe fn post_recv(&mut self, into: Local);

    /// Takes note of an [`Event::Finished`], and returns how many more requests are now
    /// finished, counting from the oldest. That is zero while an earlier READ is outstanding,
    /// on a device that completes out of order.
    ///
    /// # Safety
    ///
    /// Every ticket of this queue pair is passed once, in the order polled, and no other.
    unsafe fn retire(&mut self, ticket: Ticket) -> u32;

    /// Says which request has [failed](Work::Request): how many unfinished ones were posted before
    /// it. It is `None` if the ticket is of no unfinished request, or the provider cannot tell.
    fn position_of(&self, ticket: Ticket) -> Option<u32> {
        let _ = ticket;
        None
    }

    /// Keeps later loads after earlier ones, for memory that the device writes. Polled delivery
    /// calls it between a marker and its record. The default suits a device that is software on
    /// this machine's CPUs.
    #[inline]
    fn acquire_barrier(&self) {
        fence(Ordering::Acquire);
    }

    /// Finishes earlier loads and stores before later stores reach the device. It precedes a
    /// return of ring space, so that the peer cannot overwrite bytes still being read or
    /// cleared. The default suits a device that is software on this machine's CPUs.
    #[inline]
    fn release_barrier(&self) {
        fence(Ordering::Release);
    }

    /// The CPU's data cache, if the device does not snoop it. The answer never changes. The queues
    /// look after their own memory, and whoever posts after the payload.
    #[inline(always)]
    fn cache(&self) -> Option<&dyn Cache> {
        None
    }

    /// Hands the requests posted since the last call to the device. Does nothing if there are
    /// none.
    ///
    /// # Errors
    ///
    /// Why the device did not get them. The link then fails.
    fn ring(&mut self) -> Result<(), Fault>;

    /// Ends the device's work for good. Outstanding requests and receives need not complete.
    /// After success, further calls succeed and do nothing, and nothing more may be posted.
    ///
    /// # Errors
    ///
    /// Why the device may still be at work. Posted memory must then not be freed.
    fn stop(&mut self) -> Result<(), Fault>;
}

/// Where the completions of one or more queue pairs arrive.
///
/// # Safety
///
/// The implementation reports only finished work, and only after the barrier that makes the
/// device's writes visible. It reports every request that has [`Flags::SIGNALLED`], and may
/// report others. No method calls back into the link that is polling.
pub unsafe trait CompletionQueue {
    /// Takes the oldest completion.
    fn poll(&mut self) -> Option<Completion>;

    /// Takes the oldest completion, with all that the device says of it. Links never call it.
    fn poll_report(&mut self) -> Option<Report> {
        self.poll().map(Report::from)
    }

    /// A cheaper way to the commonest completion. It may take the oldest one if that is an
    /// [`Event::Immediate`] of the queue pair `queue`, and otherwise leaves it for `poll`.
    #[inline(always)]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        let _ = queue;
        None
    }

    /// A cheaper way to find nothing. It may return true if `poll` would return `None`, and has no
    /// other work to do.
    #[inline(always)]
    fn is_empty(&mut self) -> bool {
        false
    }

    /// Asks for one wake-up at the next completion. One that arrived earlier wakes nobody, so
    /// poll again before sleeping.
    ///
    /// # Errors
    ///
    /// Why the device could not be asked.
    fn arm(&mut self) -> Result<(), Fault>;

    /// Counts a wake-up that was delivered past this value, as an interrupt is. Some devices ignore
    /// [`arm`](Self::arm) until the last one has been counted.
    #[inline]
    fn event_received(&mut self) {}
}
