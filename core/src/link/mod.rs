//! A message channel over one queue pair.

mod bulk;
mod cache;
mod complete;
mod engine;
mod fast;
mod fragments;
mod handover;
#[cfg(feature = "inspect")]
mod inspect;
mod message;
mod polled;
mod post;
mod receive;
mod send;
mod setup;
mod slot;

use core::cell::UnsafeCell;
use core::ops::Deref;
use core::ptr::NonNull;

pub(crate) use self::engine::Endpoint;
use self::engine::Engine;
#[cfg(feature = "inspect")]
pub use self::inspect::Snapshot;
pub use self::message::Message;
pub use self::setup::{Role, Setup};
pub use self::slot::Slot;
use crate::error::Error;
use crate::flow::Phase;
use crate::provider::{CompletionQueue, QueuePair};
use crate::stats::Stats;
use crate::terms::Mode;
use crate::transfer::Bulk;

/// One end of a full-duplex, flow-controlled message channel. [`Setup`] makes one.
///
/// Nothing blocks. A call that returns [`Error::WouldBlock`] has emptied the completion queue
/// and posted all that it could, so to sleep: [`arm`](Self::arm), repeat the call, and only then
/// wait for the wake-up, and [count](Self::event_received) it.
///
/// It needs a completion queue to itself, or a share of one from [`demux`](crate::demux). Any other
/// queue pair's completion ends it with [`Error::Stray`].
///
/// Methods take `&self`, so that messages can be held while sending. The link is `Send`, but
/// not `Sync`. Dropping it does not stop the device: see [`stop`](Self::stop).
#[derive(Debug)]
pub struct Link<Q, C, T = ()>(UnsafeCell<Engine<Q, C, T>>);

// SAFETY: the pointers lead to memory that this link alone uses, and its slots and messages
// borrow it, so none of them stays behind.
unsafe impl<Q: Send, C: Send, T: Send> Send for Link<Q, C, T> {}

impl<Q: QueuePair, C: CompletionQueue, T: Bulk> Link<Q, C, T> {
    fn from_engine(engine: Engine<Q, C, T>) -> Self {
        Self(UnsafeCell::new(engine))
    }

    #[inline(always)]
    fn with<R>(&self, call: impl FnOnce(&mut Engine<Q, C, T>) -> R) -> R {
        // SAFETY: the link is not `Sync`, no closure passed here runs the application's code or
        // drops a slot or message, and providers promise not to call back.
        call(unsafe { &mut *self.0.get() })
    }

    #[inline(always)]
    fn endpoint(&self) -> NonNull<Endpoint> {
        // SAFETY: a field of a live value is not null. No reference is formed.
        unsafe { NonNull::new_unchecked(&raw mut (*self.0.get()).end) }
    }

    /// Sends one message at once, behind any that were committed. On success its notification
    /// has been posted; on [`Error::WouldBlock`] it has not been queued.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] for want of room, a credit or a send-queue slot. [`Error::TooLarge`],
    /// [`Error::Reserved`], [`Error::Shutdown`], or the link's failure.
    #[inline(always)]
    pub fn try_send(&self, message: &[u8]) -> Result<(), Error> {
        self.with(|engine| engine.send(message))
    }

    /// Like [`try_send`](Self::try_send), for one message made of `parts` in order.
    ///
    /// # Errors
    ///
    /// Those of `try_send`, for the length of the whole.
    #[inline]
    pub fn try_send_vectored<P: Deref<Target = [u8]>>(&self, parts: &[P]) -> Result<(), Error> {
        let len = parts.iter().fold(0, |len: usize, part| len.saturating_add(part.len()));
        let path = self.with(|engine| engine.prepare_to_send(len))?;
        // `deref` is the application's code, so it runs outside the link's calls, on a slot.
        // SAFETY: the record has room, and the slot ends within this borrow of the link.
        let mut slot = unsafe { Slot::open(self.endpoint(), len as u32, path) };
        let mut rest = &mut *slot;
        for part in parts.iter().map(Deref::deref) {
            if let Some(room) = rest.split_off_mut(..part.len()) {
                room.copy_from_slice(part);
            }
        }
        slot.commit();
        self.with(Engine::send_committed)
    }

