//! Who has which bytes of a writable region.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::transport::Registration;
use crate::{Error, ErrorKind, Result, lock};

/// A region's memory, and the ranges of it that are spoken for.
#[derive(Debug)]
pub(super) struct Ledger {
    pub(super) registration: Registration,
    claims: Mutex<Claims>,
}

#[derive(Debug, Default)]
struct Claims {
    /// From start to end. None is empty, and none overlaps another or a grant.
    sliced: BTreeMap<usize, usize>,
    /// These may overlap each other, since they are reached by copy only.
    granted: Vec<Range<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Slice,
    Grant,
}

/// A range of a region, which dropping gives back.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) ledger: Arc<Ledger>,
    pub(super) range: Range<usize>,
    /// `None` if there is nothing to keep others from: the range is empty, or read-only.
    holder: Option<Holder>,
}

impl Ledger {
    pub(super) fn new(registration: Registration) -> Arc<Self> {
        Arc::new(Self { registration, claims: Mutex::default() })
    }

    pub(super) fn claim(self: &Arc<Self>, range: Range<usize>, holder: Holder) -> Result<Claim> {
        let memory = &self.registration.memory;
        memory.generation.check()?;
        let holder = Some(holder).filter(|_| !range.is_empty() && !memory.is_read_only());
        if let Some(holder) = holder {
            let Claims { sliced, granted } = &mut *lock(&self.claims);
            let overlaps =
                |other: &Range<usize>| other.start < range.end && range.start < other.end;
            if sliced.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start) {
                return Err(in_use(&range, "a slice, which may be in flight"));
            } else if holder == Holder::Grant {
                granted.push(range.clone());
            } else if granted.iter().any(overlaps) {
                return Err(in_use(&range, "a grant"));
            } else {
                sliced.insert(range.start, range.end);
            }
        }
        Ok(Claim { ledger: self.clone(), range, holder })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // In a forked child, a thread that no longer exists may hold the lock.
        let memory = &self.ledger.registration.memory;
        let Some(holder) = self.holder.filter(|_| memory.generation.is_current()) else { return };
        let Claims { sliced, granted } = &mut *lock(&self.ledger.claims);
        if holder == Holder::Slice {
            sliced.remove(&self.range.start);
        } else if let Some(index) = granted.iter().position(|range| *range == self.range) {
            granted.swap_remove(index);
        }
    }
}

fn in_use(range: &Range<usize>, by: &str) -> Error {
    Error::new(ErrorKind::Refused, format!("some of the bytes {range:?} belong to {by}"))
}
