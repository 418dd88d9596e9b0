//! Connecting by an exchange over TCP.
//!
//! The listener speaks first, so the dialler only ever waits for its socket to become readable.

#![forbid(unsafe_code)]

pub(crate) mod frame;
mod route;
mod transitions;

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use self::frame::{Address, Frame, FrameError, Queue};
use self::route::Route;
use super::options::read_depth;
use super::{BACKLOG, Handshake, Options, candidate_devices, dial_error, fabric};
use crate::{Context, DeviceQp, Error, GidKind, LinkLayer, Result, Transport};

#[derive(Debug)]
pub(super) struct Listener {
    socket: TcpListener,
}

impl Listener {
    pub(super) fn bind(at: SocketAddr, options: &Options) -> Result<(Self, SocketAddr)> {
        // Fail now if every request would.
        let devices = Candidates::find(options)?;
        if !at.ip().is_unspecified() {
            devices.choose(at.ip(), options)?;
        }
        let listen = || {
            let socket = new_socket(at)?;
            socket.set_reuse_address(true)?;
            socket.bind(&at.into())?;
            socket.listen(BACKLOG)?;
            let socket = TcpListener::from(socket);
            let bound = socket.local_addr()?;
            Ok((Self { socket }, bound))
        };
        listen().map_err(|source| Error::os("listen", source))
    }

    pub(super) fn poll(&mut self, options: &Options) -> Result<Option<Endpoint>> {
        let accepted = loop {
            match self.socket.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                accepted => break accepted,
            }
        };
        accepted
            .and_then(|(stream, peer)| Endpoint::new(stream, peer, false, options))
            .map(Some)
            .map_err(|source| Error::os("take a connection request", source))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The devices that the options allow.
#[derive(Debug)]
struct Candidates {
    usable: Vec<Arc<Context>>,
    iwarp: Vec<Arc<Context>>,
}

impl Candidates {
    fn find(options: &Options) -> Result<Self> {
        let (iwarp, usable): (Vec<_>, Vec<_>) = candidate_devices(options)?
            .into_iter()
            .partition(|context| context.device().transport == Transport::Iwarp);
        match iwarp.first() {
            Some(context) if usable.is_empty() => Err(needs_cm(context)),
            _ => Ok(Self { usable, iwarp }),
        }
    }

    fn choose(&self, source: IpAddr, options: &Options) -> Result<(Arc<Context>, Route)> {
        let source = source.to_canonical();
        let devices = self.usable.iter().map(|it| Ok((it.device().name.as_str(), it.ports()?)));
        let chosen = route::choose(&devices.collect::<Result<Vec<_>>>()?, source, options);
        // Whoever uses an iWARP device's address means that device, and not some other one.
        if !matches!(&chosen, Ok((_, route)) if route.address.gid.to_canonical() == source) {
            for context in &self.iwarp {
                for port in context.ports()? {
                    if port.ip_addresses()?.contains(&source) {
                        return Err(needs_cm(context));
                    }
                }
            }
        }
        let (index, route) = chosen?;
        let context = self.usable[index].clone();
        join_fabric(&context, route, options).map(|route| (context, route))
    }
}

/// Adds what the fabric settings mean for a route.
fn join_fabric(context: &Context, mut route: Route, options: &Options) -> Result<Route> {
    let on_infiniband = route.address.kind == GidKind::InfiniBand;
    let link = if on_infiniband { LinkLayer::InfiniBand } else { LinkLayer::Ethernet };
    fabric::check_service_level(context.device(), link, options)?;
    if on_infiniband || options.pkey.is_some() {
        (route.pkey_index, route.address.pkey) =
            fabric::choose_partition(context, route.port, options)?;
    }
    // Only the global header has room for the class.
    route.address.needs_global_header |= options.traffic_class.is_some();
    Ok(route)
}

fn needs_cm(context: &Context) -> Error {
    Error::NeedsCm { device: context.device().name.clone() }
}

#[derive(Debug)]
pub(super) struct Endpoint {
    stream: TcpStream,
    /// Bytes that do not yet make a frame.
    input: Vec<u8>,
    dialled: bool,
    local: SocketAddr,
    peer: SocketAddr,
    options: Options,
    state: State,
}

#[derive(Debug)]
enum State {
    New,
    /// Awaits the peer's address, in a greeting or a request.
    Routed(Arc<Context>, Route),
    Introduced(Path),
    Done,
}

#[derive(Clone, Copy, Debug)]
struct Path {
    route: Route,
    /// Its number is filled in when the queue pair is prepared.
    own: Queue,
    peer_address: Address,
    /// Known at once to the listener, and from the reply to the dialler.
    peer_queue: Option<Queue>,
}

impl Endpoint {
    pub(super) fn dial(peer: SocketAddr, options: &Options) -> Result<Self> {
        let candidates = Candidates::find(options)?;
        let connect = || {
            let socket = new_socket(peer)?;
            match socket.connect(&peer.into()) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                _ => Self::new(socket.into(), peer, true, options),
            }
        };
        let mut endpoint = connect().map_err(|source| dial_error("connect", peer, source))?;
        let (context, route) = candidates.choose(endpoint.local.ip(), options)?;
        endpoint.state = State::Routed(context, route);
        Ok(endpoint)
    }

