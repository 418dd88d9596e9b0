//! Memory that the peer may be given access to.

use std::mem;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bitflags::bitflags;
use immring_core::provider::Access;

use super::buffer::resolve;
use super::claims::Claim;
use super::{Refusal, Token};
use crate::transport::{Domain, Memory, Registration, Usage};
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

const WRITING: Rights = Rights::WRITE.union(Rights::ATOMIC);

/// Bytes that can be granted to a peer.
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
pub struct SharedBuffer {
    /// `None` only if it is empty.
    pub(super) pages: Option<(Arc<Memory>, Arc<dyn Domain>)>,
    pub(super) len: usize,
}

impl SharedBuffer {
    pub(super) fn new(domain: &Arc<dyn Domain>, len: usize) -> Result<Self> {
        Ok(Self { pages: Some((Memory::map(len)?, domain.clone())), len })
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies the bytes from `offset` on, as many as `out` takes, and returns how many.
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> usize {
        // SAFETY: no reference to the pages exists.
        self.pages.as_ref().map_or(0, |it| unsafe { it.0.copy_to(0..self.len, offset, out) })
    }

    /// Copies as much of `bytes` as fits to `offset` on, and returns how much.
    pub fn copy_from(&mut self, offset: usize, bytes: &[u8]) -> usize {
        // SAFETY: no reference to the pages exists.
        self.pages.as_ref().map_or(0, |it| unsafe { it.0.copy_from(0..self.len, offset, bytes) })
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
        let range = resolve(range, self.len)?;
        let (memory, domain) = self.pages.as_ref().ok_or_else(empty_range)?;
        Grant::new(domain, memory, range, rights)
    }
}

/// The peer's access to part of a [`SharedBuffer`] or a [`Region`](super::Region). Dropping it
/// revokes it.
#[derive(Debug)]
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    token: Token,
    registration: Registration,
    range: Range<usize>,
    rights: Rights,
    /// Keeps slices of a writable region away.
    pub(super) claim: Option<Claim>,
}

impl Grant {
    /// No reference covers `range` for as long as the grant lasts, unless the memory is read-only.
    pub(super) fn new(
        domain: &Arc<dyn Domain>,
        memory: &Arc<Memory>,
        range: Range<usize>,
        rights: Rights,
    ) -> Result<Self> {
        let mut access = Access::from_bits_truncate(rights.bits());
        access.set(Access::LOCAL_WRITE, rights.intersects(WRITING));
        // Of a peer's two writes to the same bytes, the later has to stay.
        let mut usage = Usage::REVOCABLE;
        usage.set(Usage::RELAXED, !rights.intersects(WRITING));
        let registered = if range.is_empty() {
            Err(empty_range())
        } else if rights.intersects(WRITING) && memory.is_read_only() {
            Err(Refusal::ReadOnly.into())
        } else if rights.contains(Rights::ATOMIC) && !domain.has_atomics() {
            Err(Refusal::NoAtomics.into())
        } else {
            Registration::new(domain, memory, range.clone(), access, usage)
        };
        let registration = registered.map_err(|error| error.during("grant memory"))?;
        let token = Token::new(registration.remote(), range.len() as u64, access);
        Ok(Self { token, registration, range, rights, claim: None })
    }

    /// What the peer needs. Send its [bytes](Token::to_bytes) in any message, or those of a
    /// [part](Token::part).
    pub fn token(&self) -> Token {
        self.token
    }

    /// Copies the granted bytes from `offset` on, as many as `out` takes, and returns how many:
    /// none of a dma-buf. A copy that races with the peer's transfer may mix old and new bytes.
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> usize {
        // SAFETY: see `new`.
        unsafe { self.registration.memory.copy_to(self.range.clone(), offset, out) }
    }

    /// Copies as much of `bytes` as fits to `offset` of the grant on, and returns how much: nothing
    /// to read-only memory or a dma-buf.
    pub fn copy_from(&self, offset: usize, bytes: &[u8]) -> usize {
        // SAFETY: see `new`.
        unsafe { self.registration.memory.copy_from(self.range.clone(), offset, bytes) }
    }

    /// Withdraws the access. Work that the peer issues with the token from now on touches
    /// nothing, and ends the channel with an error.
    ///
    /// # Errors
    ///
    /// If the device refuses. The memory is then never freed, nor sliced again.
    pub fn revoke(mut self) -> Result<()> {
        self.end().map_err(|error| error.during("revoke a grant"))
    }

    fn end(&mut self) -> Result<()> {
        let claim = self.claim.take();
        let mut ended = self.registration.end();
        if claim.is_some() && self.rights.intersects(WRITING) {
            ended = ended.and_then(|()| self.registration.domain.settle());
        }
        ended.inspect_err(|_| mem::forget(claim))
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        _ = self.end();
    }
}

fn empty_range() -> Error {
    Error::new(ErrorKind::Refused, "the range is empty").during("grant memory")
}
