//! The rxe and siw providers against the real drivers, with stock libibverbs at the other end.

mod end;
mod exchange;
mod library_path;
mod lifecycle;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A device of the guest.
#[derive(Clone, Copy)]
struct Device {
    name: &'static str,
    addr: IpAddr,
}

const RXE: Device = Device { name: "rxe0", addr: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)) };
const SIW: Device = Device { name: "siw0", addr: IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)) };

/// These tests count the process's resources and alter its shared contexts, so they take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}
