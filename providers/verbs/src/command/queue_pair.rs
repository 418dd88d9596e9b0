//! `CREATE_QP`, `MODIFY_QP`, the doorbell and `DESTROY_QP`.

#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;

use rdma_core_sys::{IBV_QPT_RC, ibv_qp_attr, ibv_qp_attr_mask};

use super::abi::{Capacities, CreateQp, DestroyQp, ModifyQp, PostSend};
use super::{KernelCq, execute, failed};
use crate::{ProtectionDomain, QueueSizes, Result, Watch, os};

/// Owns a reliable queue pair in the kernel, and keeps its completion queue and domain alive.
#[derive(Debug)]
pub struct KernelQp {
    /// `None` once destroyed, as the kernel reuses handles.
    handle: Option<u32>,
    number: u32,
    watch: Watch,
    cq: Arc<KernelCq>,
    domain: Arc<ProtectionDomain>,
}

impl KernelQp {
    /// Creates a queue pair with one segment per request and at least these sizes, the inline
    /// size included, and returns it with the driver's response.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLimit`](crate::Error::DeviceLimit) for too deep a queue,
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn create(
        domain: &Arc<ProtectionDomain>,
        cq: &Arc<KernelCq>,
        sizes: QueueSizes,
    ) -> Result<(Self, [u8; 32])> {
        let context = domain.context();
        context.generation().check()?;
        sizes.check(context.device())?;
        if !Arc::ptr_eq(context, cq.watch().context()) {
            // The handle would name some other object.
            return Err(context.device().unsupported("the completion queue is another device's"));
        }
        let watch = Watch::new(context);
        let created = execute(context, |response| CreateQp {
            response,
            user_handle: watch.handle(),
            domain: domain.handle(),
            send_cq: cq.handle,
            recv_cq: cq.handle,
            capacities: Capacities {
                send_depth: sizes.send_depth.max(1),
                recv_depth: sizes.recv_depth.max(1),
                send_segments: 1,
                recv_segments: 1,
                max_inline: sizes.max_inline,
            },
            kind: IBV_QPT_RC as u8,
            ..CreateQp::default()
        })
        .map_err(failed("create a queue pair"))?;
        let (handle, number) = (Some(created.handle), created.number);
        Ok((Self { handle, number, watch, cq: cq.clone(), domain: domain.clone() }, created.driver))
    }

    /// The number that the peer and the completions know it by.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its asynchronous failures.
    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// Changes the attributes in `mask`, as `ibv_modify_qp` does.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the kernel refuses, or
    /// [`Error::Forked`](crate::Error::Forked) in a forked child.
    pub fn modify(&mut self, attr: &ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        let context = self.domain.context();
        context.generation().check()?;
        self.live_handle()
            .and_then(|handle| execute(context, |_| ModifyQp::new(handle, attr, mask)))
            .map_err(failed("change a queue pair's state"))
    }

    /// Makes the driver look at the mapped send queue.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    #[inline]
    pub fn ring(&mut self) -> Result<(), i32> {
        let (handle, request_size) = (self.live_handle()?, PostSend::REQUEST_SIZE);
        let post = |response| PostSend { response, handle, requests: 0, segments: 0, request_size };
        execute(self.domain.context(), post).map(drop)
    }

    /// Destroys it, after which the driver touches none of its memory. Repeating does nothing.
    ///
    /// # Errors
    ///
    /// The `errno` of the command.
    pub fn destroy(&mut self) -> Result<(), i32> {
        if let Some(handle) = self.handle {
            execute(self.domain.context(), |response| DestroyQp { response, handle, reserved: 0 })?;
            self.handle = None;
        }
        Ok(())
    }

    #[inline]
    fn live_handle(&self) -> Result<u32, i32> {
        self.handle.ok_or(libc::EBADF)
    }
}

impl Drop for KernelQp {
    fn drop(&mut self) {
        if self.domain.context().generation().is_current()
            && let Err(errno) = self.destroy()
        {
            os::warn_if_leaked("queue pair", errno);
            mem::forget((self.cq.clone(), self.domain.clone()));
        }
    }
}
