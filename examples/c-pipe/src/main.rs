//! Connects, hands the channel to `pipe.c`, and keeps its objects alive until that returns.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::ptr;

use anyhow::Result;
use clap::Parser;
use immring::{Bootstrap, Channel, Config, Handover, Listener};
use libloading::Library;

/// Talks to `immring pipe` from C.
#[derive(Parser)]
struct Args {
    /// The peer's address, or with --listen this end's
    address: String,
    /// Accept one connection
    #[arg(long)]
    listen: bool,
    /// The RDMA device
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How to connect
    #[arg(long, value_parser = ["cm", "tcp"], default_value = "cm")]
    bootstrap: String,
    /// A shared object with a `pipe_main`
    #[arg(long, value_name = "PATH", default_value = env!("IMMRING_C_EXAMPLE"))]
    library: PathBuf,
}

type PipeMain = unsafe extern "C" fn(
    description: *const u8,
    len: usize,
    host: *const c_void,
    doorbell: unsafe extern "C" fn(&Handover, *mut u64, u64) -> c_int,
    is_disconnected: extern "C" fn(&Handover) -> bool,
    arm: extern "C" fn(&Handover) -> c_int,
    events: c_int,
    take_events: extern "C" fn(&Handover) -> c_int,
) -> c_int;

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    // SAFETY: the user vouches for the library, as for any program.
    let library = unsafe { Library::new(&args.library) }?;
    // SAFETY: this is the signature in pipe.c.
    let pipe_main = unsafe { library.get::<PipeMain>(b"pipe_main") }?;

    let handover = connect(args)?.hand_over().map_err(immring::Error::from)?;
    let (description, host) = (handover.description(), ptr::from_ref(&handover).cast());
    // SAFETY: it attaches once, and has finished with the connection when it returns.
    let status = unsafe {
        let (start, len, events) = (description.as_ptr(), description.len(), handover.as_raw_fd());
        pipe_main(start, len, host, doorbell, is_disconnected, arm, events, take_events)
    };
    Ok(if status == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn connect(args: Args) -> immring::Result<Channel> {
    let bootstrap = if args.bootstrap == "tcp" { Bootstrap::Tcp } else { Bootstrap::Cm };
    let mut config = Config::new().bootstrap(bootstrap);
    if let Some(device) = args.device {
        config = config.device(device);
    }
    if !args.listen {
        return Channel::connect(args.address, &config);
    }
    let listener = Listener::bind(args.address, &config)?;
    eprintln!("listening on {}", listener.local_addr());
    listener.accept()
}

/// # Safety
///
/// As for [`Handover::ring_doorbell`].
unsafe extern "C" fn doorbell(handover: &Handover, register: *mut u64, word: u64) -> c_int {
    // SAFETY: passed on to the caller.
    errno(unsafe { handover.ring_doorbell(register, word) })
}

extern "C" fn arm(handover: &Handover) -> c_int {
    errno(handover.arm())
}

extern "C" fn take_events(handover: &Handover) -> c_int {
    handover.take_events().map_or(-1, |count| count as c_int)
}

fn errno(result: io::Result<()>) -> c_int {
    result.map_or_else(|error| error.raw_os_error().unwrap_or(-1), |()| 0)
}

extern "C" fn is_disconnected(handover: &Handover) -> bool {
    handover.is_disconnected()
}
