//! The application's own memory, registered once.

use std::ops::{Range, RangeBounds};
use std::slice;
use std::sync::Arc;

use super::buffer::resolve;
use super::claims::{Claim, Holder, Ledger};
use super::{Grant, Refusal, Rights};
use crate::transport::Registration;
use crate::{Error, ErrorKind, Result};

/// Memory that a [`Domain`](crate::Domain) has registered, for all its channels. Clones are the same
/// region, and the memory is dropped with the last of them, its slices and its grants.
///
/// A writable region lends each byte either to one [`Slice`] or to grants, and takes it back when
/// those are dropped. Slices and grants of a read-only one may overlap freely.
#[derive(Clone, Debug)]
pub struct Region(pub(super) Arc<Ledger>);

#[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.registration.memory.len
    }

    /// Takes part of the region, without a system call.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`] if the range lies outside the region, or some of it is lent out.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice> {
        let claim = self.0.claim(resolve(range, self.len())?, Holder::Slice);
        claim.map(Slice).map_err(|error| error.during("slice a region"))
    }

    /// Takes all of it, as pages of `len` bytes. The last may be shorter.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`] if `len` is zero, or some of the region is lent out.
    pub fn split(&self, len: usize) -> Result<Vec<Slice>> {
        if len == 0 {
            return Err(
                Error::new(ErrorKind::Refused, "a page cannot be empty").during("split a region")
            );
        }
        let page = |start: usize| self.slice(start..self.len().min(start.saturating_add(len)));
        (0..self.len()).step_by(len).map(page).collect()
    }

    /// Opens a range to the peers of all the domain's channels. A grant is a registration of its
    /// own, so the kernel counts its bytes as locked once more. Tokens for
    /// [parts](super::Token::part) of it cost nothing.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`] for a range that is bad or belongs to a slice, or rights that the
    /// memory or the device lacks; [`ErrorKind::LockedMemory`].
    pub fn grant(&self, range: impl RangeBounds<usize>, rights: Rights) -> Result<Grant> {
        let Registration { domain, memory, .. } = &self.0.registration;
        let range = resolve(range, self.len())?;
        let claim =
            self.0.claim(range.clone(), Holder::Grant).map_err(|it| it.during("grant memory"))?;
        let mut grant = Grant::new(domain, memory, range, rights)?;
        grant.claim = Some(claim);
        Ok(grant)
    }
}

/// Part of a [`Region`], owned. A transfer takes it by value, so nothing can touch it in flight:
///
/// ```compile_fail,E0382
/// # use immring::transfer::{Slice, Token, Transfer};
/// # fn example(channel: &immring::Channel, token: Token, mut page: Slice) -> immring::Result<()> {
/// channel.start(Transfer::write_slice(page, token), None)?;
/// page.bytes_mut()?[0] = 1;
/// # Ok(()) }
/// ```
///
/// Nor can its bytes be borrowed across the start:
///
/// ```compile_fail,E0505
/// # use immring::transfer::{Slice, Token, Transfer};
/// # fn example(channel: &immring::Channel, token: Token, pages: Vec<Slice>) -> immring::Result<()> {
/// let bytes = pages[0].bytes()?;
/// channel.start(Transfer::read_pages(token, &[0], pages), None)?;
/// println!("{}", bytes[0]);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Slice(Claim);

impl Slice {
    /// Where it lies in its region.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.0.range.clone()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.range.end - self.0.range.start
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.range.is_empty()
    }

    /// The bytes, in place.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] for a dma-buf.
    pub fn bytes(&self) -> Result<&[u8]> {
        // SAFETY: the claim keeps writers away, and the slice is in no transfer while it is borrowed.
        Ok(unsafe { slice::from_raw_parts(self.start()?, self.len()) })
    }

    /// The bytes, to be changed in place.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] for a dma-buf, and [`ErrorKind::Refused`] for read-only memory.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if self.registration().memory.is_read_only() {
            return Err(Refusal::ReadOnly.into());
        }
        // SAFETY: in a writable region, the claim keeps readers away too.
        Ok(unsafe { slice::from_raw_parts_mut(self.start()?, self.len()) })
    }

    /// Where the device finds it, and by which key, for code that has [taken a channel
    /// over](crate::Handover). Keep the slice, unused, until that code's transfers have ended.
    pub fn device_address(&self) -> (u64, u32) {
        let keys = self.registration().keys;
        (keys.addr.wrapping_add(self.0.range.start as u64), keys.local)
    }

    fn start(&self) -> Result<*mut u8> {
        let not_for_the_cpu = || Error::new(ErrorKind::Unsupported, "a dma-buf is not for the CPU");
        self.registration().memory.at(self.0.range.start).ok_or_else(not_for_the_cpu)
    }

    #[inline]
    pub(super) fn registration(&self) -> &Registration {
        &self.0.ledger.registration
    }
}
