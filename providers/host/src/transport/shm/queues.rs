//! A port and its engine, with this process's keys, doorbells and locks.

use std::cell::UnsafeCell;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use immring_core::provider::{Access, Completion, CompletionQueue, Fault, Imm, Local};
use immring_core::{Memory, Params, Region};
use immring_iwarp::Memory as _;
use immring_shm::{
    Doorbell, Handle, Keys, Lock, Receive, Registration, Request, SharedPort, Sleeper,
};

use super::mapping::{LINK_KEY, SharedMapping};
use super::socket::Socket;
use crate::transport::software::{Await, Duty, SoftwareDomain};
use crate::transport::{Completions, Mapping, Watcher};
use crate::{Result, lock};

type Engine = immring_shm::Engine<ChannelKeys, SharedBells, Box<[Request]>>;
type Port = immring_shm::Port<EngineLock, Box<[Receive]>>;

/// A link's own memory is the channel's alone and is never revoked, so messages need no lock.
#[derive(Clone)]
pub(super) struct ChannelKeys {
    private: Registration,
    ring: Registration,
    domain: Arc<SoftwareDomain>,
}

impl ChannelKeys {
    #[inline(never)]
    fn access_others<R>(
        &self,
        span: Local,
        rights: Access,
        touch: impl FnOnce(*mut u8) -> R,
    ) -> Option<R> {
        if let Some(at) = self.ring.locate(span, rights) {
            return Some(touch(at));
        }
        let table = self.domain.read();
        table.locate(span.key, span.addr, span.len, rights).ok().map(touch)
    }
}

// SAFETY: the device keeps the link's memory mapped, and the guard holds off a deregistration.
unsafe impl Keys for ChannelKeys {
    #[inline(always)]
    fn access<R>(
        &self,
        span: Local,
        rights: Access,
        touch: impl FnOnce(*mut u8) -> R,
    ) -> Option<R> {
        match self.private.locate(span, rights) {
            Some(at) => Some(touch(at)),
            None => self.access_others(span, rights, touch),
        }
    }
}

/// A byte on a socket wakes the peer. An eventfd would be cheaper, but the peer could make a write
/// to one block.
#[derive(Debug)]
pub(super) struct Bells {
    /// The connection itself, which each end's application watches.
    pub(super) ports: Arc<Socket>,
    /// Each end's thread watches this one, and so sleeps through messages.
    pub(super) engines: OnceLock<Socket>,
    /// Whether all that comes on `ports` now is rings: the greeting is past, and the end is not.
    pub(super) is_live: AtomicBool,
    /// The completion queue's.
    pub(super) watcher: Arc<dyn Watcher>,
    /// The endpoint's.
    pub(super) connection: Arc<dyn Watcher>,
}

#[derive(Clone)]
pub(super) struct SharedBells(Arc<Bells>);

impl Doorbell for SharedBells {
    #[inline(never)]
    fn ring(&self, sleeper: Sleeper) {
        match sleeper {
            Sleeper::Port => self.0.watcher.wake(),
            Sleeper::PeerPort => self.0.ports.ring(),
            Sleeper::PeerEngine => _ = self.0.engines.get().inspect(|socket| socket.ring()),
        }
    }
}

/// What the application shares with the thread: the engine, and all the memory that it uses.
pub(super) struct Device {
    engine: Mutex<Engine>,
    was_attended: AtomicBool,
    pub(super) bells: Arc<Bells>,
    pub(super) own: SharedMapping,
    peer: OnceLock<SharedMapping>,
    private: Mapping,
}

impl Device {
    pub(super) fn open(
        own: SharedMapping,
        params: &Params,
        domain: Arc<SoftwareDomain>,
        bells: Arc<Bells>,
    ) -> Result<(Arc<Self>, PortCell)> {
        let private = Mapping::new(params.private_bytes())?;
        // SAFETY: the device keeps both mappings, and the port and the engine are used only with it.
        let (segment, keys) = unsafe {
            let private = Registration::new(region_of(&private), Access::LOCAL_WRITE);
            let ring = Registration::new(own.ring(), Access::LOCAL_WRITE | Access::REMOTE_WRITE);
            (own.segment(), ChannelKeys { private, ring, domain })
        };
        let requests = vec![Request::EMPTY; params.send_depth as usize].into();
        let receives = vec![Receive::EMPTY; own.shape.layout.receives()].into();
        let engine = Engine::new(segment, keys, SharedBells(bells.clone()), requests).into();
        let (was_attended, peer) = (false.into(), OnceLock::new());
        let device = Arc::new(Self { engine, was_attended, bells, own, peer, private });
        let port = Port::new(0, EngineLock(device.clone()), receives);
        let mut port = port.expect("there is storage for each receive");
        port.prefetch_from(device.own.ring());
        Ok((device, PortCell(Arc::new(SendCell(port.into())))))
    }

