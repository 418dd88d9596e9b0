//! What stands in for an RDMA NIC: one iWARP connection on a socket, and the memory that it reaches.

use core::cell::{Cell, RefCell};
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use defmt::unwrap;
use immring_core::provider::Access;
use immring_core::{Memory, Params, Region, Role, Setup, SetupError};
use immring_iwarp::{
    Connection, Device, EmbeddedIo, Failure, Io, IwarpCompletionQueue, IwarpQueuePair, KeySlot,
    KeyTable, Options, Slot,
};

use crate::network::Socket;

pub const PARAMS: Params = {
    let mut params = Params::new(16 << 10).with_send_depth(DEPTH as u32);
    params.receives = DEPTH as u32;
    // On iWARP, a probe reads a byte of the ring.
    params.readable_ring = true;
    params
};
const DEPTH: usize = 16;

/// A link's memory, in words because it has to be aligned.
pub struct Rings {
    exposed: [u64; PARAMS.exposed_bytes().div_ceil(8)],
    private: [u64; PARAMS.private_bytes().div_ceil(8)],
}

impl Rings {
    pub const EMPTY: Self = Self { exposed: [0; _], private: [0; _] };
}

pub struct Nic<'a, 'n> {
    connection: RefCell<Connection<[Slot; DEPTH]>>,
    keys: RefCell<KeyTable<[KeySlot; 2]>>,
    socket: RefCell<EmbeddedIo<Socket<'a, 'n>>>,
    /// Until its one link takes them.
    rings: Cell<Option<&'a mut Rings>>,
}

impl<'a, 'n> Nic<'a, 'n> {
    pub fn new(socket: Socket<'a, 'n>, rings: &'a mut Rings) -> Self {
        Self {
            connection: Connection::new(Role::Acceptor, [Slot::EMPTY; _], Options::default())
                .into(),
            keys: KeyTable::new([KeySlot::EMPTY; _]).into(),
            socket: EmbeddedIo::new(socket).into(),
            rings: Some(rings).into(),
        }
    }

    /// Begins the connection's link, which clears whatever an earlier client left in the rings.
    pub fn setup(
        &self,
    ) -> Result<Setup<IwarpQueuePair<&Self>, IwarpCompletionQueue<&Self>>, SetupError> {
        let Rings { exposed, private } = unwrap!(self.rings.take());
        let register = |words: &mut [u64], access| {
            let (len, start) = (size_of_val(words), NonNull::from(words).cast::<u8>());
            // SAFETY: the rings are lent to this value, and their reference is not used again.
            let key = unsafe { self.keys.borrow_mut().register(start.as_ptr(), len, access) };
            Region { start, len, addr: start.addr().get() as u64, key: unwrap!(key) }
        };
        let remote = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let memory = Memory {
            exposed: register(exposed, Access::LOCAL_WRITE | remote),
            private: register(private, Access::LOCAL_WRITE),
        };
        let (queue_pair, completions) = immring_iwarp::open(self);
        // SAFETY: the queues are new. They work only within calls, which end with this value's loan.
        unsafe { Setup::new(queue_pair, completions, memory, &PARAMS, Role::Acceptor) }
    }

    /// Runs the network, and sleeps unless the connection can go on or `deadline` has passed.
    pub fn wait(&self, deadline: u64) {
        let has_output = self.with(|connection| connection.has_output());
        self.socket.borrow_mut().get_mut().wait(has_output, deadline);
    }

    pub fn failure(&self) -> Option<Failure> {
        self.with(|connection| connection.failure())
    }

    pub fn into_socket(self) -> Socket<'a, 'n> {
        self.socket.into_inner().into_inner()
    }
}

// SAFETY: it always lends the same connection, and calls nothing else.
unsafe impl Device for Nic<'_, '_> {
    type Slots = [Slot; DEPTH];

    fn with<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>) -> R) -> R {
        call(&mut self.connection.borrow_mut())
    }

    fn with_io<R>(&self, call: impl FnOnce(&mut Connection<Self::Slots>, Io<'_>) -> R) -> R {
        let (mut socket, keys) = (self.socket.borrow_mut(), self.keys.borrow());
        let mut scratch = MaybeUninit::<[u8; 1024]>::uninit();
        self.with(|connection| call(connection, Io::new(&mut *socket, &*keys, &mut scratch)))
    }
}
