//! A listening address and its handshakes in progress, each at its own pace.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use immring_core::Role;
use slab::Slab;

use super::owned::OwnedEndpoint;
use super::{Connection, Handshake};
use crate::reactor::{Owner, Pool, Reactor, Sources, Subscription, is_readable};
use crate::transport::{Listener, Watcher};
use crate::{Config, Error, ErrorKind, Result};

/// While every place is taken, a handshake older than this gives its place to a newcomer. Silent
/// peers can thus keep nobody out, and a burst of honest ones merely queues.
const GRACE: Duration = Duration::from_secs(2);

/// How long to wait after a failure that would only repeat itself, as when descriptors have run out
/// and the request is still there.
const RESPITE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Acceptor {
    /// Outside a hub each has a reactor of its own, which its subscription here watches.
    pending: Slab<(Handshake, Option<Subscription>)>,
    /// One for each transport, all on the same address. They take turns.
    listeners: Vec<Box<dyn Listener>>,
    address: SocketAddr,
    /// Why the last of them stopped.
    pub(crate) end: Option<Error>,
    /// Its timer ends a pause, or else has the listeners checked.
    subscription: Subscription,
    watcher: Arc<dyn Watcher>,
    paused: bool,
    number: usize,
    pub(crate) config: Config,
}

impl Acceptor {
    /// Its events are for the listener `number` of `reactor`.
    pub(crate) fn bind(
        address: SocketAddr,
        config: &Config,
        reactor: &Arc<Reactor>,
        number: usize,
    ) -> Result<Self> {
        let listeners = config
            .chosen_transport()
            .and_then(|transport| transport.listen(address, &config.settings))
            .map_err(|error| error.during(format!("listen on {address}")))?;
        let subscription = Subscription::new(reactor, Owner::Listener(number));
        let watcher = subscription.watcher(Sources::CONNECTION);
        let mut acceptor = Self {
            pending: Slab::new(),
            address: listeners[0].local_addr(),
            listeners,
            end: None,
            subscription,
            watcher,
            paused: true,
            number,
            config: config.clone(),
        };
        acceptor.resume().map(|()| acceptor)
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Takes an event of its own or of one of its handshakes, and yields the connection or the
    /// failure that this settles. The caller has checked for a fork.
    pub(crate) fn handle(
        &mut self,
        owner: Owner,
        pool: Option<&mut Pool>,
    ) -> Result<Option<Connection>> {
        let Owner::Handshake { index, .. } = owner else {
            return match &self.end {
                Some(end) => Err(end.duplicate()),
                None if self.paused => self.resume().map(|()| None),
                None => self.admit(pool).map(|()| None),
            };
        };
        match self.pending.get_mut(index).map(|(handshake, _)| handshake.poll(pool)) {
            None => Ok(None),
            Some(Err(error)) if error.would_block() => Ok(None),
            Some(outcome) => self.retire(index).and(outcome).map(Some),
        }
    }

    fn admit(&mut self, pool: Option<&mut Pool>) -> Result<()> {
        if self.pending.len() >= self.config.max_handshakes {
            let is_asked = self.listeners.iter().any(|listener| is_readable(listener.as_fd()));
            return if is_asked { self.make_way() } else { Ok(()) };
        }
        self.listeners.rotate_left(1);
        let mut listeners = self.listeners.iter_mut().enumerate();
        let endpoint = match listeners.find_map(|(at, it)| Some((at, it.accept().transpose()?))) {
            None => return Ok(()),
            Some((_, Ok(endpoint))) => endpoint,
            Some((at, Err(error))) => return self.recover(at, error, pool.is_some()),
        };
        if let Some((_, peer)) = endpoint.addresses().filter(|(_, peer)| !self.config.admits(*peer))
        {
            drop(OwnedEndpoint::new(endpoint));
            let refused =
                Error::new(ErrorKind::ConnectionRefused, "the listener's filter refused it");
            return Err(refused.fatal().during(format!("accept {peer}")));
        }
        let owner = Owner::Handshake { listener: self.number, index: self.pending.vacant_key() };
        let hub = pool.map(|pool| (&*pool, owner));
        let handshake = Handshake::new(endpoint, Role::Acceptor, &self.config, hub)?;
        let nest = hub.is_none().then(|| Subscription::new(&self.subscription.reactor, owner));
        if let Some(nest) = &nest {
            nest.watcher(Sources::CONNECTION).watch(handshake.reactor.as_fd(), false)?;
        }
        self.pending.insert((handshake, nest));
        Ok(())
    }

    /// Passes on the error of one of the listeners, and sees that nobody spins on it.
    fn recover(&mut self, listener: usize, error: Error, in_hub: bool) -> Result<()> {
        if error.kind() == ErrorKind::NotListening {
            self.pause();
            self.listeners.remove(listener);
            if !self.listeners.is_empty() {
                return self.resume().and(Err(Error::new(ErrorKind::NoDevice, error).fatal()));
            }
            // A loop that ignores errors has to sleep between them. A hub reports it once.
            self.end = Some(error.duplicate());
            self.subscription.repeat((!in_hub).then_some(RESPITE))?;
        } else if error.limit().is_some() {
            self.pause();
            self.subscription.repeat(Some(RESPITE))?;
        }
        Err(error)
    }

    fn make_way(&mut self) -> Result<()> {
        let handshakes = self.pending.iter().map(|(index, (handshake, _))| (index, handshake));
        let (index, oldest) = handshakes.min_by_key(|(_, it)| it.started).expect("it is full");
        let Some(grace_left) = GRACE.checked_sub(oldest.started.elapsed()) else {
            let reason = "its handshake was slow while others were waiting: raise the limit on handshakes if it was honest";
            let error = oldest.failed(Error::new(ErrorKind::TimedOut, reason));
            return self.retire(index).and(Err(error));
        };
        self.pause();
        self.subscription.repeat(Some(grace_left))
    }

    fn retire(&mut self, index: usize) -> Result<()> {
        self.watcher.unwatch(self.pending.remove(index).0.reactor.as_fd());
        self.resume()
    }

    fn pause(&mut self) {
        self.paused = true;
        self.listeners.iter().for_each(|listener| self.watcher.unwatch(listener.as_fd()));
    }

    fn resume(&mut self) -> Result<()> {
        if self.paused && self.end.is_none() {
            self.subscription.repeat(self.listeners.iter().find_map(|it| it.check_period()))?;
            self.listeners.iter().try_for_each(|it| self.watcher.watch(it.as_fd(), false))?;
            self.paused = false;
        }
        Ok(())
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.pause();
    }
}
