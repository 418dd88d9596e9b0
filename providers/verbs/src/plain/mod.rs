//! The provider for any NIC, through `ibv_post_send` and `ibv_poll_cq`.

mod batch;
mod completion;
mod fence;
mod order;
mod queue;

use std::sync::Arc;

pub use completion::PlainCq;
pub use queue::PlainQp;

use crate::{Context, Driver, ProtectionDomain, QpMaker, QueueSizes, Result};

/// Drives any device that has reliable connections, through its libibverbs provider.
#[derive(Clone, Copy, Debug)]
pub struct Plain;

// SAFETY: each call creates a queue from its arguments, and refuses those of different contexts.
unsafe impl Driver for Plain {
    const NAME: &'static str = "verbs";
    type Cq = PlainCq;
    type Qp = PlainQp;

    fn create_cq(context: &Arc<Context>, entries: u32) -> Result<PlainCq> {
        PlainCq::new(context, entries)
    }

    fn create_qp(
        domain: &Arc<ProtectionDomain>,
        cq: &PlainCq,
        sizes: QueueSizes,
    ) -> Result<PlainQp> {
        PlainQp::new(domain, cq.library(), sizes)
    }

    fn qp_maker(cq: &PlainCq) -> Option<QpMaker<PlainQp>> {
        let cq = cq.library().clone();
        Some(Box::new(move |domain, sizes| PlainQp::new(domain, &cq, sizes)))
    }
}
