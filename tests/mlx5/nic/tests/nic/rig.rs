//! Two connected queue pairs and the least driver that can use them.

use std::cell::Cell;
use std::collections::VecDeque;

use immring_mlx5_nic::*;

pub(crate) const BLOCKS: u16 = 8;
pub(crate) const RECEIVES: u16 = 4;
pub(crate) const CQ_ENTRIES: u32 = 16;
pub(crate) const DATA: usize = 1 << 20;
pub(crate) const IOVA: u64 = 0x7000_0000_1000;
pub(crate) const IMMEDIATE: [u8; 4] = [1, 2, 3, 4];
pub(crate) const ALL_ACCESS: u32 = 15;

pub(crate) const NOP: u8 = 0x00;
pub(crate) const WRITE: u8 = 0x08;
pub(crate) const WRITE_IMM: u8 = 0x09;
pub(crate) const SEND: u8 = 0x0a;
pub(crate) const SEND_IMM: u8 = 0x0b;
pub(crate) const READ: u8 = 0x10;
pub(crate) const COMPARE_SWAP: u8 = 0x11;
pub(crate) const FETCH_ADD: u8 = 0x12;

/// The control segment's flags byte.
pub(crate) const FLAGS: usize = 11;

#[derive(Clone, Copy)]
pub(crate) struct Memory(&'static [Cell<u8>]);

impl Memory {
    fn new(len: usize, fill: u8) -> Self {
        let bytes = vec![fill; len + 8].leak();
        let skip = bytes.as_ptr().align_offset(8);
        Self(Cell::from_mut(&mut bytes[skip..][..len]).as_slice_of_cells())
    }

    fn pointer<T>(self) -> *mut T {
        self.0.as_ptr().cast_mut().cast()
    }

    /// Wraps at the end.
    pub(crate) fn put(self, offset: usize, bytes: &[u8]) {
        (offset..).zip(bytes).for_each(|(at, &byte)| self.0[at % self.0.len()].set(byte));
    }

    pub(crate) fn get(self, offset: usize, len: usize) -> Vec<u8> {
        self.0[offset..][..len].iter().map(Cell::get).collect()
    }
}

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) violations: Vec<Violation>,
    pub(crate) events: Vec<Event>,
    pub(crate) now: Option<u64>,
    pub(crate) wire: VecDeque<(Packet, Vec<u8>)>,
    pub(crate) wire_is_up: bool,
}

impl Host for Log {
    fn violation(&mut self, violation: Violation, _: u32) {
        self.violations.push(violation);
    }

    fn event(&mut self, event: Event) {
        self.events.push(event);
    }

    fn now(&self) -> Option<u64> {
        self.now
    }

    fn has_room(&self, _: u32) -> bool {
        self.wire.len() < 5
    }

