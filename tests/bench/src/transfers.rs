//! Transfers, each with a message of 16 bytes behind it.

use std::mem::take;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use immring::transfer::{Domain, Rights, Transfer};

use crate::connect::{config, pair, ready};
use crate::messages::{ENDED, Inbox, Outbox};
use crate::meter::{BURST, Row};

const NOTE: usize = 16;
const PAGE: usize = 4096;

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

/// An operation is the sender's share of one page, from describing the list to getting it back. No
/// two pages are adjacent.
pub(crate) fn pages(row: Row<'_>, count: usize) -> Result<()> {
    let domain = Domain::for_address(Ipv4Addr::LOCALHOST, &config())?;
    let (writer, owner) = pair(row.model, &config().domain(&domain))?;
    let mut pages = domain.register(vec![7; count * PAGE])?.split(PAGE)?;
    let target = owner.shared_buffer(count * PAGE)?;
    let grant = target.grant(.., Rights::WRITE)?;
    let offsets: Vec<_> = (0..count).rev().map(|page| (page * PAGE) as u64).collect();
    row.measure(count as u64, |meter| {
        meter.count(|| {
            let transfer = Transfer::write_pages(take(&mut pages), grant.token(), &offsets);
            writer.start(transfer, Some(&[1; NOTE]))?;
            Ok(())
        })?;
        while pages.is_empty() {
            meter.count(|| {
                if let Some(finished) = ready(writer.try_finish())? {
                    pages = finished.context("the transfer is lost")?.into_slices()?;
                }
                Ok(())
            })?;
        }
        meter.count_if(false, || Ok(owner.recv().map(drop)?))
    })?;
    ensure!(target.to_vec().iter().all(|&byte| byte == 7), "the bytes are wrong");
    Ok(())
}
