//! Memory that the peer may be given access to.

use std::ops::RangeBounds;
use std::sync::Arc;

use bitflags::bitflags;
use immring_core::provider::Access;
use immring_core::racy;

use super::buffer::{Pages, resolve};
use super::{Refusal, Token};
use crate::transport::{Domain, Registration};
use crate::{Error, ErrorKind, Result};

bitflags! {
    /// What a grant lets the peer do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Rights: u8 {
        /// Write to the memory.
        const WRITE = Access::REMOTE_WRITE.bits();
        /// Read from it.
        const READ = Access::REMOTE_READ.bits();
        /// Apply fetch-and-add and compare-and-swap to its words.
        const ATOMIC = Access::REMOTE_ATOMIC.bits();
    }
}

/// Bytes that can be granted to one channel's peer.
///
/// They are reached by copy only, even after a revoke, because siw does not wait for a copy that
/// it has begun. A copy that races with the peer's transfer may mix old and new bytes.
///
/// ```compile_fail,E0608
/// # fn example(channel: &immring::Channel) -> immring::Result<()> {
/// let shared = channel.shared_buffer(4096)?;
/// let bytes: &[u8] = &shared[..];
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct SharedBuffer(pub(super) Pages);

impl SharedBuffer {
    pub(super) fn new(domain: &Arc<dyn Domain>, len: usize) -> Result<Self> {
        Pages::new(domain, len).map(Self)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Copies the bytes from `offset` on, as many as `out` takes, and returns how many.
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> usize {
        let (start, count) = self.span(offset, out.len());
        // SAFETY: the span lies in the pages, to which no reference exists.
        unsafe { racy::copy(start, out.as_mut_ptr(), count) };
        count
    }

    /// Copies as much of `bytes` as fits to `offset` on, and returns how much.
    pub fn copy_from(&mut self, offset: usize, bytes: &[u8]) -> usize {
        let (start, count) = self.span(offset, bytes.len());
        // SAFETY: the span lies in the pages, to which no reference exists.
        unsafe { racy::copy(bytes.as_ptr(), start, count) };
        count
    }

    /// A copy of all the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        self.copy_to(0, &mut bytes);
        bytes
    }

    /// Opens a range, which must not be empty, to the peer. Each grant is a registration of its
    /// own, and keeps the memory alive.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`] for a bad range, or atomics that the device lacks;
    /// [`ErrorKind::LockedMemory`].
    pub fn grant(&self, range: impl RangeBounds<usize>, rights: Rights) -> Result<Grant> {
        let range = resolve(range, self.len())?;
        if range.is_empty() {
            return Err(Error::new(ErrorKind::Refused, "the range is empty").during("grant memory"));
        }
        if rights.contains(Rights::ATOMIC) && !self.0.domain.has_atomics() {
            return Err(Refusal::NoAtomics.into());
        }
        let mut access = Access::from_bits_truncate(rights.bits());
        access.set(Access::LOCAL_WRITE, rights.intersects(Rights::WRITE | Rights::ATOMIC));
        let len = range.len() as u64;
        let registration = Registration::new(&self.0.domain, &self.0.mapping, range, access)
            .map_err(|error| error.during("grant memory"))?;
        Ok(Grant { token: Token::new(registration.remote(), len, access), registration })
    }

    fn span(&self, offset: usize, wanted: usize) -> (*mut u8, usize) {
        let offset = offset.min(self.len());
        (self.0.start().wrapping_add(offset), wanted.min(self.len() - offset))
    }
}

/// The peer's access to part of a [`SharedBuffer`]. Dropping it revokes it.
#[derive(Debug)]
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    token: Token,
    registration: Registration,
}

impl Grant {
    /// What the peer needs. Send its [bytes](Token::to_bytes) in any message.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Withdraws the access. Work that the peer issues with the token from now on touches
    /// nothing, and ends the channel with an error.
    ///
    /// # Errors
    ///
    /// If the device refuses. The memory is then never freed.
    pub fn revoke(mut self) -> Result<()> {
        self.registration.end().map_err(|error| error.during("revoke a grant"))
    }
}
