//! Opening a READ's destination to its answer, on a NIC where that arrives as a remote write.
//!
//! The peer learns the key, so the access covers only memory that the transfer owns, and ends before
//! that is given back.

#![forbid(unsafe_code)]

use std::ops::Range;

use immring_core::provider::Access;
use immring_core::transfer::Page;

use crate::Result;
use crate::transport::{Registration, Usage};

/// The registrations that one READ lands in.
#[derive(Debug, Default)]
pub(super) struct Sinks {
    registrations: Vec<Registration>,
    /// The transfer's pages, under their keys.
    pub(super) pages: Vec<Page>,
}

/// A range of a registration that covers its whole memory.
pub(super) type Span<'a> = (&'a Registration, Range<usize>);

impl Sinks {
    /// Registers `spans`, those that adjoin as one. Each page that is not empty lies in one of them.
    pub(super) fn open(mut spans: Vec<Span<'_>>, pages: &[Page]) -> Result<Self> {
        let first_byte = |(whole, range): &Span<'_>| {
            (whole.keys.local, whole.remote().offset(range.start as u64).addr)
        };
        spans.retain(|(_, range)| !range.is_empty());
        spans.sort_unstable_by_key(first_byte);
        spans.dedup_by(|(whole, range), (previous, run)| {
            let adjoins = whole.keys == previous.keys && run.end == range.start;
            if adjoins {
                run.end = range.end;
            }
            adjoins
        });
        let register = |(whole, range): &Span<'_>| {
            let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
            let usage = Usage::REVOCABLE | Usage::RELAXED;
            Registration::new(&whole.domain, &whole.memory, range.clone(), access, usage)
        };
        let registrations = spans.iter().map(register).collect::<Result<Vec<_>>>()?;
        let redirect = |page: &Page| {
            let nth =
                spans.partition_point(|it| first_byte(it) <= (page.local_key, page.local_addr));
            let (within, sink) = (first_byte(&spans[nth - 1]).1, &registrations[nth - 1]);
            let local_addr = sink.remote().offset(page.local_addr - within).addr;
            Page { local_addr, local_key: sink.keys.local, ..*page }
        };
        let pages = pages.iter().map(|it| if it.len == 0 { *it } else { redirect(it) }).collect();
        Ok(Self { registrations, pages })
    }

    #[inline(always)]
    pub(super) fn are_open(&self) -> bool {
        !self.registrations.is_empty()
    }

    /// After an error the peer may still reach the memory.
    pub(super) fn close(&mut self) -> Result<()> {
        self.registrations.iter_mut().map(Registration::end).fold(Ok(()), Result::and)
    }
}
