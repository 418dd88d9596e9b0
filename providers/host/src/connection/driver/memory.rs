//! Registered memory that a program and its device may touch at the same time.

use std::ops::Range;
use std::sync::Arc;

use immring_core::provider::{Access, Local, Remote};

use crate::Result;
use crate::connection::transfer::{Refusal, Rights, Token};
use crate::transport::{self, Domain, Registration, Usage};

/// Zeroed, registered bytes, which are reached by copy only. A copy that races with the device may
/// mix old and new bytes, and do no other harm.
///
/// Dropping it ends the peer's access. The bytes stay for as long as a request or receive names them.
#[derive(Debug)]
pub struct Memory {
    registration: Arc<Registration>,
    /// The peer's is another, since a revocable one's addresses need not be the CPU's. libmlx5 takes
    /// those of a receive for pointers.
    granted: Option<Arc<Registration>>,
    token: Token,
}

/// Part of a [`Memory`], for a request or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    memory: &'a Memory,
    registration: &'a Arc<Registration>,
    start: usize,
    end: usize,
}

impl Memory {
    pub(super) fn new(domain: &Arc<dyn Domain>, len: usize, rights: Rights) -> Result<Self> {
        if rights.contains(Rights::ATOMIC) && !domain.has_atomics() {
            return Err(Refusal::NoAtomics.into());
        }
        let (pages, access) =
            (transport::Memory::map(len)?, Access::from_bits_truncate(rights.bits()));
        let register = |access, usage| {
            let access = access | Access::LOCAL_WRITE;
            Registration::new(domain, &pages, 0..len.max(1), access, usage).map(Arc::new)
        };
        let registration = register(Access::empty(), Usage::empty())?;
        let granted =
            (!rights.is_empty()).then(|| register(access, Usage::REVOCABLE)).transpose()?;
        let start = granted.as_ref().map_or(Remote { addr: 0, key: 0 }, |it| it.remote());
        Ok(Self { registration, granted, token: Token::new(start, len as u64, access) })
    }

    /// What the peer needs to reach it. Send its [bytes](Token::to_bytes), or those of a
    /// [part](Token::part).
    pub fn token(&self) -> Token {
        self.token
    }

    /// Names some of the bytes. The range is checked when it is posted.
    pub fn span(&self, range: Range<usize>) -> Span<'_> {
        Span { memory: self, registration: &self.registration, start: range.start, end: range.end }
    }

    /// Copies the bytes from `offset` on, as many as `out` takes, and returns how many.
    pub fn copy_to(&self, offset: usize, out: &mut [u8]) -> usize {
        // SAFETY: no reference to the pages exists.
        unsafe { self.registration.memory.copy_to(0..self.len(), offset, out) }
    }

    /// Copies as much of `bytes` as fits to `offset` on, and returns how much.
    pub fn copy_from(&self, offset: usize, bytes: &[u8]) -> usize {
        // SAFETY: no reference to the pages exists.
        unsafe { self.registration.memory.copy_from(0..self.len(), offset, bytes) }
    }

    fn len(&self) -> usize {
        self.token.size() as usize
    }
}

impl Span<'_> {
    /// The bytes as a device of `domain` addresses them.
    pub(super) fn locate(self, domain: &Arc<dyn Domain>) -> Result<Local, Refusal> {
        let Registration { keys, domain: own, .. } = &**self.registration;
        if !Arc::ptr_eq(own, domain) {
            return Err(Refusal::ForeignRegion);
        }
        let len = self.end.checked_sub(self.start).filter(|_| self.end <= self.memory.len());
        let len = len.and_then(|len| len.try_into().ok()).ok_or(Refusal::OutsideBuffer)?;
        Ok(Local { addr: keys.addr + self.start as u64, len, key: keys.local })
    }

    /// The same bytes under a key that a WRITE may use, if there is one.
    pub(super) fn as_granted(self) -> Option<Self> {
        self.memory.token.locate(0, 0, Access::REMOTE_WRITE).ok()?;
        Some(Self { registration: self.memory.granted.as_ref()?, ..self })
    }

    /// Keeps the memory registered.
    pub(super) fn hold(self) -> Arc<Registration> {
        self.registration.clone()
    }
}
