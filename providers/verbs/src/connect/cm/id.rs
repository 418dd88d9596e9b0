//! An rdma_cm identifier with an event channel of its own, until it joins a shared one.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::{fmt, io};

use rdma_core_sys::{self as sys, Rdmacm, ibv_qp_attr, rdma_cm_id, rdma_conn_param};
use socket2::SockAddr;

use super::channel::{Channel, close_removed_devices};
use super::shared::{Share, SharedEvents};
use crate::{Context, Error, Options, Result, interfaces, os, threads};

/// How long the kernel may take to find a neighbour, and then a path.
const RESOLVE_TIMEOUT_MS: i32 = 5000;

pub(super) struct Id {
    id: NonNull<rdma_cm_id>,
    channel: Arc<Channel>,
    pub(super) share: Option<Share>,
}

// SAFETY: librdmacm does not tie an identifier or a channel to a thread.
unsafe impl Send for Id {}

/// A copy of an event, which has been acknowledged.
pub(super) struct Event {
    pub(super) kind: sys::rdma_cm_event_type,
    /// A negative `errno`, or InfiniBand's reason for a rejection.
    pub(super) status: i32,
    pub(super) read_depths: [u8; 2],
    /// Its start, padded with zeroes.
    pub(super) private_data: Option<[u8; 8]>,
    /// The new identifier of a connection request.
    pub(super) request: Option<Id>,
}

/// What ends an established connection. A removal is the better explanation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ending {
    Peer,
    Removal,
}

impl Ending {
    /// Other events pass. UNREACHABLE, for one, only says that the neighbour table has changed, as
    /// it does whenever the carrier drops.
    pub(super) fn of(kind: sys::rdma_cm_event_type) -> Option<Self> {
        match kind {
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => Some(Self::Removal),
            sys::RDMA_CM_EVENT_DISCONNECTED
            | sys::RDMA_CM_EVENT_REJECTED
            | sys::RDMA_CM_EVENT_CONNECT_ERROR => Some(Self::Peer),
            _ => None,
        }
    }
}

impl Id {
    pub(super) fn new() -> Result<Self> {
        Self::on(Channel::new()?)
    }

    /// No other identifier uses `channel`.
    pub(super) fn on(channel: Arc<Channel>) -> Result<Self> {
        let (create, mut id) = (channel.cm.rdma_create_id, null_mut());
        // SAFETY: the channel is live, and `id` is writable.
        let code = unsafe { create(channel.raw.as_ptr(), &mut id, null_mut(), sys::RDMA_PS_TCP) };
        os::check("create an rdma_cm identifier", code)?;
        Ok(Self { id: os::created("create an rdma_cm identifier", id)?, channel, share: None })
    }

    /// Moves a request off its listener's channel, or rejects it.
    ///
    /// # Safety
    ///
    /// `id` is live, has no other owner, and has no unacknowledged event.
    unsafe fn adopt(cm: &Rdmacm, id: NonNull<rdma_cm_id>) -> Result<Self> {
        let adopted = Channel::new().and_then(|channel| {
            // SAFETY: both are live.
            let code = unsafe { (cm.rdma_migrate_id)(id.as_ptr(), channel.raw.as_ptr()) };
            os::check("take a connection request", code).map(|()| Self { id, channel, share: None })
        });
        // SAFETY: after a failure, nothing else owns the identifier. Destroying it rejects.
        adopted.inspect_err(|_| _ = unsafe { (cm.rdma_destroy_id)(id.as_ptr()) })
    }

    /// Moves to `shared`, and gives up its own descriptor.
    pub(super) fn join(&mut self, shared: &Arc<SharedEvents>, waker: Waker) -> Result<()> {
        // Another thread may be dispatching already.
        let share = Share::new(shared, self.id.as_ptr(), waker);
        let migrate = self.channel.cm.rdma_migrate_id;
        // SAFETY: both are live. The call waits for unacknowledged events, and there is none.
        let code = unsafe { migrate(self.id.as_ptr(), shared.channel.raw.as_ptr()) };
        os::check("share an rdma_cm event channel", code)?;
        (self.channel, self.share) = (shared.channel.clone(), Some(share));
        // The kernel moves unread events along, but wakes nobody for them.
        shared.dispatch()
    }

