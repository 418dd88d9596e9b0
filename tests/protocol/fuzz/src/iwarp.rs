//! Any bytes from an iWARP peer. Only what keys open is touched, only whole frames are sent, and
//! where the stream is cut changes nothing.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::MaybeUninit;

use arbitrary::{Result, Unstructured};
use immring_core::Role;
use immring_core::provider::{
    Access, Atomic, CompletionQueue, Event, Flags, Local, QueuePair, Remote,
};
use immring_iwarp::{
    Closed, Connection, Denied, Device, Failure, Io, KeySlot, KeyTable, Memory, Options, Slot,
    Span, Stream, open,
};

/// Key 1 opens the first area to the peer, key 2 the second to requests and receives, and no key
/// the third.
const AREA: usize = 128;

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let role = *input.choose(&[Role::Connector, Role::Acceptor])?;
    let (crc, chunk) = (input.arbitrary()?, input.int_in_range(1..=40)?);
    let bytes = script(input, role, crc)?;
    let (whole, cut) = (play(role, &bytes, usize::MAX), play(role, &bytes, chunk));
    assert_eq!(whole, cut);
    assert!(whole.0[2 * AREA..].iter().all(|&byte| byte == 0));
    Ok(())
}

/// A valid opening and plausible frames, with some bytes then changed.
fn script(input: &mut Unstructured<'_>, role: Role, crc: bool) -> Result<Vec<u8>> {
    let key = if role == Role::Connector { b"MPA ID Rep Frame" } else { b"MPA ID Req Frame" };
    let mut bytes = [&key[..], &[0x10 | u8::from(crc) << 6, 2, 0, 4, 0, 4, 0, 4]].concat();
    damage(input, &mut bytes)?;
    let mut numbers = [0_u32; 4];
    while input.len() > 8 {
        let opcode = *input.choose(&[0, 3, 1, 2, 8, 10, 11, 7])?;
        let (addr, len) = (u32::from(input.arbitrary::<u8>()?), input.int_in_range(0..=40)?);
        let mut untagged = |queue: u32, rest: &[u32]| {
            numbers[queue as usize] += 1;
            [&[0, queue, numbers[queue as usize], 0], rest].concat()
        };
        let (words, payload) = match opcode {
            0 => (vec![1, 0, addr], len),
            2 => (vec![2, 0, AREA as u32], len),
            3 => (untagged(0, &[]), len),
            8 => (untagged(0, &[addr, 0]), 0),
            1 => (untagged(1, &[9, 9, 9, len, 1, 0, addr]), 0),
            10 => (untagged(1, &[len & 2, 9, 1, 0, addr, 1, 2, 3, 4, 0, 0, 0, 0]), 0),
            11 => (untagged(3, &[1, addr, len]), 0),
            _ => (untagged(2, &[addr << 24]), len),
        };
        let mut frame =
            vec![0, 0, if matches!(opcode, 0 | 2) { 0xc1 } else { 0x41 }, 0x40 | opcode];
        frame.extend(words.iter().flat_map(|word| word.to_be_bytes()).chain(1..=payload as u8));
        frame[1] = frame.len() as u8 - 2;
        frame.resize(frame.len().next_multiple_of(4), 0);
        damage(input, &mut frame)?;
        frame.extend(crc32c(&frame).to_le_bytes());
        bytes.extend(frame);
    }
    damage(input, &mut bytes)?;
    Ok(bytes)
}

