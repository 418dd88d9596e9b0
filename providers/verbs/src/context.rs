//! Open devices, shared within a process.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{fmt, io, slice};

use rdma_core_sys::{self as sys, Ibverbs, ibv_context, ibv_device};

use crate::events::Watchers;
use crate::{Device, Error, Generation, Result, fork, limits, os};

/// The names of this machine's RDMA devices, sorted. There may be none.
///
/// # Errors
///
/// [`Error::Library`] without libibverbs, or [`Error::Os`] if the kernel refuses.
pub fn device_names() -> Result<Vec<String>> {
    Ok(DeviceList::get()?.names())
}

/// An open device.
pub struct Context {
    raw: OpenDevice,
    device: Device,
    next_vector: AtomicU32,
    pub(crate) watchers: Watchers,
    /// Whether the loss of its node in /dev is the only sign of its removal.
    pub(crate) watches_node: bool,
}

impl Context {
    /// Opens a device, or shares the context that this process already has for it.
    ///
    /// # Errors
    ///
    /// Those of [`device_names`], [`Error::NoDevice`] or [`Error::UnknownDevice`].
    pub fn open(name: &str) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());

        let lock = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let find = |open: &[Weak<Self>]| {
            open.iter().filter_map(Weak::upgrade).find(|context| {
                context.device.name == name
                    && context.generation().is_current()
                    && !context.watchers.device_failed()
            })
        };
        // Nobody may have read of its removal. That calls wakers, so it comes outside the lock.
        let known = find(&lock());
        if let Some(context) = known.filter(|context| context.check_present().is_ok()) {
            return Ok(context);
        }
        let mut open = lock();
        open.retain(|context| context.strong_count() > 0);
        if let Some(context) = find(&open) {
            return Ok(context);
        }
        let raw = DeviceList::get()?.open(name)?;
        // SAFETY: the context was just opened.
        let device = unsafe { Device::query(raw.context.as_ptr()) }?;
        tracing::debug!(name, kind = %device.kind, "opened a device");
        // Or every process with one queue would choose the same.
        let next_vector = std::process::id().into();
        let watchers = Watchers::default();
        let mut context = Self { raw, device, next_vector, watchers, watches_node: false };
        context.watches_node = context.may_hold_up_removal() && context.has_node();
        let context = Arc::new(context);
        os::set_nonblocking(context.async_fd())?;
        open.push(Arc::downgrade(&context));
        Ok(context)
    }

    /// What the device is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The process that opened it, and so made everything that belongs to it.
    #[inline]
    pub fn generation(&self) -> Generation {
        self.raw.generation
    }

    /// libibverbs' functions.
    pub fn verbs(&self) -> &'static Ibverbs {
        self.raw.verbs
    }

    /// libibverbs' object, valid for as long as `self`.
    pub fn as_ptr(&self) -> *mut ibv_context {
        self.raw.context.as_ptr()
    }

    /// The interrupt for a new completion queue. They take turns, since each goes to its own CPU.
    pub(crate) fn next_vector(&self) -> u32 {
        // SAFETY: the context is open, and the count never changes.
        let vectors = unsafe { (*self.as_ptr()).num_comp_vectors };
        self.next_vector.fetch_add(1, Relaxed) % vectors.max(1) as u32
    }

    /// The descriptor that takes the kernel's commands and maps its queues.
    pub(crate) fn command_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context holds the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).cmd_fd) }
    }

    /// Readable when [`dispatch_events`](Self::dispatch_events) has work.
    pub fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context holds the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device.name).finish()
    }
}

struct OpenDevice {
    context: NonNull<ibv_context>,
    verbs: &'static Ibverbs,
    generation: Generation,
}

// SAFETY: libibverbs lets any threads use a context at once.
unsafe impl Send for OpenDevice {}
// SAFETY: as above.
unsafe impl Sync for OpenDevice {}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: every object of the context held it, so none is still in use.
            let code = unsafe { (self.verbs.ibv_close_device)(self.context.as_ptr()) };
            os::warn_if_leaked("device context", code);
        }
    }
}

struct DeviceList {
    list: Option<NonNull<*mut ibv_device>>,
    len: usize,
    verbs: &'static Ibverbs,
}

impl DeviceList {
    fn get() -> Result<Self> {
        limits::require_spare_descriptors()?;
        let (verbs, mut len) = (sys::ibverbs()?, 0);
        // SAFETY: `len` is writable.
        let list = NonNull::new(unsafe { (verbs.ibv_get_device_list)(&mut len) });
        let error = io::Error::last_os_error();
        // ENOSYS means a kernel without RDMA, which is one way of having no device.
        if list.is_none() && error.raw_os_error() != Some(libc::ENOSYS) {
            return Err(Error::os("list the RDMA devices", error));
        }
        Ok(Self { list, len: len.try_into().unwrap_or(0), verbs })
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list has `len` entries until it is freed.
        let devices = self.list.map(|at| unsafe { slice::from_raw_parts(at.as_ptr(), self.len) });
        devices.unwrap_or_default().iter().map(|&device| {
            // SAFETY: the list keeps each device, whose name is a C string.
            (unsafe { os::string((self.verbs.ibv_get_device_name)(device)) }, device)
        })
    }

    fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.iter().map(|(name, _)| name).collect();
        names.sort();
        names
    }

    fn open(&self, name: &str) -> Result<OpenDevice> {
        let Some((_, device)) = self.iter().find(|(candidate, _)| candidate == name) else {
            return Err(match self.len {
                0 => Error::NoDevice,
                _ => Error::UnknownDevice { name: name.into(), available: self.names() },
            });
        };
        fork::protect_queues(self.verbs);
        // SAFETY: the list keeps the device, and the context then takes its own reference.
        let (node, context) = unsafe {
            (os::string((*device).dev_name.as_ptr()), (self.verbs.ibv_open_device)(device))
        };
        let context = NonNull::new(context)
            .ok_or_else(|| limits::unopened("open the device's node in /dev/infiniband", &node))?;
        Ok(OpenDevice { context, verbs: self.verbs, generation: Generation::current() })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let Some(list) = self.list {
            // SAFETY: the list is ours, and is freed once.
            unsafe { (self.verbs.ibv_free_device_list)(list.as_ptr()) };
        }
    }
}
