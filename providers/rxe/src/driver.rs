//! Creates and maps rxe's queues under Linux.

use std::format;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use immring_core::layout::rxe::{ABI_VERSION, MAX_INLINE, RingHeader, RingLocation};
use immring_verbs::command::{KernelCq, KernelQp, MappedRing, require_driver};
use immring_verbs::sys::{ibv_qp_attr, ibv_qp_attr_mask};
use immring_verbs::{
    Context, Device, DeviceCq, DeviceQp, Driver, DriverKind, Error, ProtectionDomain, QueueSizes,
    Result, Watch,
};
use zerocopy::transmute;

use crate::{
    Alarm, BadDescription, CompletionQueue, CompletionQueueDescription, Doorbell, QueuePair,
    QueuePairDescription, Ring,
};

/// The rxe provider. Its queue pairs have exactly the depths asked for.
#[derive(Clone, Copy, Debug)]
pub struct Rxe;

/// Keeps a completion queue alive and mapped, and is its [`Alarm`].
#[derive(Debug)]
pub struct MappedCq {
    kernel: Arc<KernelCq>,
    _ring: MappedRing,
}

/// Keeps a queue pair alive and mapped, and is its [`Doorbell`].
#[derive(Debug)]
pub struct MappedQp {
    kernel: KernelQp,
    _rings: [MappedRing; 2],
}

// SAFETY: each call creates a queue from its arguments, and refuses those of different contexts.
unsafe impl Driver for Rxe {
    const NAME: &'static str = "rxe";
    type Cq = CompletionQueue<MappedCq>;
    type Qp = QueuePair<MappedQp>;

    fn check(device: &Device) -> Result<()> {
        require_driver(device, DriverKind::Rxe, ABI_VERSION)
    }

    fn create_cq(context: &Arc<Context>, entries: u32) -> Result<Self::Cq> {
        Self::check(context.device())?;
        let (kernel, response) = KernelCq::create(context, entries)?;
        let (mapping, ring) = map(context, transmute!(response))?;
        let description = CompletionQueueDescription { ring, polled: 0 };
        // SAFETY: the queue is new, and the result owns its mapping.
        unsafe { CompletionQueue::new(description, MappedCq { kernel, _ring: mapping }) }
            .map_err(|reason| unexpected(context, reason))
    }

    fn create_qp(
        domain: &Arc<ProtectionDomain>,
        cq: &Self::Cq,
        mut sizes: QueueSizes,
    ) -> Result<Self::Qp> {
        let context = domain.context();
        Self::check(context.device())?;
        sizes.max_inline = sizes.max_inline.min(MAX_INLINE);
        let (kernel, response) = KernelQp::create(domain, &cq.alarm.kernel, sizes)?;
        let [recv, send] = transmute!(response);
        let (recv_mapping, recv) = map(context, recv)?;
        let (send_mapping, send) = map(context, send)?;
        let description = QueuePairDescription {
            send,
            recv,
            id: kernel.number(),
            send_depth: sizes.send_depth,
            recv_depth: sizes.recv_depth,
            max_inline: sizes.max_inline,
            posted: 0,
            rung: 0,
            finished: 0,
            receives: 0,
        };
        let doorbell = MappedQp { kernel, _rings: [send_mapping, recv_mapping] };
        // SAFETY: the queue pair is new, and its doorbell owns it and its mappings.
        unsafe { QueuePair::new(description, doorbell) }
            .map_err(|reason| unexpected(context, reason))
    }
}

/// Maps a ring, and reads its geometry from its header.
fn map(context: &Context, at: RingLocation) -> Result<(MappedRing, Ring)> {
    let mapping = MappedRing::new(context, at.offset.get(), at.len.get() as usize)?;
    // SAFETY: a mapping has at least one page, and the kernel has no work on this ring yet.
    let header = unsafe { mapping.as_ptr().cast::<RingHeader>().read() };
    let ring = Ring {
        header: mapping.as_ptr(),
        slots: header.index_mask.get().wrapping_add(1),
        slot_size: 1u32.unbounded_shl(header.log2_slot_size.get()),
    };
    if ring.len() > at.len.get().into() {
        return Err(unexpected(context, BadDescription::SlotCount));
    }
    Ok((mapping, ring))
}

fn unexpected(context: &Context, reason: BadDescription) -> Error {
    context.device().unsupported(format!("its driver made a queue of an unknown shape: {reason}"))
}

impl Alarm for MappedCq {
    #[inline]
    fn arm(&mut self) -> Result<(), i32> {
        self.kernel.arm()
    }
}

impl Doorbell for MappedQp {
    #[inline]
    fn ring(&mut self) -> Result<(), i32> {
        self.kernel.ring()
    }

    fn stop(&mut self) -> Result<(), i32> {
        self.kernel.destroy()
    }
}

impl DeviceCq for CompletionQueue<MappedCq> {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.alarm.kernel.event_fd()
    }

    fn take_events(&mut self) -> Result<u32> {
        self.alarm.kernel.take_events()
    }

    fn take_event(&mut self) -> Result<()> {
        self.alarm.kernel.take_event().map(drop)
    }

    fn capacity(&self) -> u32 {
        self.alarm.kernel.capacity()
    }

    fn watch(&self) -> &Watch {
        self.alarm.kernel.watch()
    }
}

impl DeviceQp for QueuePair<MappedQp> {
    fn modify(&mut self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.doorbell.kernel.modify(attr, mask)
    }

    fn watch(&self) -> &Watch {
        self.doorbell.kernel.watch()
    }
}
