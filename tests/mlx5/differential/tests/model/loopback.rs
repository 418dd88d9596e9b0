//! Queue pairs that are connected to themselves, on the model's InfiniBand port.

use std::sync::Arc;

use immring_core::provider::{
    Access, Completion, CompletionQueue, Event, Flags, Imm, QueuePair, Source,
};
use immring_mlx5_model::{Model, transitions};
use immring_verbs::{
    Context, DeviceQp, Driver, Mapping, ProtectionDomain, QueueSizes, Region, page_size,
};

pub(crate) const DEVICE: &str = "mlx5_0";
/// The longest inline payload that a request can hold.
pub(crate) const SIZES: QueueSizes = QueueSizes::new(16, 16, 972);
/// The longest list that the driver grants.
pub(crate) const MAX_GATHER: u32 = 30;
pub(crate) const CQ_ENTRIES: u32 = 63;

pub(crate) struct Loopback<D: Driver> {
    pub(crate) qp: D::Qp,
    pub(crate) cq: D::Cq,
    pub(crate) memory: Region,
}

impl<D: Driver> Loopback<D> {
    pub(crate) fn new() -> Self {
        Self::on(&Context::open(DEVICE).unwrap())
    }

    pub(crate) fn on(context: &Arc<Context>) -> Self {
        let domain = ProtectionDomain::new(context).unwrap();
        let cq = D::create_cq(context, CQ_ENTRIES).unwrap();
        let mut qp = D::create_qp(&domain, &cq, SIZES).unwrap();
        transitions(qp.id()).iter().for_each(|(attr, mask)| qp.modify(attr, *mask).unwrap());
        let mapping = Arc::new(Mapping::new(page_size()).unwrap());
        let memory = Region::register(&domain, &mapping, 0..page_size(), Access::all()).unwrap();
        Self { qp, cq, memory }
    }

    /// Carries one immediate, and retires its request.
    pub(crate) fn exchange(&mut self, model: &Model, value: u32) {
        post_immediate(&mut self.qp, &self.memory, value);
        self.qp.ring().unwrap();
        model.settle();
        assert_eq!(
            finish(&mut self.qp, &mut self.cq),
            (1, vec![Event::Immediate(Imm::new(value))])
        );
    }
}

/// Posts a receive, and a signalled WRITE with an immediate that will consume it.
pub(crate) fn post_immediate(qp: &mut impl QueuePair, memory: &Region, value: u32) {
    let imm = Some(Imm::new(value));
    // SAFETY: every caller has room in both queues, and keeps the memory for longer.
    unsafe {
        qp.post_recv(memory.local(0, 8));
        qp.write(Source::Inline(b"immring!"), memory.remote(), imm, Flags::SIGNALLED);
    }
}

/// Empties the completion queue. Returns how many requests finished, and the other events.
pub(crate) fn finish(qp: &mut impl QueuePair, cq: &mut impl CompletionQueue) -> (u32, Vec<Event>) {
    let (mut finished, mut others) = (0, Vec::new());
    while let Some(Completion { queue, event }) = cq.poll() {
        assert_eq!(queue, qp.id());
        match event {
            // SAFETY: the ticket was just polled.
            Event::Finished(ticket) => finished += unsafe { qp.retire(ticket) },
            other => others.push(other),
        }
    }
    (finished, others)
}

/// Sets one of libmlx5's variables, in the process that runs this test alone.
pub(crate) fn set_variable(name: &str, value: &str) {
    // SAFETY: no device is open yet, so the only other thread is waiting for this test.
    unsafe { std::env::set_var(name, value) };
}
