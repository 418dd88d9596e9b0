//! An echo service on bare-metal RISC-V with no RDMA NIC, operating system or heap. Its clients are
//! ordinary ones, such as `immring pipe --transport tcp`. Run it with `cargo xtask cross tcp-firmware`.
//!
//! ```text
//! echo.rs      a link as a stream of bytes, and giving up on a dead peer
//! nic.rs       iWARP, as a device on a socket
//! network.rs   smoltcp's sockets, behind the traits of embedded-io
//! ethernet.rs  the virtio network device, and its interrupt
//! ```

#![no_std]
#![no_main]

mod echo;
mod ethernet;
mod network;
mod nic;

use defmt::{info, warn};
use smoltcp::iface::SocketStorage;

use self::ethernet::{Ethernet, Frames};
use self::network::{Buffers, CLIENTS, Network, PORT};
use self::nic::{Nic, Rings};

static mut STORAGE: (Frames, Buffers, Rings) = (Frames::EMPTY, Buffers::EMPTY, Rings::EMPTY);

immring_virt::entry!(main);

fn main() {
    let storage = &raw mut STORAGE;
    // SAFETY: this runs once, and nothing else names the storage.
    let (frames, buffers, rings) = unsafe { &mut *storage };
    let mut sockets = [SocketStorage::EMPTY; CLIENTS];
    let mut network = Network::new(Ethernet::find(frames), &mut sockets, buffers);
    info!("listening on port {}", PORT);
    loop {
        let nic = Nic::new(network.accept(), rings);
        match (echo::serve(&nic), nic.failure()) {
            (Ok(bytes), _) => info!("closed after {} bytes", bytes),
            // The link knows only that its device has failed.
            (Err(_), Some(failure)) => warn!("dropped a client: {}", failure),
            (Err(error), None) => warn!("dropped a client: {}", error),
        }
        nic.into_socket().close();
    }
}
