//! Transfers, each with a message of 16 bytes behind it.

use anyhow::{Context, Result, ensure};
use immring::transfer::{Rights, Transfer};

use crate::connect::{config, pair};
use crate::messages::{ENDED, Inbox, Outbox};
use crate::meter::{BURST, Row};

const NOTE: usize = 16;

/// An operation is a whole transfer at both ends: it starts, its message is read, and it finishes.
pub(crate) fn whole(row: Row<'_>, len: usize) -> Result<()> {
    let (writer, owner) = pair(row.model, &config())?;
    let target = owner.shared_buffer(len)?;
    let grant = target.grant(.., Rights::WRITE)?;
    let token = grant.token();
    let mut buffers = (0..BURST).map(|_| writer.buffer(len)).collect::<Result<Vec<_>, _>>()?;
    buffers.iter_mut().for_each(|buffer| buffer.fill(7));
    let (mut notes, mut inbox) = (Outbox::new(BURST, NOTE), Inbox::new());
    row.measure(BURST, |meter| {
        meter.count(|| {
            for (buffer, note) in buffers.drain(..).zip(&notes.messages) {
                writer.start(Transfer::write(buffer, token), Some(note))?;
            }
            Ok(writer.flush()?)
        })?;
        meter.count(|| {
            for _ in 0..BURST {
                inbox.copy(&owner.recv()?.context(ENDED)?);
                buffers.push(writer.finish()?.context("a transfer is lost")?.into_result()?);
            }
            Ok(())
        })?;
        inbox.check(&mut notes)
    })?;
    ensure!(target.to_vec() == *buffers[0], "the bytes are wrong");
    Ok(())
}
