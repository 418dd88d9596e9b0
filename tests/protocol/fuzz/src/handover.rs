//! Any bytes as a hand-over description. If it is accepted, its link runs on the real provider
//! without a panic, and within the areas that it names.

use std::ptr::without_provenance_mut;

use arbitrary::{Result, Unstructured};
use immring_core::Link;
use immring_core::handover::{Area, Description, LinkDescription, Queues};
use immring_core::provider::{CompletionQueue, QueuePair};
use immring_core::transfer::Transfers;

use crate::buffer::Buffer;
use crate::records;
use crate::rig::{ABLE, Rig};

pub(crate) struct NoKernel;

impl immring_rxe::Alarm for NoKernel {
    fn arm(&mut self) -> Result<(), i32> {
        Ok(())
    }
}

impl immring_rxe::Doorbell for NoKernel {
    fn ring(&mut self) -> Result<(), i32> {
        Ok(())
    }

    fn stop(&mut self) -> Result<(), i32> {
        Ok(())
    }
}

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let rig = Rig::arbitrary(input)?;
    let Ok((mut link, ..)) = rig.link(input.arbitrary()?).hand_over() else {
        panic!("a fresh link was not handed over");
    };
    (link.exposed.start, link.private.start) = (1 << 20, 2 << 20);
    let mut memory = Vec::new();
    if input.arbitrary()? {
        let Some(forged) = forge(link, mlx5_queues(), &mut memory, input)? else { return Ok(()) };
        // SAFETY: every area is an allocation of its stated size, which outlives the link.
        let link = unsafe { immring_mlx5::attach(&forged, immring_mlx5::Native) };
        link.map_or(Ok(()), |link| drive(link, input))
    } else {
        let Some(forged) = forge(link, rxe_queues(), &mut memory, input)? else { return Ok(()) };
        // SAFETY: as above.
        let link = unsafe { immring_rxe::attach(&forged, NoKernel, NoKernel) };
        link.map_or(Ok(()), |link| drive(link, input))
    }
}

/// Edits a valid description, reads it back, and gives each of its areas memory.
fn forge<Q: Queues>(
    link: LinkDescription,
    queues: Q,
    memory: &mut Vec<Buffer>,
    input: &mut Unstructured<'_>,
) -> Result<Option<Description<Q>>> {
    let mut bytes = Description::new(link, queues).as_bytes().to_vec();
    for _ in 0..input.int_in_range(0..=15)? {
        let at = input.choose_index(bytes.len() / 4)? * 4;
        bytes[at..at + 4].copy_from_slice(&input.arbitrary::<u32>()?.to_ne_bytes());
    }
    if input.arbitrary::<u8>()? == u8::MAX {
        bytes.resize(input.int_in_range(0..=1023)?, 0);
    }
    let Ok(mut description) = Description::<Q>::from_bytes(&bytes) else { return Ok(None) };
    _ = description.validate();

    let contents = input.arbitrary()?;
    let translated = description.translate(|area, _, len| {
        let len = usize::try_from(len).ok().filter(|&len| len <= 1 << 20)?;
        let buffer = Buffer::aligned(len, if area == Area::Doorbell { 2048 } else { 64 });
        // SAFETY: the buffer is this long. Its content need not fit the description either.
        unsafe { buffer.start.write_bytes(filling::<Q>(area, contents), len) };
        Some(memory.push_mut(buffer).start.expose_provenance() as u64)
    });
    Ok(translated.ok().map(|()| description))
}

fn filling<Q: Queues>(area: Area, [exposed, private, completions]: [u8; 3]) -> u8 {
    match area {
        Area::Exposed => exposed,
        Area::Private => private,
        // rxe's ring starts with the kernel's index, which no description can falsify.
        Area::CompletionRing if Q::PROVIDER == *b"mlx5" => completions,
        _ => 0,
    }
}

fn drive(
    link: Link<impl QueuePair, impl CompletionQueue>,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    let link = link.with_transfers(Transfers::default());
    while !input.is_empty() {
        if input.arbitrary()? {
            records::call(&link, input)?;
        } else if let Ok(Some(message)) = link.try_recv() {
            message.copy_to(0, &mut vec![0; message.len()]);
        }
    }
    Ok(())
}

fn mlx5_queues() -> immring_mlx5::Queues {
    let qp = immring_mlx5::QueuePairDescription {
        send_ring: 3 << 20,
        recv_ring: 4 << 20,
        record: 5 << 20,
        register: 6 << 20,
        send_blocks: 16,
        send_depth: 8,
        max_inline: 92,
        recv_entries: 8,
        recv_entry_bytes: 16,
        blueflame_bytes: 256,
        capabilities: ABLE.bits(),
        ..Default::default()
    };
    let cq = immring_mlx5::CompletionQueueDescription {
        ring: 7 << 20,
        record: 8 << 20,
        register: 9 << 20,
        entries: 16,
        entry_bytes: 64,
        ..Default::default()
    };
    immring_mlx5::Queues { qp, cq }
}

fn rxe_queues() -> immring_rxe::Queues {
    let ring = |megabyte: usize, slot_size| immring_rxe::Ring {
        header: without_provenance_mut(megabyte << 20),
        slots: 16,
        slot_size,
    };
    let qp = immring_rxe::QueuePairDescription {
        send: ring(3, 512),
        recv: ring(4, 128),
        id: 0,
        send_depth: 8,
        recv_depth: 8,
        max_inline: 92,
        posted: 0,
        rung: 0,
        finished: 0,
        receives: 0,
    };
    let cq = immring_rxe::CompletionQueueDescription { ring: ring(5, 64), polled: 0 };
    // SAFETY: the queues are only described, which touches no ring.
    let (qp, cq) = unsafe {
        (immring_rxe::QueuePair::new(qp, NoKernel), immring_rxe::CompletionQueue::new(cq, NoKernel))
    };
    immring_rxe::Queues::of(&qp.unwrap(), &cq.unwrap())
}
