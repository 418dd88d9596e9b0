//! One RDMA connection.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;

use immring_core::provider::{Fault, Status};
use immring_core::{Error as LinkError, Notify, Params, SetupError};
use immring_verbs::{
    AsyncFailure, Connection, DeviceCq, DeviceQp, DriverKind, Observer, ProtectionDomain,
    QueueSizes,
};
use rustix::io::Errno;

use super::provider::Factory;
use super::{RdmaDomain, is_iwarp};
use crate::transport::diagnosis::Evidence;
use crate::transport::queues::{Cq, Qp};
use crate::transport::{
    AnyCq, AnyQp, DeviceInfo, Endpoint, Settings, Watcher, foreign_domain, waker,
};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct RdmaEndpoint {
    connection: Connection,
    settings: Settings,
    watcher: Option<Arc<dyn Watcher>>,
    device: Option<(Arc<ProtectionDomain>, Factory)>,
    /// Of the queue pair and its completion queue.
    observers: Option<[Observer; 2]>,
    disconnected: bool,
}

impl RdmaEndpoint {
    pub(super) fn boxed(connection: Connection, settings: &Settings) -> Box<dyn Endpoint> {
        Box::new(Self {
            connection,
            settings: settings.clone(),
            watcher: None,
            device: None,
            observers: None,
            disconnected: false,
        })
    }

    fn device(&self) -> &(Arc<ProtectionDomain>, Factory) {
        self.device.as_ref().expect("the device is polled for first")
    }

    /// What the device has reported outside the completion queue.
    fn async_failure(&self) -> Option<LinkError> {
        Some(match self.observers.iter().flatten().find_map(Observer::failure)? {
            // siw calls a READ with a bad key an invalid request.
            AsyncFailure::Access | AsyncFailure::InvalidRequest => {
                LinkError::Device(Status::LocalAccess)
            }
            AsyncFailure::CompletionQueue => LinkError::Device(Status::Overrun),
            AsyncFailure::Device => {
                LinkError::Provider(Fault::Doorbell(Errno::NODEV.raw_os_error()))
            }
            _ => LinkError::Disconnected,
        })
    }

    fn unwatch(&mut self) {
        if let Some(watcher) = self.watcher.take() {
            watcher.unwatch(self.connection.as_fd());
        }
    }
}

// SAFETY: a `Driver` promises the same of its queues, and the domain is the one they are made in.
unsafe impl Endpoint for RdmaEndpoint {
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        if self.watcher.replace(watcher.clone()).is_none() {
            watcher.watch(self.connection.as_fd(), false)?;
        }
        let Some(context) = self.connection.poll_device()? else { return Ok(None) };
        let (device, iwarp) = (context.device(), is_iwarp(&context));
        if iwarp && self.settings.notify == Notify::Imm {
            return Err(SetupError::NoImmediates.into());
        }
        let domain = self.settings.domain()?.map_or_else(|| RdmaDomain::new(&context), Ok)?;
        // A device that was removed and has come back is another.
        if !Arc::ptr_eq(domain.protection.context(), &context) {
            return Err(foreign_domain());
        }
        let factory = self.settings.provider.factory(device);
        self.device = Some((domain.protection.clone(), factory));
        Ok(Some(DeviceInfo {
            name: device.name.clone(),
            device: Some(context.clone()),
            iwarp,
            slow_to_cancel: iwarp,
            needs_cpu: device.kind == DriverKind::Rxe,
            // This much fills a BlueFlame buffer, and takes no larger send queue.
            max_inline: (device.kind == DriverKind::Mlx5).then_some(204),
            ..DeviceInfo::new(factory.name, domain)
        }))
    }

    fn create_cq(&mut self, entries: u32, watcher: Arc<dyn Watcher>) -> Result<AnyCq> {
        let (protection, factory) = self.device();
        let mut cq = AnyCq((factory.create_cq)(protection.context(), entries)?);
        watcher.watch(device_cq(&mut cq).event_fd(), false)?;
        device_cq(&mut cq).watch().set_waker(waker(watcher));
        Ok(cq)
    }

    unsafe fn create_qp(&mut self, cq: &mut AnyCq, params: &Params) -> Result<AnyQp> {
        let (protection, factory) = self.device();
        let sizes = QueueSizes::new(params.send_depth, params.receives, params.max_inline);
        let mut qp = AnyQp((factory.create_qp)(protection, cq, sizes)?);
        self.connection.prepare(device_qp(&mut qp))?;
        let watch = device_qp(&mut qp).watch();
        watch.set_waker(self.watcher.clone().map_or(Waker::noop().clone(), waker));
        self.observers = Some([watch.observer(), device_cq(cq).watch().observer()]);
        Ok(qp)
    }

    fn poll_established(&mut self, qp: &mut AnyQp) -> Result<bool> {
        Ok(self.connection.poll_established(device_qp(qp))?)
    }

    fn is_over(&mut self) -> bool {
        self.disconnected = self.connection.poll_disconnected().unwrap_or(true);
        if self.disconnected {
            self.unwatch();
        }
        self.disconnected || self.async_failure().is_some()
    }

    fn explain(&mut self, symptom: LinkError, transferring: bool) -> Error {
        let vague = matches!(symptom, LinkError::Disconnected | LinkError::Device(Status::Flushed));
        let on_siw = self.device().0.context().device().kind == DriverKind::Siw;
        let evidence = Evidence { disconnected: self.disconnected, transferring, on_siw };
        self.async_failure().filter(|_| vague).unwrap_or_else(|| evidence.diagnose(symptom)).into()
    }

    fn disconnect(&mut self) {
        self.unwatch();
        self.connection.disconnect();
    }

    fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some((self.connection.local_addr(), self.connection.peer_addr()))
    }
}

fn device_qp(qp: &mut AnyQp) -> &mut dyn DeviceQp {
    match &mut qp.0 {
        #[cfg(mlx5)]
        Qp::Mlx5(qp) => qp,
        Qp::Rdma(qp) => &mut **qp,
        Qp::Other(_) => unreachable!("an endpoint is given the queues that it made"),
    }
}

fn device_cq(cq: &mut AnyCq) -> &mut dyn DeviceCq {
    match &mut cq.0 {
        #[cfg(mlx5)]
        Cq::Mlx5(cq) => cq,
        Cq::Rdma(cq) => &mut **cq,
        Cq::Other(_) => unreachable!("an endpoint is given the queues that it made"),
    }
}
