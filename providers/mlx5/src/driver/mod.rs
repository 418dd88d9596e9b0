//! Creating queues through libibverbs and libmlx5, and taking them over.

mod hosted;
mod register;

use std::boxed::Box;
use std::ptr::NonNull;
use std::string::ToString;
use std::sync::Arc;
use std::{env, io};

pub use hosted::{HostedCq, HostedQp};
use immring_core::layout::mlx5::ARM_REGISTER_OFFSET;
use immring_core::provider::Capabilities;
use immring_verbs::{
    Context, Device, Driver, DriverKind, Error, LibraryCq, LibraryQp, ProtectionDomain, QpMaker,
    QueueSizes, Result, sys,
};
use register::Register;

use crate::description::MAX_INLINE;
use crate::{CompletionQueueDescription, Mlx5CompletionQueue, Mlx5QueuePair, QueuePairDescription};

/// Creates queues on ConnectX and BlueField devices, over InfiniBand or RoCE.
///
/// Stopping a queue pair resets it, and its number stays taken until it is dropped. With a shared
/// completion queue: stop, poll until the queue is empty, then drop.
#[derive(Clone, Copy, Debug)]
pub struct Mlx5;

// SAFETY: each call creates a queue from its arguments, and refuses those of different contexts.
unsafe impl Driver for Mlx5 {
    const NAME: &'static str = "mlx5";
    type Cq = Mlx5CompletionQueue<HostedCq>;
    type Qp = Mlx5QueuePair<HostedQp>;

    fn check(device: &Device) -> Result<()> {
        check_device(device)
    }

    fn create_cq(context: &Arc<Context>, entries: u32) -> Result<Self::Cq> {
        let device = context.device();
        check_device(device)?;
        let cpu = hosted::cpu(device)?;
        let cq = LibraryCq::new(context, entries)?;

        let (mut raw, mut object) = (sys::mlx5dv_cq::default(), sys::mlx5dv_obj::default());
        (object.cq.in_, object.cq.out) = (cq.as_ptr(), &raw mut raw);
        // SAFETY: the queue is live, on an mlx5 device.
        unsafe { take_over(&mut object, sys::MLX5DV_OBJ_CQ) }?;
        let description = CompletionQueueDescription {
            ring: address(raw.buf),
            record: address(raw.dbrec),
            register: address(raw.cq_uar.wrapping_byte_add(ARM_REGISTER_OFFSET)),
            number: raw.cqn,
            entries: raw.cqe_cnt,
            entry_bytes: raw.cqe_size,
            ..CompletionQueueDescription::default()
        };
        // SAFETY: libmlx5 described this fresh queue, which the platform keeps alive and never
        // asks libmlx5 to poll, arm or resize.
        unsafe { Mlx5CompletionQueue::attach(&description, HostedCq { cpu, cq }) }
            .map_err(|error| device.unsupported(error.to_string()))
    }

    fn create_qp(
        domain: &Arc<ProtectionDomain>,
        cq: &Self::Cq,
        sizes: QueueSizes,
    ) -> Result<Self::Qp> {
        Self::create_qp_on(domain, &cq.platform().cq, sizes, false)
    }

    fn qp_maker(cq: &Self::Cq) -> Option<QpMaker<Self::Qp>> {
        let cq = cq.platform().cq.clone();
        Some(Box::new(move |domain, sizes| Self::create_qp_on(domain, &cq, sizes, true)))
    }
}

impl Mlx5 {
    fn create_qp_on(
        domain: &Arc<ProtectionDomain>,
        cq: &Arc<LibraryCq>,
        sizes: QueueSizes,
        in_hub: bool,
    ) -> Result<Mlx5QueuePair<HostedQp>> {
        let context = domain.context();
        let device = context.device();
        context.generation().check()?;
        check_device(device)?;
        let cpu = hosted::cpu(device)?;
        if !Arc::ptr_eq(context, cq.watch().context()) {
            return Err(device.unsupported("the completion queue belongs to another context"));
        }
        sizes.check(device)?;
        let sizes = QueueSizes::new(
            sizes.send_depth.max(1),
            sizes.recv_depth.max(1),
            sizes.max_inline.min(MAX_INLINE),
        );

        let mut register = Register::reserve(domain, in_hub.then_some(cq))?;
        let (qp, max_inline) = create_library_qp(domain, &register, cq, sizes)?;
        let (mut raw, mut object) = (sys::mlx5dv_qp::default(), sys::mlx5dv_obj::default());
        (object.qp.in_, object.qp.out) = (qp.as_ptr(), &raw mut raw);
        // SAFETY: the queue pair is live, on an mlx5 device.
        unsafe { take_over(&mut object, sys::MLX5DV_OBJ_QP) }?;

        // The kernel offers atomics only if the device can answer in the CPU's byte order.
        let mut capabilities = Capabilities::IMMEDIATE | Capabilities::ACKNOWLEDGED;
        capabilities.set(Capabilities::ATOMICS, device.limits.atomics);
        let description = QueuePairDescription {
            send_ring: address(raw.sq.buf),
            recv_ring: address(raw.rq.buf),
            record: address(raw.dbrec),
            register: address(raw.bf.reg),
            number: qp.number(),
            send_blocks: raw.sq.wqe_cnt,
            send_depth: sizes.send_depth,
            max_inline,
            recv_entries: raw.rq.wqe_cnt,
            recv_entry_bytes: raw.rq.stride,
            blueflame_bytes: register.usable_blueflame(raw.bf.size),
            capabilities: capabilities.bits(),
            ..QueuePairDescription::default()
        };
        // SAFETY: libmlx5 described this fresh queue pair, which has scatter-to-CQE off. The
        // platform keeps it alive, never asks libmlx5 to post, and locks a register that threads share.
        unsafe { Mlx5QueuePair::attach(&description, HostedQp { cpu, qp, register }) }
            .map_err(|error| device.unsupported(error.to_string()))
    }
}