    /// Reserves room for a message of up to `len` bytes. One slot can be open at a time. If the
    /// ring is full, committed messages are flushed.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] for want of room. [`Error::TooLarge`], [`Error::Reserved`],
    /// [`Error::Shutdown`], or the link's failure.
    #[inline(always)]
    pub fn try_reserve(&self, len: usize) -> Result<Slot<'_>, Error> {
        let path = self.with(|engine| engine.make_room(len))?;
        // SAFETY: `make_room` succeeded, and the slot borrows the link.
        Ok(unsafe { Slot::open(self.endpoint(), len as u32, path) })
    }

    /// Posts all committed messages as one batch, and any returns that are due.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] means that some of this awaits a credit or a send-queue slot. Repeat
    /// the call until it succeeds before ceasing to poll, or the peer may wait for ever. Any other
    /// error is the link's failure.
    #[inline(always)]
    pub fn try_flush(&self) -> Result<(), Error> {
        self.with(Engine::flush)
    }

    /// Takes the next message. `None` is the clean end of the peer's messages. After a failure,
    /// what was delivered before it comes first.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] if none has arrived, or the link's failure.
    #[inline(always)]
    pub fn try_recv(&self) -> Result<Option<Message<'_>>, Error> {
        let record = self.with(Engine::receive)?;
        // SAFETY: the record has just been handed out, and the message borrows the link.
        Ok(record.map(|record| unsafe { Message::new(self.endpoint(), record) }))
    }

    /// Whether it is certain that nothing has arrived and nothing is due, even once the messages
    /// held are dropped.
    #[inline(always)]
    pub(crate) fn is_caught_up(&self) -> bool {
        self.with(Engine::is_caught_up)
    }

    /// Takes a message that is known to have arrived, and tells the peer nothing.
    #[inline(always)]
    pub(crate) fn take_arrived(&self) -> Option<Message<'_>> {
        let record =
            self.with(|engine| engine.has_record().then(|| engine.end.hand_out()))?.ok()?;
        // SAFETY: as in `try_recv`.
        Some(unsafe { Message::new(self.endpoint(), record) })
    }

    /// Takes all completions and posts what is due, committed messages included.
    ///
    /// # Errors
    ///
    /// The link's failure, unless it had closed by then.
    #[inline(always)]
    pub fn poll(&self) -> Result<(), Error> {
        self.with(Engine::poll)
    }

    /// Asks the device for one wake-up, at the next completion. Polled data makes none.
    ///
    /// # Errors
    ///
    /// [`Error::Provider`] if the device cannot be reached.
    pub fn arm(&self) -> Result<(), Error> {
        self.with(|engine| engine.cq.arm()).map_err(Error::Provider)
    }

    /// Counts a wake-up. Call it exactly once for each interrupt or event that the device has
    /// delivered, before arming again: mlx5 ignores an [`arm`](Self::arm) whose count is wrong.
    pub fn event_received(&self) {
        self.with(|engine| engine.cq.event_received());
    }

    /// Ends this direction behind the messages already committed. Receiving goes on.
    ///
    /// # Errors
    ///
    /// [`Error::Reserved`] while a slot is open.
    pub fn shutdown(&self) -> Result<(), Error> {
        self.with(Engine::shutdown)
    }

    /// Shuts down, and succeeds once the peer's device has all of this end's messages and its
    /// FIN. The peer then reads to a clean end, whatever becomes of this end.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] until then, [`Error::Reserved`], or the link's failure.
    pub fn try_shutdown(&self) -> Result<(), Error> {
        self.with(Engine::deliver_fin)
    }

    /// Shuts down, and succeeds once each end has consumed all of the other's messages. The
    /// queue pair may then be destroyed.
    ///
    /// # Errors
    ///
    /// [`Error::WouldBlock`] until then, [`Error::Reserved`], or the link's failure.
    /// [`Error::Unread`] does no harm: receive and drop the messages, and call this again.
    pub fn try_close(&self) -> Result<(), Error> {
        self.with(Engine::close)
    }

    /// Whether closing has succeeded, and [`try_close`](Self::try_close) at most awaits the
    /// confirmation of this end's last word. That wait may be cut short.
    pub fn is_closed(&self) -> bool {
        self.with(|engine| engine.end.is_closed() && engine.end.is(Phase::ACK_SENT))
    }

    /// Whether [`try_recv`](Self::try_recv) would not block, as of the last poll.
    #[inline(always)]
    pub fn is_readable(&self) -> bool {
        self.with(|engine| {
            engine.has_record() || engine.end.is(Phase::FIN_RECEIVED | Phase::FAILED)
        })
    }

    /// Whether [`try_send`](Self::try_send) of `len` bytes would not block, as of the last poll.
    pub fn is_writable(&self, len: usize) -> bool {
        self.with(|Engine { end, .. }| end.check_writing(len).is_err() || end.can_send(len as u32))
    }

    /// Whether the messages held leave the peer no room for one of the largest size, so that
    /// waiting for the next might never end.
    pub fn is_pinned(&self) -> bool {
        self.with(|engine| engine.end.is_pinned())
    }

    /// Whether the peer has finished sending. Some of its messages may still be unread.
    #[inline]
    pub fn peer_has_shut_down(&self) -> bool {
        self.with(|engine| engine.end.is(Phase::FIN_RECEIVED))
    }

    /// Asks the peer's device for a sign of life, unless that is already under way. The peer's
    /// application takes no part.
    pub fn probe(&self) {
        self.with(|engine| {
            if engine.end.state.queue.until_probe == 0 {
                engine.end.state.phase.insert(Phase::PROBE_DUE);
            }
            engine.post_due();
        });
    }

    /// Whether a [`probe`](Self::probe) is unanswered, as of the last poll.
    pub fn is_probing(&self) -> bool {
        self.with(|Engine { end, .. }| end.is(Phase::PROBE_DUE) || end.state.queue.until_probe > 0)
    }

    /// A count that rises whenever a completion proves that the peer's device is there.
    pub fn signs_of_life(&self) -> u64 {
        self.with(|Engine { end, .. }| {
            end.answers + end.stats.data_receives + end.stats.control_receives
        })
    }

    /// Ends the link for a cause that only the caller can see, such as a disconnection or a
    /// timeout. Completions are taken first, so nothing delivered is lost. A cause that is not
    /// [fatal](Error::is_fatal) is recorded as [`Error::Stopped`].
    pub fn fail(&self, cause: Error) {
        self.with(|engine| {
            engine.drain();
            engine.end.fail(cause.made_fatal());
        });
    }

    /// What has ended the link, if anything has.
    #[inline]
    pub fn failure(&self) -> Option<Error> {
        self.with(|engine| engine.end.state.failure)
    }

    /// Stops the queue pair. Only after this succeeds may the link's memory be freed or reused.
    ///
    /// # Errors
    ///
    /// [`Error::Provider`] if the device may still be at work.
    pub fn stop(&self) -> Result<(), Error> {
        self.with(Engine::stop)
    }

    /// The longest message, in either direction.
    #[inline]
    pub fn max_message(&self) -> usize {
        self.with(|engine| engine.end.terms.max_message as usize)
    }

    /// The size of each direction's ring.
    pub fn ring_size(&self) -> usize {
        self.with(|engine| engine.end.terms.ring_size as usize)
    }

    /// How this end announces its messages.
    pub fn send_mode(&self) -> Mode {
        self.with(|engine| engine.end.terms.outgoing)
    }

    /// How the peer announces its messages.
    pub fn recv_mode(&self) -> Mode {
        self.with(|engine| engine.end.terms.incoming)
    }

    /// The counters.
    #[inline]
    pub fn stats(&self) -> Stats {
        self.with(|engine| engine.end.stats)
    }

    /// Lends the queues, to wait on them.
    ///
    /// # Safety
    ///
    /// `call` does not post, poll, retire or stop, and replaces neither queue. It does not use
    /// this link, or its slots and messages.
    #[inline]
    pub unsafe fn with_queues<R>(&self, call: impl FnOnce(&mut Q, &mut C) -> R) -> R {
        self.with(|engine| call(&mut engine.qp, &mut engine.cq))
    }
}
