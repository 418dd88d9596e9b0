//! The simulated device, shared between threads that can sleep.

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use immring_core::provider::{Access, Local};
use immring_core::{Error as LinkError, Params};
pub(crate) use immring_sim::Options;
use immring_sim::{Fabric, SharedFabric, Side, SimCompletionQueue, Transport, open};

use super::diagnosis::Evidence;
use super::software::SoftwareDomain;
use super::{
    AnyCq, AnyQp, Completions, DeviceInfo, Domain, Endpoint, Generation, Keys, Settings, Usage,
    Watcher,
};
use crate::{Error, Result, lock};

/// The connecting and the accepting end, with room for both sets of parameters.
pub(crate) fn pair(
    mut options: Options,
    [a, b]: [Params; 2],
    settings: &Settings,
) -> Result<[Box<dyn Endpoint>; 2]> {
    options.stepped = false;
    options.send_depth = a.send_depth.max(b.send_depth);
    options.recv_depth = a.receives.max(b.receives);
    let wire = Arc::new(Wire {
        fabric: Mutex::new(Fabric::new(options)?),
        options,
        shared: settings.domain()?,
        watchers: Default::default(),
        is_ready: Default::default(),
        generation: Generation::current(),
    });
    Ok([(Side::A, Side::B), (Side::B, Side::A)].map(|(side, peer)| {
        Box::new(SimEndpoint { end: End { side, peer, wire: wire.clone() }, qp: None }) as _
    }))
}

#[derive(Debug)]
struct SimEndpoint {
    end: End,
    /// It is opened together with the completion queue.
    qp: Option<AnyQp>,
}

/// One side's handle on a fabric, which is also its domain.
#[derive(Clone, Debug)]
struct End {
    side: Side,
    peer: Side,
    wire: Arc<Wire>,
}

#[derive(Debug)]
struct Wire {
    fabric: Mutex<Fabric>,
    options: Options,
    /// The domain of both ends, in place of one for each.
    shared: Option<Arc<SoftwareDomain>>,
    /// Those of the completion queues. A simulated channel is never in a hub, so each also draws
    /// attention to its connection.
    watchers: [OnceLock<Arc<dyn Watcher>>; 2],
    /// Whether each side has posted its first receives.
    is_ready: [AtomicBool; 2],
    generation: Generation,
}

impl Wire {
    fn wake(&self, side: Side) {
        self.watchers[side as usize].get().inspect(|watcher| watcher.wake());
    }

    /// In a forked child, a thread that no longer exists may hold the lock.
    #[cold]
    fn stand_in(&self) -> Box<Fabric> {
        Box::new(Fabric::new(self.options).expect("these options have made a fabric before"))
    }
}

// SAFETY: the clones share one fabric, and a watcher calls nothing back. A forked child only drops.
unsafe impl SharedFabric for End {
    fn with<R>(&self, use_it: impl FnOnce(&mut Fabric) -> R) -> R {
        if !self.wire.generation.is_current() {
            return use_it(&mut self.wire.stand_in());
        }
        let mut fabric = lock(&self.wire.fabric);
        let result = match &self.wire.shared {
            // SAFETY: the queues only call the fabric's methods.
            Some(domain) => unsafe { fabric.with_keys(&Lent(&*domain.read()), use_it) },
            None => use_it(&mut fabric),
        };
        for side in [self.side, self.peer] {
            if fabric.take_wakeup(side) {
                self.wire.wake(side);
            }
        }
        result
    }
}

struct Lent<'a, M>(&'a M);

// SAFETY: a key table promises the same.
unsafe impl<M: immring_iwarp::Memory> immring_sim::Keys for Lent<'_, M> {
    fn locate(&self, span: Local, access: Access) -> Option<*mut u8> {
        self.0.locate(span.key, span.addr, span.len, access).ok()
    }
}

impl Completions for SimCompletionQueue<End> {}

// SAFETY: each side has one queue pair, one completion queue and its own keys. With too little room
// for its completions, the fabric fails the queue pair and overwrites nothing.
unsafe impl Endpoint for SimEndpoint {
    fn poll_device(&mut self, _: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        let shared = self.end.wire.shared.clone().map(|domain| domain as Arc<dyn Domain>);
        let device = DeviceInfo::new("sim", shared.unwrap_or_else(|| Arc::new(self.end.clone())));
        let reads_land_as_writes = self.end.wire.options.transport == Transport::Iwarp;
        Ok(Some(DeviceInfo { reads_land_as_writes, ..device }))
    }

    fn create_cq(&mut self, _: u32, watcher: Arc<dyn Watcher>) -> Result<AnyCq> {
        _ = self.end.wire.watchers[self.end.side as usize].set(watcher);
        let (qp, cq) = open(self.end.clone(), self.end.side);
        self.qp = Some(AnyQp::new(qp));
        Ok(AnyCq::new(cq))
    }

    unsafe fn create_qp(&mut self, _: &mut AnyCq, _: &Params) -> Result<AnyQp> {
        Ok(self.qp.take().expect("the completion queue is created first"))
    }

    fn poll_established(&mut self, _: &mut AnyQp) -> Result<bool> {
        let End { side, peer, ref wire } = self.end;
        if !wire.is_ready[side as usize].swap(true, SeqCst) {
            wire.wake(peer);
        }
        let has_left = self.end.with(|fabric| fabric.is_stopped(peer));
        match wire.is_ready[peer as usize].load(SeqCst) {
            false if has_left => Err(LinkError::Disconnected.into()),
            is_ready => Ok(is_ready),
        }
    }

    fn is_over(&mut self) -> bool {
        self.end.with(|fabric| fabric.is_stopped(self.end.peer))
    }

    fn explain(&mut self, symptom: LinkError, transferring: bool) -> Error {
        Evidence { disconnected: self.is_over(), transferring, on_siw: false }
            .diagnose(symptom)
            .into()
    }

    fn disconnect(&mut self) {
        self.end.wire.wake(self.end.peer);
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        None
    }
}

// SAFETY: the fabric checks every access against its registrations, under its lock.
unsafe impl Domain for End {
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Keys> {
        // SAFETY: passed on to the caller.
        unsafe { self.register_with(memory, access, Usage::empty()) }
    }

    unsafe fn register_with(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
        usage: Usage,
    ) -> Result<Keys> {
        let (start, len) = (memory.as_ptr().cast(), memory.len());
        let mut addr = memory.addr().get() as u64;
        if usage.contains(Usage::REVOCABLE) {
            addr = immring_verbs::fresh_address(addr, len)?;
        }
        // SAFETY: passed on to the caller.
        let region =
            self.with(|fabric| unsafe { fabric.register_at(self.side, start, len, access, addr) })?;
        Ok(Keys { addr: region.addr, local: region.local_key, remote: region.remote_key })
    }

    fn deregister(&self, keys: Keys) -> Result<()> {
        self.with(|fabric| fabric.deregister(self.side, keys.local));
        Ok(())
    }

    fn has_atomics(&self) -> bool {
        self.wire.options.transport != Transport::Iwarp
    }
}
