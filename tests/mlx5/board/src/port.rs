//! One end's queues and memory.

use core::ptr::NonNull;

use immring_core::provider::Capabilities;
use immring_core::{Memory, Notify, Params, Region};
use immring_mlx5::{
    CompletionQueueDescription, Mlx5CompletionQueue, Mlx5QueuePair, QueuePairDescription,
};
use immring_mlx5_nic::{CqConfig, MemoryRegion, Nic, QpConfig, ReceiveRing, Transport, access};

use crate::{Software, params};

/// Polled delivery takes the most memory.
const PARAMS: Params = params(Notify::Poll);
/// A request with the longest inline payload takes two blocks.
const SEND_BLOCKS: u32 = 2 * PARAMS.send_depth;
/// Where a doorbell page has its registers.
const SEND_REGISTER: u64 = 0x800;
const ARM_REGISTER: u64 = 0x20;
/// The device's addresses are not the CPU's, so that mixing them up cannot go unnoticed.
const EXPOSED_ADDR: u64 = 0x0102_0300_0000;
const PRIVATE_ADDR: u64 = 0x0405_0600_0000;

#[repr(C, align(4096))]
pub(crate) struct Port {
    doorbell_page: [u8; 4096],
    send_ring: [[u8; 64]; SEND_BLOCKS as usize],
    completions: [[u8; 64]; PARAMS.completions() as usize],
    recv_ring: [[u8; 16]; PARAMS.receives as usize],
    exposed: [u8; PARAMS.exposed_bytes()],
    private: [u8; PARAMS.private_bytes()],
    qp_record: [u32; 2],
    cq_record: [u32; 2],
}

impl Port {
    pub(crate) const EMPTY: Self = Self {
        doorbell_page: [0; _],
        send_ring: [[0; _]; _],
        // The mark of an entry that the device has never written.
        completions: [[0xf0; _]; _],
        recv_ring: [[0; _]; _],
        exposed: [0; _],
        private: [0; _],
        qp_record: [0; _],
        cq_record: [0; _],
    };

    /// Tells the NIC of this port's queues and memory, and attaches to them.
    ///
    /// # Safety
    ///
    /// `port` is fresh, and only the NIC and the results use it from now on.
    pub(crate) unsafe fn create(
        port: NonNull<Self>,
        nic: &mut Nic<'_>,
        pd: u32,
        in_order: bool,
    ) -> (Mlx5QueuePair<Software>, Mlx5CompletionQueue<Software>, Memory) {
        let port = port.as_ptr();
        let mut capabilities = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED;
        capabilities.set(Capabilities::IN_ORDER_PLACEMENT, in_order);
        // SAFETY: every pointer is to a field of the port, and is given with that field's size.
        unsafe {
            let uar = (&raw mut (*port).doorbell_page).cast();
            let cq = CqConfig {
                ring: (&raw mut (*port).completions).cast(),
                entries: PARAMS.completions(),
                entry_size: 64,
                record: (&raw mut (*port).cq_record).cast(),
                uar,
                ignore_overrun: false,
            };
            let cq_number = nic.create_cq(cq).expect("room for a completion queue");
            let qp = QpConfig {
                transport: Transport::Reliable,
                pd,
                user_index: 0,
                send_ring: (&raw mut (*port).send_ring).cast(),
                send_blocks: SEND_BLOCKS,
                receive_ring: ReceiveRing {
                    start: (&raw mut (*port).recv_ring).cast(),
                    entries: PARAMS.receives,
                    stride: 16,
                },
                srq: None,
                record: (&raw mut (*port).qp_record).cast(),
                uar,
                send_cq: cq_number,
                receive_cq: cq_number,
                scatter_receives: false,
                scatter_results: false,
                signatures: false,
            };
            let qp = QueuePairDescription {
                send_ring: address(qp.send_ring),
                recv_ring: address(qp.receive_ring.start),
                record: address(qp.record),
                register: address(uar) + SEND_REGISTER,
                number: nic.create_qp(qp).expect("room for a queue pair"),
                send_blocks: SEND_BLOCKS,
                send_depth: PARAMS.send_depth,
                max_inline: PARAMS.max_inline,
                recv_entries: PARAMS.receives,
                recv_entry_bytes: 16,
                blueflame_bytes: 256,
                capabilities: capabilities.bits(),
                ..QueuePairDescription::default()
            };
            let cq = CompletionQueueDescription {
                ring: address(cq.ring),
                record: address(cq.record),
                register: address(uar) + ARM_REGISTER,
                number: cq_number,
                entries: cq.entries,
                entry_bytes: cq.entry_size,
                ..CompletionQueueDescription::default()
            };
            let mut register = |bytes: *mut [u8], iova, access| {
                let (start, len) = (bytes.cast(), bytes.len());
                let key = nic.register(MemoryRegion { start, len, iova, pd, access });
                let start = NonNull::new_unchecked(start);
                Region { start, len, addr: iova, key: key.expect("room for a registration") }
            };
            let remote_write = access::LOCAL_WRITE | access::REMOTE_WRITE;
            let memory = Memory {
                exposed: register(&raw mut (*port).exposed, EXPOSED_ADDR, remote_write),
                private: register(&raw mut (*port).private, PRIVATE_ADDR, access::LOCAL_WRITE),
            };
            (
                Mlx5QueuePair::attach(&qp, Software).expect("a valid queue pair"),
                Mlx5CompletionQueue::attach(&cq, Software).expect("a valid completion queue"),
                memory,
            )
        }
    }
}

fn address<T>(pointer: *mut T) -> u64 {
    pointer.expose_provenance() as u64
}
