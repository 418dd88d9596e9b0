//! Ring memory, and system calls that only count.

use std::cell::Cell;

use immring_rxe::{Alarm, Doorbell, Ring};

pub(crate) const PRODUCER: usize = 128;
pub(crate) const CONSUMER: usize = 256;

/// A ring whose slots start out dirty, as the kernel leaves them.
pub(crate) struct Memory {
    words: Vec<Cell<u64>>,
    slots: u32,
    slot_size: u32,
}

impl Memory {
    pub(crate) fn new(slots: u32, slot_size: u32, position: u32) -> Self {
        let words = vec![Cell::new(u64::MAX); (384 + slots * slot_size) as usize / 8];
        let memory = Self { words, slots, slot_size };
        memory.set(PRODUCER, &(position % slots).to_ne_bytes());
        memory.set(CONSUMER, &(position % slots).to_ne_bytes());
        memory
    }

    pub(crate) fn ring(&self) -> Ring {
        let header = self.words.as_ptr().cast_mut().cast();
        Ring { header, slots: self.slots, slot_size: self.slot_size }
    }

    pub(crate) fn slot(&self, position: u32) -> usize {
        (384 + position % self.slots * self.slot_size) as usize
    }

    pub(crate) fn get(&self, at: usize, len: usize) -> Vec<u8> {
        (at..at + len).map(|at| self.words[at / 8].get().to_ne_bytes()[at % 8]).collect()
    }

    pub(crate) fn word(&self, at: usize) -> u32 {
        u32::from_ne_bytes(self.get(at, 4).try_into().unwrap())
    }

    pub(crate) fn set(&self, at: usize, bytes: &[u8]) {
        for (at, &byte) in (at..).zip(bytes) {
            let mut word = self.words[at / 8].get().to_ne_bytes();
            word[at % 8] = byte;
            self.words[at / 8].set(u64::from_ne_bytes(word));
        }
    }
}

/// `len` zeroes with the given fields laid over them.
pub(crate) fn entry(len: usize, words: &[(usize, u32)], longs: &[(usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    words.iter().for_each(|&(at, word)| bytes[at..at + 4].copy_from_slice(&word.to_ne_bytes()));
    longs.iter().for_each(|&(at, long)| bytes[at..at + 8].copy_from_slice(&long.to_ne_bytes()));
    bytes
}

#[derive(Default)]
pub(crate) struct Calls {
    pub(crate) count: Cell<u32>,
    pub(crate) fail_next: Cell<Option<i32>>,
}

impl Calls {
    fn call(&self) -> Result<(), i32> {
        self.count.set(self.count.get() + 1);
        self.fail_next.take().map_or(Ok(()), Err)
    }
}

impl Doorbell for &Calls {
    fn ring(&mut self) -> Result<(), i32> {
        self.call()
    }

    fn stop(&mut self) -> Result<(), i32> {
        self.call()
    }
}

impl Alarm for &Calls {
    fn arm(&mut self) -> Result<(), i32> {
        self.call()
    }
}