    fn new(
        stream: TcpStream,
        peer: SocketAddr,
        dialled: bool,
        options: &Options,
    ) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let (local, options) = (stream.local_addr()?, options.clone());
        Ok(Self { stream, input: Vec::new(), dialled, local, peer, options, state: State::New })
    }

    /// The few bytes of a handshake always fit in the socket's buffer.
    fn send(&mut self, frame: Frame) -> Result<()> {
        self.stream.write_all(&frame.to_bytes()).map_err(|source| self.broken(source))
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        loop {
            if let Some((frame, len)) = Frame::parse(&self.input).map_err(|e| self.stranger(e))? {
                self.input.drain(..len);
                return Ok(Some(frame));
            }
            let mut chunk = [0; 256];
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(self.broken(ErrorKind::ConnectionReset.into())),
                Ok(len) => self.input.extend(&chunk[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(self.broken(error)),
            }
        }
    }

    fn broken(&self, source: io::Error) -> Error {
        let peer = self.peer;
        match source.kind() {
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe if self.dialled => {
                Error::Rejected { peer }
            }
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::Abandoned { peer },
            _ => dial_error("exchange queue pair details", peer, source),
        }
    }

    fn stranger(&self, source: FrameError) -> Error {
        Error::Stranger { peer: self.peer, source }
    }

    fn path(&mut self) -> &mut Path {
        match &mut self.state {
            State::Introduced(path) => path,
            _ => unreachable!("a connection takes its steps in order"),
        }
    }

    fn activate(&mut self, context: &Context, qp: &mut dyn DeviceQp, peer: Queue) -> Result<()> {
        let Path { route, own, peer_address, .. } = *self.path();
        transitions::activate(
            qp,
            context.device(),
            (own, &route),
            (peer, &peer_address),
            &self.options,
        )
    }
}

impl Handshake for Endpoint {
    fn poll_device(&mut self) -> Result<Option<Arc<Context>>> {
        let (context, route) = match &self.state {
            State::Routed(context, route) => (context.clone(), *route),
            _ => {
                let candidates = Candidates::find(&self.options)?;
                let (context, route) = candidates.choose(self.local.ip(), &self.options)?;
                self.send(Frame::Greeting(route.address))?;
                self.state = State::Routed(context.clone(), route);
                (context, route)
            }
        };
        let (peer_queue, peer_address) = match self.receive()? {
            None => return Ok(None),
            Some(Frame::Greeting(address)) if self.dialled => (None, address),
            Some(Frame::Request(queue, address)) if !self.dialled => (Some(queue), address),
            Some(_) => return Err(self.stranger(FrameError::OutOfTurn)),
        };
        if let Some(reason) = route.mismatch(&peer_address) {
            return Err(Error::Incompatible { peer: self.peer, reason });
        }
        // A random start keeps out stray packets of an earlier queue pair with the same number.
        let first_psn = RandomState::new().hash_one(self.peer) as u32 & 0xff_ffff;
        let own = Queue { number: 0, first_psn, read_depth: read_depth(context.device())? };
        self.state = State::Introduced(Path { route, own, peer_address, peer_queue });
        Ok(Some(context))
    }

    fn prepare(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()> {
        let path = self.path();
        path.own.number = qp.id();
        transitions::initialise(qp, context.device(), &path.route)
    }

    fn start(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<()> {
        let path = *self.path();
        match path.peer_queue {
            None => self.send(Frame::Request(path.own, path.route.address)),
            Some(peer) => {
                self.activate(context, qp, peer).and_then(|()| self.send(Frame::Reply(path.own)))
            }
        }
    }

    fn poll_established(&mut self, context: &Context, qp: &mut dyn DeviceQp) -> Result<bool> {
        match self.receive()? {
            None => return Ok(false),
            Some(Frame::Reply(peer)) if self.dialled => {
                self.activate(context, qp, peer)?;
                self.send(Frame::Ready)?;
            }
            Some(Frame::Ready) if !self.dialled => {}
            Some(_) => return Err(self.stranger(FrameError::OutOfTurn)),
        }
        self.state = State::Done;
        Ok(true)
    }

    fn poll_disconnected(&mut self) -> Result<bool> {
        // Nothing more may be sent, so any news at all is the end.
        let quiet = self.stream.peek(&mut [0]).is_err_and(|e| e.kind() == ErrorKind::WouldBlock);
        Ok(!quiet || !self.input.is_empty())
    }

    fn close(&mut self) {
        // Closing alone would not do while a forked child holds the descriptor.
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
