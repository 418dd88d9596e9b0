//! A link that is exchanging HELLOs, with the memory that it has posted.

use immring_core::{Params, Role, Setup};
use immring_verbs::Generation;

use crate::Result;
use crate::channel::OwnedLink;
use crate::device::{AnyCq, AnyQp, Domain, LinkMemory};

/// Dropping it tears down in the same order as a channel.
#[derive(Debug)]
pub(super) struct Greeting {
    /// `None` only while it is being finished.
    parts: Option<(Setup<AnyQp, AnyCq>, LinkMemory)>,
    generation: Generation,
}

impl Greeting {
    /// # Safety
    ///
    /// `qp` is new and belongs to `domain`, and `cq` holds all its completions.
    pub(super) unsafe fn new(
        qp: AnyQp,
        cq: AnyCq,
        domain: &Domain,
        params: &Params,
        role: Role,
    ) -> Result<Self> {
        let (owner, memory) = LinkMemory::new(domain, params)?;
        // SAFETY: the caller vouches for the queues. `OwnedLink` frees the memory only once the
        // queue pair has stopped, and after an error here nothing has been posted.
        let setup = unsafe { Setup::new(qp, cq, memory, params, role) }?;
        Ok(Self { parts: Some((setup, owner)), generation: Generation::current() })
    }

    pub(super) fn setup(&mut self) -> &mut Setup<AnyQp, AnyCq> {
        &mut self.parts.as_mut().expect("only `finish` and `drop` take the parts").0
    }

    pub(super) fn finish(mut self) -> OwnedLink {
        self.take().expect("only `finish` and `drop` take the parts")
    }

    fn take(&mut self) -> Option<OwnedLink> {
        self.parts
            .take()
            .map(|(setup, memory)| OwnedLink::new(setup.finish(), memory, self.generation))
    }
}

impl Drop for Greeting {
    fn drop(&mut self) {
        drop(self.take());
    }
}
