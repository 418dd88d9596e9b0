//! A whole link, in any mode, between any application and a peer that does as it likes.

use arbitrary::{Result, Unstructured};
use immring_core::latest::Reader;
use immring_core::provider::{Access, Atomic, CompletionQueue, QueuePair, Remote, Status};
use immring_core::transfer::{Operation, Token, Transfer, Transfers};
use immring_core::{Error, Link, Message};

use crate::rig::{RING_KEY, Rig, TRANSFER_KEY};

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let rig = Rig::arbitrary(input)?;
    let fragment = const { std::num::NonZeroU32::new(32).unwrap() };
    let link = rig.link(input.arbitrary()?).with_transfers(Transfers::with_fragment(fragment));
    let mut held = Vec::new();
    let mut slot = None;
    let mut ended = false;
    while !input.is_empty() {
        let had_failed = link.failure().is_some();
        match input.int_in_range(0..=6)? {
            0 | 1 => peer(&rig, input)?,
            2 => call(&link, input)?,
            3 => match link.try_recv() {
                Ok(Some(message)) => {
                    assert!(!ended, "a message after the end");
                    check(&rig, &message, input.arbitrary::<u8>()?.into());
                    assert!(held.iter().all(|other| are_apart(other, &message)), "overlap");
                    held.push(message);
                }
                Ok(None) => ended = true,
                Err(error) => assert!(error.is_fatal() == link.failure().is_some()),
            },
            4 if !held.is_empty() => drop(held.remove(input.choose_index(held.len())?)),
            _ => match slot.take() {
                None => slot = link.try_reserve(length(input)?).ok(),
                Some(mut slot) => {
                    slot.fill(0xff);
                    slot.truncate(length(input)?);
                    slot.commit();
                }
            },
        }
        assert!(!had_failed || link.failure().is_some(), "a failure was forgotten");
        assert!(held.len() <= link.ring_size() / 8, "more messages than the ring holds");
        // The peer's markers start at twice the ring's size.
        for (to, len) in rig.take_remote_spans().into_iter().filter(|span| span.0.key == RING_KEY) {
            assert!(to.addr + u64::from(len) <= link.ring_size() as u64 * 17 / 8);
        }
    }
    Ok(())
}

fn check(rig: &Rig, message: &Message<'_>, offset: usize) {
    let (ring, start) = (rig.exposed(), message.as_ptr().addr());
    assert!(ring.start <= start && start + message.len() <= ring.end);
    assert!(message.len() <= rig.params.max_message as usize);
    assert_eq!(message.copy_to(offset, &mut [0; 1024]), message.len().saturating_sub(offset));
}

fn are_apart(one: &Message<'_>, other: &Message<'_>) -> bool {
    let ends_before =
        |a: &Message<'_>, b: &Message<'_>| a.as_ptr().addr() + a.len() < b.as_ptr().addr();
    ends_before(one, other) || ends_before(other, one)
}

fn length(input: &mut Unstructured<'_>) -> Result<usize> {
    input.int_in_range(0..=1023)
}

/// Most choices are nearly legal, so that a run goes far before the link ends it.
fn peer(rig: &Rig, input: &mut Unstructured<'_>) -> Result<()> {
    let choice = input.int_in_range(0..=7)?;
    let mut small = || input.arbitrary::<u8>().map(u32::from);
    match choice {
        0 => {
            let (offset, len) = (small()? as usize * 8, small()? * 4);
            let header = [len, 1].map(u32::to_be_bytes);
            rig.deliver_write(offset, header.as_flattened());
            rig.deliver_write(offset + ((len as usize + 16) & !7) - 1, &[1]);
        }
        1 => rig.deliver_immediate(small()? << 12 | small()?),
        2 => {
            let head = 1 << 24 | (small()? % 4) << 16 | (small()? % 8);
            let words = [head, small()? * 8, small()? * 8];
            rig.deliver_send(words.map(u32::to_be_bytes).as_flattened());
        }
        3 => rig.finish_requests(small()? + 1),
        4 => {
            let (offset, value, len) = (small()? << 8 | small()?, small()?, small()?);
            rig.deliver_write(offset as usize, &vec![value as u8; len as usize]);
        }
        5 => {
            let (credits, freed, len) = (small()? % 8, small()? * 8, small()? as usize);
            let head = [2 << 24 | credits, freed].map(u32::to_be_bytes);
            rig.deliver_send(&[head.as_flattened(), &vec![0; len]].concat());
        }
        6 => rig.deliver_write(input.arbitrary::<u16>()?.into(), input.arbitrary()?),
        _ => match input.int_in_range(0..=2)? {
            0 => rig.deliver_send(input.arbitrary()?),
            1 => rig.deliver_immediate(input.arbitrary()?),
            _ => rig.fail(*input.choose(&[Status::Flushed, Status::RemoteAccess])?),
        },
    }
    Ok(())
}

/// Any result is acceptable, as long as the call returns one.
pub(crate) fn call(
    link: &Link<impl QueuePair, impl CompletionQueue, Transfers>,
    input: &mut Unstructured<'_>,
) -> Result<()> {
    let zeros = &[0; 1024];
    match input.int_in_range(0..=11)? {
        0 => _ = link.try_send(&zeros[..length(input)?]),
        1 => _ = link.try_flush(),
        2 => _ = link.poll(),
        3 => _ = link.shutdown(),
        4 => _ = link.try_close(),
        5 => link.probe(),
        6 => _ = (link.is_readable(), link.is_writable(length(input)?), link.is_pinned()),
        7 => _ = Reader::new([0; 512]).try_refresh(link),
        8 => _ = link.try_finish(),
        9 => {
            let operations =
                [Operation::Write, Operation::Read, Operation::Atomic(Atomic::FetchAdd(1))];
            let transfer = Transfer {
                operation: *input.choose(&operations)?,
                local_addr: 0,
                local_key: TRANSFER_KEY,
                len: input.arbitrary::<u8>()?.into(),
                token: Token::new(Remote { addr: 0, key: !RING_KEY }, 200, Access::all()),
                offset: 0,
            };
            let note = input.arbitrary::<Option<u8>>()?.map(|len| &zeros[..len.into()]);
            // SAFETY: no device here touches memory under this key.
            _ = unsafe { link.try_start(&transfer, note) };
        }
        10 => _ = link.try_shutdown(),
        _ if input.arbitrary()? => link.fail(Error::Disconnected),
        _ => _ = link.stop(),
    }
    Ok(())
}