fn damage(input: &mut Unstructured<'_>, bytes: &mut [u8]) -> Result<()> {
    while input.arbitrary::<u8>()? >= 0xc0 {
        bytes[input.choose_index(bytes.len())?] ^= input.arbitrary::<u8>()?;
    }
    Ok(())
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

/// Returns the memory, the arrivals and the failure.
fn play(role: Role, bytes: &[u8], chunk: usize) -> (Vec<u8>, Vec<Event>, Option<Failure>) {
    let nic = Nic::new(role);
    let (mut queue, mut completions) = open(&nic);
    let local = |offset, len| Local { addr: AREA as u64 + offset, len, key: 2 };
    let far = Remote { addr: 0, key: 1 };
    // SAFETY: the queues have room, and the memory outlives them.
    unsafe {
        (1..4).for_each(|nth| queue.post_recv(local(32 * nth, 32)));
        // An acceptor's would leave at a moment that depends on the cuts.
        if role == Role::Connector {
            queue.read(far, local(0, 8), Flags::empty());
            queue.atomic(Atomic::FetchAdd(1), far, local(8, 8), Flags::empty());
        }
    }
    queue.ring().unwrap();
    let (opening, frames) = bytes.split_at(24);
    let mut events = Vec::new();
    for part in opening.chunks(chunk).chain(frames.chunks(chunk)) {
        nic.socket.borrow_mut().input.extend(part);
        while !nic.with_io(Connection::serve) {}
        // Responses now wait, so that their bound is reached at the same frame.
        nic.socket.borrow_mut().is_full = nic.with(|it| it.is_open());
        events.extend(std::iter::from_fn(|| completions.poll()).map(|it| it.event));
    }
    nic.socket.borrow_mut().is_full = false;
    while nic.with(|it| it.has_output()) {
        queue.ring().unwrap();
    }
    let socket = nic.socket.borrow();
    let private = socket.output.get(19).map_or(0, |&len| len.into());
    let mut said = socket.output.get(20 + private..).unwrap_or_default();
    while let Some(&len) = said.first_chunk() {
        said = &said[(usize::from(u16::from_be_bytes(len)) + 2).next_multiple_of(4) + 4..];
    }
    let memory = nic.memory.iter().flat_map(|word| word.get().to_ne_bytes()).collect();
    (memory, events, nic.with(|it| it.failure()))
}

struct Nic {
    connection: RefCell<Connection<[Slot; 4]>>,
    socket: RefCell<Socket>,
    keys: KeyTable<[KeySlot; 4]>,
    memory: Vec<Cell<u64>>,
}

impl Nic {
    fn new(role: Role) -> Self {
        let memory = vec![Cell::new(0); 3 * AREA / 8];
        let start = memory.as_ptr().cast::<u8>().cast_mut();
        let mut keys = KeyTable::new([KeySlot::EMPTY; 4]);
        // SAFETY: the memory is cells, and lives as long as the table.
        unsafe {
            keys.register(start, AREA, Access::all());
            keys.register(start.add(AREA), AREA, Access::LOCAL_WRITE);
        }
        let connection = Connection::new(role, [Slot::EMPTY; 4], Options::default()).into();
        let socket = Socket { staging: vec![0; 300], ..Socket::default() }.into();
        Self { connection, socket, keys, memory }
    }
}

// SAFETY: the table decides. Addresses count from the first area, so that inputs can be replayed.
unsafe impl Memory for Nic {
    fn locate(&self, key: u32, addr: u64, len: u32, access: Access) -> Result<*mut u8, Denied> {
        self.keys.locate(key, addr.wrapping_add(self.memory.as_ptr().addr() as u64), len, access)
    }
}

// SAFETY: it has one connection.
unsafe impl Device for Nic {
    type Slots = [Slot; 4];

    fn with<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>) -> R) -> R {
        call(&mut self.connection.borrow_mut())
    }

    fn with_io<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>, Io<'_>) -> R) -> R {
        let (mut socket, mut scratch) =
            (self.socket.borrow_mut(), MaybeUninit::<[u8; 512]>::uninit());
        self.with(|connection| call(connection, Io::new(&mut *socket, self, &mut scratch)))
    }
}

#[derive(Default)]
struct Socket {
    input: VecDeque<u8>,
    output: Vec<u8>,
    is_full: bool,
    staging: Vec<u8>,
}

fn each_byte(spans: &[Span]) -> impl Iterator<Item = *mut u8> {
    spans.iter().flat_map(|span| (0..span.len).map(|at| span.start.wrapping_add(at)))
}

// SAFETY: both calls keep within the spans.
unsafe impl Stream for Socket {
    unsafe fn read(&mut self, into: &[Span]) -> Result<usize, Closed> {
        // SAFETY: the spans can be written.
        let store = |to: *mut u8| self.input.pop_front().map(|byte| unsafe { to.write(byte) });
        Ok(each_byte(into).map_while(store).count())
    }

    unsafe fn write(&mut self, from: &[Span]) -> Result<usize, Closed> {
        let before = self.output.len();
        if !self.is_full {
            // SAFETY: the spans can be read.
            self.output.extend(each_byte(from).map(|from| unsafe { from.read() }));
        }
        Ok(self.output.len() - before)
    }

    fn shut_down(&mut self) {}

    fn staging(&mut self) -> &mut [u8] {
        &mut self.staging
    }
}