    fn transmit(&mut self, packet: &Packet, payload: &[u8]) -> bool {
        if self.wire_is_up {
            self.wire.push_back((*packet, payload.to_vec()));
        }
        self.wire_is_up
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Setup {
    pub(crate) two_nics: bool,
    pub(crate) overtake_reads: bool,
    pub(crate) scatter: bool,
    pub(crate) wide_cqes: bool,
    pub(crate) one_uar: bool,
}

pub(crate) struct End {
    pub(crate) qpn: u32,
    pub(crate) cqn: u32,
    pub(crate) key: u32,
    pub(crate) data: Memory,
    pub(crate) uar: Memory,
    pub(crate) record: Memory,
    pub(crate) cq_record: Memory,
    send_ring: Memory,
    receive_ring: Memory,
    cq: Memory,
    pub(crate) sent: u16,
    received: u16,
    pub(crate) polled: u32,
}

pub(crate) struct Rig {
    /// `a` is on the first and `b` on the last.
    pub(crate) nics: Vec<Nic<'static>>,
    pub(crate) log: Log,
    pub(crate) a: End,
    pub(crate) b: End,
}

fn slots<T>() -> &'static mut [Slot<T>] {
    Box::leak(Box::new([const { Slot::EMPTY }; 4]))
}

pub(crate) fn register(nic: &mut Nic<'_>, data: Memory, pd: u32, access: u32) -> u32 {
    let region = MemoryRegion { start: data.pointer(), len: DATA, iova: IOVA, pd, access };
    // SAFETY: the memory is leaked.
    unsafe { nic.register(region) }.unwrap()
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Setup::default())
    }

    pub(crate) fn with(setup: Setup) -> Self {
        let Setup { overtake_reads, .. } = setup;
        let options = Options { check_doorbells: true, overtake_reads, ..Options::default() };
        let nic = |first_qpn| {
            let tables = Tables { qps: slots(), cqs: slots(), srqs: slots(), regions: slots() };
            Nic::new(tables, first_qpn, options)
        };
        let mut nics = vec![nic(0x01_0203)];
        let uar = Memory::new(4096, 0);
        let a = End::new(&mut nics[0], setup, uar);
        nics.extend(setup.two_nics.then(|| nic(0x04_0506)));
        let uar = if setup.one_uar { uar } else { Memory::new(4096, 0) };
        let b = End::new(nics.last_mut().unwrap(), setup, uar);
        let mut rig = Self { nics, log: Log { wire_is_up: true, ..Log::default() }, a, b };
        for (qpn, peer) in [(rig.a.qpn, rig.b.qpn), (rig.b.qpn, rig.a.qpn)] {
            rig.modify(qpn, |attributes| {
                *attributes = Attributes {
                    state: State::ReadyToSend,
                    access: ALL_ACCESS,
                    peer,
                    send_psn: qpn,
                    receive_psn: peer,
                    max_rd_atomic: 1,
                    timeout: 14,
                    retry_count: 2,
                    ..Attributes::default()
                }
            });
        }
        rig
    }

    pub(crate) fn modify(&mut self, qpn: u32, change: impl FnOnce(&mut Attributes)) {
        let nic = self.nics.iter_mut().find(|nic| nic.query_qp(qpn).is_some()).unwrap();
        let (_, mut attributes) = nic.query_qp(qpn).unwrap();
        change(&mut attributes);
        nic.modify_qp(qpn, attributes, &mut self.log).unwrap();
    }

    /// Steps each NIC once, then empties the wire.
    pub(crate) fn step(&mut self) -> bool {
        let busy = self.nics.iter_mut().fold(false, |busy, nic| busy | nic.step(&mut self.log));
        while let Some((packet, payload)) = self.log.wire.pop_front() {
            let nic = usize::from(packet.destination() >= 0x04_0506);
            self.nics[nic].receive(&packet, &payload, &mut self.log);
        }
        busy
    }

    /// Runs until nothing happens, and takes the violations.
    pub(crate) fn run(&mut self) -> Vec<Violation> {
        while self.step() {}
        std::mem::take(&mut self.log.violations)
    }

    #[track_caller]
    pub(crate) fn run_clean(&mut self) {
        assert_eq!(self.run(), []);
    }

    /// A signalled WRITE of eight bytes from `a`, not yet posted.
    pub(crate) fn small_write(&self) -> Vec<u8> {
        self.a.wqe(WRITE, &[self.b.remote(0), self.a.entry(0, 8)])
    }
}

pub(crate) fn entry(key: u32, offset: usize, len: usize) -> Vec<u8> {
    let address = IOVA + offset as u64;
    [&(len as u32).to_be_bytes()[..], &key.to_be_bytes(), &address.to_be_bytes()].concat()
}

pub(crate) fn remote(key: u32, offset: usize) -> Vec<u8> {
    [&(IOVA + offset as u64).to_be_bytes()[..], &key.to_be_bytes(), &[0; 4]].concat()
}

pub(crate) fn inline(payload: &[u8]) -> Vec<u8> {
    let mut segment = [&(payload.len() as u32 | 1 << 31).to_be_bytes(), payload].concat();
    segment.resize(segment.len().next_multiple_of(16), 0xee);
    segment
}

pub(crate) fn operands(operand: u64, compare: u64) -> Vec<u8> {
    [operand.to_be_bytes(), compare.to_be_bytes()].concat()
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 + 1).collect()
}

impl End {
    fn new(nic: &mut Nic<'_>, setup: Setup, uar: Memory) -> Self {
        let entry_size = if setup.wide_cqes { 128 } else { 64 };
        let cq = Memory::new((CQ_ENTRIES * entry_size) as usize, 0xf0);
        let [data, record, cq_record, send_ring, receive_ring] =
            [DATA, 8, 8, usize::from(BLOCKS) * 64, usize::from(RECEIVES) * 32]
                .map(|len| Memory::new(len, 0));
        let config = CqConfig {
            ring: cq.pointer(),
            entries: CQ_ENTRIES,
            entry_size,
            record: cq_record.pointer(),
            uar: uar.pointer(),
            ignore_overrun: false,
        };
        // SAFETY: the memory is leaked.
        let cqn = unsafe { nic.create_cq(config) }.unwrap();
        let config = QpConfig {
            transport: Transport::Reliable,
            pd: 1,
            user_index: 0x0a_0b0c,
            send_ring: send_ring.pointer(),
            send_blocks: BLOCKS.into(),
            receive_ring: ReceiveRing {
                start: receive_ring.pointer(),
                entries: RECEIVES.into(),
                stride: 32,
            },
            srq: None,
            record: record.pointer(),
            uar: uar.pointer(),
            send_cq: cqn,
            receive_cq: cqn,
            scatter_receives: setup.scatter,
            scatter_results: setup.scatter,
            signatures: false,
        };
        // SAFETY: the memory is leaked.
        let qpn = unsafe { nic.create_qp(config) }.unwrap();
        let key = register(nic, data, 1, ALL_ACCESS);
        let (sent, received, polled) = (0, 0, 0);
        Self {
            qpn,
            cqn,
            key,
            data,
            uar,
            record,
            cq_record,
            send_ring,
            receive_ring,
            cq,
            sent,
            received,
            polled,
        }
    }

