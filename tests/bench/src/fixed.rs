//! Messages of 16 bytes, a length that the compiler knows, through [`Channel`]'s blocking calls.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use immring::{Channel, Config};

use crate::connect::{config, pair};
use crate::meter::{BURST, Row};

const BATCH: u64 = 16;
const MESSAGE_BYTES: usize = 16;

struct Work {
    /// Sends the messages with these numbers.
    send: fn(&Channel, Range<u64>) -> Result<()>,
    per_flush: u64,
    both_ends: bool,
}

const MESSAGE: Work = Work { send: send_each, per_flush: 1, both_ends: true };

pub(crate) fn send(row: Row<'_>) -> Result<()> {
    measure(row, &config(), Work { both_ends: false, ..MESSAGE })
}

pub(crate) fn reserve(row: Row<'_>) -> Result<()> {
    measure(row, &config(), Work { send: reserve_each, both_ends: false, ..MESSAGE })
}

/// One message from end to end, with a ring of `factor` times the default size.
pub(crate) fn message(row: Row<'_>, factor: usize) -> Result<()> {
    let default = Channel::pair(&Config::new())?.0.ring_size();
    measure(row, &config().ring_size(default * factor), MESSAGE)
}

pub(crate) fn batch(row: Row<'_>) -> Result<()> {
    measure(row, &config(), Work { send: send_batches, per_flush: BATCH, ..MESSAGE })
}

fn measure(row: Row<'_>, config: &Config, Work { send, per_flush, both_ends }: Work) -> Result<()> {
    let (sender, receiver) = pair(row.model, config)?;
    let (mut numbers, burst) = (0..0, BURST * per_flush);
    row.measure(burst, |meter| {
        numbers = numbers.end..numbers.end + burst;
        meter.count(|| send(&sender, numbers.clone()))?;
        meter.count_if(both_ends, || receive(&receiver, numbers.clone()))
    })
}

fn numbered(number: u64) -> [u8; MESSAGE_BYTES] {
    u128::from(number).to_le_bytes()
}

pub(crate) fn send_each(channel: &Channel, numbers: Range<u64>) -> Result<()> {
    for number in numbers {
        channel.send(&numbered(number))?;
    }
    Ok(())
}

fn reserve_each(channel: &Channel, numbers: Range<u64>) -> Result<()> {
    for number in numbers {
        let mut slot = channel.reserve(MESSAGE_BYTES)?;
        slot.copy_from_slice(&numbered(number));
        slot.commit();
        channel.flush()?;
    }
    Ok(())
}

fn send_batches(channel: &Channel, numbers: Range<u64>) -> Result<()> {
    let mut number = numbers.start;
    while number < numbers.end {
        let batch_end = number + BATCH;
        while number < batch_end {
            let mut slot = channel.reserve(MESSAGE_BYTES)?;
            slot.copy_from_slice(&numbered(number));
            slot.commit();
            number += 1;
        }
        channel.flush()?;
    }
    Ok(())
}

/// Copies each message out, and checks their sum.
pub(crate) fn receive(channel: &Channel, numbers: Range<u64>) -> Result<()> {
    let count = numbers.end - numbers.start;
    let mut missing = u128::from(count * (numbers.start + numbers.end - 1) / 2);
    let mut bytes = [0; MESSAGE_BYTES];
    for _ in 0..count {
        let message = channel.recv()?.context("the stream ended early")?;
        if message.len() == MESSAGE_BYTES {
            message.copy_to(0, &mut bytes);
            missing = missing.wrapping_sub(u128::from_le_bytes(bytes));
        }
    }
    ensure!(missing == 0, "a message is wrong");
    Ok(())
}
