//! A random request, and how the provider and libmlx5 are each given it.

use immring_core::provider::{self, Atomic, Flags, Gather, Imm, Local, QueuePair, Remote, Source};
use immring_verbs::sys;
use rand::Rng;
use rand::rngs::SmallRng;

use crate::loopback::{MAX_GATHER, SIZES};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Send(Option<Imm>),
    Write(Option<Imm>),
    Read,
    Atomic(Atomic),
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) operation: Operation,
    /// Takes the place of `local`.
    pub(crate) inline: Option<Vec<u8>>,
    /// So does this, unless there are inline bytes.
    pub(crate) list: Option<Vec<Local>>,
    pub(crate) local: Local,
    pub(crate) remote: Remote,
    pub(crate) flags: Flags,
}

impl Request {
    /// A WRITE that names no memory, so that the model can execute it.
    pub(crate) fn empty_write(imm: Option<Imm>, flags: Flags) -> Self {
        let (local, remote) = (Local { addr: 0, len: 0, key: 0 }, Remote { addr: 0, key: 0 });
        Self { operation: Operation::Write(imm), inline: None, list: None, local, remote, flags }
    }

    pub(crate) fn random(rng: &mut SmallRng) -> Self {
        let operation = match rng.random_range(0..9) {
            0 => Operation::Send(None),
            1 => Operation::Send(Some(Imm::new(rng.random()))),
            2 | 3 => Operation::Write(None),
            4 | 5 => Operation::Write(Some(Imm::new(rng.random()))),
            6 => Operation::Read,
            7 => Operation::Atomic(Atomic::FetchAdd(rng.random())),
            _ => {
                Operation::Atomic(Atomic::CompareSwap { expected: rng.random(), new: rng.random() })
            }
        };
        let (mut local, mut remote) =
            (random_local(rng), Remote { addr: rng.random(), key: rng.random() });
        let (mut flags, mut inline) = (Flags::from_bits_truncate(rng.random()), None);
        if rng.random_ratio(1, 16) {
            local.len = 0;
        }
        let mut list = None;
        match operation {
            Operation::Send(_) | Operation::Write(_) if rng.random_ratio(1, 4) => {
                let (count, has_gaps) = (rng.random_range(0..=MAX_GATHER), rng.random_ratio(1, 3));
                let span = |_| {
                    let is_empty = has_gaps && rng.random();
                    let len = if is_empty { 0 } else { rng.random_range(1..1 << 25) };
                    Local { len, ..random_local(rng) }
                };
                list = Some((0..count).map(span).collect());
            }
            Operation::Send(_) | Operation::Write(_) if rng.random_ratio(3, 4) => {
                let longest = [48, 256, SIZES.max_inline][rng.random_range(0..3)];
                inline = Some((0..rng.random_range(0..=longest)).map(|_| rng.random()).collect());
            }
            Operation::Read => flags -= Flags::FENCE,
            Operation::Atomic(_) => {
                (local.addr, local.len, remote.addr) = (local.addr & !7, 8, remote.addr & !7);
            }
            _ => {}
        }
        Self { operation, inline, list, local, remote, flags }
    }

    /// Offers an inline WRITE of whole words in parts, and returns whether it was posted and rung.
    pub(crate) fn post_in_parts(&self, qp: &mut impl QueuePair) -> bool {
        let bytes = self.inline.as_deref().filter(|bytes| bytes.len().is_multiple_of(8));
        let (Operation::Write(imm), Some((&head, body))) =
            (self.operation, bytes.and_then(<[u8]>::split_first_chunk))
        else {
            return false;
        };
        let from = immring_core::provider::Padded { head, body, trailer: None };
        // SAFETY: as in `post`.
        unsafe { qp.write_padded_and_ring(from, self.remote, imm, self.flags) }
    }

    pub(crate) fn post(&self, qp: &mut impl QueuePair) {
        let Self { local, remote, flags, .. } = *self;
        let source = self.inline.as_deref().map_or(Source::Registered(local), Source::Inline);
        let lone = [local];
        let spans = Gather::List(self.list.as_deref().unwrap_or(&lone));
        let from = self.inline.as_deref().map_or(spans, Gather::Inline);
        // What both ways can post takes either, by a bit that means nothing else.
        let is_general = self.list.is_some() || remote.key % 2 == 1;
        // SAFETY: callers leave room, and the model checks each key before it touches memory.
        unsafe {
            match self.operation {
                Operation::Send(imm) if is_general || imm.is_some() => {
                    qp.post_request(provider::Request::send(from, imm, flags)).unwrap();
                }
                Operation::Write(imm) if is_general => {
                    qp.post_request(provider::Request::write(from, remote, imm, flags)).unwrap();
                }
                Operation::Send(_) => qp.send(source, flags),
                Operation::Write(imm) => qp.write(source, remote, imm, flags),
                Operation::Read => qp.read(remote, local, flags),
                Operation::Atomic(operation) => qp.atomic(operation, remote, local, flags),
            }
        }
    }

    pub(crate) fn for_library(&self) -> (sys::ibv_send_wr, Vec<sys::ibv_sge>) {
        let mut wr = sys::ibv_send_wr::default();
        (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (self.remote.addr, self.remote.key);
        wr.opcode = match self.operation {
            Operation::Send(None) => sys::IBV_WR_SEND,
            Operation::Send(Some(imm)) => {
                wr.__bindgen_anon_1.imm_data = imm.value().to_be();
                sys::IBV_WR_SEND_WITH_IMM
            }
            Operation::Write(None) => sys::IBV_WR_RDMA_WRITE,
            Operation::Write(Some(imm)) => {
                wr.__bindgen_anon_1.imm_data = imm.value().to_be();
                sys::IBV_WR_RDMA_WRITE_WITH_IMM
            }
            Operation::Read => sys::IBV_WR_RDMA_READ,
            Operation::Atomic(Atomic::FetchAdd(addend)) => {
                (wr.wr.atomic.rkey, wr.wr.atomic.compare_add) = (self.remote.key, addend);
                sys::IBV_WR_ATOMIC_FETCH_AND_ADD
            }
            Operation::Atomic(Atomic::CompareSwap { expected, new }) => {
                (wr.wr.atomic.compare_add, wr.wr.atomic.swap) = (expected, new);
                wr.wr.atomic.rkey = self.remote.key;
                sys::IBV_WR_ATOMIC_CMP_AND_SWP
            }
        };
        let flag = |wanted: bool, flag| if wanted { flag } else { 0 };
        wr.send_flags = flag(self.flags.contains(Flags::SIGNALLED), sys::IBV_SEND_SIGNALED)
            | flag(self.flags.contains(Flags::FENCE), sys::IBV_SEND_FENCE)
            | flag(self.inline.is_some(), sys::IBV_SEND_INLINE);
        let spans = match (&self.inline, &self.list) {
            (Some(bytes), _) => {
                vec![Local { addr: bytes.as_ptr() as u64, len: bytes.len() as u32, ..self.local }]
            }
            (None, list) => list.clone().unwrap_or_else(|| vec![self.local]),
        };
        let segment = |it: Local| sys::ibv_sge { addr: it.addr, length: it.len, lkey: it.key };
        (wr, spans.into_iter().map(segment).collect())
    }
}

pub(crate) fn random_local(rng: &mut SmallRng) -> Local {
    Local { addr: rng.random(), len: rng.random_range(1..1 << 30), key: rng.random() }
}
