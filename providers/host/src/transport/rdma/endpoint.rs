//! One RDMA connection.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;

use immring_core::provider::{Fault, QueuePair, Status};
use immring_core::{Error as LinkError, Notify, Params, SetupError};
use immring_verbs::{
    AsyncFailure, Bootstrap, Connection, DeviceCq, DeviceQp, DriverKind, Observer,
    ProtectionDomain, QpMaker, QueueSizes, SharedEvents,
};
use rustix::io::Errno;

use super::provider::Factory;
use super::{RdmaDomain, demands, is_iwarp};
use crate::transport::diagnosis::Evidence;
use crate::transport::queues::{Cq, Qp};
use crate::transport::{
    AnyCq, AnyQp, DeviceInfo, Endpoint, Settings, Unpolled, Watcher, foreign_domain, waker,
};
use crate::{Error, ErrorKind, Limit, Result};

#[derive(Debug)]
pub(super) struct RdmaEndpoint {
    connection: Connection,
    settings: Settings,
    watcher: Option<Arc<dyn Watcher>>,
    descriptor: Descriptor,
    device: Option<(Arc<ProtectionDomain>, Factory)>,
    /// Of the queue pair and its completion queue.
    observers: Option<[Observer; 2]>,
    disconnected: bool,
    /// Why the connection's events cannot be read.
    unreadable: Option<Error>,
}

/// Creates queue pairs on a hub's completion queue, and observes that.
type StandIn = Unpolled<(QpMaker<Qp>, Observer)>;

/// What has become of the connection's own.
#[derive(Debug)]
enum Descriptor {
    Unwatched,
    Watched,
    Paused,
    /// It is closed, and the hub's stands for it.
    Shared(Arc<SharedEvents>),
}

impl RdmaEndpoint {
    pub(super) fn boxed(connection: Connection, settings: &Settings) -> Box<dyn Endpoint> {
        Box::new(Self {
            connection,
            settings: settings.clone(),
            watcher: None,
            descriptor: Descriptor::Unwatched,
            device: None,
            observers: None,
            disconnected: false,
            unreadable: None,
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

    /// What has happened at this end that would otherwise pass for the peer's doing.
    fn local_cause(&self, symptom: LinkError) -> Option<Error> {
        const REFUSED: i32 = Errno::ACCESS.raw_os_error();
        match symptom {
            LinkError::Stopped | LinkError::Protocol(_) => None,
            LinkError::Provider(
                Fault::Doorbell(REFUSED) | Fault::Post(REFUSED) | Fault::Arm(REFUSED),
            ) => Some(Error::new(ErrorKind::Os, io::Error::other(Limit::Credentials))),
            _ => self.device().0.context().check_present().err().map(Error::from),
        }
    }

    /// A device that has gone explains any failure of set-up.
    fn blame(&self, error: impl Into<Error>) -> Error {
        self.device().0.context().check_present().map_or_else(Error::from, |()| error.into())
    }

    fn shared_events(&self) -> Result<Option<Arc<SharedEvents>>> {
        let by_cm = self.settings.rdma.bootstrap == Bootstrap::Cm;
        let Some(cell) = self.settings.shared_events.as_ref().filter(|_| by_cm) else {
            return Ok(None);
        };
        let events = cell.get().cloned().map_or_else(SharedEvents::new, Ok)?;
        Ok(Some(cell.get_or_init(|| events).clone()))
    }

    fn waker(&self) -> Waker {
        self.watcher.clone().map_or(Waker::noop().clone(), waker)
    }

    fn watch(&mut self) -> Result<()> {
        if let (Descriptor::Unwatched, Some(watcher)) = (&self.descriptor, &self.watcher) {
            watcher.watch(self.connection.as_fd(), false)?;
            self.descriptor = Descriptor::Watched;
        }
        Ok(())
    }

    fn unwatch(&mut self) {
        if let (Descriptor::Watched, Some(watcher)) = (&self.descriptor, &self.watcher) {
            watcher.unwatch(self.connection.as_fd());
            self.descriptor = Descriptor::Unwatched;
        }
    }
}

// SAFETY: a `Driver` promises the same of its queues, and the domain is the one they are made in.
unsafe impl Endpoint for RdmaEndpoint {
    fn poll_device(&mut self, watcher: &Arc<dyn Watcher>) -> Result<Option<DeviceInfo>> {
        self.watcher = Some(watcher.clone());
        self.watch()?;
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
            news: self.shared_events()?.map(|events| events as _),
            iwarp,
            reads_land_as_writes: iwarp && device.kind != DriverKind::Siw,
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
        demands::check(protection.context().device(), params)?;
        let sizes = QueueSizes::new(params.send_depth, params.receives, params.max_inline)
            .with_gather(self.settings.max_gather);
        let (qp, cq_observer) = match cq.downcast_mut::<StandIn>() {
            Some(Unpolled((make_qp, observer))) => (make_qp(protection, sizes)?, observer.clone()),
            None => ((factory.create_qp)(protection, cq, sizes)?, device_cq(cq).watch().observer()),
        };
        let mut qp = AnyQp(qp);
        self.connection.prepare(device_qp(&mut qp))?;
        let watch = device_qp(&mut qp).watch();
        watch.set_waker(self.waker());
        self.observers = Some([watch.observer(), cq_observer]);
        Ok(qp)
    }

    fn poll_established(&mut self, qp: &mut AnyQp) -> Result<bool> {
        let established =
            self.connection.poll_established(device_qp(qp)).map_err(|it| self.blame(it))?;
        if established && self.settings.notify == Notify::Poll {
            demands::warn_of_polling(self.device().0.context().device(), qp.limits().capabilities);
        }
        if established && let Some(events) = self.shared_events()? {
            self.unwatch();
            self.connection.share_events(&events, self.waker())?;
            self.descriptor = Descriptor::Shared(events);
        }
        Ok(established)
    }

    /// A NIC's firmware answers each command that creates or changes a queue or a key.
    fn pause(&mut self) -> bool {
        self.unwatch();
        self.descriptor = Descriptor::Paused;
        true
    }

    fn resume(&mut self) -> Result<()> {
        if matches!(self.descriptor, Descriptor::Paused) {
            self.descriptor = Descriptor::Unwatched;
        }
        self.watch()
    }

    fn stand_in(&mut self, cq: &mut AnyCq) -> Option<AnyCq> {
        let make_qp = (self.device().1.qp_maker)(cq)?;
        let stand_in: StandIn = Unpolled((make_qp, device_cq(cq).watch().observer()));
        Some(AnyCq::new(stand_in))
    }

    fn is_over(&mut self) -> bool {
        self.disconnected = self.connection.poll_disconnected().unwrap_or_else(|error| {
            if error.limit().is_some() {
                self.unreadable = Some(error.into());
            }
            true
        });
        if self.disconnected {
            self.unwatch();
        }
        self.disconnected || self.async_failure().is_some()
    }

    fn explain(&mut self, symptom: LinkError, transferring: bool) -> Error {
        // The hub may not have read of a disconnection yet.
        if matches!(&self.descriptor, Descriptor::Shared(events) if events.dispatch().is_ok()) {
            self.is_over();
        }
        if let Some(cause) = self.unreadable.take().or_else(|| self.local_cause(symptom)) {
            return cause;
        }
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
