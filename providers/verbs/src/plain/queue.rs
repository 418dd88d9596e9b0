//! The plain provider's queue pair.

use std::hint::cold_path;
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use immring_core::provider::{
    Atomic, Capabilities, Fault, Flags, Gather, Imm, Limits, Local, QueuePair, Remote, Request,
    ShapeError, Shapes, Source, Ticket, barrier,
};
use rdma_core_sys::{self as sys, ibv_qp_attr, ibv_qp_attr_mask, ibv_send_wr, ibv_sge};

use super::batch::{Batch, Payload, segment};
use super::fence::Fence;
use super::order::Order;
use crate::driver::MAX_GATHER;
use crate::quirks::Quirks;
use crate::{
    Device, DeviceQp, DriverKind, Error, LibraryCq, LibraryQp, ProtectionDomain, QueueSizes,
    Result, Transport, Watch, os,
};

/// A failure does not say what kind of work it is about, so receives have an id that no request has.
pub(super) const RECEIVE_ID: u64 = u64::MAX;

/// A queue pair of the [`Plain`](super::Plain) provider.
#[derive(Debug)]
pub struct PlainQp {
    qp: LibraryQp,
    limits: Limits,
    max_gather: u32,
    batch: Batch,
    order: Order,
    /// Posting cannot fail, so its first error waits here for `ring`, and stays.
    fault: Option<Fault>,
    /// siw takes a READ's length from its first segment, even if it has none.
    empty_read_needs_segment: bool,
}

impl PlainQp {
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        cq: &Arc<LibraryCq>,
        sizes: QueueSizes,
    ) -> Result<Self> {
        let device = domain.context().device();
        let capabilities = capabilities(device)?;
        // It needs the completion of every READ, which iWARP's order asks for. No list can wait there.
        let fence = device.quirks.contains(Quirks::FENCES_ONLY_SENDS)
            && device.transport == Transport::Iwarp;
        let max_gather =
            if fence { 1 } else { sizes.max_gather.min(device.limits.max_gather).max(1) };
        let max_inline =
            if device.quirks.contains(Quirks::NO_INLINE) { 0 } else { sizes.max_inline };
        let (qp, max_inline) = create(domain, cq, QueueSizes { max_gather, max_inline, ..sizes })?;
        Ok(Self {
            qp,
            max_gather,
            // A device may round the depths up, but the completion queue was sized for these.
            limits: Limits::new(sizes.send_depth, sizes.recv_depth, max_inline, capabilities),
            batch: Batch::new(sizes.send_depth, max_inline, fence.then(Fence::default)),
            // siw lets a SEND or WRITE complete before an earlier READ, and lends an unsignalled
            // one's pages to TCP beyond any later completion. Other iWARP devices get the same care.
            order: match device.transport {
                Transport::Iwarp => Order::individual(sizes.send_depth),
                _ => Order::cumulative(),
            },
            fault: None,
            empty_read_needs_segment: device.kind == DriverKind::Siw,
        })
    }

    fn push(&mut self, mut request: ibv_send_wr, payload: Payload<'_>, flags: Flags) {
        if self.batch.is_full() {
            self.post_batch();
        }
        self.number(&mut request, flags);
        self.batch.push(request, payload);
    }

    /// A batch has no room for lists, so this goes to the library at once, behind what was waiting.
    ///
    /// # Safety
    ///
    /// The posting rules.
    unsafe fn post_list(&mut self, mut request: ibv_send_wr, spans: &[Local], flags: Flags) {
        let mut segments = [ibv_sge::default(); MAX_GATHER as usize];
        for (place, &span) in segments.iter_mut().zip(spans.iter().filter(|span| span.len != 0)) {
            *place = segment(span);
            request.num_sge += 1;
        }
        request.sg_list = segments.as_mut_ptr();
        self.number(&mut request, flags);
        if self.may_post() {
            // SAFETY: the queue pair is live, and the caller keeps the posting rules.
            let result = unsafe { self.batch.post(self.qp.as_ptr(), &mut request) };
            self.note(result);
        }
    }

    /// Gives a request its place in the order, and its flags.
    #[inline(always)]
    fn number(&mut self, request: &mut ibv_send_wr, flags: Flags) {
        request.wr_id = self.order.issue().into();
        if flags.contains(Flags::SIGNALLED) || self.order.needs_every_completion() {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        if flags.contains(Flags::FENCE) {
            request.send_flags |= sys::IBV_SEND_FENCE;
        }
    }

    /// After a lost request, a later one must not be executed.
    fn may_post(&self) -> bool {
        self.fault.is_none() && !self.qp.as_ptr().is_null()
    }

    fn post_batch(&mut self) {
        if !self.may_post() {
            return self.batch.clear();
        }
        // SAFETY: the queue pair is live, and each request came through an unsafe posting method.
        let result = unsafe { self.batch.post(self.qp.as_ptr(), null_mut()) };
        self.note(result);
    }

    #[inline(never)]
    fn note(&mut self, result: io::Result<()>) {
        if let Err(error) = result {
            self.fault.get_or_insert(Fault::Post(error.raw_os_error().unwrap_or(libc::EIO)));
        }
    }
}

