//! What a hub's channels and descriptors are known by.

#![forbid(unsafe_code)]

/// Names a channel of a [`Hub`](super::Hub). No two of a hub's channels ever have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId {
    pub(super) serial: u64,
    pub(super) index: usize,
}

/// The owner of a descriptor, by its index among those of its kind.
#[derive(Clone, Copy, Debug)]
pub(super) enum Key {
    Entry(usize),
    Listener(usize),
    Queue(usize),
    Device(usize),
}

impl From<Key> for u64 {
    fn from(key: Key) -> Self {
        let (kind, index) = match key {
            Key::Entry(index) => (0, index),
            Key::Listener(index) => (1, index),
            Key::Queue(index) => (2, index),
            Key::Device(index) => (3, index),
        };
        (index as u64) << 2 | kind
    }
}

impl From<u64> for Key {
    fn from(bits: u64) -> Self {
        [Key::Entry, Key::Listener, Key::Queue, Key::Device][bits as usize & 3](
            (bits >> 2) as usize,
        )
    }
}
