//! Registrations that many channels share.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;

use immring_core::provider::Access;

use super::claims::Ledger;
use super::{Buffer, Region, SharedBuffer};
use crate::transport::{self, Generation, Memory, Place, Registration, Usage};
use crate::{Config, Error, ErrorKind, Result};

/// Where keys hold. Memory that is registered here once serves every channel, listener and hub that
/// was [given](Config::domain) the domain. By default each channel has its own.
///
/// **Sharing costs isolation.** A device checks a key against the domain, and not against the
/// channel. So the peer of one channel can use any grant of the domain, and write to another's ring,
/// if it guesses the key and the address. It still cannot reach what was never granted.
///
/// ```
/// use immring::transfer::{Rights, Transfer};
/// use immring::{Channel, Config, Domain};
///
/// let domain = Domain::software();
/// let (client, _server) = Channel::pair(&Config::new().domain(&domain))?;
/// let grant = domain.register_read_only(*b"one two six ")?.grant(.., Rights::READ)?;
///
/// let pages = domain.register(vec![0; 8])?.split(4)?;
/// client.start(Transfer::read_pages(grant.token(), &[8, 0], pages), None)?;
/// let pages = client.finish()?.unwrap().into_slices()?;
/// assert_eq!([pages[0].bytes()?, pages[1].bytes()?], [b"six ", b"one "]);
/// # Ok::<(), immring::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Domain {
    pub(crate) keys: Arc<dyn transport::Domain>,
    pub(super) generation: Generation,
}

impl Domain {
    /// A domain for the transport that `config` names. On RDMA it belongs to one device: the one
    /// that `config` names, or else the one with the address `local`, or else the only one. With
    /// [`Transport::AUTO`](crate::Transport::AUTO) and no such device, it is a
    /// [`software`](Self::software) one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoDevice`] if that settles no device.
    pub fn for_address(local: impl Into<IpAddr>, config: &Config) -> Result<Self> {
        let local = local.into();
        let keys =
            config.chosen_transport().and_then(|it| it.create_domain(local, &config.settings));
        let keys = keys.map_err(|error| error.during(format!("make a domain for {local}")))?;
        Ok(Self { keys, generation: Generation::current() })
    }

    /// A domain for tcp, shm and the simulated device, all at once.
    pub fn software() -> Self {
        Self { keys: transport::software_domain(), generation: Generation::current() }
    }

    /// Registers memory without copying it: a `Vec`, a boxed slice or a mapped file, for instance.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::LockedMemory`], or [`ErrorKind::Refused`] if it is empty. The memory is then
    /// dropped.
    pub fn register(&self, memory: impl AsMut<[u8]> + Send + 'static) -> Result<Region> {
        let owner = Pinned::new(memory);
        // SAFETY: the bytes are borrowed once, for as long as their owner stays where it is.
        unsafe { self.adopt(Place::Writable, (*owner.0).as_mut().into(), owner) }
    }

    /// The same for memory that is only read, which any number of transfers can do at once.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register).
    pub fn register_read_only(&self, memory: impl AsRef<[u8]> + Send + 'static) -> Result<Region> {
        let owner = Pinned::new(memory);
        // SAFETY: as in `register`.
        unsafe { self.adopt(Place::ReadOnly, (*owner.0).as_ref().into(), owner) }
    }

    /// Registers writable memory that cannot be handed over. `owner` is dropped once nothing uses
    /// the memory any more, and may be `()`.
    ///
    /// # Safety
    ///
    /// `memory` is initialised, and stays valid for reads and writes until then. Meanwhile nothing
    /// else touches the bytes of a slice that is borrowed or in flight, and no reference covers a
    /// grant's.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register).
    pub unsafe fn register_raw(
        &self,
        memory: NonNull<[u8]>,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: passed on to the caller.
        unsafe { self.adopt(Place::Writable, memory, owner) }
    }

    /// Registers `len` bytes from `offset` of a dma-buf, such as a GPU's memory. The CPU never
    /// touches them. No GPU has run this: it is tested on the mlx5 model, with a stand-in.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Refused`], with [`Refusal::NoDmaBuf`](super::Refusal::NoDmaBuf), unless the
    /// device, its driver and libibverbs all have dma-buf.
    pub fn register_dma_buf(&self, fd: impl AsFd, offset: u64, len: usize) -> Result<Region> {
        let fd =
            fd.as_fd().try_clone_to_owned().map_err(|cause| Error::os("keep a dma-buf", cause))?;
        // SAFETY: no byte of it is ever reached from here.
        self.region(unsafe { Memory::new(Place::DmaBuf(fd, offset), len, ()) })
    }

    /// Registers `len` zeroed bytes for transfers. No peer can reach them, except the destination of
    /// its own READ on an iWARP NIC, while that is in flight.
    ///
    /// # Errors
    ///
    /// If the memory cannot be mapped, or locked.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.generation.check()?;
        Buffer::new(&self.keys, len)
    }

    /// Sets `len` zeroed bytes aside, to be [granted](SharedBuffer::grant).
    ///
    /// # Errors
    ///
    /// If the memory cannot be mapped.
    pub fn shared_buffer(&self, len: usize) -> Result<SharedBuffer> {
        self.generation.check()?;
        SharedBuffer::new(&self.keys, len)
    }

    /// # Safety
    ///
    /// As for [`Memory::new`].
    unsafe fn adopt(
        &self,
        place: fn(NonNull<u8>) -> Place,
        bytes: NonNull<[u8]>,
        owner: impl Send + 'static,
    ) -> Result<Region> {
        // SAFETY: passed on to the caller.
        self.region(unsafe { Memory::new(place(bytes.cast()), bytes.len(), owner) })
    }

    fn region(&self, memory: Arc<Memory>) -> Result<Region> {
        self.generation.check()?;
        let access = if memory.is_read_only() { Access::empty() } else { Access::LOCAL_WRITE };
        let registration = match memory.len {
            0 => Err(Error::new(ErrorKind::Refused, "it is empty")),
            len => Registration::new(&self.keys, &memory, 0..len, access, Usage::RELAXED),
        };
        Ok(Region(Ledger::new(registration.map_err(|error| error.during("register memory"))?)))
    }
}

/// A value on the heap. Unlike a `Box`, this can move while the value is borrowed.
struct Pinned<T>(*mut T);

// SAFETY: it owns the value.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T> Pinned<T> {
    fn new(value: T) -> Self {
        Self(Box::into_raw(Box::new(value)))
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and is dropped once.
        drop(unsafe { Box::from_raw(self.0) });
    }
}
