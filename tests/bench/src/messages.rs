//! Messages through [`Channel`], of lengths that the compiler cannot know. The receiver copies each
//! one out.

use anyhow::{Context, Result, ensure};
use immring::{Channel, Config, Message, Mode};

use crate::connect::{config, pair};
use crate::meter::{BURST, Row};

const LONGEST: usize = 8192;

/// The messages of one burst. They are alike, but each has its own length in memory.
pub(crate) struct Outbox {
    pub(crate) messages: Vec<Vec<u8>>,
}

impl Outbox {
    pub(crate) fn new(count: u64, len: usize) -> Self {
        Self { messages: vec![(1..=len).map(|byte| byte as u8).collect(); count as usize] }
    }

    pub(crate) fn send(&self, channel: &Channel) -> Result<()> {
        for message in &self.messages {
            channel.send(message)?;
        }
        Ok(())
    }
}

pub(crate) struct Inbox {
    pub(crate) buffer: [u8; LONGEST],
    /// The bytes received since the last check.
    pub(crate) total: usize,
}

impl Inbox {
    pub(crate) fn new() -> Self {
        Self { buffer: [0; LONGEST], total: 0 }
    }

    #[inline(always)]
    pub(crate) fn copy(&mut self, message: &Message<'_>) {
        self.total += message.copy_to(0, &mut self.buffer);
    }

    fn receive(&mut self, channel: &Channel) -> Result<()> {
        for _ in 0..BURST {
            self.copy(&channel.recv()?.context(ENDED)?);
        }
        Ok(())
    }

    /// Receives until the channel would block.
    #[inline(always)]
    pub(crate) fn drain(&mut self, channel: &Channel) -> Result<()> {
        loop {
            match channel.try_recv() {
                Ok(message) => self.copy(&message.context(ENDED)?),
                Err(error) if error.would_block() => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Checks that a burst has arrived, and makes the next one differ.
    pub(crate) fn check(&mut self, outbox: &mut Outbox) -> Result<()> {
        let (message, total) = (&outbox.messages[0], std::mem::take(&mut self.total));
        ensure!(total == message.len() * outbox.messages.len(), "{total} bytes have arrived");
        ensure!(self.buffer.starts_with(message), "a message is wrong");
        outbox.messages.iter_mut().for_each(|message| message[0] = message[0].wrapping_add(1));
        Ok(())
    }
}

pub(crate) const ENDED: &str = "the stream ended early";

/// Measures bursts of messages from end to end.
pub(crate) fn bursts(
    row: Row<'_>,
    len: usize,
    mut send: impl FnMut(&Outbox) -> Result<()>,
    mut receive: impl FnMut(&mut Inbox) -> Result<()>,
) -> Result<()> {
    let (mut outbox, mut inbox) = (Outbox::new(BURST, len), Inbox::new());
    row.measure(BURST, |meter| {
        meter.count(|| send(&outbox))?;
        meter.count(|| receive(&mut inbox))?;
        inbox.check(&mut outbox)
    })
}

pub(crate) fn one_way(row: Row<'_>, config: &Config, mode: Mode, len: usize) -> Result<()> {
    let (sender, receiver) = pair(row.model, config)?;
    ensure!(sender.send_mode() == mode, "the mode is {}", sender.send_mode());
    bursts(row, len, |outbox| outbox.send(&sender), |inbox| inbox.receive(&receiver))
}

pub(crate) fn send(row: Row<'_>, len: usize) -> Result<()> {
    let (sender, receiver) = pair(row.model, &config())?;
    let (mut outbox, mut inbox) = (Outbox::new(BURST, len), Inbox::new());
    row.measure(BURST, |meter| {
        meter.count(|| outbox.send(&sender))?;
        meter.count_if(false, || inbox.receive(&receiver))?;
        inbox.check(&mut outbox)
    })
}

/// Each message is held until the next has been taken.
pub(crate) fn held(row: Row<'_>, len: usize) -> Result<()> {
    let (sender, receiver) = pair(row.model, &config())?;
    let mut held = None;
    let receive = |inbox: &mut Inbox| {
        for _ in 0..BURST {
            inbox.copy(held.insert(receiver.recv()?.context(ENDED)?));
        }
        Ok(())
    };
    bursts(row, len, |outbox| outbox.send(&sender), receive)
}

/// An operation is one way: an end receives a message, and sends one.
pub(crate) fn ping_pong(row: Row<'_>, len: usize) -> Result<()> {
    let ends: [Channel; 2] = pair(row.model, &config())?.into();
    let (outbox, mut inbox) = (Outbox::new(1, len), Inbox::new());
    let message = &outbox.messages[0];
    ends[1].send(message)?;
    row.model.settle();
    row.measure(BURST, |meter| {
        for end in ends.iter().cycle().take(BURST as usize) {
            meter.count(|| {
                inbox.copy(&end.recv()?.context(ENDED)?);
                Ok(end.send(message)?)
            })?;
            ensure!(inbox.buffer[..std::mem::take(&mut inbox.total)] == *message);
        }
        Ok(())
    })
}

pub(crate) fn idle(row: Row<'_>) -> Result<()> {
    let (_sender, receiver) = pair(row.model, &config())?;
    row.measure(BURST, |meter| {
        meter.count(|| {
            for _ in 0..BURST {
                ensure!(receiver.try_recv().is_err_and(|error| error.would_block()));
            }
            Ok(())
        })
    })
}
