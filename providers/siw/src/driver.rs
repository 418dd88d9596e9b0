//! Creates and maps siw's queues under Linux.

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{format, thread};

use immring_core::layout::siw::{
    ABI_VERSION, CqControl, Cqe, CreatedCq, CreatedQp, MAX_INLINE, RecvWqe, SendWqe,
};
use immring_verbs::command::{KernelCq, KernelQp, MappedRing, require_driver};
use immring_verbs::sys::{ibv_qp_attr, ibv_qp_attr_mask};
use immring_verbs::{
    Context, Device, DeviceCq, DeviceQp, Driver, DriverKind, Error, ProtectionDomain, QueueSizes,
    Result, Watch,
};
use zerocopy::transmute;

use crate::{
    BadDescription, CompletionQueue, CompletionQueueDescription, Doorbell, Progress, QueuePair,
    QueuePairDescription, Ring,
};

/// How long to wait before each further attempt at the doorbell of a locked queue pair.
const PAUSES_MICROS: [u64; 5] = [10, 100, 1_000, 4_000, 15_000];

/// The siw provider. Its queue pairs have exactly the depths asked for.
#[derive(Clone, Copy, Debug)]
pub struct Siw;

/// Keeps a completion queue alive and mapped.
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
unsafe impl Driver for Siw {
    const NAME: &'static str = "siw";
    type Cq = CompletionQueue<MappedCq>;
    type Qp = QueuePair<MappedQp>;

    fn check(device: &Device) -> Result<()> {
        require_driver(device, DriverKind::Siw, ABI_VERSION)
    }

    fn create_cq(context: &Arc<Context>, entries: u32) -> Result<Self::Cq> {
        Self::check(context.device())?;
        let (kernel, response) = KernelCq::create(context, entries)?;
        let CreatedCq { slots, offset, .. } = transmute!(response);
        let (mapping, ring) = map::<Cqe, CqControl>(context, offset.get(), slots.get())?;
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
        sizes.max_inline = MAX_INLINE;
        let (kernel, response) = KernelQp::create(domain, &cq.owner.kernel, sizes)?;
        let created: CreatedQp = transmute!(response);
        let (send_mapping, send) =
            map::<SendWqe, ()>(context, created.send_offset.get(), created.send_slots.get())?;
        let (recv_mapping, recv) =
            map::<RecvWqe, ()>(context, created.recv_offset.get(), created.recv_slots.get())?;
        let description = QueuePairDescription {
            send,
            recv,
            id: kernel.number(),
            send_depth: sizes.send_depth,
            recv_depth: sizes.recv_depth,
            progress: Progress::default(),
            rung: 0,
            receives: 0,
        };
        let doorbell = MappedQp { kernel, _rings: [send_mapping, recv_mapping] };
        // SAFETY: the queue pair is new, and its doorbell owns it and its mappings.
        unsafe { QueuePair::new(description, doorbell) }
            .map_err(|reason| unexpected(context, reason))
    }
}

/// Maps `slots` entries and what follows them. The kernel refuses any other length.
fn map<Entry, Trailer>(context: &Context, offset: u64, slots: u32) -> Result<(MappedRing, Ring)> {
    let len = slots as usize * size_of::<Entry>() + size_of::<Trailer>();
    let mapping = MappedRing::new(context, offset, len)?;
    let ring = Ring { entries: mapping.as_ptr(), slots };
    Ok((mapping, ring))
}

fn unexpected(context: &Context, reason: BadDescription) -> Error {
    context.device().unsupported(format!("its driver made a queue of an unknown shape: {reason}"))
}

impl Doorbell for MappedQp {
    #[inline]
    fn ring(&mut self) -> Result<(), i32> {
        outlast_lock(|| self.kernel.ring())
    }

    fn stop(&mut self) -> Result<(), i32> {
        self.kernel.destroy()
    }
}

/// Rings again while the answer is `ENOTCONN`, which a locked queue pair gives too.
#[inline]
fn outlast_lock(mut ring: impl FnMut() -> Result<(), i32>) -> Result<(), i32> {
    for pause in PAUSES_MICROS {
        match ring() {
            Err(errno) if io::Error::from_raw_os_error(errno).kind() == ErrorKind::NotConnected => {
                thread::sleep(Duration::from_micros(pause));
            }
            result => return result,
        }
    }
    ring()
}

impl DeviceCq for CompletionQueue<MappedCq> {
    fn event_fd(&self) -> BorrowedFd<'_> {
        self.owner.kernel.event_fd()
    }

    fn take_events(&mut self) -> Result<u32> {
        self.owner.kernel.take_events()
    }

    fn take_event(&mut self) -> Result<()> {
        self.owner.kernel.take_event().map(drop)
    }

    fn capacity(&self) -> u32 {
        self.owner.kernel.capacity()
    }

    fn watch(&self) -> &Watch {
        self.owner.kernel.watch()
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

#[cfg(test)]
mod tests {
    use libc::{EACCES, ENOTCONN};

    use super::outlast_lock;

    #[test]
    fn only_a_lock_is_waited_for_and_not_for_ever() {
        let answering = |answers: &[Result<(), i32>]| {
            let mut answers = answers.iter().copied();
            outlast_lock(|| answers.next().unwrap())
        };
        assert_eq!(answering(&[Err(ENOTCONN), Err(ENOTCONN), Ok(())]), Ok(()));
        assert_eq!(answering(&[Err(EACCES)]), Err(EACCES));
        assert_eq!(answering(&[Err(ENOTCONN); 6]), Err(ENOTCONN));
    }
}
