//! A view of what the channel asks of its queues, from outside the crate: a provider around plain
//! verbs, and a transport around any other.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use immring::transport::{
    AnyCq, AnyQp, Completions, DeviceInfo, Endpoint, Listener, Network, PeerState, Settings,
    Watcher,
};
use immring::{Provider, Transport};
use immring_core::provider::{
    Atomic, Completion, CompletionQueue, Fault, Flags, Imm, Limits, Local, QueuePair, Remote,
    Source, Ticket,
};
use immring_core::{Memory, Params};
use immring_verbs::sys::{ibv_qp_attr, ibv_qp_attr_mask};
use immring_verbs::{
    Context, DeviceCq, DeviceQp, Driver, Plain, PlainCq, PlainQp, ProtectionDomain, QueueSizes,
    Result, Watch,
};

pub(crate) const SPY: Provider = Provider::of::<Spy<()>>();

thread_local! {
    /// Called just before and just after each poll and each arming on this thread.
    pub(crate) static HOOK: RefCell<Option<Box<dyn FnMut()>>> = const { RefCell::new(None) };
    /// Whether this thread hears nothing of its peers, as if their hosts had crashed.
    pub(crate) static IS_DEAF: Cell<bool> = const { Cell::new(false) };
    /// Where this thread's last WRITE went.
    pub(crate) static LAST_WRITE: Cell<Option<Remote>> = const { Cell::new(None) };
}

#[derive(Debug)]
struct Spy<Inner>(Inner);

fn hooked<T>(call: impl FnOnce() -> T) -> T {
    let hook = || HOOK.with_borrow_mut(|hook| hook.iter_mut().for_each(|hook| hook()));
    hook();
    let result = call();
    hook();
    result
}

// SAFETY: the queues are those of the plain provider.
unsafe impl Driver for Spy<()> {
    const NAME: &'static str = "spy";
    type Cq = Spy<PlainCq>;
    type Qp = Spy<PlainQp>;

    fn create_cq(context: &Arc<Context>, entries: u32) -> Result<Self::Cq> {
        Plain::create_cq(context, entries).map(Spy)
    }

    fn create_qp(
        domain: &Arc<ProtectionDomain>,
        cq: &Self::Cq,
        sizes: QueueSizes,
    ) -> Result<Self::Qp> {
        Plain::create_qp(domain, &cq.0, sizes).map(Spy)
    }
}

// SAFETY: every call is passed on, and no hook uses the link that called it.
unsafe impl<C: CompletionQueue> CompletionQueue for Spy<C> {
    fn poll(&mut self) -> Option<Completion> {
        if IS_DEAF.get() { None } else { hooked(|| self.0.poll()) }
    }

    fn arm(&mut self) -> Result<(), Fault> {
        hooked(|| self.0.arm())
    }
}

impl DeviceCq for Spy<PlainCq> {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.0.event_fd()
    }

    fn take_events(&mut self) -> Result<u32> {
        self.0.take_events()
    }

    fn capacity(&self) -> u32 {
        self.0.capacity()
    }

    fn watch(&self) -> &Watch {
        self.0.watch()
    }
}

// SAFETY: every call is passed on, with the caller's own promises.
unsafe impl<Q: QueuePair> QueuePair for Spy<Q> {
    fn id(&self) -> u32 {
        self.0.id()
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        LAST_WRITE.set(Some(to));
        // SAFETY: passed on to the caller.
        unsafe { self.0.write(from, to, imm, flags) }
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.send(from, flags) }
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.read(from, into, flags) }
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.atomic(operation, at, into, flags) }
    }

    unsafe fn post_recv(&mut self, into: Local) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.post_recv(into) }
    }

    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        // SAFETY: passed on to the caller.
        unsafe { self.0.retire(ticket) }
    }

    fn acquire_barrier(&self) {
        self.0.acquire_barrier();
    }

    fn release_barrier(&self) {
        self.0.release_barrier();
    }

    fn ring(&mut self) -> Result<(), Fault> {
        self.0.ring()
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.0.stop()
    }
}

impl DeviceQp for Spy<PlainQp> {
    fn modify(&mut self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.0.modify(attr, mask)
    }

    fn established(&mut self) {
        self.0.established();
    }

    fn watch(&self) -> &Watch {
        self.0.watch()
    }
}

pub(crate) fn around(transport: Transport) -> Transport {
    static SPIES: [Spy<Transport>; 2] = [Spy(Transport::TCP), Spy(Transport::SHM)];
    Transport::new(SPIES.iter().find(|spy| spy.name() == transport.network().name()).unwrap())
}

impl Network for Spy<Transport> {
    fn name(&self) -> &'static str {
        self.0.network().name()
    }

    fn dial(&self, peer: SocketAddr, settings: &Settings) -> immring::Result<Box<dyn Endpoint>> {
        Ok(Box::new(Spy(self.0.network().dial(peer, settings)?)))
    }

    fn listen(&self, at: SocketAddr, settings: &Settings) -> immring::Result<Box<dyn Listener>> {
        Ok(Box::new(Spy(self.0.network().listen(at, settings)?)))
    }
}

impl Listener for Spy<Box<dyn Listener>> {
    fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    fn accept(&mut self) -> immring::Result<Option<Box<dyn Endpoint>>> {
        Ok(self.0.accept()?.map(|endpoint| Box::new(Spy(endpoint)) as _))
    }
}

impl AsFd for Spy<Box<dyn Listener>> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Completions for Spy<AnyCq> {
    fn take_wakeup(&mut self) -> immring::Result<()> {
        self.0.take_wakeup()
    }
}

// SAFETY: every call is passed on, with the queues that the inner endpoint made.
unsafe impl Endpoint for Spy<Box<dyn Endpoint>> {
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> immring::Result<Option<DeviceInfo>> {
        self.0.poll_device(watcher)
    }

    fn create_cq(&mut self, entries: u32, watcher: Arc<dyn Watcher>) -> immring::Result<AnyCq> {
        Ok(AnyCq::new(Spy(self.0.create_cq(entries, watcher)?)))
    }

    unsafe fn create_qp(&mut self, cq: &mut AnyCq, params: &Params) -> immring::Result<AnyQp> {
        let Spy(cq) = cq.downcast_mut().unwrap();
        // SAFETY: passed on to the caller.
        Ok(AnyQp::new(Spy(unsafe { self.0.create_qp(cq, params) }?)))
    }

    fn memory(&self) -> Option<Memory> {
        self.0.memory()
    }

    fn poll_established(&mut self, qp: &mut AnyQp) -> immring::Result<bool> {
        let Spy(qp) = qp.downcast_mut().unwrap();
        self.0.poll_established(qp)
    }

    fn is_over(&mut self) -> bool {
        self.0.is_over()
    }

    fn peer_state(&mut self) -> PeerState {
        if IS_DEAF.get() { PeerState::Unknown } else { self.0.peer_state() }
    }

    fn explain(&mut self, symptom: immring_core::Error, transferring: bool) -> immring::Error {
        self.0.explain(symptom, transferring)
    }

    fn disconnect(&mut self) {
        self.0.disconnect();
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.0.addresses()
    }
}