    pub(super) fn next_event(&mut self) -> Result<Option<Event>> {
        let (cm, Some(raw)) = (self.channel.cm, self.channel.next_event()?) else {
            return Ok(None);
        };
        // SAFETY: the event is valid until acknowledged. In this port space its parameters are a
        // connection's, or zero.
        let (event, param, private_data) = unsafe {
            let (event, param) = (raw.read(), (*raw).param.conn);
            let private_data = (param.private_data_len > 0).then(|| {
                let mut start = [0u8; 8];
                let len = start.len().min(param.private_data_len.into());
                start.as_mut_ptr().copy_from(param.private_data.cast(), len);
                start
            });
            (cm.rdma_ack_cm_event)(raw);
            (event, param, private_data)
        };
        let is_request = event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST;
        let request = NonNull::new(event.id).filter(|_| is_request);
        Ok(Some(Event {
            kind: event.event,
            status: event.status,
            read_depths: [param.initiator_depth, param.responder_resources],
            private_data,
            // SAFETY: a request comes with a new identifier, which is ours.
            request: request.map(|id| unsafe { Self::adopt(cm, id) }).transpose()?,
        }))
    }

    /// Reads the events of an established connection.
    pub(super) fn ending(&mut self) -> Result<Option<Ending>> {
        if let Some(share) = &self.share {
            return Ok(share.ending());
        }
        let mut ending = None;
        while let Some(event) = self.next_event()? {
            ending = ending.max(Ending::of(event.kind));
        }
        Ok(ending)
    }

    /// Passes on the news that its device is going, and gives the error for that.
    pub(super) fn removed(&self, device: Option<&Context>) -> Error {
        device.map_or_else(close_removed_devices, Context::note_removal);
        Error::DeviceGone { device: self.device_name().unwrap_or("the device".into()) }
    }

    /// It has to come before the route, or before listening.
    pub(super) fn set_traffic_class(&mut self, options: &Options) -> Result<()> {
        const RDMA_OPTION_ID: i32 = 0;
        const RDMA_OPTION_ID_TOS: i32 = 0;
        let Some(mut class) = options.traffic_class else { return Ok(()) };
        let (set, value) = (self.channel.cm.rdma_set_option, (&raw mut class).cast());
        // SAFETY: the identifier is live, and the option is one byte.
        let code = unsafe { set(self.id.as_ptr(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, value, 1) };
        os::check("set the traffic class", code)
    }

    pub(super) fn event_name(&self, event: &Event) -> String {
        // SAFETY: the call returns a static C string for any value.
        unsafe { os::string((self.channel.cm.rdma_event_str)(event.kind)) }
    }

    pub(super) fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        let address = SockAddr::from(address);
        // SAFETY: the identifier is live, and the call only reads the address.
        os::status(unsafe { (self.channel.cm.rdma_bind_addr)(self.id.as_ptr(), raw(&address)) })
    }

    pub(super) fn listen(&mut self, backlog: i32) -> io::Result<()> {
        // SAFETY: the identifier is live.
        os::status(unsafe { (self.channel.cm.rdma_listen)(self.id.as_ptr(), backlog) })
    }

    pub(super) fn resolve_address(
        &mut self,
        from: Option<SocketAddr>,
        to: SocketAddr,
    ) -> io::Result<()> {
        let (from, to) = (from.map(SockAddr::from), SockAddr::from(to));
        let (resolve, from) =
            (self.channel.cm.rdma_resolve_addr, from.as_ref().map_or(null_mut(), raw));
        // SAFETY: the identifier is live, and the call only reads the addresses.
        os::status(unsafe { resolve(self.id.as_ptr(), from, raw(&to), RESOLVE_TIMEOUT_MS) })
    }

    pub(super) fn resolve_route(&mut self) -> io::Result<()> {
        let resolve = self.channel.cm.rdma_resolve_route;
        // SAFETY: the identifier is live.
        os::status(unsafe { resolve(self.id.as_ptr(), RESOLVE_TIMEOUT_MS) })
    }

    /// The attributes, and their mask, that move a queue pair to `state` on this path.
    pub(super) fn attributes(&self, state: sys::ibv_qp_state) -> io::Result<(ibv_qp_attr, u32)> {
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
        let query = self.channel.cm.rdma_init_qp_attr;
        // SAFETY: the identifier is live, and both results are writable.
        let code = unsafe { query(self.id.as_ptr(), &mut attr, &mut mask) };
        os::status(code).map(|()| (attr, mask as u32))
    }

    pub(super) fn connect(&mut self, offer: Offer) -> io::Result<()> {
        // SAFETY: it is called at once.
        (unsafe { self.connector(offer) })()
    }

