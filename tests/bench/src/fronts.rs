//! The messages of [`messages`](crate::messages), through the other ways to call.

use std::io::{Read, Write};
use std::thread;

use anyhow::{Context, Result, ensure};
use immring::{Interest, Stream, latest};

use crate::connect::{config, pair};
use crate::messages::{ENDED, Inbox, Outbox, bursts};
use crate::meter::{BURST, Row};

/// The guide's loop, which is woken once for every `per_wake` messages.
pub(crate) fn event_loop(row: Row<'_>, per_wake: u64, len: usize) -> Result<()> {
    let (sender, receiver) = pair(row.model, &config())?;
    let (mut outbox, mut inbox) = (Outbox::new(per_wake, len), Inbox::new());
    row.measure(BURST, |meter| {
        for _ in 0..BURST / per_wake {
            meter.count(|| outbox.send(&sender))?;
            meter.count(|| {
                while !receiver.arm(Interest::READABLE)?.is_empty() {
                    inbox.copy(&receiver.try_recv()?.context(ENDED)?);
                }
                Ok(())
            })?;
            inbox.check(&mut outbox)?;
        }
        Ok(())
    })
}

pub(crate) fn stream(row: Row<'_>, len: usize) -> Result<()> {
    let (writer, reader) = pair(row.model, &config())?;
    let (mut writer, mut reader) = (Stream::new(writer), Stream::new(reader));
    let send = |outbox: &Outbox| {
        for message in &outbox.messages {
            writer.write_all(message)?;
        }
        Ok(())
    };
    bursts(row, len, send, |inbox| {
        for _ in 0..BURST {
            inbox.total += reader.read(&mut inbox.buffer)?;
        }
        Ok(())
    })
}

pub(crate) fn split(row: Row<'_>, len: usize) -> Result<()> {
    let (near, far) = pair(row.model, &config())?;
    let ((sender, _unread), (_unused, receiver)) = (near.split(), far.split());
    let send = |outbox: &Outbox| {
        for message in &outbox.messages {
            sender.send(message)?;
        }
        Ok(())
    };
    bursts(row, len, send, |inbox| {
        for _ in 0..BURST {
            inbox.copy(&*receiver.recv()?.context(ENDED)?);
        }
        Ok(())
    })
}

/// The reader looks at every value, and gets the copy that it keeps.
pub(crate) fn latest(row: Row<'_>, len: usize) -> Result<()> {
    let config = config().max_message(len);
    let listener = latest::Reader::<[u8]>::listen("127.0.0.1:0", &config)?;
    let address = listener.local_addr();
    // These ends have only blocking ways to connect.
    row.model.set_stepped(false);
    let connecting = thread::spawn(move || latest::Writer::<[u8]>::connect(address, &config));
    let mut reader = listener.accept()?;
    let mut writer = connecting.join().expect("connecting does not panic")?;
    row.model.set_stepped(true);
    let mut value = vec![0; len];
    row.measure(BURST, |meter| {
        for number in 0..BURST as u8 {
            value.fill(number);
            meter.count(|| Ok(writer.publish(&value)?))?;
            meter.count(|| {
                ensure!(reader.latest()?.and_then(<[u8]>::last) == Some(&number));
                Ok(())
            })?;
        }
        Ok(())
    })
}