    pub(super) fn memory(&self) -> Memory {
        Memory { exposed: self.own.ring(), private: region_of(&self.private) }
    }

    /// # Safety
    ///
    /// `port` came with this device, and neither of its queues is in use.
    pub(super) unsafe fn connect(&self, port: &PortCell, peer: SharedMapping) {
        assert!(self.peer.set(peer).is_ok(), "a device is connected once");
        let peer = self.peer.get().expect("it has just been set");
        // SAFETY: this is the only call, and the port keeps the device, which keeps the mapping.
        port.with(|port| unsafe { port.connect(peer.segment(), Some(peer.ring())) });
    }
}

fn region_of(mapping: &Mapping) -> Region {
    let start = mapping.as_ptr();
    Region { start, len: mapping.len(), addr: start.addr().get() as u64, key: LINK_KEY }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("own", &self.own).finish_non_exhaustive()
    }
}

impl Duty for Device {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bells.engines.get().expect("only a connected device is covered").as_fd()
    }

    fn was_attended(&self) -> bool {
        self.was_attended.swap(false, Relaxed)
    }

    fn serve(&self) -> Await {
        let may_ring = self.bells.engines.get().is_some_and(Socket::take_rings);
        if lock(&self.engine).serve() && may_ring { Await::Input } else { Await::Nothing }
    }
}

pub(super) struct EngineLock(Arc<Device>);

// SAFETY: a device has one engine, and one port.
unsafe impl Lock for EngineLock {
    type Keys = ChannelKeys;
    type Doorbell = SharedBells;
    type Requests = Box<[Request]>;

    fn with<R>(&mut self, call: impl FnOnce(&mut Engine) -> R) -> R {
        self.0.was_attended.store(true, Relaxed);
        call(&mut lock(&self.0.engine))
    }
}

/// The port, for a queue pair and its completion queue.
#[derive(Clone)]
pub(super) struct PortCell(Arc<SendCell>);

struct SendCell(UnsafeCell<Port>);

// SAFETY: whoever calls `Endpoint::create_qp` never uses the two queues at once.
unsafe impl Sync for SendCell {}

// SAFETY: there is one port.
unsafe impl SharedPort for PortCell {
    type Port = Port;

    #[inline(always)]
    fn with<T>(&self, call: impl FnOnce(&mut Port) -> T) -> T {
        // SAFETY: the other queue is not in use, and nothing that the port calls leads back here.
        call(unsafe { &mut *self.0.0.get() })
    }
}

impl fmt::Debug for PortCell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Port")
    }
}

/// It is created first, and is given the port together with the queue pair.
#[derive(Debug)]
pub(super) struct Cq {
    pub(super) port: Option<Handle<PortCell>>,
    pub(super) bells: Arc<Bells>,
}

// SAFETY: all that it reports comes from the port.
unsafe impl CompletionQueue for Cq {
    #[inline]
    fn poll(&mut self) -> Option<Completion> {
        self.port.as_mut()?.poll()
    }

    #[inline]
    fn poll_immediate(&mut self, queue: u32) -> Option<Imm> {
        self.port.as_mut()?.poll_immediate(queue)
    }

    #[inline]
    fn is_empty(&mut self) -> bool {
        self.port.as_mut().is_some_and(Handle::is_empty)
    }

    fn arm(&mut self) -> Result<(), Fault> {
        self.port.as_mut().map_or(Ok(()), Handle::arm)
    }
}

impl Completions for Cq {
    fn take_wakeup(&mut self) -> Result<()> {
        let Bells { ports, watcher, connection, is_live, .. } = &*self.bells;
        if is_live.load(Relaxed) && !ports.take_rings() {
            // The endpoint finds the socket closed, even if the peer has only misused it.
            is_live.store(false, Relaxed);
            ports.hang_up();
            watcher.unwatch(ports.as_fd());
            connection.wake();
        }
        Ok(())
    }
}
