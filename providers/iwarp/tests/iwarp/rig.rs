//! One end of a connection on a pair of pipes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::rc::Rc;

use immring_core::Role;
use immring_core::provider::{Access, CompletionQueue, Event, Fault, Local, QueuePair, Remote};
use immring_iwarp::{
    Closed, Connection, Device, Failure, Io, IwarpCompletionQueue, IwarpQueuePair, KeySlot,
    KeyTable, MAX_FRAME, Options, Slot, Span, Stream, open,
};

use crate::frames::{REPLY, REQUEST, asking_for_crc};

/// One direction of a stream.
pub(crate) struct Pipe {
    pub(crate) bytes: VecDeque<u8>,
    pub(crate) capacity: usize,
    pub(crate) is_shut: bool,
}

impl Pipe {
    pub(crate) fn new(capacity: usize) -> Rc<RefCell<Self>> {
        Rc::new(Self { bytes: VecDeque::new(), capacity, is_shut: false }.into())
    }
}

pub(crate) struct Socket {
    pub(crate) input: Rc<RefCell<Pipe>>,
    pub(crate) output: Rc<RefCell<Pipe>>,
    pub(crate) staging: Vec<u8>,
    /// The spans of each call, cut to what was moved.
    pub(crate) reads: Vec<Vec<Span>>,
    pub(crate) writes: Vec<Vec<Span>>,
}

fn first(mut bytes: usize, spans: &[Span]) -> Vec<Span> {
    assert!(!spans.is_empty() && spans.iter().all(|span| span.len > 0));
    let cut = |span: &Span| {
        let len = span.len.min(bytes);
        bytes -= len;
        (len > 0).then_some(Span { len, ..*span })
    };
    spans.iter().map_while(cut).collect()
}

// SAFETY: both calls keep within the spans.
unsafe impl Stream for Socket {
    unsafe fn read(&mut self, into: &[Span]) -> Result<usize, Closed> {
        let mut pipe = self.input.borrow_mut();
        if pipe.is_shut && pipe.bytes.is_empty() {
            return Err(Closed);
        }
        let spans = first(pipe.bytes.len(), into);
        for span in &spans {
            let bytes: Vec<_> = pipe.bytes.drain(..span.len).collect();
            // SAFETY: the span can be written.
            unsafe { span.start.copy_from(bytes.as_ptr(), span.len) };
        }
        Ok(self.reads.push_mut(spans).iter().map(|span| span.len).sum())
    }

    unsafe fn write(&mut self, from: &[Span]) -> Result<usize, Closed> {
        let mut pipe = self.output.borrow_mut();
        if pipe.is_shut {
            return Err(Closed);
        }
        let spans = first(pipe.capacity.saturating_sub(pipe.bytes.len()), from);
        for span in &spans {
            // SAFETY: the span can be read, and the test has one thread.
            pipe.bytes.extend(unsafe { std::slice::from_raw_parts(span.start, span.len) });
        }
        Ok(self.writes.push_mut(spans).iter().map(|span| span.len).sum())
    }

    fn shut_down(&mut self) {
        self.output.borrow_mut().is_shut = true;
    }

    fn staging(&mut self) -> &mut [u8] {
        &mut self.staging
    }
}

pub(crate) struct State {
    pub(crate) connection: RefCell<Connection<[Slot; 64]>>,
    pub(crate) socket: RefCell<Socket>,
    pub(crate) keys: RefCell<KeyTable<[KeySlot; 16]>>,
    /// The count of completions when the queue was armed.
    pub(crate) armed: Cell<Option<u32>>,
    pub(crate) wakeups: Cell<u32>,
}

/// `SCRATCH` is the scratch space of each call.
#[derive(Clone)]
pub(crate) struct Nic<const SCRATCH: usize>(pub(crate) Rc<State>);

impl<const SCRATCH: usize> Nic<SCRATCH> {
    pub(crate) fn new(role: Role, options: Options, pipes: [Rc<RefCell<Pipe>>; 2]) -> Self {
        let ([input, output], staging) = (pipes, vec![0; MAX_FRAME]);
        Self(Rc::new(State {
            connection: Connection::new(role, [Slot::EMPTY; 64], options).into(),
            socket: Socket { input, output, staging, reads: vec![], writes: vec![] }.into(),
            keys: KeyTable::new([KeySlot::EMPTY; 16]).into(),
            armed: None.into(),
            wakeups: 0.into(),
        }))
    }

    pub(crate) fn serve(&self) {
        self.with_io(Connection::serve);
    }
}

