//! Placing WRITEs out of order, where a key or a queue pair allows it.

use crate::dma::Span;

const CACHE_LINE: usize = 64;

/// The last bytes of a WRITE, which land only after the next WRITE. Anything else that could show
/// their absence, such as a completion or a READ, waits for them.
#[derive(Debug)]
pub(crate) struct Straggler {
    to: Span,
    bytes: [u8; CACHE_LINE],
}

impl Straggler {
    /// Splits `payload`, which belongs at `offset` of `target`, into what lands now and the rest.
    pub(crate) fn split(target: Span, offset: usize, payload: &[u8]) -> (&[u8], Self) {
        let (now, later) = payload.split_at(payload.len().saturating_sub(CACHE_LINE));
        let mut bytes = [0; CACHE_LINE];
        bytes[..later.len()].copy_from_slice(later);
        (now, Self { to: target.part(offset + now.len(), later.len()), bytes })
    }

    pub(crate) fn land(self) {
        self.to.write_ascending(0, &self.bytes[..self.to.len()]);
    }
}
