//! A listening address and its handshakes in progress, each at its own pace.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use immring_core::{Notify, Role, SetupError};
use immring_verbs::Transport;
use slab::Slab;

use super::Handshake;
use crate::device::QueueSource;
use crate::os::{Deadline, Poller, Timer};
use crate::{Channel, Config, Error, ErrorKind, Result};

const REQUESTS: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;

/// While every place is taken, a handshake older than this gives its place to a newcomer. Silent
/// peers can thus keep nobody out, and a burst of honest ones merely queues.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Acceptor {
    pending: Slab<Handshake>,
    listener: immring_verbs::Listener,
    pub(super) poller: Arc<Poller>,
    /// Runs while requests are left waiting, until the oldest handshake's grace ends.
    timer: Timer,
    paused: bool,
    config: Config,
}

impl Acceptor {
    pub(crate) fn bind(address: SocketAddr, config: &Config) -> Result<Self> {
        Self::listen(address, config).map_err(|error| error.during(format!("listen on {address}")))
    }

    fn listen(address: SocketAddr, config: &Config) -> Result<Self> {
        let params = config.params()?;
        let listener = immring_verbs::Listener::bind(address, &config.connection)?;
        if params.notify == Notify::Imm
            && listener
                .device()?
                .is_some_and(|context| context.device().transport == Transport::Iwarp)
        {
            return Err(SetupError::NoImmediates.into());
        }
        let (poller, timer) = (Arc::new(Poller::new()?), Timer::new()?);
        poller.add(&listener, REQUESTS)?;
        poller.add(&timer, TIMER)?;
        Ok(Self {
            pending: Slab::new(),
            listener,
            poller,
            timer,
            paused: false,
            config: config.clone(),
        })
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// Yields one channel or one failed handshake, or [`ErrorKind::WouldBlock`] once the
    /// descriptor has nothing left to report. The caller has checked for a fork.
    pub(crate) fn poll(&mut self, source: &mut dyn QueueSource) -> Result<Channel> {
        // epoll takes turns among the descriptors that are ready.
        while let Some(key) = self.poller.wait::<1>(Deadline::Now)?.next() {
            match key {
                REQUESTS => self.admit()?,
                TIMER => self.resume()?,
                key => match self.pending[key as usize].poll(source) {
                    Err(error) if error.would_block() => {}
                    outcome => return self.retire(key as usize).and(outcome),
                },
            }
        }
        Err(Error::WOULD_BLOCK)
    }

    fn admit(&mut self) -> Result<()> {
        let oldest = self.pending.iter().min_by_key(|(_, handshake)| handshake.started);
        if let Some((key, handshake)) =
            oldest.filter(|_| self.pending.len() >= self.config.max_handshakes)
        {
            let Some(grace_left) = GRACE.checked_sub(handshake.started.elapsed()) else {
                let reason = "its handshake was slow while others were waiting: raise the limit on handshakes if it was honest";
                let error = handshake.explain(Error::new(ErrorKind::TimedOut, reason));
                return self.retire(key).and(Err(error));
            };
            self.paused = true;
            self.poller.remove(&self.listener);
            return self.timer.repeat(Some(grace_left));
        }
        if let Some(connection) = self.listener.poll()? {
            let handshake = Handshake::new(connection, Role::Acceptor, &self.config)?;
            let entry = self.pending.vacant_entry();
            self.poller.add(&handshake, entry.key() as u64)?;
            entry.insert(handshake);
        }
        Ok(())
    }

    fn retire(&mut self, key: usize) -> Result<()> {
        self.poller.remove(self.pending.remove(key));
        self.resume()
    }

    fn resume(&mut self) -> Result<()> {
        if self.paused {
            self.timer.repeat(None)?;
            self.poller.add(&self.listener, REQUESTS)?;
            self.paused = false;
        }
        Ok(())
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