    /// siw waits in this call for TCP to connect, and any signal makes it hang up for good. Blocking
    /// signals here could hold them up for minutes, so another thread makes the call if it can.
    pub(super) fn connect_without_signals(&mut self, offer: Offer) -> io::Result<()> {
        // SAFETY: this waits until it has been called or dropped.
        let (connect, (done, outcome)) = (unsafe { self.connector(offer) }, mpsc::channel());
        _ = threads::spawn(c"immring-dial", move || _ = done.send(connect()));
        outcome.recv().unwrap_or_else(|_| self.connect(offer))
    }

    /// # Safety
    ///
    /// The identifier is neither used nor dropped until the result has been.
    unsafe fn connector(&self, offer: Offer) -> impl FnOnce() -> io::Result<()> + Send + use<> {
        let (connect, id) = (self.channel.cm.rdma_connect, self.id.as_ptr().expose_provenance());
        // SAFETY: the identifier is live, and the parameters point to nothing.
        move || os::status(unsafe { connect(with_exposed_provenance_mut(id), &mut offer.into()) })
    }

    pub(super) fn accept(&mut self, offer: Offer, private_data: Option<[u8; 8]>) -> io::Result<()> {
        let mut param = rdma_conn_param::from(offer);
        if let Some(data) = &private_data {
            (param.private_data, param.private_data_len) = (data.as_ptr().cast(), data.len() as u8);
        }
        // SAFETY: the identifier is live, and so is the data.
        os::status(unsafe { (self.channel.cm.rdma_accept)(self.id.as_ptr(), &mut param) })
    }

    pub(super) fn establish(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is live.
        os::status(unsafe { (self.channel.cm.rdma_establish)(self.id.as_ptr()) })
    }

    /// Sends one private byte, by which an iWARP peer tells a rejection from a closed port.
    pub(super) fn reject(&mut self) -> io::Result<()> {
        let reject = self.channel.cm.rdma_reject;
        // SAFETY: the identifier is live, and the data is one byte long.
        os::status(unsafe { reject(self.id.as_ptr(), [0u8].as_ptr().cast(), 1) })
    }

    pub(super) fn disconnect(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is live.
        os::status(unsafe { (self.channel.cm.rdma_disconnect)(self.id.as_ptr()) })
    }

    /// The device that the identifier is bound to, if any yet.
    pub(super) fn device_name(&self) -> Option<String> {
        // SAFETY: the identifier is live, and librdmacm keeps its context and device.
        unsafe {
            let context = (*self.id.as_ptr()).verbs;
            (!context.is_null()).then(|| os::string((*(*context).device).name.as_ptr()))
        }
    }

    /// Its port on that device.
    pub(super) fn port(&self) -> u8 {
        // SAFETY: the identifier is live.
        unsafe { (*self.id.as_ptr()).port_num }
    }

    pub(super) fn local_addr(&self) -> Option<SocketAddr> {
        // SAFETY: the identifier is live, and the field has room for any family.
        unsafe {
            let field = &raw const (*self.id.as_ptr()).route.addr.__bindgen_anon_1;
            interfaces::socket_address(field.cast())
        }
    }

    pub(super) fn peer_addr(&self) -> Option<SocketAddr> {
        // SAFETY: the identifier is live, and the field has room for any family.
        unsafe {
            let field = &raw const (*self.id.as_ptr()).route.addr.__bindgen_anon_2;
            interfaces::socket_address(field.cast())
        }
    }
}

fn raw(address: &SockAddr) -> *mut libc::sockaddr {
    address.as_ptr().cast_mut().cast()
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Id").field(&self.as_fd()).finish()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // Afterwards, its address could be another's.
        self.share = None;
        if self.channel.generation.is_current() {
            // SAFETY: the identifier is ours, and each of its events is acknowledged when read.
            let code = unsafe { (self.channel.cm.rdma_destroy_id)(self.id.as_ptr()) };
            os::warn_if_leaked("connection identifier", code);
        }
    }
}

/// What one end tells the other about its queue pair.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) qp_number: u32,
    pub(super) read_depth: u8,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
}

impl From<Offer> for rdma_conn_param {
    fn from(offer: Offer) -> Self {
        Self {
            qp_num: offer.qp_number,
            initiator_depth: offer.read_depth,
            responder_resources: offer.read_depth,
            retry_count: offer.retries,
            rnr_retry_count: offer.rnr_retries,
            ..Self::default()
        }
    }
}