// SAFETY: the clones share one connection.
unsafe impl<const SCRATCH: usize> Device for Nic<SCRATCH> {
    type Slots = [Slot; 64];

    fn with<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>) -> R) -> R {
        let mut connection = self.0.connection.borrow_mut();
        let result = call(&mut connection);
        if self.0.armed.get().is_some_and(|then| then != connection.completions()) {
            self.0.armed.set(None);
            self.0.wakeups.update(|count| count + 1);
        }
        result
    }

    fn with_io<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>, Io<'_>) -> R) -> R {
        let (mut socket, keys) = (self.0.socket.borrow_mut(), self.0.keys.borrow());
        let mut scratch = MaybeUninit::<[u8; SCRATCH]>::uninit();
        self.with(|connection| call(connection, Io::new(&mut *socket, &*keys, &mut scratch)))
    }

    fn arm(&self) -> Result<(), Fault> {
        self.0.armed.set(Some(self.with(|connection| connection.completions())));
        Ok(())
    }
}

pub(crate) const MEMORY: usize = 256 << 10;

/// An end whose peer is the test. One key opens all of its memory in every way.
pub(crate) struct Lone {
    pub(crate) nic: Nic<32768>,
    pub(crate) queue: IwarpQueuePair<Nic<32768>>,
    pub(crate) completions: IwarpCompletionQueue<Nic<32768>>,
    pub(crate) input: Rc<RefCell<Pipe>>,
    pub(crate) output: Rc<RefCell<Pipe>>,
    memory: Vec<Cell<u64>>,
    pub(crate) key: u32,
}

impl Lone {
    pub(crate) fn new(role: Role, options: Options) -> Self {
        let [input, output] = [usize::MAX; 2].map(Pipe::new);
        let nic = Nic::new(role, options, [input.clone(), output.clone()]);
        let (queue, completions) = open(nic.clone());
        let memory = vec![Cell::new(0); MEMORY / 8];
        let mut end = Self { nic, queue, completions, input, output, memory, key: 0 };
        end.key = end.register(0, MEMORY, Access::all()).key;
        end
    }

    /// An end that has been through MPA's opening.
    pub(crate) fn opened(role: Role, crc: bool) -> Self {
        let end = Self::new(role, Options::default());
        end.nic.serve();
        let opening = if role == Role::Connector { REPLY } else { REQUEST };
        end.hear(&if crc { asking_for_crc(opening) } else { opening.to_vec() });
        end.said();
        end
    }

    pub(crate) fn register(&self, offset: usize, len: usize, access: Access) -> Remote {
        assert!(offset + len <= MEMORY);
        // SAFETY: the memory is cells, and outlives every call of the connection.
        let key = unsafe { self.nic.0.keys.borrow_mut().register(self.at(offset), len, access) };
        Remote { key: key.unwrap(), ..self.remote(offset) }
    }

    pub(crate) fn revoke(&self, key: u32) {
        assert!(self.nic.0.keys.borrow_mut().revoke(key));
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset)
    }

    pub(crate) fn remote(&self, offset: usize) -> Remote {
        Remote { addr: self.at(offset).addr() as u64, key: self.key }
    }

    pub(crate) fn local(&self, offset: usize, len: usize) -> Local {
        Local { addr: self.remote(offset).addr, len: len as u32, key: self.key }
    }

    pub(crate) fn put(&self, offset: usize, bytes: &[u8]) -> Local {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the range is checked, and the memory is cells.
        unsafe { self.at(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        self.local(offset, bytes.len())
    }

    pub(crate) fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= MEMORY);
        // SAFETY: as in `put`.
        unsafe { std::slice::from_raw_parts(self.at(offset), len) }.to_vec()
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.memory.iter().all(|word| word.get() == 0)
    }

    pub(crate) fn post_recv(&mut self, offset: usize, len: usize) {
        let into = self.local(offset, len);
        // SAFETY: no test fills the queue, and the memory outlives the connection's calls.
        unsafe { self.queue.post_recv(into) };
    }

    /// Delivers bytes from the peer, and lets the connection work on them.
    pub(crate) fn hear(&self, bytes: &[u8]) {
        self.input.borrow_mut().bytes.extend(bytes);
        while !self.nic.with_io(Connection::serve) {}
    }

    /// Takes all that it has sent.
    pub(crate) fn said(&self) -> Vec<u8> {
        self.output.borrow_mut().bytes.drain(..).collect()
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.completions.poll()).map(|it| it.event).collect()
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        self.nic.with(|connection| connection.failure())
    }
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}
