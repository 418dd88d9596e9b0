//! All that is not a completion: wake-ups, ticks, and news of the connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::liveness::{Liveness, Verdict};
use super::{Attempt, Call, Connection, Interest, Obstacle};
use crate::config::polled_cannot_wake;
use crate::reactor::{Deadline, Reminder, Sources, coarse_time};
use crate::transport::{Completions, PeerState};
use crate::{Error, Result};

/// How long a finished close waits for its last word to be confirmed, without a peer timeout.
const LINGER: Duration = Duration::from_secs(5);
/// Events are taken this often even if something is always ready.
const LIGHT_LOOKS: u8 = 255;
const WAKEUPS: Sources = Sources::COMPLETION.union(Sources::WAKE);

impl Connection {
    /// Arms the completion queue unless it is armed, and returns whether it had to.
    pub(crate) fn arm(&self) -> Result<bool> {
        if self.state.armed.get() {
            return Ok(false);
        }
        self.link.arm().map_err(|fault| self.conclude(Call::Wait, fault))?;
        self.state.armed.set(true);
        Ok(true)
    }

    /// What is ready; if that is nothing, the descriptor becomes readable once this changes.
    ///
    /// An event loop calls this after each message. So once the queue is armed, further calls make no
    /// system call for as long as something is ready.
    #[inline]
    pub(crate) fn ready_or_armed(&self, interest: Interest) -> Result<Interest> {
        let Some(left) = self.state.light_looks.get().checked_sub(1) else {
            return self.look_fully(interest);
        };
        let has_message = interest == Interest::READABLE && self.link.is_readable();
        let ready = if has_message { interest } else { self.ready(interest) };
        self.state.light_looks.set(if ready.is_empty() { 0 } else { left });
        Ok(ready)
    }

    #[inline(never)]
    fn look_fully(&self, interest: Interest) -> Result<Interest> {
        self.check_wakeable()?;
        self.take_events(Deadline::Now)?;
        // mlx5 would wake at once for what is in the queue already.
        _ = self.link.poll();
        self.arm()?;
        let ready = self.ready(interest);
        self.state.light_looks.set(if ready.is_empty() { 0 } else { LIGHT_LOOKS });
        Ok(ready)
    }

    pub(crate) fn check_wakeable(&self) -> Result<()> {
        self.check_process()?;
        if self.link.recv_mode().is_polled() { Err(polled_cannot_wake()) } else { Ok(()) }
    }

    /// Waits for the descriptor until `deadline`, and takes all its events. A hub does that itself.
    pub(crate) fn take_events(&self, deadline: Deadline) -> Result<()> {
        if self.inbox.is_some() {
            return Ok(());
        }
        self.handle(self.reactor().take_sources(deadline, Sources::empty())?)
    }

    /// Whether a call may go straight to its attempt, without [`begin_call`](Self::begin_call).
    #[inline(always)]
    pub(crate) fn is_undisturbed(&self) -> bool {
        !self.state.reminder.is_due()
    }

    /// Refuses a forked child, and takes a tick that is due: calls that keep succeeding must
    /// learn of a dead peer too.
    #[inline(always)]
    pub(crate) fn begin_call(&self) -> Result<()> {
        if self.is_undisturbed() || self.catch_up() { Ok(()) } else { Err(Error::forked()) }
    }

    pub(crate) fn reminder(&self) -> &Reminder {
        &self.state.reminder
    }

    /// Returns false in a forked child.
    #[cold]
    #[inline(never)]
    fn catch_up(&self) -> bool {
        if !self.generation().is_current() {
            return false;
        }
        match self.inbox {
            Some(_) => self.state.reminder.dismiss(),
            // What goes wrong here will do so again in a call that waits.
            None => self.state.reminder.renew(self.reactor(), || _ = self.check_on_peer_now()),
        }
        true
    }

    /// Looks for a disconnection or a tick, at most every few milliseconds. Wake-ups are left
    /// alone, because an event loop or another thread may be counting on them.
    #[inline]
    pub(crate) fn check_on_peer(&self) -> Result<()> {
        let now = coarse_time();
        if now == self.state.checked_at.replace(now) { Ok(()) } else { self.check_on_peer_now() }
    }

