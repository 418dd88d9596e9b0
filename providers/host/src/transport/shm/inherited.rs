//! Taking a channel away from a forked child.
//!
//! Linux cannot wipe shared memory in a fork, or close a descriptor there. A child would see and
//! spoil its parent's messages, and keep its sockets open after its death. So a fork handler puts
//! zeroed pages and an inert descriptor in their places, which the child may use and drop as it
//! likes.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, Result, dup3};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use slab::Slab;

use crate::lock;
use crate::transport::Generation;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

enum Entry {
    Pages { start: usize, len: usize },
    Descriptor(RawFd),
}

/// Each entry comes and goes together with what it names, under the lock, which a fork holds too.
static ENTRIES: Mutex<Slab<Entry>> = Mutex::new(Slab::new());

fn entries() -> MutexGuard<'static, Slab<Entry>> {
    type Guard = ManuallyDrop<MutexGuard<'static, Slab<Entry>>>;
    thread_local!(static HELD: Cell<Option<Guard>> = const { Cell::new(None) });

    extern "C" fn before() {
        HELD.set(Some(ManuallyDrop::new(lock(&ENTRIES))));
    }
    extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        if let Some(entries) = HELD.take().map(ManuallyDrop::into_inner) {
            disinherit(&entries);
        }
    }

    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        // SAFETY: the handlers take only this lock, and make only system calls.
        let code = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        assert_eq!(code, 0, "out of memory for a fork handler");
    });
    lock(&ENTRIES)
}

/// If a call fails, the child keeps what it has. It is refused every call on the channel anyway.
fn disinherit(entries: &Slab<Entry>) {
    let inert = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
    for (_, entry) in entries {
        match (entry, &inert) {
            (&Entry::Pages { start, len }, _) => {
                let start = ptr::with_exposed_provenance_mut(start);
                let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
                // SAFETY: these pages are a `Pages`, whose content may change at any time.
                _ = unsafe { mmap_anonymous(start, len, READ_WRITE, flags) };
            }
            (&Entry::Descriptor(fd), Ok(inert)) => {
                // SAFETY: a `Descriptor` has it open, and it stays so.
                let mut fd = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
                _ = dup3(inert, &mut fd, DupFlags::CLOEXEC);
            }
            (Entry::Descriptor(_), Err(_)) => {}
        }
    }
}

/// A descriptor that is inert in a forked child.
#[derive(Debug)]
pub(super) struct Descriptor {
    fd: ManuallyDrop<OwnedFd>,
    pub(super) generation: Generation,
    entry: usize,
}

impl Descriptor {
    /// No fork happens during `open`, which must not block.
    pub(super) fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        let (generation, mut entries) = (Generation::current(), entries());
        let fd = ManuallyDrop::new(open()?);
        Ok(Self { entry: entries.insert(Entry::Descriptor(fd.as_raw_fd())), fd, generation })
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut entries = entries();
        entries.remove(self.entry);
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.fd) };
    }
}

/// A shared mapping, in which a forked child finds only zeros of its own.
#[derive(Debug)]
pub(super) struct Pages {
    pub(super) start: NonNull<u8>,
    len: usize,
    entry: usize,
}

// SAFETY: it gives out only a raw pointer, and any thread may unmap it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub(super) fn map(file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let mut entries = entries();
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        let entry = entries.insert(Entry::Pages { start: start.expose_provenance(), len });
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never picks zero"), len, entry })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        let mut entries = entries();
        entries.remove(self.entry);
        // SAFETY: the mapping is this value's.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
