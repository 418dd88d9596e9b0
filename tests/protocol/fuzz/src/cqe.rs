//! Any completion ring of mlx5, rxe or siw, polled from any position. Polling stays within the
//! ring, takes one entry for each completion, and comes to an end.

use arbitrary::{Result, Unstructured};
use immring_core::layout::{rxe, siw};
use immring_core::provider::CompletionQueue;

use crate::buffer::Buffer;
use crate::handover::NoKernel;

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let provider = *input.choose(&[poll_mlx5, poll_rxe, poll_siw])?;
    provider(2 << input.int_in_range(0..=2)?, input.arbitrary()?, input)
}

fn poll_mlx5(entries: u32, consumed: u32, input: &mut Unstructured<'_>) -> Result<()> {
    let entry_bytes = *input.choose(&[64, 128])?;
    let (record, register) = (Buffer::new(8), Buffer::new(8));
    let ring = Buffer::new((entries * entry_bytes) as usize).filled(0, input)?;
    let address = |buffer: &Buffer| buffer.start.expose_provenance() as u64;
    let description = immring_mlx5::CompletionQueueDescription {
        ring: address(&ring),
        record: address(&record),
        register: address(&register),
        entries,
        entry_bytes,
        consumed,
        ..Default::default()
    };
    // SAFETY: the three buffers have the stated sizes, and outlive the queue.
    let queue =
        unsafe { immring_mlx5::Mlx5CompletionQueue::attach(&description, immring_mlx5::Native) };
    let mut queue = queue.unwrap();
    let taken = drain(&mut queue, entries);
    assert_eq!(queue.describe().consumed, consumed.wrapping_add(taken));
    Ok(())
}

fn poll_rxe(slots: u32, polled: u32, input: &mut Unstructured<'_>) -> Result<()> {
    let slot_size = size_of::<rxe::Cqe>().next_power_of_two() as u32;
    let header = size_of::<rxe::RingHeader>();
    let producer = input.int_in_range(0..=slots - 1)?;
    let memory = Buffer::new(header + (slots * slot_size) as usize).filled(header, input)?;
    let producer_at = std::mem::offset_of!(rxe::RingHeader, producer);
    // SAFETY: an aligned word of the header.
    unsafe { memory.start.add(producer_at).cast::<u32>().write(producer) };
    let ring = immring_rxe::Ring { header: memory.start, slots, slot_size };
    let description = immring_rxe::CompletionQueueDescription { ring, polled };
    // SAFETY: the buffer has the stated size, and outlives the queue.
    let mut queue = unsafe { immring_rxe::CompletionQueue::new(description, NoKernel) }.unwrap();
    assert_eq!(drain(&mut queue, slots), producer.wrapping_sub(polled) % slots);
    Ok(())
}

fn poll_siw(slots: u32, polled: u32, input: &mut Unstructured<'_>) -> Result<()> {
    let len = slots as usize * size_of::<siw::Cqe>() + size_of::<siw::CqControl>();
    let memory = Buffer::new(len).filled(0, input)?;
    let ring = immring_siw::Ring { entries: memory.start, slots };
    let description = immring_siw::CompletionQueueDescription { ring, polled };
    // SAFETY: the buffer has the stated size, and outlives the queue.
    let mut queue = unsafe { immring_siw::CompletionQueue::new(description, ()) }.unwrap();
    let taken = drain(&mut queue, slots);
    assert_eq!(queue.description().polled, polled.wrapping_add(taken));
    Ok(())
}

fn drain(queue: &mut impl CompletionQueue, entries: u32) -> u32 {
    let taken = (0..=entries).map_while(|_| queue.poll()).count() as u32;
    assert!(taken <= entries, "an entry was reported twice");
    assert_eq!(queue.arm(), Ok(()));
    taken
}