    #[cold]
    fn check_on_peer_now(&self) -> Result<()> {
        let leave = if self.state.armed.get() { WAKEUPS } else { Sources::WAKE };
        self.handle(self.reactor().take_sources(Deadline::Now, leave)?)?;
        // Whoever sleeps on the descriptor may have lost its reason to wake.
        if self.state.armed.get() && self.has_failed() {
            self.subscription.wake();
        }
        Ok(())
    }

    /// Whoever sets it must then wake the subscription.
    pub(crate) fn abort_flag(&self) -> &Arc<AtomicBool> {
        self.state.abort.get_or_init(Arc::default)
    }

    pub(crate) fn handle(&self, ready: Sources) -> Result<()> {
        if self.state.abort.get().is_some_and(|it| it.load(SeqCst)) {
            self.cut(Obstacle::Stopped);
        }
        if ready.intersects(WAKEUPS) {
            self.state.armed.set(false);
            self.state.light_looks.set(0);
            // SAFETY: this reads events only, and runs none of the application's code.
            unsafe { self.link.with_queues(|_, cq| cq.take_wakeup()) }?;
        }
        if ready.contains(Sources::TIMER) && self.inbox.is_none() {
            self.take_device_events()?;
        }
        // In a hub, a tick decides that for itself.
        let routine = if self.inbox.is_some() { Sources::TIMER } else { Sources::empty() };
        if !(ready - Sources::COMPLETION - Sources::LATE - routine).is_empty()
            && self.is_disconnected()
        {
            self.link.fail(Obstacle::Disconnected);
        }
        if ready.contains(Sources::LATE) {
            self.tick()?;
        }
        if ready.contains(Sources::TIMER) { self.tick() } else { Ok(()) }
    }

    /// All of a device's channels share that descriptor, so only hubs watch it: Linux would allow
    /// no more than 500 such channels in an event loop. This logs and wakes, and so may run the
    /// application's code.
    pub(super) fn take_device_events(&self) -> Result<()> {
        self.device.device.as_ref().map_or(Ok(()), |device| device.take_events())
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.endpoint.borrow_mut().inner.is_over()
    }

    fn tick(&self) -> Result<()> {
        // A live host is no reason to wait for ever for the last confirmation of a close.
        let peer = match self.link.is_closed() {
            true => PeerState::Unknown,
            false => self.endpoint.borrow_mut().inner.peer_state(),
        };
        // A hub polls whatever has news, so there this only serves to find signs of life.
        if self.inbox.is_none() || peer != PeerState::Alive {
            _ = self.link.poll();
        }
        let Some(mut liveness) = self.state.liveness.get().filter(|_| !self.has_failed()) else {
            return self.subscription.repeat(None);
        };
        let verdict = liveness.tick(self.link.signs_of_life(), peer);
        // Asking can be a system call, and a peer that answers its probes is connected.
        let answers = peer == PeerState::Unknown && verdict == Verdict::Alive;
        match verdict {
            _ if self.inbox.is_some() && !answers && self.is_disconnected() => {
                self.link.fail(Obstacle::Disconnected);
            }
            Verdict::Alive => {}
            Verdict::Probe => self.link.probe(),
            Verdict::Dead => self.link.fail(Obstacle::PeerTimeout),
        }
        self.state.liveness.set(Some(liveness));
        Ok(())
    }

    pub(super) fn watch_peer(&self, peer_timeout: Option<Duration>) -> Result<()> {
        self.start_ticking(peer_timeout).map(|()| self.state.reminder.start(self.reactor()))
    }

    fn start_ticking(&self, peer_timeout: Option<Duration>) -> Result<()> {
        self.state.liveness.set(peer_timeout.map(|_| Liveness::default()));
        self.subscription.repeat_in_step(peer_timeout.map(Liveness::tick_period))
    }

    /// Bounds the wait for a close's last confirmation, peer timeout or not. A call that would block
    /// takes its own ticks, so this needs no reminder, and starts no thread.
    pub(super) fn linger(&self, closed: Attempt<()>) -> Attempt<()> {
        match closed {
            Err(Obstacle::WouldBlock)
                if self.link.is_closed() && self.state.liveness.get().is_none() =>
            {
                // Without a timer there could be no bound, and the close itself has succeeded.
                self.start_ticking(Some(LINGER)).map_or(Ok(()), |()| Err(Obstacle::WouldBlock))
            }
            result => result,
        }
    }
}
