//! Ring memory, and system calls that only count.

use std::cell::Cell;

use immring_core::provider::{Local, Remote};
use immring_siw::{Doorbell, Progress, QueuePair, QueuePairDescription, Ring};

pub(crate) const HERE: Local = Local { addr: 0x1111_2222_3333_4440, len: 8, key: 0x55 };
pub(crate) const THERE: Remote = Remote { addr: 0x6666_7777_8888_9990, key: 0xaa };
pub(crate) const SLOTS: u32 = 8;

/// A ring of free but dirty entries, followed by eight zeroes.
pub(crate) struct Memory {
    words: Vec<Cell<u64>>,
    entry_size: usize,
}

impl Memory {
    pub(crate) fn new(entry_size: usize) -> Self {
        let len = SLOTS as usize * entry_size;
        let memory = Self { words: vec![Cell::new(u64::MAX); len / 8 + 1], entry_size };
        (0..SLOTS).for_each(|position| memory.set(memory.slot(position) + 8, &[0; 2]));
        memory.set(len, &[0; 8]);
        memory
    }

    pub(crate) fn ring(&self) -> Ring {
        Ring { entries: self.words.as_ptr().cast_mut().cast(), slots: SLOTS }
    }

    pub(crate) fn slot(&self, position: u32) -> usize {
        (position % SLOTS) as usize * self.entry_size
    }

    pub(crate) fn get<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|i| self.words[(at + i) / 8].get().to_ne_bytes()[(at + i) % 8])
    }

    pub(crate) fn set(&self, at: usize, bytes: &[u8]) {
        for (at, &byte) in (at..).zip(bytes) {
            let mut word = self.words[at / 8].get().to_ne_bytes();
            word[at % 8] = byte;
            self.words[at / 8].set(u64::from_ne_bytes(word));
        }
    }

    pub(crate) fn segment(&self, at: usize) -> Local {
        Local {
            addr: u64::from_ne_bytes(self.get(at)),
            len: u32::from_ne_bytes(self.get(at + 8)),
            key: u32::from_ne_bytes(self.get(at + 12)),
        }
    }
}

/// A request as the kernel copies it.
pub(crate) struct Fetched {
    pub(crate) id: u64,
    pub(crate) flags: u16,
    pub(crate) segments: u8,
    pub(crate) opcode: u8,
    pub(crate) remote: Remote,
    pub(crate) segment: Local,
    pub(crate) inline: [u8; 80],
}

pub(crate) struct Kernel {
    send: Memory,
    pub(crate) recv: Memory,
    pub(crate) calls: Cell<u32>,
    pub(crate) fail_next: Cell<Option<i32>>,
    next: Cell<u32>,
}

impl Kernel {
    pub(crate) fn at(start: u32) -> Self {
        Self {
            send: Memory::new(120),
            recv: Memory::new(112),
            calls: Cell::new(0),
            fail_next: Cell::new(None),
            next: Cell::new(start),
        }
    }

    pub(crate) fn description(&self) -> QueuePairDescription {
        let at = self.next.get();
        QueuePairDescription {
            send: self.send.ring(),
            recv: self.recv.ring(),
            id: 17,
            send_depth: SLOTS,
            recv_depth: SLOTS,
            progress: Progress { posted: at, completed: at, finished: at, ..Progress::default() },
            rung: at,
            receives: at,
        }
    }

    pub(crate) fn open(&self) -> QueuePair<&Self> {
        unsafe { QueuePair::new(self.description(), self) }.unwrap()
    }

    /// Takes the next request, if it is valid, and frees its slot.
    pub(crate) fn fetch(&self) -> Option<Fetched> {
        let (ring, at) = (&self.send, self.send.slot(self.next.get()));
        let flags = u16::from_ne_bytes(ring.get(at + 8));
        if flags & 1 == 0 {
            return None;
        }
        ring.set(at + 8, &[0; 2]);
        self.next.set(self.next.get().wrapping_add(1));
        let [segments, opcode] = ring.get(at + 10);
        let remote = Remote {
            key: u32::from_ne_bytes(ring.get(at + 12)),
            addr: u64::from_ne_bytes(ring.get(at + 16)),
        };
        let (id, segment) = (u64::from_ne_bytes(ring.get(at)), ring.segment(at + 24));
        Some(Fetched { id, flags, segments, opcode, remote, segment, inline: ring.get(at + 40) })
    }

    fn call(&self) -> Result<(), i32> {
        self.calls.set(self.calls.get() + 1);
        self.fail_next.take().map_or(Ok(()), Err)
    }
}

impl Doorbell for &Kernel {
    fn ring(&mut self) -> Result<(), i32> {
        self.call()
    }

    fn stop(&mut self) -> Result<(), i32> {
        self.call()
    }
}
