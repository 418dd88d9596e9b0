//! Messages through [`Channel`], with the default settings and the blocking calls.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use immring::{Bootstrap, Channel, Config, Connecting, Listener};
use immring_mlx5_model::Model;

use crate::meter::{self, BURST};

const BATCH: u64 = 16;
const MESSAGE_BYTES: usize = 16;

/// A way to send the messages with these numbers.
type Sending = fn(&Channel, Range<u64>) -> Result<()>;

struct Work {
    name: &'static str,
    send: Sending,
    per_flush: u64,
    both_ends: bool,
}

const MESSAGE: Work = Work { name: "message", send: send_each, per_flush: 1, both_ends: true };

pub(crate) fn rows(model: &Model, operations: u64) -> Result<()> {
    let rows = [
        Work { name: "send", both_ends: false, ..MESSAGE },
        Work { name: "reserve", send: reserve_each, both_ends: false, ..MESSAGE },
        MESSAGE,
        Work { name: "message-16", send: send_batches, per_flush: BATCH, ..MESSAGE },
    ];
    rows.into_iter().try_for_each(|work| row(model, &config(), work, operations))
}

/// One message from end to end, with a ring of `factor` times the default size.
pub(crate) fn growth(model: &Model, factor: usize, operations: u64) -> Result<()> {
    let default = Channel::pair(&Config::new())?.0.ring_size();
    row(model, &config().ring_size(default * factor), MESSAGE, operations)
}

fn row(model: &Model, config: &Config, work: Work, operations: u64) -> Result<()> {
    let Work { name, send, per_flush, both_ends } = work;
    let (sender, receiver) = connect(Ipv4Addr::LOCALHOST.into(), config, || model.settle())?;
    ensure!(sender.provider() == "mlx5", "the provider is {}", sender.provider());
    // Nothing steps the model during a call, so a wait would never end.
    sender.set_send_timeout(Some(Duration::ZERO));
    receiver.set_recv_timeout(Some(Duration::ZERO));
    let (mut numbers, burst) = (0..0, BURST * per_flush);
    meter::row(name, operations, burst, |meter| {
        numbers = numbers.end..numbers.end + burst;
        meter.run(true, || send(&sender, numbers.clone()))?;
        model.settle();
        meter.run(both_ends, || receive(&receiver, numbers.clone()))?;
        model.settle();
        Ok(())
    })
}

pub(crate) fn config() -> Config {
    // Callgrind is slow.
    Config::new().bootstrap(Bootstrap::Tcp).connect_timeout(Duration::from_secs(600))
}

/// Makes both ends on this thread, calling `step` between attempts.
pub(crate) fn connect(ip: IpAddr, config: &Config, step: impl Fn()) -> Result<(Channel, Channel)> {
    let listener = Listener::bind((ip, 0), config)?;
    let mut connecting = Connecting::start(listener.local_addr(), config)?;
    let (mut client, mut server) = (None, None);
    while client.is_none() || server.is_none() {
        if client.is_none() {
            client = ready(connecting.try_finish())?;
        }
        step();
        if server.is_none() {
            server = ready(listener.try_accept())?;
        }
        step();
    }
    client.zip(server).context("both ends are connected")
}

/// `None` if the call would have blocked.
pub(crate) fn ready<T>(attempt: immring::Result<T>) -> Result<Option<T>> {
    match attempt {
        Err(error) if error.would_block() => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn message(number: u64) -> [u8; MESSAGE_BYTES] {
    u128::from(number).to_le_bytes()
}

pub(crate) fn send_each(channel: &Channel, numbers: Range<u64>) -> Result<()> {
    for number in numbers {
        channel.send(&message(number))?;
    }
    Ok(())
}

fn reserve_each(channel: &Channel, numbers: Range<u64>) -> Result<()> {
    for number in numbers {
        let mut slot = channel.reserve(MESSAGE_BYTES)?;
        slot.copy_from_slice(&message(number));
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
            slot.copy_from_slice(&message(number));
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
