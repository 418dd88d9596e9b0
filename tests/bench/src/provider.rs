//! The mlx5 provider alone, doing what `c/libmlx5.c` does.

use std::hint::black_box;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use immring_core::provider::{
    Access, Completion, CompletionQueue, Event, Flags, Imm, QueuePair, Remote, Source,
};
use immring_mlx5::Mlx5;
use immring_mlx5_model::transitions;
use immring_verbs::{
    Context, DeviceQp, Driver, Mapping, ProtectionDomain, QueueSizes, Region, page_size,
};

use crate::meter::{BURST, Row};

type Qp = <Mlx5 as Driver>::Qp;
type Cq = <Mlx5 as Driver>::Cq;

const DEPTH: u32 = 2 * BURST as u32;

pub(crate) fn measure(row: Row<'_>) -> Result<()> {
    let context = Context::open("mlx5_0")?;
    let domain = ProtectionDomain::new(&context)?;
    let mapping = Arc::new(Mapping::new(page_size())?);
    let memory = Region::register(&domain, &mapping, 0..page_size(), Access::all())?;
    let mut sent = Mlx5::create_cq(&context, 2 * DEPTH - 1)?;
    let mut arrived = Mlx5::create_cq(&context, 2 * DEPTH - 1)?;
    let mut sender = Mlx5::create_qp(&domain, &sent, QueueSizes::new(DEPTH, DEPTH, 8))?;
    let mut receiver = Mlx5::create_qp(&domain, &arrived, QueueSizes::new(DEPTH, DEPTH, 8))?;
    connect(&mut sender, receiver.id())?;
    connect(&mut receiver, sender.id())?;

    row.measure(BURST, |meter| {
        // SAFETY: the last round's receives have completed, and the memory outlives the queue.
        (0..BURST).for_each(|_| unsafe { receiver.post_recv(memory.local(0, 8)) });
        let to = memory.remote().offset(64);
        meter.count_if(row.name == "post", || post(&mut sender, black_box(b"immring!"), to))?;
        meter.count_if(row.name == "poll", || poll(&mut arrived))?;
        let Some(Completion { event: Event::Finished(ticket), .. }) = sent.poll() else {
            bail!("the burst did not finish");
        };
        // SAFETY: the ticket was just polled.
        ensure!(u64::from(unsafe { sender.retire(ticket) }) == BURST);
        Ok(())
    })
}

fn post(qp: &mut Qp, payload: &[u8; 8], to: Remote) -> Result<()> {
    for index in 0..BURST as u32 {
        let flags = if index == BURST as u32 - 1 { Flags::SIGNALLED } else { Flags::empty() };
        // SAFETY: the queue holds two bursts and takes 8 bytes inline, and the last was retired.
        unsafe { qp.write_and_ring(Source::Inline(payload), to, Imm::new(index), flags) }?;
    }
    Ok(())
}

fn poll(cq: &mut Cq) -> Result<()> {
    let mut sum = 0;
    for _ in 0..BURST {
        let Some(Completion { event: Event::Immediate(imm), .. }) = cq.poll() else {
            bail!("an immediate is missing");
        };
        sum += u64::from(imm.value());
    }
    ensure!(sum == (0..BURST).sum(), "an immediate is wrong");
    Ok(())
}

fn connect(qp: &mut Qp, peer: u32) -> Result<()> {
    Ok(transitions(peer).iter().try_for_each(|(attr, mask)| qp.modify(attr, *mask))?)
}
