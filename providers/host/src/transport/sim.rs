//! The simulated device, shared between threads that can sleep.

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use immring_core::Params;
use immring_core::provider::Access;
pub(crate) use immring_sim::Options;
use immring_sim::{Fabric, SharedFabric, Side, SimCompletionQueue, Transport, open};

use super::{AnyCq, AnyQp, Completions, DeviceInfo, Domain, Endpoint, Generation, Keys, Watcher};
use crate::{Result, lock};

/// The connecting and the accepting end, with room for both sets of parameters.
pub(crate) fn pair(mut options: Options, [a, b]: [Params; 2]) -> Result<[Box<dyn Endpoint>; 2]> {
    options.stepped = false;
    options.send_depth = a.send_depth.max(b.send_depth);
    options.recv_depth = a.receives.max(b.receives);
    let wire = Arc::new(Wire {
        fabric: Mutex::new(Fabric::new(options)?),
        options,
        watchers: Default::default(),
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
    /// Those of the completion queues. A simulated channel is never in a hub, so each also draws
    /// attention to its connection.
    watchers: [OnceLock<Arc<dyn Watcher>>; 2],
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
        let result = use_it(&mut fabric);
        for side in [self.side, self.peer] {
            if fabric.take_wakeup(side) {
                self.wire.wake(side);
            }
        }
        result
    }
}

impl Completions for SimCompletionQueue<End> {}

// SAFETY: each side has one queue pair, one completion queue and its own keys. With too little room
// for its completions, the fabric fails the queue pair and overwrites nothing.
unsafe impl Endpoint for SimEndpoint {
    fn poll_device(&mut self, _: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        Ok(Some(DeviceInfo::new("sim", Arc::new(self.end.clone()))))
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
        Ok(self.end.wire.watchers[self.end.peer as usize].get().is_some())
    }

    fn is_over(&mut self) -> bool {
        self.end.with(|fabric| fabric.is_stopped(self.end.peer))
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
        let (start, len) = (memory.as_ptr().cast(), memory.len());
        // SAFETY: passed on to the caller.
        let region =
            self.with(|fabric| unsafe { fabric.register(self.side, start, len, access) })?;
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
