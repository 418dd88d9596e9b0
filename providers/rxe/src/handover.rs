//! Carrying on with a link that a host has handed over, within the same process.

use immring_core::Link;
use immring_core::demux::Shareable;
use immring_core::handover::{self, Area, Description, Invalid, QueueSummary};
use immring_core::layout::rxe::RingHeader;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    Alarm, BadDescription, CompletionQueue, CompletionQueueDescription, Doorbell, QueuePair,
    QueuePairDescription, Ring,
};

/// This provider's part of a [`Description`]: a [`QueuePairDescription`] and a
/// [`CompletionQueueDescription`], in integers of fixed width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub struct Queues {
    send: PortableRing,
    recv: PortableRing,
    completions: PortableRing,
    id: u32,
    send_depth: u32,
    recv_depth: u32,
    max_inline: u32,
    posted: u32,
    rung: u32,
    finished: u32,
    receives: u32,
    polled: u32,
    reserved: u32,
}

const _: () = assert!(size_of::<Description<Queues>>() == 416);

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
struct PortableRing {
    header: u64,
    slots: u32,
    slot_size: u32,
}

impl PortableRing {
    fn of(Ring { header, slots, slot_size }: Ring) -> Self {
        Self { header: header.expose_provenance() as u64, slots, slot_size }
    }

    fn len(self) -> u64 {
        size_of::<RingHeader>() as u64 + u64::from(self.slots) * u64::from(self.slot_size)
    }

    fn restore(self, area: Area) -> Result<Ring, Invalid> {
        let Self { header, slots, slot_size } = self;
        if !slots.is_power_of_two() {
            Err(Invalid::NotPowerOfTwo("slots"))
        } else if !slot_size.is_power_of_two() {
            Err(Invalid::NotPowerOfTwo("slot_size"))
        } else {
            Ok(Ring { header: area.pointer(header, self.len())?.as_ptr(), slots, slot_size })
        }
    }
}

impl Queues {
    /// Describes both queues as they stand. Whoever [attaches](attach) takes their place.
    pub fn of<D, A>(qp: &QueuePair<D>, cq: &CompletionQueue<A>) -> Self {
        let (qp, cq) = (qp.description(), cq.description());
        Self {
            send: PortableRing::of(qp.send),
            recv: PortableRing::of(qp.recv),
            completions: PortableRing::of(cq.ring),
            id: qp.id,
            send_depth: qp.send_depth,
            recv_depth: qp.recv_depth,
            max_inline: qp.max_inline,
            posted: qp.posted,
            rung: qp.rung,
            finished: qp.finished,
            receives: qp.receives,
            polled: cq.polled,
            reserved: 0,
        }
    }

    fn restore(&self) -> Result<(QueuePairDescription, CompletionQueueDescription), Invalid> {
        if self.reserved != 0 {
            return Err(Invalid::OutOfRange("reserved"));
        }
        let qp = QueuePairDescription {
            send: self.send.restore(Area::SendRing)?,
            recv: self.recv.restore(Area::RecvRing)?,
            id: self.id,
            send_depth: self.send_depth,
            recv_depth: self.recv_depth,
            max_inline: self.max_inline,
            posted: self.posted,
            rung: self.rung,
            finished: self.finished,
            receives: self.receives,
        };
        let ring = self.completions.restore(Area::CompletionRing)?;
        Ok((qp, CompletionQueueDescription { ring, polled: self.polled }))
    }
}

/// Validates a description, and runs its link. It touches nothing that the description names.
///
/// # Errors
///
/// The first field or area that is wrong.
///
/// # Safety
///
/// If the description is accepted, it is one that this process handed over, and nothing else
/// attaches to it. The host keeps the connection's objects and memory for as long as the link is
/// used. `doorbell` does what [`Doorbell`] says, to that queue pair. Neither it nor `alarm`
/// calls back into the link.
pub unsafe fn attach<D: Doorbell, A: Alarm>(
    description: &Description<Queues>,
    doorbell: D,
    alarm: A,
) -> Result<Link<QueuePair<D>, CompletionQueue<A>>, Invalid> {
    description.validate()?;
    let (qp, cq) = description.queues.restore()?;
    // SAFETY: the caller passes on the queues and the memory of the link that was handed over.
    unsafe {
        let qp = QueuePair::new(qp, doorbell).map_err(invalid)?;
        let cq = CompletionQueue::new(cq, alarm).map_err(invalid)?;
        Link::resume(&description.link, qp, cq)
    }
}

impl<A: Alarm> Shareable for CompletionQueue<A> {
    fn address(&self) -> u64 {
        self.description().ring.header.addr() as u64
    }
}

impl handover::Queues for Queues {
    const PROVIDER: [u8; 4] = *b"rxe\0";

    fn area(&mut self, area: Area) -> Option<(&mut u64, u64)> {
        let ring = match area {
            Area::SendRing => &mut self.send,
            Area::RecvRing => &mut self.recv,
            Area::CompletionRing => &mut self.completions,
            _ => return None,
        };
        let len = ring.len();
        Some((&mut ring.header, len))
    }

    fn validate(&self) -> Result<QueueSummary, Invalid> {
        let (qp, cq) = self.restore()?;
        qp.check().and(cq.check()).map_err(invalid)?;
        let unfinished = qp.posted.wrapping_sub(qp.finished);
        // One slot of a ring stays empty.
        Ok(QueueSummary::new(qp.id, qp.limits(), unfinished..=unfinished, cq.ring.slots - 1))
    }
}

fn invalid(reason: BadDescription) -> Invalid {
    Invalid::OutOfRange(match reason {
        BadDescription::Address => "header",
        BadDescription::SlotCount => "slots",
        BadDescription::SlotSize => "slot_size",
        BadDescription::Depth => "queue depth",
        BadDescription::Counters => "finished",
    })
}
