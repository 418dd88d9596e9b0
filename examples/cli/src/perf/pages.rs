//! The two ends of a run of paged transfers.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use immring::Channel;
use immring::transfer::{Region, Rights, Slice, Token, Transfer};

use super::measure::{Outcome, confirmation};
use super::plan::{Plan, Test};

/// Transfers in flight, so that the next is under way when one finishes.
const DEPTH: usize = 4;
/// Each end registers this much at most.
const MAX_POOL: usize = 1 << 30;

/// Both ends have a pool of pages. Page `n` of the client's goes with [`partner`] `n` of the
/// listener's, and the one that is read starts with as much of `n + 1` as fits.
struct Pool {
    region: Region,
    page: usize,
    pages: usize,
}

impl Pool {
    fn new(channel: &Channel, plan: &Plan) -> Result<Self> {
        let pages = usize::try_from(plan.batch)?.saturating_mul(DEPTH.min(plan.count.try_into()?));
        let len = pages.saturating_mul(plan.size);
        ensure!(
            (1..=MAX_POOL).contains(&len),
            "the pages of {DEPTH} transfers must take from 1 byte to 1 GiB"
        );
        Ok(Self { region: channel.domain().register(vec![0xff; len])?, page: plan.size, pages })
    }

    /// The pages in reverse, so that no two neighbours merge.
    fn partner(&self, n: usize) -> usize {
        self.pages - 1 - n
    }

    fn label(&self, n: usize) -> Vec<u8> {
        (n as u64 + 1).to_le_bytes().into_iter().take(self.page).collect()
    }

    /// Labels the pages that will be read. `number` turns a place into the client's number for it.
    fn write_labels(&self, number: impl Fn(usize) -> usize) -> Result<()> {
        for (place, mut page) in self.region.split(self.page)?.into_iter().enumerate() {
            let label = self.label(number(place));
            page.bytes_mut()?[..label.len()].copy_from_slice(&label);
        }
        Ok(())
    }

    fn check_labels(&self, number: impl Fn(usize) -> usize) -> Result<()> {
        for (place, page) in self.region.split(self.page)?.into_iter().enumerate() {
            ensure!(page.bytes()?.starts_with(&self.label(number(place))), "page {place} is wrong");
        }
        Ok(())
    }
}

pub(super) fn drive(channel: &Channel, plan: &Plan) -> Result<Outcome> {
    let pool = Pool::new(channel, plan)?;
    if plan.test == Test::Write {
        pool.write_labels(|n| n)?;
    }
    plan.send(channel)?;
    let token =
        Token::from_bytes(&channel.recv()?.context("the listener granted nothing")?.to_vec())?;
    let transfer = |pages: Vec<Slice>| {
        let remote =
            |page: &Slice| (pool.partner(page.range().start / pool.page) * pool.page) as u64;
        let offsets: Vec<_> = pages.iter().map(remote).collect();
        match plan.test {
            Test::Write => Transfer::write_pages(pages, token, &offsets),
            _ => Transfer::read_pages(token, &offsets, pages),
        }
    };
    let (mut unused, start) = (pool.region.split(pool.page)?, Instant::now());
    for _ in 0..plan.count {
        let pages = match unused.len().checked_sub(plan.batch as usize) {
            Some(rest) => unused.split_off(rest),
            None => channel.finish()?.context("a transfer is in flight")?.into_slices()?,
        };
        channel.start(transfer(pages), None).map_err(immring::Error::from)?;
    }
    while let Some(finished) = channel.finish()? {
        finished.result?;
    }
    let elapsed = start.elapsed();
    if plan.test == Test::Read {
        pool.check_labels(|n| n)?;
    }
    channel.send(&[])?;
    confirmation(channel, plan.count)?;
    Ok(Outcome::Elapsed(elapsed))
}

pub(super) fn serve(channel: &Channel, plan: &Plan) -> Result<()> {
    let pool = Pool::new(channel, plan)?;
    if plan.test == Test::Read {
        pool.write_labels(|place| pool.partner(place))?;
    }
    let grant = pool
        .region
        .grant(.., if plan.test == Test::Write { Rights::WRITE } else { Rights::READ })?;
    channel.send(&grant.token().to_bytes())?;
    channel.recv()?.context("the client closed in the middle of the run")?;
    grant.revoke()?;
    if plan.test == Test::Write {
        pool.check_labels(|place| pool.partner(place))?;
    }
    Ok(channel.send(&plan.count.to_be_bytes())?)
}
