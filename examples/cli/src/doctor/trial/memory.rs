//! What transfers and grants assume.

use anyhow::{Context, Result, ensure};
use immring::transfer::{Buffer, Finished, Rights, SharedBuffer, Token, Transfer};
use immring::{Channel, ErrorKind, Wait};
use immring_core::provider::Access;

use super::messages::next;
use super::site::{DoesNotApply, Site, both, compare, pattern};

/// Several requests of many packets each, which begin and end within a page.
const LEN: usize = (256 << 10) + 4097;
const MARGIN: usize = 61;

pub(super) fn write(site: &Site) -> Result<()> {
    let (a, b) = site.pair(&site.config)?;
    let (target, data) = (b.shared_buffer(LEN + 2 * MARGIN)?, pattern(0, LEN));
    let grant = target.grant(MARGIN..MARGIN + LEN, Rights::WRITE)?;
    let transfer = Transfer::write(buffer_of(&a, &data)?, grant.token());
    let expected = [&[0; MARGIN][..], &data, &[0; MARGIN]].concat();
    with_message(a, transfer, b, || compare("the target", &target.to_vec(), &expected)).map(drop)
}

pub(super) fn read(site: &Site) -> Result<()> {
    let (a, b) = site.pair(&site.config)?;
    let data = pattern(0, MARGIN + LEN);
    let source = shared_of(&b, &data)?;
    let grant = source.grant(MARGIN.., Rights::READ)?;
    let copy = carry_out(&a, Transfer::read(grant.token(), a.buffer(LEN)?))?.into_result()?;
    compare("the copy", &copy, &data[MARGIN..])
}

pub(super) fn pages(site: &Site) -> Result<()> {
    const PAGE: usize = 3000;
    let (a, b) = site.pair(&site.config)?;
    let (data, offsets) = (pattern(0, 3 * PAGE), [4, 0, 2].map(|page| page * PAGE as u64));
    let remote = b.domain().register(vec![0; 5 * PAGE])?;
    let grant = remote.grant(.., Rights::READ | Rights::WRITE)?;
    let (from, into) =
        (a.domain().register(data.clone())?, a.domain().register(vec![0; 3 * PAGE])?);
    carry_out(&a, Transfer::write_pages(from.split(PAGE)?, grant.token(), &offsets))?.result?;
    carry_out(&a, Transfer::read_pages(grant.token(), &offsets, into.split(PAGE)?))?
        .into_slices()?;
    compare("what came back", into.slice(..)?.bytes()?, &data)
}

/// The peer overwrites the source as soon as it has the message, where the READ ends. That is a
/// race, which a device without fences may still win.
pub(super) fn fence(site: &Site) -> Result<()> {
    let (a, b) = site.unlike_pair(&site.config, &site.config(|it| it.wait(Wait::Spin)))?;
    let data = pattern(0, LEN);
    let mut source = shared_of(&b, &data)?;
    let grant = source.grant(.., Rights::READ)?;
    let transfer = Transfer::read(grant.token(), a.buffer(LEN)?);
    let copy = with_message(a, transfer, b, || {
        source.copy_from(LEN - MARGIN, &[0; MARGIN]);
        Ok(())
    })?;
    compare("the copy", &copy, &data)
}

pub(super) fn atomics(site: &Site) -> Result<()> {
    const FIRST: u64 = 0x0102_0304_0506_07ff;
    let (a, b) = site.pair(&site.config)?;
    ensure!(a.has_atomics(), DoesNotApply("the device has none".into()));
    let word = shared_of(&b, &FIRST.to_ne_bytes())?;
    let grant = word.grant(.., Rights::ATOMIC)?;
    for (transfer, before, after) in [
        (Transfer::fetch_add(grant.token(), 1, a.buffer(8)?), FIRST, FIRST + 1),
        (Transfer::compare_swap(grant.token(), FIRST, 5, a.buffer(8)?), FIRST + 1, FIRST + 1),
        (Transfer::compare_swap(grant.token(), FIRST + 1, 7, a.buffer(8)?), FIRST + 1, 7),
    ] {
        let Finished { result, previous, .. } = carry_out(&a, transfer)?;
        result?;
        ensure!(previous == Some(before), "it fetched {previous:x?}, not {before:x}");
        compare("the word", &word.to_vec(), &after.to_ne_bytes())?;
    }
    Ok(())
}

/// The token claims more than its key has: the right to write, and then a greater length.
pub(super) fn rights(site: &Site) -> Result<()> {
    for (granted, rights) in [(256, Rights::READ), (255, Rights::WRITE)] {
        let (a, b) = site.pair(&site.config)?;
        let target = b.shared_buffer(256)?;
        let grant = target.grant(..granted, rights)?;
        let forged =
            Token::new(grant.token().locate(0, 1, Access::empty())?, 256, Access::REMOTE_WRITE);
        opens_nothing(&a, forged, &target)?;
    }
    Ok(())
}

pub(super) fn stale_token(site: &Site, later_grants: usize) -> Result<()> {
    let (a, b) = site.pair(&site.config)?;
    let target = b.shared_buffer(256)?;
    let grant = target.grant(.., Rights::WRITE)?;
    let token = grant.token();
    // Once used, the key may be in a cache.
    carry_out(&a, Transfer::write(a.buffer(256)?, token))?.result?;
    grant.revoke()?;
    let mut current = None;
    for _ in 0..later_grants {
        drop(current);
        current = Some(target.grant(.., Rights::WRITE)?);
    }
    opens_nothing(&a, token, &target)
}

fn opens_nothing(end: &Channel, token: Token, target: &SharedBuffer) -> Result<()> {
    let finished = carry_out(end, Transfer::write(buffer_of(end, &pattern(0, 256))?, token))?;
    ensure!(target.to_vec() == [0; 256], "the WRITE landed");
    let error = finished.result.err().context("the WRITE did nothing, and reported success")?;
    // An iWARP device just drops the connection.
    ensure!(matches!(error.kind(), ErrorKind::Access | ErrorKind::Disconnected), error);
    Ok(())
}

fn carry_out(end: &Channel, transfer: Transfer) -> Result<Finished> {
    end.start(transfer, None).map_err(|rejected| rejected.error)?;
    end.finish()?.context("the transfer was lost")
}

/// Has `a` start the transfer with a message behind it, and calls `then` once `b` has that.
fn with_message(
    a: Channel,
    transfer: Transfer,
    b: Channel,
    then: impl FnOnce() -> Result<()>,
) -> Result<Buffer> {
    let mut buffer = None;
    let slot = &mut buffer;
    let active = move || {
        a.start(transfer, Some(b"done")).map_err(|rejected| rejected.error)?;
        *slot = Some(a.finish()?.context("the transfer was lost")?.into_result()?);
        Ok(a.close()?)
    };
    both(active, move || {
        next(&b)?;
        then()?;
        Ok(b.close()?)
    })?;
    buffer.context("the transfer was lost")
}

fn buffer_of(end: &Channel, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = end.buffer(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}

fn shared_of(end: &Channel, bytes: &[u8]) -> Result<SharedBuffer> {
    let mut shared = end.shared_buffer(bytes.len())?;
    shared.copy_from(0, bytes);
    Ok(shared)
}
