//! Making and checking lists of pages.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use immring_core::transfer::Page;

use super::{Refusal, Slice};
use crate::transport::{Domain, Registration};

/// A page's length has 32 bits, so a longer one is listed in pieces.
const LONGEST: usize = 1 << 31;

pub(super) fn of_slices(slices: &[Slice], remote: &[u64]) -> Result<Vec<Page>, Refusal> {
    if slices.len() != remote.len() {
        return Err(Refusal::UnequalLists);
    }
    let pages = slices.iter().zip(remote);
    Ok(list(pages.map(|(slice, &to)| (slice.registration(), slice.range().start, slice.len(), to))))
}

/// Pages of `len` bytes, at the offsets `local` within a range of a registration.
pub(super) fn within(
    registration: &Registration,
    range: Range<usize>,
    len: usize,
    local: &[usize],
    remote: &[u64],
) -> Result<Vec<Page>, Refusal> {
    if local.len() != remote.len() {
        return Err(Refusal::UnequalLists);
    }
    if local.iter().max().is_some_and(|last| last.saturating_add(len) > range.len()) {
        return Err(Refusal::OutsideBuffer);
    }
    Ok(list(local.iter().zip(remote).map(|(at, &to)| (registration, range.start + at, len, to))))
}

/// Each is a start and a length within a registration, and an offset in the grant.
#[inline]
fn list<'a>(
    spans: impl Iterator<Item = (&'a Registration, usize, usize, u64)> + Clone,
) -> Vec<Page> {
    let page = |(registration, start, len, offset): (&Registration, usize, usize, u64)| Page {
        local_addr: registration.remote().offset(start as u64).addr,
        local_key: registration.keys.local,
        len: len as u32,
        offset,
    };
    let mut lengths = 0;
    let pages = spans.clone().inspect(|span| lengths |= span.2).map(page).collect();
    if lengths < LONGEST {
        return pages;
    }
    let pieces = |(registration, start, len, offset): (_, usize, usize, u64)| {
        (0..len).step_by(LONGEST).map(move |done| {
            (
                registration,
                start + done,
                LONGEST.min(len - done),
                offset.saturating_add(done as u64),
            )
        })
    };
    spans.flat_map(pieces).map(page).collect()
}

/// Whether any two pages of `len` bytes at these offsets share a byte.
pub(super) fn overlap(len: usize, offsets: &[usize]) -> bool {
    let are_apart = |sorted: &[usize]| sorted.is_sorted_by(|a, b| a.saturating_add(len) <= *b);
    !are_apart(offsets) && {
        let mut sorted = offsets.to_vec();
        sorted.sort_unstable();
        !are_apart(&sorted)
    }
}

pub(super) fn check_regions(
    slices: &[Slice],
    domain: &Arc<dyn Domain>,
    is_write: bool,
) -> Result<(), Refusal> {
    let mut checked = ptr::null();
    for registration in slices.iter().map(Slice::registration) {
        if ptr::eq(registration, checked) {
            continue;
        } else if !Arc::ptr_eq(&registration.domain, domain) {
            return Err(Refusal::ForeignRegion);
        } else if !is_write && registration.memory.is_read_only() {
            return Err(Refusal::ReadOnly);
        }
        checked = registration;
    }
    Ok(())
}
