//! The commands that a host gives the NIC.

use core::ptr::NonNull;

use immring_core::provider::{Access, Capabilities};
use immring_core::{Memory, Params, Region};
use immring_mlx5::{CompletionQueueDescription, QueuePairDescription};
use immring_mlx5_nic::{
    Attributes, CqConfig, MemoryRegion, Path, QpConfig, ReceiveRing, State, Transport, access,
};

use crate::Board;

/// Where a doorbell page has its registers.
pub(crate) const SEND_REGISTER: usize = 0x800;
pub(crate) const ARM_REGISTER: usize = 0x20;
/// The device's addresses are not the CPU's, so that mixing them up cannot go unnoticed.
const EXPOSED_ADDR: u64 = 0x0102_0300_0000;
const PRIVATE_ADDR: u64 = 0x0405_0600_0000;
const OTHER_ADDR: u64 = 0x0708_0900_0000;

impl Board<'_> {
    /// Creates a completion queue. `entries` is a power of two.
    pub fn create_cq(&mut self, entries: u32) -> CompletionQueueDescription {
        let uar = self.take(4096);
        let (ring, record) = (self.take(entries as usize * 64), self.take(8).cast());
        let config = CqConfig { ring, entries, entry_size: 64, record, uar, ignore_overrun: false };
        // SAFETY: each part is the board's own, and has that size.
        let number = unsafe {
            // The mark of an entry that the device has never written.
            ring.write_bytes(0xf0, entries as usize * 64);
            self.nic.create_cq(config).expect("room for a completion queue")
        };
        CompletionQueueDescription {
            ring: address(ring),
            record: address(record),
            register: address(uar.wrapping_add(ARM_REGISTER)),
            number,
            entries,
            entry_bytes: 64,
            ..CompletionQueueDescription::default()
        }
    }

    /// Creates a queue pair with the depths of `sizes`, which are powers of two, in a protection
    /// domain of its own.
    pub fn create_qp(&mut self, cq: u32, sizes: &Params) -> QueuePairDescription {
        // A request with the longest inline payload takes two blocks.
        let send_blocks = 2 * sizes.send_depth;
        let uar = self.take(4096);
        let config = QpConfig {
            transport: Transport::Reliable,
            pd: self.used as u32,
            user_index: 0,
            send_ring: self.take(send_blocks as usize * 64),
            send_blocks,
            receive_ring: ReceiveRing {
                start: self.take(sizes.receives as usize * 16),
                entries: sizes.receives,
                stride: 16,
            },
            srq: None,
            record: self.take(8).cast(),
            uar,
            send_cq: cq,
            receive_cq: cq,
            scatter_receives: false,
            scatter_results: false,
            signatures: false,
        };
        QueuePairDescription {
            send_ring: address(config.send_ring),
            recv_ring: address(config.receive_ring.start),
            record: address(config.record),
            register: address(uar.wrapping_add(SEND_REGISTER)),
            // SAFETY: each part is the board's own, and has that size.
            number: unsafe { self.nic.create_qp(config) }.expect("room for a queue pair"),
            send_blocks,
            send_depth: sizes.send_depth,
            max_inline: sizes.max_inline,
            recv_entries: sizes.receives,
            recv_entry_bytes: 16,
            blueflame_bytes: 256,
            capabilities: self.capabilities().bits(),
            ..QueuePairDescription::default()
        }
    }

    /// What its queue pairs can do.
    pub fn capabilities(&self) -> Capabilities {
        let mut all = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED | Capabilities::ATOMICS;
        all.set(Capabilities::IN_ORDER_PLACEMENT, self.in_order);
        all
    }

    /// Registers the memory of a link on the queue pair `qp`.
    pub fn link_memory(&mut self, qp: u32, params: &Params) -> Memory {
        let exposed = self.allocate(params.exposed_bytes());
        let private = self.allocate(params.private_bytes());
        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        // SAFETY: both are the board's own.
        unsafe {
            Memory {
                exposed: self.register_at(qp, exposed, writable, EXPOSED_ADDR),
                private: self.register_at(qp, private, Access::LOCAL_WRITE, PRIVATE_ADDR),
            }
        }
    }

    /// Registers memory for the queue pair `qp`. The key serves both ends.
    ///
    /// # Safety
    ///
    /// The memory stays valid for as long as the NIC may use it.
    pub unsafe fn register(&mut self, qp: u32, bytes: NonNull<[u8]>, access: Access) -> Region {
        // SAFETY: passed on to the caller.
        unsafe { self.register_at(qp, bytes, access, OTHER_ADDR) }
    }

    unsafe fn register_at(
        &mut self,
        qp: u32,
        bytes: NonNull<[u8]>,
        access: Access,
        iova: u64,
    ) -> Region {
        let (start, len, access) = (bytes.cast(), bytes.len(), access.bits().into());
        let pd = self.nic.query_qp(qp).expect("a queue pair").0.pd;
        let region = MemoryRegion { start: start.as_ptr(), len, iova, pd, access };
        // SAFETY: passed on to the caller.
        let key = unsafe { self.nic.register(region) }.expect("room for a registration");
        Region { start, len, addr: iova, key }
    }

    /// Revokes a key.
    pub fn deregister(&mut self, key: u32) {
        self.nic.deregister(key).expect("a registration");
    }

    /// Connects two queue pairs. RNR retries stay off, so that a credit that was never there fails
    /// the connection.
    pub fn join(&mut self, one: u32, other: u32) {
        for (number, peer) in [(one, other), (other, one)] {
            let attributes = Attributes {
                state: State::ReadyToSend,
                access: access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC,
                peer,
                path: Path { mtu: 1024, ..Path::default() },
                max_rd_atomic: 1,
                ..Attributes::default()
            };
            self.nic.modify_qp(number, attributes, &mut self.host).expect("a queue pair");
        }
    }

    /// Resets a queue pair, after which the NIC touches none of its memory.
    pub fn stop(&mut self, qp: u32) {
        self.nic.modify_qp(qp, Attributes::default(), &mut self.host).expect("a queue pair");
    }

    fn take(&mut self, len: usize) -> *mut u8 {
        // A doorbell page is aligned to its size.
        self.used = self.used.next_multiple_of(if len == 4096 { len } else { 64 });
        self.allocate(len).as_ptr().cast()
    }
}

fn address<T>(pointer: *mut T) -> u64 {
    pointer.expose_provenance() as u64
}