fn check_device(device: &Device) -> Result<()> {
    if device.kind != DriverKind::Mlx5 {
        // A missing libmlx5 hides an mlx5 device, and is then the better explanation.
        sys::mlx5()?;
        return Err(device.unsupported("the mlx5 provider needs a ConnectX or BlueField device"));
    }
    if env::var_os("MLX5_QP_SIGNATURE").is_some() {
        return Err(device.unsupported(
            "MLX5_QP_SIGNATURE changes the layout of the queues: unset it, or use the verbs provider",
        ));
    }
    Ok(())
}

/// Creates a queue pair with as much inline payload as the device allows, and returns how much.
fn create_library_qp(
    domain: &Arc<ProtectionDomain>,
    register: &Register,
    cq: &Arc<LibraryCq>,
    sizes: QueueSizes,
) -> Result<(LibraryQp, u32)> {
    const ACTION: &str = "create a queue pair";
    // Unless it is told the operations, libmlx5 leaves room in every request to bind a memory
    // window, which takes three more blocks. Each one's bit is at the number of its opcode.
    let mut operations = 1 << sys::IBV_WR_SEND
        | 1 << sys::IBV_WR_RDMA_WRITE
        | 1 << sys::IBV_WR_RDMA_WRITE_WITH_IMM
        | 1 << sys::IBV_WR_RDMA_READ;
    if domain.context().device().limits.atomics {
        operations |= 1 << sys::IBV_WR_ATOMIC_CMP_AND_SWP | 1 << sys::IBV_WR_ATOMIC_FETCH_AND_ADD;
    }

    let create = sys::mlx5()?.mlx5dv_create_qp;
    let mut attempts = sizes.inline_attempts();
    let mut failure = io::Error::from(io::ErrorKind::InvalidInput);
    while failure.kind() == io::ErrorKind::InvalidInput
        && let Some(max_inline) = attempts.next()
    {
        let mut attr = sys::ibv_qp_init_attr_ex {
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: sizes.send_depth,
                max_recv_wr: sizes.recv_depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: max_inline,
            },
            qp_type: sys::IBV_QPT_RC,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: register.domain(),
            send_ops_flags: operations,
            ..Default::default()
        };
        let mut direct = sys::mlx5dv_qp_init_attr {
            comp_mask: sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
            create_flags: sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        // SAFETY: the domain and the queue are live objects of this context.
        let qp = unsafe { create(domain.context().as_ptr(), &mut attr, &mut direct) };
        if let Some(qp) = NonNull::new(qp) {
            // SAFETY: it was just created there, and the caller keeps `register` for longer.
            return Ok((unsafe { LibraryQp::from_raw(qp, domain, cq) }, max_inline));
        }
        failure = io::Error::last_os_error();
    }
    let request_bytes = (sizes.max_inline as usize + 52).next_multiple_of(64);
    let needed = (sizes.send_depth as usize * request_bytes).next_power_of_two();
    Err(Error::pinning(ACTION, needed + sizes.recv_depth as usize * 16, failure))
}

/// Has libmlx5 describe one of its objects.
///
/// # Safety
///
/// `object` names a live mlx5 object of that kind, and a writable description.
unsafe fn take_over(object: &mut sys::mlx5dv_obj, kind: sys::mlx5dv_obj_type) -> Result<()> {
    // SAFETY: the caller's promise.
    match unsafe { (sys::mlx5()?.mlx5dv_init_obj)(object, kind.into()) } {
        0 => Ok(()),
        code => Err(Error::os("take over a queue", io::Error::from_raw_os_error(code))),
    }
}

fn address<T>(pointer: *mut T) -> u64 {
    NonNull::new(pointer).map_or(0, crate::description::address)
}
