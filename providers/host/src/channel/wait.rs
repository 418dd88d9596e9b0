//! Waiting: turning the link's attempts into calls that block, and attending to all that is not
//! a completion.

use std::cell::Cell;
use std::hint;
use std::time::Duration;

use immring_core::Error as LinkError;
use immring_core::provider::{Fault, Status};
use immring_verbs::{AsyncFailure, Driver};

use super::Channel;
use super::events::Sources;
use super::liveness::{Liveness, Verdict};
use crate::os::{Deadline, coarse_time};
use crate::{Config, Error, ErrorKind, Result};

pub(crate) type Attempt<T> = Result<T, LinkError>;

/// How long a finished close waits for its last word to be confirmed, without a peer timeout.
const LINGER: Duration = Duration::from_secs(5);

/// A longer spin looks out for a dead peer meanwhile. A shorter one saves the system call.
const BRIEF_SPIN: Duration = Duration::from_millis(10);

/// What a channel remembers between waits.
#[derive(Debug)]
pub(super) struct Waiting {
    /// How long to spin before sleeping. `None` never sleeps.
    spin: Option<Duration>,
    /// Whether the next completion will make the descriptor readable, or one already has.
    armed: Cell<bool>,
    liveness: Cell<Liveness>,
    ticking: Cell<bool>,
    /// The traffic count at the last call that would have blocked, and when such a call last
    /// looked at the descriptor.
    idle: Cell<(u64, i64)>,
    /// The failure, once the peer has been told of it.
    ended_by: Cell<Option<LinkError>>,
}

impl Waiting {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            spin: (!config.spins()).then_some(config.spin_before_sleep),
            armed: Cell::new(false),
            liveness: Cell::default(),
            ticking: Cell::new(false),
            idle: Cell::default(),
            ended_by: Cell::new(None),
        }
    }
}

/// The clocks of one blocking call, read only once it has to wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    deadline: Deadline,
    spin_until: Deadline,
}

/// What a blocked call does before its next attempt.
pub(crate) enum Pause {
    None,
    /// As a prelude to sleep.
    BriefSpin,
    Spin,
    /// Until the descriptor is readable. Then it calls [`Channel::attend`].
    Sleep(Deadline),
}

