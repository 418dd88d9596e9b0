//! Queues whose requests are carried out as they are posted.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use immring::transport::{Completions, Watcher};
use immring_core::provider::{
    Access, Capabilities, Completion, CompletionQueue, Event, Fault, Flags, Imm, Limits, Local,
    QueuePair, Remote, Source, Status, Ticket,
};
use immring_core::racy;

use crate::memory::KeyTable;

/// One end's handle on a connection: its queue pair, and its completion queue too.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    sides: Arc<Mutex<[Side; 2]>>,
    is_first: bool,
    pub(crate) depths: (u32, u32),
}

#[derive(Debug, Default)]
pub(crate) struct Side {
    pub(crate) keys: Arc<KeyTable>,
    /// The watchers of the endpoint and of the completion queue.
    pub(crate) news: Option<Arc<dyn Watcher>>,
    pub(crate) sleeper: Option<Arc<dyn Watcher>>,
    pub(crate) ready: bool,
    pub(crate) stopped: bool,
    receives: VecDeque<Local>,
    events: VecDeque<Event>,
    /// Requests since the last that was signalled. Their number is the next ticket.
    unreported: u32,
    armed: bool,
}

impl Side {
    fn report(&mut self, event: Event) {
        self.events.push_back(event);
        if std::mem::take(&mut self.armed) {
            self.sleeper.iter().for_each(|watcher| watcher.wake());
        }
    }

    fn fail(&mut self, status: Status) {
        if !std::mem::replace(&mut self.stopped, true) {
            self.report(Event::Failed(status));
        }
    }

    /// Copies a payload of `sender`'s to this side's memory, and returns its length.
    fn place(
        &self,
        sender: &Self,
        from: Source<'_>,
        to: Remote,
        right: Access,
        room: u32,
    ) -> Result<u32, Status> {
        let (ours, theirs) = (self.keys.lock(), sender.keys.lock());
        let (from, len) = match from {
            Source::Inline(bytes) => (Some(bytes.as_ptr().cast_mut()), bytes.len() as u32),
            Source::Registered(it) => {
                (theirs.locate(it.key, it.addr, it.len, Access::empty()), it.len)
            }
        };
        let from = from.ok_or(Status::LocalProtection)?;
        if len > room {
            return Err(Status::RemoteInvalidRequest);
        }
        let to = ours.locate(to.key, to.addr, len, right).ok_or(Status::RemoteAccess)?;
        // SAFETY: both spans have been checked, and stay registered while the tables are locked.
        unsafe { racy::copy(from, to, len as usize) };
        Ok(len)
    }
}

impl Port {
    pub(crate) fn pair() -> [Self; 2] {
        let sides = Arc::<Mutex<[Side; 2]>>::default();
        [true, false].map(|is_first| Self { sides: sides.clone(), is_first, depths: (0, 0) })
    }

    /// Lends this end's side, and the peer's.
    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut Side, &mut Side) -> R) -> R {
        let [first, second] = &mut *self.sides.lock().unwrap();
        if self.is_first { call(first, second) } else { call(second, first) }
    }

    /// A request that fails ends the connection, as on a NIC.
    fn execute(&self, flags: Flags, request: impl FnOnce(&Side, &mut Side) -> Result<(), Status>) {
        self.with(|ours, theirs| {
            ours.unreported += 1;
            let is_open = !ours.stopped && !theirs.stopped;
            if let Err(status) = if is_open { request(ours, theirs) } else { Err(Status::Flushed) }
            {
                ours.fail(status);
                theirs.fail(Status::Flushed);
            } else if flags.contains(Flags::SIGNALLED) {
                let ticket = Ticket(std::mem::take(&mut ours.unreported));
                ours.report(Event::Finished(ticket));
            }
        });
    }
}

// SAFETY: requests run in order, within the call that posts them, and not once a side has stopped.
unsafe impl QueuePair for Port {
    fn id(&self) -> u32 {
        self.is_first.into()
    }

    fn limits(&self) -> Limits {
        let capabilities = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED;
        Limits::new(self.depths.0, self.depths.1, 256, capabilities)
    }

    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        self.execute(flags, |ours, theirs| {
            theirs.place(ours, from, to, Access::REMOTE_WRITE, u32::MAX)?;
            if let Some(imm) = imm {
                theirs.receives.pop_front().ok_or(Status::ReceiverNotReady)?;
                theirs.report(Event::Immediate(imm));
            }
            Ok(())
        });
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        self.execute(flags, |ours, theirs| {
            let Local { addr, len, key } =
                theirs.receives.pop_front().ok_or(Status::ReceiverNotReady)?;
            let len = theirs.place(ours, from, Remote { addr, key }, Access::LOCAL_WRITE, len)?;
            theirs.report(Event::Received(len));
            Ok(())
        });
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        self.execute(flags, |ours, theirs| {
            let (ours, theirs) = (ours.keys.lock(), theirs.keys.lock());
            let to = ours.locate(into.key, into.addr, into.len, Access::LOCAL_WRITE);
            let from = theirs.locate(from.key, from.addr, into.len, Access::REMOTE_READ);
            let (to, from) =
                (to.ok_or(Status::LocalProtection)?, from.ok_or(Status::RemoteAccess)?);
            // SAFETY: as in `place`.
            unsafe { racy::copy(from, to, into.len as usize) };
            Ok(())
        });
    }

    unsafe fn post_recv(&mut self, into: Local) {
        self.with(|ours, _| ours.receives.push_back(into));
    }

    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        ticket.0
    }

    fn ring(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.with(|ours, _| ours.stopped = true);
        Ok(())
    }
}

// SAFETY: an event is queued behind its copy, under the same lock.
unsafe impl CompletionQueue for Port {
    fn poll(&mut self) -> Option<Completion> {
        let event = self.with(|ours, _| ours.events.pop_front())?;
        Some(Completion { queue: self.id(), event })
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.with(|ours, _| ours.armed = true);
        Ok(())
    }
}

impl Completions for Port {}
