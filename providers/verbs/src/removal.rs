//! A device that goes while it is in use.
//!
//! Linux takes most NICs away at once. It refuses every command with `EIO`, destroys the
//! process's objects, and then posts a last event. rxe, siw and some NICs cannot be taken away:
//! their node in /dev goes, nobody is told, and the removal waits until each process has let go.

use std::ffi::c_int;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rdma_core_sys as sys;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::{Context, DriverKind, Error, connect, os};

/// How long the kernel may take from its first refusal to its last event.
const TEARDOWN: Duration = Duration::from_secs(10);

impl Context {
    /// Fails once the device has failed or been removed. Should it come back, it is another, which
    /// [`open`](Self::open) finds. This reads the waiting events, and so may call wakers.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceGone`].
    pub fn check_present(&self) -> Result<(), Error> {
        _ = self.read_events(|_, _| {});
        if self.watchers.device_failed() { Err(self.gone()) } else { Ok(()) }
    }

    /// A socket on which a datagram arrives when any device of the machine comes or goes, if this
    /// one would give no other notice. Read it empty, then [check](Self::check_present).
    pub fn removal_alarm(&self) -> Option<OwnedFd> {
        const FROM_KERNEL: u32 = 1;
        let flags = self.may_hold_up_removal().then_some(SocketFlags::CLOEXEC)?;
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            flags,
            Some(KOBJECT_UEVENT),
        );
        socket.ok().filter(|it| net::bind(it, &SocketAddrNetlink::new(0, FROM_KERNEL)).is_ok())
    }

    pub(crate) fn gone(&self) -> Error {
        Error::DeviceGone { device: self.device().name.clone() }
    }

    pub(crate) fn may_hold_up_removal(&self) -> bool {
        self.device().kind != DriverKind::Mlx5
    }

    /// Whether the node that was opened is still in /dev.
    pub(crate) fn has_node(&self) -> bool {
        !rustix::fs::fstat(self.command_fd()).is_ok_and(|node| node.st_nlink == 0)
    }

    /// Fails every queue, whoever has brought the news.
    pub(crate) fn note_removal(&self) {
        if self.watchers.fail_device() && self.may_hold_up_removal() {
            connect::close_removed_devices();
        }
    }

    /// Whether a command failed because the device has gone, and touches no memory any more.
    pub(crate) fn has_stopped_for_good(&self, errno: Option<i32>) -> bool {
        errno == Some(libc::EIO) && {
            let deadline = Instant::now() + TEARDOWN;
            while self.read_events(|_, _| {}).is_ok()
                && !self.watchers.had_last_event()
                && Instant::now() < deadline
            {
                thread::sleep(Duration::from_millis(1));
            }
            self.watchers.had_last_event()
        }
    }

    /// Runs a function of libibverbs' that destroys an object, and gives its `errno` or zero. What a
    /// removal has destroyed counts as destroyed.
    pub(crate) fn destroy(&self, destroy: impl Fn() -> c_int) -> c_int {
        static TURN: Mutex<()> = Mutex::new(());
        let Err(error) = os::status(destroy()) else { return 0 };
        if !self.has_stopped_for_good(error.raw_os_error()) {
            return error.raw_os_error().unwrap_or(libc::EIO);
        }
        // The library has kept its part. Left on, this switch would hide the first refusals of the
        // next device to go.
        if let Some(switch) = sys::allow_disassociated_destroy() {
            let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
            let before = switch.swap(true, SeqCst);
            destroy();
            switch.store(before, SeqCst);
        }
        0
    }
}
