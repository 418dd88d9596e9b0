//! A link's rings and buffers.

use std::ptr::NonNull;
use std::sync::Arc;

use immring_core::provider::Access;
use immring_core::{Memory, Notify, Params, Region};

use crate::Result;
use crate::transport::{self, Domain, Registration, Usage, page_size};

/// The size of a link's one mapping. Its exposed and private regions share no page.
pub(crate) fn locked_bytes(params: &Params) -> usize {
    let pages = |bytes: usize| bytes.next_multiple_of(page_size());
    pages(params.exposed_bytes()) + pages(params.private_bytes())
}

/// A link's memory, with what keeps it alive unless its endpoint does.
#[derive(Debug)]
pub(super) struct Rings(pub(super) Memory, pub(super) Vec<Registration>);

// SAFETY: it only names memory, which belongs to no thread.
unsafe impl Send for Rings {}

/// Maps and registers a link's memory.
pub(super) fn allocate(domain: &Arc<dyn Domain>, params: &Params) -> Result<Rings> {
    // Otherwise a completion announces each write, and comes before the next to the same bytes.
    let usage = if params.notify == Notify::Poll { Usage::empty() } else { Usage::RELAXED };
    let total = locked_bytes(params);
    let mapping = transport::Memory::map(total)?;
    let mut registrations = Vec::new();
    let mut register = |offset: usize, len: usize, access: Access| -> Result<Region> {
        let registration = Registration::new(domain, &mapping, offset..offset + len, access, usage)
            .map_err(|it| it.during(format!("register the {total} bytes that a channel needs")))?;
        let keys = registrations.push_mut(registration).keys;
        let key = if access.contains(Access::REMOTE_WRITE) { keys.remote } else { keys.local };
        let start = mapping.at(offset).and_then(NonNull::new).expect("a mapping is for the CPU");
        Ok(Region { start, len, addr: keys.addr, key })
    };
    let mut access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    // The ring holds only what the peer itself has written, so reading it reveals nothing.
    // In polled mode an empty READ names it, to keep a message behind its transfer.
    access.set(Access::REMOTE_READ, params.readable_ring || params.notify == Notify::Poll);
    let exposed = register(0, params.exposed_bytes(), access)?;
    let private_at = params.exposed_bytes().next_multiple_of(page_size());
    let private = register(private_at, params.private_bytes(), Access::LOCAL_WRITE)?;
    Ok(Rings(Memory { exposed, private }, registrations))
}
