//! What the examples share. Most run both ends in one process, so that they need no second
//! terminal: `cargo run -p immring-examples --bin NAME -- [ADDR]`.

use std::thread;

use immring::{Channel, Config, Listener};

/// Any error ends an example.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The first argument: an address of an RDMA device to listen on, such as `192.0.2.1:0`.
pub fn address() -> Option<String> {
    std::env::args().nth(1)
}

/// A client and a server, connected through `address`, or without one, on the simulated device.
pub fn connect(address: Option<&str>, config: &Config) -> Result<(Channel, Channel)> {
    let Some(address) = address else { return Ok(Channel::pair(config)?) };
    let listener = Listener::bind(address, config)?;
    let address = listener.local_addr();
    let server = thread::spawn(move || listener.accept());
    Ok((Channel::connect(address, config)?, join(server)?))
}

/// Waits for a thread, and passes on its result or its panic.
pub fn join<T>(thread: thread::JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The programs in the manual are compiled, and run where they need no device.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/guide.md")]
#[doc = include_str!("../../../docs/modes.md")]
#[doc = include_str!("../../../docs/driver.md")]
struct Manual;
