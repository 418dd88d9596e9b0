//! A device, its descriptor, and a connection on it.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use loom::sync::{Condvar, Mutex};

use crate::Result;
use crate::waiters::Line;

#[derive(Default)]
pub(crate) struct Device {
    state: Mutex<State>,
    became_readable: Condvar,
}

#[derive(Default)]
struct State {
    completions: Vec<Line>,
    armed: bool,
    readable: bool,
    /// What tokio remembers of the descriptor's last edge, and whom it tells of the next.
    edge: bool,
    on_edge: Option<Waker>,
}

impl Device {
    pub(crate) fn complete(&self, line: Line) {
        let mut state = self.state.lock().unwrap();
        state.completions.push(line);
        if std::mem::take(&mut state.armed) {
            drop(state);
            self.signal();
        }
    }

    fn signal(&self) {
        let mut state = self.state.lock().unwrap();
        (state.readable, state.edge) = (true, true);
        let waker = state.on_edge.take();
        drop(state);
        self.became_readable.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn poll_readable(&self, waker: Waker) -> std::task::Poll<()> {
        let mut state = self.state.lock().unwrap();
        if std::mem::take(&mut state.edge) {
            return ().into();
        }
        state.on_edge = Some(waker);
        std::task::Poll::Pending
    }
}

impl Wake for Device {
    fn wake(self: Arc<Self>) {
        self.signal();
    }
}

pub(crate) struct Sources;

impl Sources {
    pub(crate) fn empty() -> Self {
        Self
    }
}

impl Device {
    /// Returns whether there was a wake-up to take.
    pub(crate) fn take_sources(&self, deadline: Deadline, _: Sources) -> Result<bool> {
        let mut state = self.state.lock().unwrap();
        while !state.readable && matches!(deadline, Deadline::Never) {
            state = self.became_readable.wait(state).unwrap();
        }
        Ok(std::mem::take(&mut state.readable))
    }
}

pub(crate) struct Connection {
    device: Arc<Device>,
    armed: Cell<bool>,
    /// For each line, the completions that some attempt has taken, and no call has used.
    taken: [Cell<u32>; 4],
}

impl Connection {
    pub(crate) fn new(device: &Arc<Device>) -> Self {
        Self { device: device.clone(), armed: Cell::new(false), taken: Default::default() }
    }

    /// As a real attempt does, it empties the queue of the other callers' completions too.
    pub(crate) fn attempt(&self, line: Line) -> bool {
        for line in self.device.state.lock().unwrap().completions.drain(..) {
            self.taken[line as usize].update(|count| count + 1);
        }
        let taken = &self.taken[line as usize];
        taken.replace(taken.get().saturating_sub(1)) > 0
    }

    pub(crate) fn arm(&self) -> Result<bool> {
        let had_to = !self.armed.replace(true);
        if had_to {
            self.device.state.lock().unwrap().armed = true;
        }
        Ok(had_to)
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn take_events(&self, deadline: Deadline) -> Result<()> {
        self.handle(self.device.take_sources(deadline, Sources)?)
    }

    pub(crate) fn handle(&self, woken: bool) -> Result<()> {
        self.armed.update(|armed| armed && !woken);
        Ok(())
    }

    pub(crate) fn reactor(&self) -> &Arc<Device> {
        &self.device
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Deadline {
    #[cfg(feature = "tokio")]
    Now,
    Never,
}

impl Deadline {
    pub(crate) fn left(self) -> Option<Duration> {
        None
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pause {
    pub(crate) spin: Spin,
    pub(crate) deadline: Deadline,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spin {
    Brief,
    Over,
}

impl Spin {
    pub(crate) fn is_brief(self) -> bool {
        self == Self::Brief
    }
}