    pub(crate) fn entry(&self, offset: usize, len: usize) -> Vec<u8> {
        entry(self.key, offset, len)
    }

    pub(crate) fn remote(&self, offset: usize) -> Vec<u8> {
        remote(self.key, offset)
    }

    /// A signalled WQE for the next free place.
    pub(crate) fn wqe(&self, opcode: u8, segments: &[Vec<u8>]) -> Vec<u8> {
        let segments = segments.concat();
        let first = u32::from(self.sent) << 8 | u32::from(opcode);
        let second = self.qpn << 8 | (1 + segments.len() as u32 / 16);
        [&first.to_be_bytes()[..], &second.to_be_bytes(), &[0, 0, 0, 8], &IMMEDIATE, &segments]
            .concat()
    }

    /// Writes the WQE into the ring, and nothing else.
    pub(crate) fn place(&mut self, wqe: &[u8]) {
        self.send_ring.put(usize::from(self.sent) * 64, wqe);
        self.sent = self.sent.wrapping_add(wqe.len().div_ceil(64) as u16);
    }

    pub(crate) fn write_record(&self) {
        self.record.put(4, &u32::from(self.sent).to_be_bytes());
    }

    pub(crate) fn post_raw(&mut self, wqe: &[u8]) {
        self.place(wqe);
        self.write_record();
        self.uar.put(0x800, &wqe[..8]);
    }

    pub(crate) fn post(&mut self, opcode: u8, segments: &[Vec<u8>]) {
        self.post_raw(&self.wqe(opcode, segments));
    }

    pub(crate) fn post_receive(&mut self, entries: &[Vec<u8>]) {
        let end_of_list = [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let list = [&entries.concat()[..], &end_of_list, &end_of_list].concat();
        self.receive_ring.put(usize::from(self.received) * 32, &list[..32]);
        self.received = self.received.wrapping_add(1);
        self.record.put(0, &u32::from(self.received).to_be_bytes());
    }

    pub(crate) fn arm(&self, sequence: u32, solicited_only: bool) {
        let word = (sequence << 28 | u32::from(solicited_only) << 24 | self.polled).to_be_bytes();
        self.cq_record.put(4, &word);
        self.uar.put(0x20, &[word, self.cqn.to_be_bytes()].concat());
    }

    /// Takes every completion.
    pub(crate) fn poll(&mut self) -> Vec<Completion> {
        let size = self.cq.0.len() / CQ_ENTRIES as usize;
        let next = || {
            let entry = self.cq.get((self.polled % CQ_ENTRIES) as usize * size, size);
            let lap = (self.polled / CQ_ENTRIES % 2) as u8;
            (entry[size - 1] >> 4 != 15 && entry[size - 1] & 1 == lap).then_some(())?;
            self.polled += 1;
            self.cq_record.put(0, &self.polled.to_be_bytes());
            Some(Completion(entry))
        };
        std::iter::from_fn(next).collect()
    }

    /// The syndrome of every completion, or 0 for a success.
    pub(crate) fn outcomes(&mut self) -> Vec<u8> {
        self.poll().iter().map(|cqe| if cqe.kind() >= 13 { cqe.bytes()[55] } else { 0 }).collect()
    }
}

/// A whole entry, of either size.
pub(crate) struct Completion(pub(crate) Vec<u8>);

impl Completion {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0[self.0.len() - 64..]
    }

    pub(crate) fn kind(&self) -> u8 {
        self.bytes()[63] >> 4
    }

    pub(crate) fn byte_count(&self) -> usize {
        u32::from_be_bytes(self.bytes()[44..48].try_into().unwrap()) as usize
    }

    pub(crate) fn counter(&self) -> u16 {
        u16::from_be_bytes([self.bytes()[60], self.bytes()[61]])
    }
}
