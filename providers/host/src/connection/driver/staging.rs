//! Inline payloads for a device that has none, such as tcp and shm.

#![forbid(unsafe_code)]

use std::sync::Arc;

use immring_core::Params;
use immring_core::provider::ShapeError;

use super::{Memory, Span};
use crate::Result;
use crate::connection::transfer::Rights;
use crate::transport::Domain;

/// No device copies more into a request.
const MAX_INLINE: u32 = 1024;

/// A place for each request that can be unfinished.
#[derive(Debug)]
pub(super) struct Staging {
    memory: Memory,
    places: u64,
    pub(super) max_inline: u32,
}

impl Staging {
    pub(super) fn new(domain: &Arc<dyn Domain>, params: &Params) -> Result<Self> {
        let (places, max_inline) = (params.send_depth, params.max_inline.min(MAX_INLINE));
        let memory = Memory::new(domain, (places * max_inline) as usize, Rights::empty())?;
        Ok(Self { memory, places: places.into(), max_inline })
    }

    /// Copies the payload of the request with this number, for which the send queue has room.
    pub(super) fn stage(&self, request: u64, bytes: &[u8]) -> Result<Span<'_>, ShapeError> {
        if bytes.len() > self.max_inline as usize {
            return Err(ShapeError::InlineTooLong { max: self.max_inline });
        }
        let start = (request % self.places) as usize * self.max_inline as usize;
        self.memory.copy_from(start, bytes);
        Ok(self.memory.span(start..start + bytes.len()))
    }
}
