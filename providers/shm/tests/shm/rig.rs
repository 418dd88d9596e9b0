//! Ends whose keys can be revoked, whose engines another thread can run, and whose bells count.

use std::alloc;
use std::ptr::NonNull;
use std::sync::{Arc, Condvar, Mutex, RwLock};
use std::time::Duration;

use immring_core::provider::{Access, CompletionQueue, Event, Local};
use immring_core::{Region, racy};
use immring_shm::{Doorbell, Keys, Layout, Lock, Receive, Registration, Request, Segment, Sleeper};

pub(crate) type Engine = immring_shm::Engine<Table, Bells, Vec<Request>>;
pub(crate) type Port = immring_shm::Port<SharedEngine, Vec<Receive>>;

/// A zeroed allocation of exactly its size, so that AddressSanitizer sees any access beyond it.
pub(crate) struct Memory {
    pub(crate) start: NonNull<u8>,
    layout: alloc::Layout,
}

// SAFETY: it is only ever accessed atomically.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub(crate) fn new(len: usize) -> Arc<Self> {
        let layout = alloc::Layout::from_size_align(len, 128).unwrap();
        assert!(len > 0);
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).unwrap();
        Arc::new(Self { start, layout })
    }

    pub(crate) fn len(&self) -> usize {
        self.layout.size()
    }

    pub(crate) fn put(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= self.len());
        // SAFETY: the range was checked.
        unsafe { racy::copy(bytes.as_ptr(), self.start.as_ptr().add(at), bytes.len()) };
    }

    pub(crate) fn get(&self, at: usize, len: usize) -> Vec<u8> {
        assert!(at + len <= self.len());
        let mut bytes = vec![0; len];
        // SAFETY: the range was checked.
        unsafe { racy::copy(self.start.as_ptr().add(at), bytes.as_mut_ptr(), len) };
        bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the allocation of `new`.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// A key is an index, and every registration starts at address 0.
#[derive(Clone, Default)]
pub(crate) struct Table(Arc<RwLock<Vec<Option<Registration>>>>);

impl Table {
    /// # Safety
    ///
    /// The memory outlives its use by the end.
    pub(crate) unsafe fn register(&self, start: NonNull<u8>, len: usize, rights: Access) -> Region {
        let mut table = self.0.write().unwrap();
        let region = Region { start, len, addr: 0, key: table.len() as u32 };
        // SAFETY: passed on to the caller.
        table.push(Some(unsafe { Registration::new(region, rights) }));
        region
    }

    pub(crate) fn revoke(&self, key: u32) {
        self.0.write().unwrap()[key as usize] = None;
    }
}

// SAFETY: `register` was promised valid memory, and the lock holds off a revoke.
unsafe impl Keys for Table {
    fn access<R>(
        &self,
        span: Local,
        rights: Access,
        touch: impl FnOnce(*mut u8) -> R,
    ) -> Option<R> {
        let table = self.0.read().unwrap();
        table.get(span.key as usize)?.as_ref()?.locate(span, rights).map(touch)
    }
}

/// Counts rings that have not been taken.
#[derive(Default)]
pub(crate) struct Bell(Mutex<u32>, Condvar);

impl Bell {
    pub(crate) fn ring(&self) {
        *self.0.lock().unwrap() += 1;
        self.1.notify_one();
    }

    pub(crate) fn take(&self, timeout: Duration) -> bool {
        let rings = self.0.lock().unwrap();
        let (mut rings, _) = self.1.wait_timeout_while(rings, timeout, |it| *it == 0).unwrap();
        rings.checked_sub(1).map(|rest| *rings = rest).is_some()
    }
}

/// The port's bell and the engine's: of this end, and of its peer.
#[derive(Clone)]
pub(crate) struct Bells([Arc<[Bell; 2]>; 2]);

impl Bells {
    pub(crate) fn port(&self) -> &Bell {
        &self.0[0][0]
    }

    pub(crate) fn engine(&self) -> &Bell {
        &self.0[0][1]
    }
}

impl Doorbell for Bells {
    fn ring(&self, sleeper: Sleeper) {
        match sleeper {
            Sleeper::Port => self.port().ring(),
            Sleeper::PeerPort => self.0[1][0].ring(),
            Sleeper::PeerEngine => self.0[1][1].ring(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct SharedEngine(Arc<Mutex<Engine>>);

impl SharedEngine {
    pub(crate) fn serve(&self) -> bool {
        self.0.lock().unwrap().serve()
    }
}

// SAFETY: there is one engine, and `pair` gives it to one port.
unsafe impl Lock for SharedEngine {
    type Keys = Table;
    type Doorbell = Bells;
    type Requests = Vec<Request>;

    fn with<R>(&mut self, call: impl FnOnce(&mut Engine) -> R) -> R {
        call(&mut self.0.lock().unwrap())
    }
}

/// All of an end but its port.
pub(crate) struct Parts {
    pub(crate) engine: SharedEngine,
    pub(crate) table: Table,
    pub(crate) bells: Bells,
    pub(crate) peer: Segment,
    /// Both segments, this end's first, and whatever else is to live as long.
    pub(crate) memory: Vec<Arc<Memory>>,
}

impl Parts {
    pub(crate) fn allocate(&mut self, len: usize, rights: Access) -> (Arc<Memory>, Region) {
        let memory = Memory::new(len);
        self.memory.push(memory.clone());
        // SAFETY: the end keeps the memory.
        let region = unsafe { self.table.register(memory.start, len, rights) };
        (memory, region)
    }
}

/// Two ends that have yet to be connected.
pub(crate) fn pair(layout: Layout, send_depth: u32) -> [(Port, Parts); 2] {
    let memory = [(); 2].map(|()| Memory::new(layout.bytes()));
    // SAFETY: each is zeroed, aligned and long enough, and both ends keep both.
    let segments = memory.each_ref().map(|it| unsafe { Segment::new(it.start, layout) });
    let bells: [Arc<[Bell; 2]>; 2] = Default::default();
    [[0, 1], [1, 0]].map(|sides @ [own, peer]| {
        let (table, bells) = (Table::default(), Bells(sides.map(|side| bells[side].clone())));
        let requests = vec![Request::EMPTY; send_depth as usize];
        let engine = Engine::new(segments[own], table.clone(), bells.clone(), requests);
        let engine = SharedEngine(Arc::new(Mutex::new(engine)));
        let port = Port::new(own as u32, engine.clone(), vec![Receive::EMPTY; layout.receives()]);
        let memory = sides.map(|side| memory[side].clone()).into();
        (port.unwrap(), Parts { engine, table, bells, peer: segments[peer], memory })
    })
}

pub(crate) const AREA: usize = 4096;
pub(crate) const WINDOW: u32 = 0;
pub(crate) const PRIVATE: u32 = 1;

/// A connected end with two open areas, under the keys [`WINDOW`] and [`PRIVATE`].
pub(crate) struct End {
    pub(crate) port: Port,
    pub(crate) parts: Parts,
    pub(crate) window: Arc<Memory>,
    pub(crate) private: Arc<Memory>,
}

impl End {
    pub(crate) fn pair() -> [Self; 2] {
        let mut ends = pair(Layout::SMALLEST, 8).map(|(port, mut parts)| {
            let [(window, region), (private, _)] =
                [(); 2].map(|()| parts.allocate(AREA, Access::all()));
            (Self { port, parts, window, private }, region)
        });
        for (own, peer) in [(0, 1), (1, 0)] {
            let (window, region) = (ends[peer].0.window.clone(), ends[peer].1);
            let end = &mut ends[own].0;
            end.parts.memory.push(window);
            // SAFETY: the end keeps the window.
            unsafe { end.port.connect(end.parts.peer, Some(region)) };
        }
        ends.map(|(end, _)| end)
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.port.poll()).map(|completion| completion.event).collect()
    }
}