impl Channel {
    /// Repeats `attempt` until it succeeds or fails. `action` follows "cannot" in an error.
    #[inline(always)]
    pub(crate) fn block<T>(
        &self,
        action: &'static str,
        timeout: &Cell<Option<Duration>>,
        mut attempt: impl FnMut() -> Attempt<T>,
    ) -> Result<T> {
        self.check_process()?;
        let mut patience = None;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(obstacle) => self.pause(action, obstacle, timeout.get(), &mut patience)?,
            }
        }
    }

    /// [`block`](Self::block), for an attempt that is inlined and may be repeated after any error.
    #[inline(always)]
    pub(crate) fn block_rarely(
        &self,
        action: &'static str,
        attempt: impl Fn() -> Attempt<()>,
    ) -> Result<()> {
        if self.link.generation.is_current() && attempt().is_ok() {
            return Ok(());
        }
        apart(move || self.block(action, &self.send_timeout, attempt))
    }

    /// Makes one attempt.
    #[inline(always)]
    pub(crate) fn once<T>(
        &self,
        action: &'static str,
        attempt: impl FnOnce() -> Attempt<T>,
    ) -> Result<T> {
        self.check_process()?;
        attempt().map_err(|obstacle| self.give_up(action, obstacle))
    }

    /// A forked child has neither the rings nor the right to touch the queues.
    #[inline(always)]
    pub(crate) fn check_process(&self) -> Result<()> {
        #[cold]
        fn forked() -> Error {
            immring_verbs::Error::Forked.into()
        }
        if self.link.generation.is_current() { Ok(()) } else { Err(forked()) }
    }

    #[inline(never)]
    fn pause(
        &self,
        action: &'static str,
        obstacle: LinkError,
        timeout: Option<Duration>,
        patience: &mut Option<Patience>,
    ) -> Result<()> {
        match self.plan_pause(action, obstacle, timeout, patience)? {
            Pause::None => {}
            // rxe is kernel threads, which may be waiting for this very CPU.
            Pause::Spin if self.provider == immring_rxe::Rxe::NAME => std::thread::yield_now(),
            Pause::BriefSpin | Pause::Spin => hint::spin_loop(),
            Pause::Sleep(deadline) => self.attend(deadline)?,
        }
        Ok(())
    }

    /// A call sleeps only after an attempt that was made while the queue was armed. That attempt
    /// saw every earlier completion, and every later one makes the descriptor readable.
    pub(crate) fn plan_pause(
        &self,
        action: &'static str,
        obstacle: LinkError,
        timeout: Option<Duration>,
        patience: &mut Option<Patience>,
    ) -> Result<Pause> {
        if obstacle != LinkError::WouldBlock || self.in_hub {
            return Err(self.explain(action, obstacle));
        }
        let Patience { deadline, spin_until } = *patience.get_or_insert_with(|| {
            let spin_until = match self.waiting.spin {
                Some(Duration::ZERO) => Deadline::Now,
                spin => Deadline::after(spin),
            };
            Patience { deadline: Deadline::after(timeout), spin_until }
        });
        if deadline.has_passed() {
            // A caller whose timeouts are all short must learn of a dead peer too.
            self.glance()?;
            return Err(Error::new(ErrorKind::TimedOut, "the timeout has passed").during(action));
        }
        if !spin_until.has_passed() {
            if self.waiting.spin.is_some_and(|spin| spin <= BRIEF_SPIN) {
                return Ok(Pause::BriefSpin);
            }
            self.glance()?;
            return Ok(Pause::Spin);
        }
        Ok(if self.arm_queue()? { Pause::None } else { Pause::Sleep(deadline) })
    }

    /// Arms the completion queue unless it is armed, and returns whether it had to.
    pub(crate) fn arm_queue(&self) -> Result<bool> {
        if self.waiting.armed.get() {
            return Ok(false);
        }
        self.link.arm().map_err(|fault| self.explain("wait", fault))?;
        self.waiting.armed.set(true);
        Ok(true)
    }

    /// A caller that only ever tries must still learn of a dead peer. While messages flow, this
    /// reads no clock.
    #[inline(never)]
    fn give_up(&self, action: &'static str, obstacle: LinkError) -> Error {
        if obstacle == LinkError::WouldBlock && !self.in_hub {
            let stats = self.link.stats();
            let (before, glanced) = self.waiting.idle.get();
            let traffic = stats.messages_sent.wrapping_add(stats.messages_received);
            self.waiting.idle.set((traffic, glanced));
            if traffic == before
                && let Err(error) = self.glance()
            {
                return error;
            }
        }
        self.explain(action, obstacle)
    }

    /// Looks for a disconnection or a tick, at most every few milliseconds. Wake-ups are left
    /// alone, because an event loop or another thread may be counting on them.
    fn glance(&self) -> Result<()> {
        let (traffic, glanced) = self.waiting.idle.get();
        let now = coarse_time();
        if now == glanced {
            return Ok(());
        }
        self.waiting.idle.set((traffic, now));
        let ready = self.events.wait(Deadline::Now)?;
        let keep = if self.waiting.armed.get() {
            Sources::COMPLETION | Sources::BELL
        } else {
            Sources::empty()
        };
        self.take_events(ready, keep)?;
        // Whoever sleeps on the descriptor may have lost its reason to wake.
        if self.waiting.armed.get() && self.link.failure().is_some() {
            self.events.bell.ring();
        }
        Ok(())
    }

    /// Waits for the descriptor until `deadline`, and takes all its events.
    pub(crate) fn attend(&self, deadline: Deadline) -> Result<()> {
        let ready = self.events.wait(deadline)?;
        if ready.intersects(Sources::COMPLETION | Sources::BELL) {
            self.waiting.armed.set(false);
        }
        self.take_events(ready, Sources::empty())
    }

    fn take_events(&self, mut ready: Sources, keep: Sources) -> Result<()> {
        if ready.contains(Sources::TIMER) && !self.in_hub {
            ready |= Sources::DEVICE;
        }
        if ready.contains(Sources::DEVICE) {
            self.domain.dispatch_events()?;
        }
        // SAFETY: this reads events only, and runs none of the application's code.
        let failure = unsafe {
            self.link.with_queues(|qp, cq| self.events.take_from_device(ready - keep, qp, cq))
        }?;
        if let Some(failure) = failure {
            self.link.fail(match failure {
                // siw calls a READ with a bad key an invalid request.
                AsyncFailure::Access | AsyncFailure::InvalidRequest => {
                    LinkError::Device(Status::LocalAccess)
                }
                AsyncFailure::CompletionQueue => LinkError::Device(Status::Overrun),
                AsyncFailure::Device => LinkError::Provider(Fault::Doorbell(libc::ENODEV)),
                _ => LinkError::Disconnected,
            });
        }
        if ready.intersects(Sources::CONNECTION | Sources::BELL)
            && self.peer.borrow_mut().is_gone(&self.events)
        {
            self.link.fail(LinkError::Disconnected);
        }
        if ready.contains(Sources::TIMER) && self.events.timer.take() {
            self.tick()?;
        }
        Ok(())
    }

    fn tick(&self) -> Result<()> {
        _ = self.link.poll();
        if self.link.failure().is_some() {
            return self.events.timer.repeat(None);
        }
        let mut liveness = self.waiting.liveness.get();
        match liveness.tick(self.link.signs_of_life()) {
            Verdict::Alive => {}
            Verdict::Probe => self.link.probe(),
            Verdict::Dead => self.link.fail(LinkError::PeerTimeout),
        }
        self.waiting.liveness.set(liveness);
        Ok(())
    }

    pub(super) fn start_ticking(&self, peer_timeout: Option<Duration>) -> Result<()> {
        self.waiting.ticking.set(peer_timeout.is_some());
        self.events.timer.repeat(peer_timeout.map(Liveness::tick_period))
    }

    pub(crate) fn attempt_close(&self) -> Attempt<()> {
        self.closing.set(true);
        self.linger(self.link.try_close())
    }

    /// Bounds the wait for a close's last confirmation, peer timeout or not.
    pub(crate) fn linger(&self, closed: Attempt<()>) -> Attempt<()> {
        match closed {
            Err(LinkError::WouldBlock) if self.link.is_closed() && !self.waiting.ticking.get() => {
                // Without a timer there could be no bound, and the close itself has succeeded.
                self.start_ticking(Some(LINGER)).map_or(Ok(()), |()| Err(LinkError::WouldBlock))
            }
            result => result,
        }
    }

    /// Turns an obstacle into an error. At the first sight of a failure, it also tells the peer,
    /// which might otherwise wait for as long as the application keeps the channel.
    #[inline(never)]
    pub(crate) fn explain(&self, action: &'static str, obstacle: LinkError) -> Error {
        if obstacle == LinkError::WouldBlock {
            return Error::WOULD_BLOCK;
        }
        Error::from(if obstacle.is_fatal() { self.abort(obstacle) } else { obstacle })
            .during(action)
    }

    /// Ends the channel unless it has ended, and returns the cause to report.
    pub(crate) fn abort(&self, mut cause: LinkError) -> LinkError {
        if let Some(first) = self.waiting.ended_by.get() {
            return first;
        }
        self.link.fail(cause);
        if cause == LinkError::Device(Status::Flushed) {
            // The device may know the reason behind the flush.
            _ = self.take_events(Sources::DEVICE, Sources::empty());
            cause = self.link.failure().unwrap_or(cause);
        }
        let mut peer = self.peer.borrow_mut();
        // A device that has stopped answering need not be dead: its owner may just have left.
        if cause == LinkError::Device(Status::RetriesExhausted) && peer.is_gone(&self.events) {
            cause = LinkError::Disconnected;
        }
        // Without transfers the peer's only keys in use are those of its ring and its receives,
        // which end with its process. Its kernel may remove them before it announces that.
        let lost_key =
            matches!(cause, LinkError::Device(Status::RemoteAccess | Status::RemoteOperation));
        if lost_key && self.transfers_started.get() == 0 {
            cause = LinkError::Disconnected;
        }
        tracing::debug!(addresses = ?peer.addresses(), %cause, "channel failed");
        self.waiting.ended_by.set(Some(cause));
        // If this fails, it is tried again before any memory is given back.
        _ = self.link.stop();
        peer.disconnect();
        self.events.bell.ring();
        cause
    }
}

/// Keeps a slow path out of the application's code.
#[cold]
#[inline(never)]
fn apart<R>(call: impl FnOnce() -> R) -> R {
    call()
}