fn capabilities(device: &Device) -> Result<Capabilities> {
    match device.transport {
        Transport::InfiniBand => {
            let mut capabilities = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED;
            capabilities.set(Capabilities::ATOMICS, device.limits.atomics);
            Ok(capabilities)
        }
        Transport::Iwarp => Ok(Capabilities::empty()),
        Transport::Other => Err(device.unsupported("it has no reliable connections")),
    }
}

/// Creates the queue pair with as much of the inline size as the device allows.
fn create(
    domain: &Arc<ProtectionDomain>,
    cq: &Arc<LibraryCq>,
    sizes: QueueSizes,
) -> Result<(LibraryQp, u32)> {
    let context = domain.context();
    context.generation().check()?;
    if !Arc::ptr_eq(context, cq.watch().context()) {
        // The library would take another driver's queue for one of its own.
        return Err(context.device().unsupported("the completion queue is another device's"));
    }
    sizes.check(context.device())?;
    let mut failure = io::ErrorKind::InvalidInput.into();
    for max_inline in sizes.inline_attempts() {
        let mut attr = sys::ibv_qp_init_attr {
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            qp_type: sys::IBV_QPT_RC,
            cap: sys::ibv_qp_cap {
                max_send_wr: sizes.send_depth,
                max_recv_wr: sizes.recv_depth,
                max_send_sge: sizes.max_gather,
                max_recv_sge: 1,
                max_inline_data: max_inline,
            },
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue are live.
        let qp = unsafe { (context.verbs().ibv_create_qp)(domain.as_ptr(), &mut attr) };
        if let Some(qp) = NonNull::new(qp) {
            // SAFETY: it was just created from these two.
            let qp = unsafe { LibraryQp::from_raw(qp, domain, cq) };
            return Ok((qp, max_inline.min(attr.cap.max_inline_data)));
        }
        failure = io::Error::last_os_error();
    }
    let entries = sizes.send_depth as usize + sizes.recv_depth as usize;
    Err(Error::pinning("create a queue pair", entries * 64, failure))
}

fn request(opcode: sys::ibv_wr_opcode) -> ibv_send_wr {
    ibv_send_wr { opcode, ..Default::default() }
}

fn rdma_request(opcode: sys::ibv_wr_opcode, remote: Remote) -> ibv_send_wr {
    let mut request = request(opcode);
    request.wr.rdma.remote_addr = remote.addr;
    request.wr.rdma.rkey = remote.key;
    request
}

#[inline(always)]
fn write_request(to: Remote, imm: Option<Imm>) -> ibv_send_wr {
    let mut request = rdma_request(sys::IBV_WR_RDMA_WRITE, to);
    if let Some(imm) = imm {
        request.opcode = sys::IBV_WR_RDMA_WRITE_WITH_IMM;
        request.__bindgen_anon_1.imm_data = u32::from_ne_bytes(imm.to_wire());
    }
    request
}

fn send_request(imm: Option<Imm>) -> ibv_send_wr {
    let Some(imm) = imm else { return request(sys::IBV_WR_SEND) };
    let mut request = request(sys::IBV_WR_SEND_WITH_IMM);
    request.__bindgen_anon_1.imm_data = u32::from_ne_bytes(imm.to_wire());
    request
}

fn payload(source: Source<'_>) -> Payload<'_> {
    match source {
        Source::Inline([]) | Source::Registered(Local { len: 0, .. }) => Payload::None,
        Source::Inline(bytes) => Payload::Inline(bytes),
        Source::Registered(local) => Payload::Segment(local),
    }
}

// SAFETY: the device executes exactly the posted requests, in order. `Order` counts a request only
// once the device has finished with it, and `stop` destroys the queue pair.
unsafe impl QueuePair for PlainQp {
    fn id(&self) -> u32 {
        self.qp.number()
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    #[inline(never)]
    unsafe fn write(&mut self, from: Source<'_>, to: Remote, imm: Option<Imm>, flags: Flags) {
        self.push(write_request(to, imm), payload(from), flags);
    }

    /// A lone request goes to the library as it is, and its inline bytes from where they are.
    unsafe fn write_and_ring(
        &mut self,
        from: Source<'_>,
        to: Remote,
        imm: Imm,
        flags: Flags,
    ) -> Result<(), Fault> {
        let (mut segment, inline) = match from {
            Source::Inline(bytes) => {
                let addr = bytes.as_ptr().expose_provenance() as u64;
                (segment(Local { addr, len: bytes.len() as u32, key: 0 }), sys::IBV_SEND_INLINE)
            }
            Source::Registered(local) => (segment(local), 0),
        };
        if !self.batch.is_empty() || !self.may_post() || segment.length == 0 {
            cold_path();
            // SAFETY: passed on to the caller.
            unsafe { self.write(from, to, Some(imm), flags) };
            return self.ring();
        }
        let mut request = write_request(to, Some(imm));
        (request.sg_list, request.num_sge, request.send_flags) = (&raw mut segment, 1, inline);
        self.number(&mut request, flags);
        // SAFETY: the queue pair is live, and the caller keeps the posting rules.
        let code = unsafe { sys::ibv_post_send(self.qp.as_ptr(), &mut request, &mut null_mut()) };
        if code == 0 {
            return Ok(());
        }
        self.note(os::status(code));
        self.ring()
    }

    unsafe fn send(&mut self, from: Source<'_>, flags: Flags) {
        self.push(send_request(None), payload(from), flags);
    }

    unsafe fn read(&mut self, from: Remote, into: Local, flags: Flags) {
        let has_segment = into.len > 0 || self.empty_read_needs_segment;
        let payload = if has_segment { Payload::Segment(into) } else { Payload::None };
        self.push(rdma_request(sys::IBV_WR_RDMA_READ, from), payload, flags);
    }

    unsafe fn atomic(&mut self, operation: Atomic, at: Remote, into: Local, flags: Flags) {
        let (opcode, compare_add, swap) = match operation {
            Atomic::FetchAdd(addend) => (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
            Atomic::CompareSwap { expected, new } => {
                (sys::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
            }
        };
        let mut request = request(opcode);
        request.wr.atomic.remote_addr = at.addr;
        request.wr.atomic.rkey = at.key;
        request.wr.atomic.compare_add = compare_add;
        request.wr.atomic.swap = swap;
        self.push(request, Payload::Segment(into), flags);
    }

    fn shapes(&self) -> Shapes {
        Shapes::new(self.max_gather, self.limits.capabilities.contains(Capabilities::IMMEDIATE))
    }

    unsafe fn post_request(&mut self, request: Request<'_>) -> Result<(), ShapeError> {
        request.check(self.limits, self.shapes())?;
        let Request { to, imm, flags, .. } = request;
        let head = to.map_or_else(|| send_request(imm), |to| write_request(to, imm));
        match request.from {
            Gather::Inline(bytes) => self.push(head, payload(Source::Inline(bytes)), flags),
            Gather::List([]) => self.push(head, Payload::None, flags),
            Gather::List(&[span]) => self.push(head, payload(Source::Registered(span)), flags),
            // SAFETY: passed on to the caller.
            Gather::List(spans) => unsafe { self.post_list(head, spans, flags) },
        }
        Ok(())
    }

    unsafe fn post_recv(&mut self, into: Local) {
        let mut segment = segment(into);
        let mut receive = sys::ibv_recv_wr {
            wr_id: RECEIVE_ID,
            sg_list: &mut segment,
            num_sge: 1,
            ..Default::default()
        };
        if !self.qp.as_ptr().is_null() {
            // SAFETY: the queue pair is live, and the caller keeps the memory.
            let code =
                unsafe { sys::ibv_post_recv(self.qp.as_ptr(), &mut receive, &mut null_mut()) };
            if code != 0 {
                self.note(os::status(code));
            }
        }
    }

    unsafe fn retire(&mut self, ticket: Ticket) -> u32 {
        if self.batch.complete(ticket.0) {
            self.post_batch();
        }
        self.order.retire(ticket.0)
    }

    fn position_of(&self, ticket: Ticket) -> Option<u32> {
        self.order.position_of(ticket.0)
    }

    fn acquire_barrier(&self) {
        barrier::read();
    }

    fn release_barrier(&self) {
        barrier::release();
    }

    #[inline(never)]
    fn ring(&mut self) -> Result<(), Fault> {
        self.post_batch();
        self.fault.map_or(Ok(()), Err)
    }

    fn stop(&mut self) -> Result<(), Fault> {
        self.qp.destroy()
    }
}

impl DeviceQp for PlainQp {
    fn modify(&mut self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        self.qp.modify(attr, mask)
    }

    fn established(&mut self) {
        self.limits.capabilities |= self.qp.placement();
    }

    fn vendor_syndrome(&self) -> Option<u32> {
        self.qp.vendor_syndrome()
    }

    fn watch(&self) -> &Watch {
        self.qp.watch()
    }
}
