//! TCP, by smoltcp. Nothing here knows of immring.

use defmt::unwrap;
use embedded_io::{ErrorKind, ErrorType, Read, ReadReady, Write, WriteReady};
use immring_virt::micros;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet, SocketStorage};
use smoltcp::socket::{AnySocket, tcp};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{IpCidr, Ipv4Address};

use crate::ethernet::Ethernet;

/// The first address of QEMU's user network.
const ADDRESS: Ipv4Address = Ipv4Address::new(10, 0, 2, 15);
pub const PORT: u16 = 7471;
/// One is served while the other waits. A third is refused.
pub const CLIENTS: usize = 2;
const WINDOW: usize = 8 << 10;
/// How long a closed socket's last bytes get to arrive.
const LINGER_MICROS: u64 = 1_000_000;

/// Each socket's, for receiving and for sending.
pub struct Buffers([[[u8; WINDOW]; 2]; CLIENTS]);

impl Buffers {
    pub const EMPTY: Self = Self([[[0; _]; _]; _]);
}

pub struct Network<'n> {
    ethernet: Ethernet,
    interface: Interface,
    sockets: SocketSet<'n>,
}

/// An accepted connection. It has the network to itself, and keeps it going while it waits.
pub struct Socket<'a, 'n> {
    network: &'a mut Network<'n>,
    handle: SocketHandle,
}

fn now() -> Instant {
    Instant::from_micros(micros() as i64)
}

impl<'n> Network<'n> {
    pub fn new(
        mut ethernet: Ethernet,
        storage: &'n mut [SocketStorage<'n>; CLIENTS],
        buffers: &'n mut Buffers,
    ) -> Self {
        // A product also sets `random_seed`, from which sequence numbers come.
        let mut interface =
            Interface::new(Config::new(ethernet.address().into()), &mut ethernet, now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS.into(), 24)]));
        let mut sockets = SocketSet::new(&mut storage[..]);
        for buffers in &mut buffers.0 {
            let [rx, tx] = buffers.each_mut().map(|bytes| tcp::SocketBuffer::new(&mut bytes[..]));
            let mut socket = tcp::Socket::new(rx, tx);
            socket.set_nagle_enabled(false);
            socket.set_ack_delay(None);
            // For a peer that vanishes before it is served.
            socket.set_keep_alive(Some(Duration::from_secs(5)));
            socket.set_timeout(Some(Duration::from_secs(20)));
            sockets.add(socket);
        }
        Self { ethernet, interface, sockets }
    }

    pub fn accept(&mut self) -> Socket<'_, 'n> {
        loop {
            let mut connected = None;
            for (handle, socket) in self.sockets.iter_mut() {
                let socket = unwrap!(tcp::Socket::downcast_mut(socket));
                if !socket.is_open() {
                    unwrap!(socket.listen(PORT).ok());
                } else if socket.may_send() {
                    connected = Some(handle);
                }
            }
            match connected {
                Some(handle) => return Socket { network: self, handle },
                None => self.turn(u64::MAX),
            }
        }
    }

    /// Moves what frames it can. If there are none, it sleeps first, until `deadline` at the latest.
    fn turn(&mut self, deadline: u64) {
        if self.poll() == PollResult::None {
            let timer = self.interface.poll_at(now(), &self.sockets);
            self.ethernet
                .sleep_until(timer.map_or(deadline, |at| deadline.min(at.total_micros() as u64)));
            self.poll();
        }
    }

    fn poll(&mut self) -> PollResult {
        self.interface.poll(now(), &mut self.ethernet, &mut self.sockets)
    }
}

impl<'n> Socket<'_, 'n> {
    fn tcp(&mut self) -> &mut tcp::Socket<'n> {
        self.network.sockets.get_mut(self.handle)
    }

    /// Runs the network, and sleeps unless there is something to read, or room that is wanted.
    pub fn wait(&mut self, wants_room: bool, deadline: u64) {
        if self.read_ready() == Ok(true) || wants_room && self.write_ready() == Ok(true) {
            self.network.poll();
        } else {
            self.network.turn(deadline);
        }
    }

    /// Frees the socket for the next client, whether or not this one cooperates.
    pub fn close(mut self) {
        self.tcp().close();
        let deadline = micros() + LINGER_MICROS;
        while self.tcp().is_open() && micros() < deadline {
            _ = self.tcp().recv(|unread| (unread.len(), ()));
            self.network.turn(deadline);
        }
        if self.tcp().is_open() {
            self.tcp().abort();
        }
        self.network.poll();
    }
}

impl ErrorType for Socket<'_, '_> {
    type Error = ErrorKind;
}

impl ReadReady for Socket<'_, '_> {
    fn read_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(self.tcp().can_recv() || !self.tcp().may_recv())
    }
}

impl Read for Socket<'_, '_> {
    fn read(&mut self, out: &mut [u8]) -> Result<usize, ErrorKind> {
        while !out.is_empty() && !self.read_ready()? {
            self.network.turn(u64::MAX);
        }
        match self.tcp().recv_slice(out) {
            Err(tcp::RecvError::Finished) => Ok(0),
            read => read.map_err(|_| ErrorKind::ConnectionReset),
        }
    }
}

impl WriteReady for Socket<'_, '_> {
    fn write_ready(&mut self) -> Result<bool, ErrorKind> {
        Ok(self.tcp().can_send() || !self.tcp().may_send())
    }
}

impl Write for Socket<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        while !bytes.is_empty() && !self.write_ready()? {
            self.network.turn(u64::MAX);
        }
        self.tcp().send_slice(bytes).map_err(|_| ErrorKind::ConnectionReset)
    }

    fn flush(&mut self) -> Result<(), ErrorKind> {
        while self.tcp().send_queue() > 0 {
            if !self.tcp().may_send() {
                return Err(ErrorKind::ConnectionReset);
            }
            self.network.turn(u64::MAX);
        }
        Ok(())
    }
}
