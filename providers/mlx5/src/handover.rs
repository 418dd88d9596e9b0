//! Carrying on with a link that a host has handed over.

use immring_core::Link;
use immring_core::demux::Shareable;
use immring_core::handover::{self, Area, Description, Invalid, QueueSummary};
use immring_core::layout::mlx5::BLOCK_BYTES;
use immring_core::provider::{Capabilities, Limits};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::description::{CompletionQueueDescription, DescriptionError, QueuePairDescription};
use crate::{Field, Mlx5CompletionQueue, Mlx5QueuePair, Platform};

/// A link over mlx5 queues.
pub type Mlx5Link<P> = Link<Mlx5QueuePair<P>, Mlx5CompletionQueue<P>>;

/// This provider's part of a [`Description`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct Queues {
    /// The queue pair.
    pub qp: QueuePairDescription,
    /// Its completion queue.
    pub cq: CompletionQueueDescription,
}

const _: () = assert!(size_of::<Description<Queues>>() == 456);

impl Queues {
    /// Describes both queues as they stand. Whoever [attaches](attach) takes their place.
    pub fn of(
        qp: &mut Mlx5QueuePair<impl Platform>,
        cq: &Mlx5CompletionQueue<impl Platform>,
    ) -> Self {
        Self { qp: qp.describe(), cq: cq.describe() }
    }
}

/// Validates a description, and runs its link. It touches nothing that the description names,
/// though it invalidates that in a [cache](Platform::cache).
///
/// If other links report to its completion queue, [`adopt`](immring_core::demux::SharedQueue::adopt)
/// it into a shared one.
///
/// # Errors
///
/// The first field or area that is wrong.
///
/// # Safety
///
/// If the description is accepted, it is one that a host handed over, with addresses as this CPU
/// sees them, and nothing else attaches to it. The host keeps the connection's objects and memory
/// for as long as the link is used.
///
/// If `blueflame_bytes` is zero, other queue pairs may have the same doorbell register. `platform`
/// must then keep a doorbell whole, as one 64-bit store does.
pub unsafe fn attach<P: Platform + Clone>(
    description: &Description<Queues>,
    platform: P,
) -> Result<Mlx5Link<P>, Invalid> {
    let Queues { qp, cq } = &description.queues;
    match qp.without_register(&platform).zip(cq.without_register(&platform)) {
        Some((qp, cq)) => {
            let mut replaced = *description;
            replaced.queues = Queues { qp, cq };
            replaced.validate()?;
        }
        None => description.validate()?,
    }
    // SAFETY: the caller passes on the queues and the memory of the link that was handed over.
    unsafe {
        let qp = Mlx5QueuePair::attach(qp, platform.clone()).map_err(in_queue_pair)?;
        let cq = Mlx5CompletionQueue::attach(cq, platform).map_err(in_completion_queue)?;
        Link::resume(&description.link, qp, cq)
    }
}

impl<P: Platform> Shareable for Mlx5CompletionQueue<P> {
    fn address(&self) -> u64 {
        self.describe().ring
    }
}

impl handover::Queues for Queues {
    const PROVIDER: [u8; 4] = *b"mlx5";

    fn area(&mut self, area: Area) -> Option<(&mut u64, u64)> {
        let Self { qp, cq } = self;
        let bytes = |count: u32, each: u32| u64::from(count) * u64::from(each);
        Some(match area {
            Area::SendRing => (&mut qp.send_ring, bytes(qp.send_blocks, BLOCK_BYTES as u32)),
            Area::RecvRing => (&mut qp.recv_ring, bytes(qp.recv_entries, qp.recv_entry_bytes)),
            Area::CompletionRing => (&mut cq.ring, bytes(cq.entries, cq.entry_bytes)),
            Area::QueuePairRecord => (&mut qp.record, 8),
            Area::CompletionRecord => (&mut cq.record, 8),
            Area::Doorbell => (&mut qp.register, bytes(2, qp.blueflame_bytes).max(8)),
            Area::ArmRegister => (&mut cq.register, 8),
            _ => return None,
        })
    }

    fn validate(&self) -> Result<QueueSummary, Invalid> {
        let Self { qp, cq } = self;
        qp.validate().map_err(in_queue_pair)?;
        cq.validate().map_err(in_completion_queue)?;
        let capabilities = Capabilities::from_bits_retain(qp.capabilities);
        let limits = Limits::new(qp.send_depth, qp.recv_entries, qp.max_inline, capabilities);
        // A request takes one block or more.
        let blocks = qp.send_posted.wrapping_sub(qp.send_retired) & 0xffff;
        Ok(QueueSummary::new(qp.number, limits, blocks.min(1)..=blocks, cq.entries))
    }
}

fn in_queue_pair(error: DescriptionError) -> Invalid {
    invalid(error, Area::QueuePairRecord, Area::Doorbell)
}

fn in_completion_queue(error: DescriptionError) -> Invalid {
    invalid(error, Area::CompletionRecord, Area::ArmRegister)
}

fn invalid(error: DescriptionError, record: Area, register: Area) -> Invalid {
    use DescriptionError::{Misaligned, NotPowerOfTwo, Null, OutOfRange};
    let (Null(field) | Misaligned(field) | NotPowerOfTwo(field) | OutOfRange(field)) = error;
    let address = |area| match error {
        Null(_) => Invalid::Null(area),
        Misaligned(_) => Invalid::Misaligned(area),
        _ => Invalid::Unreachable(area),
    };
    let number = |name| match error {
        NotPowerOfTwo(_) => Invalid::NotPowerOfTwo(name),
        _ => Invalid::OutOfRange(name),
    };
    match field {
        Field::SendRing => address(Area::SendRing),
        Field::RecvRing => address(Area::RecvRing),
        Field::Ring => address(Area::CompletionRing),
        Field::Record => address(record),
        Field::Register => address(register),
        Field::Number => number("number"),
        Field::SendBlocks => number("send_blocks"),
        Field::SendDepth => number("send_depth"),
        Field::MaxInline => number("max_inline"),
        Field::RecvEntries => number("recv_entries"),
        Field::RecvEntryBytes => number("recv_entry_bytes"),
        Field::BlueflameBytes => number("blueflame_bytes"),
        Field::BlueflameOffset => number("blueflame_offset"),
        Field::Capabilities => number("capabilities"),
        Field::SendPosted => number("send_posted"),
        Field::SendRetired => number("send_retired"),
        Field::RecvPosted => number("recv_posted"),
        Field::Entries => number("entries"),
        Field::EntryBytes => number("entry_bytes"),
        Field::Events => number("events"),
        Field::Reserved => number("reserved"),
    }
}
