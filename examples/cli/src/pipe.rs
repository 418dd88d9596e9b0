//! `immring pipe`: netcat over a channel.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::sync::mpsc;
use std::{mem, thread};

use anyhow::{Context, Result};
use immring::{Channel, Receiver, Sender};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::connection::Flags;
use crate::stats::Identity;

/// Send stdin to a peer and the peer's bytes to stdout, like netcat
///
/// The end of input ends that direction only. The exit status is 0 only when both directions
/// have ended cleanly and the peer has written everything out.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  immring pipe --listen 192.0.2.1:7471 < /dev/null > copy\n  immring pipe 192.0.2.1:7471 < original"
)]
pub(crate) struct Args {
    /// host:port or [v6]:port
    #[arg(value_name = "ADDR", required_unless_present = "loopback")]
    address: Option<String>,
    /// Accept one connection on ADDR, in place of connecting to it
    #[arg(long)]
    listen: bool,
    /// Copy stdin to stdout through two simulated endpoints
    #[arg(long, conflicts_with_all = ["address", "listen", "device", "ib_port", "gid_index", "mtu", "traffic_class", "service_level", "pkey"])]
    loopback: bool,
    #[command(flatten)]
    flags: Flags,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let Some(address) = &args.address else { return loop_back(&args.flags) };
    let channel = args.flags.open(address, args.listen)?;
    let identity = Identity::of(&channel);
    let (sender, receiver) = channel.split();
    let result = relay(sender, &receiver, || Ok(receiver.close()?));
    if args.flags.stats {
        identity.print_with(&[receiver.stats()]);
    }
    result
}

fn loop_back(flags: &Flags) -> Result<()> {
    let (near, far) = Channel::pair(&flags.config())?;
    let identity = Identity::of(&near);
    let ((sender, near), (far_sender, far)) = (near.split(), far.split());
    far_sender.shutdown()?;
    // Each end's close needs the other's to be running.
    let close_both = || {
        thread::scope(|scope| {
            let near = scope.spawn(|| near.close());
            far.close()?;
            Ok(near.join().expect("closing does not panic")?)
        })
    };
    let result = relay(sender, &far, close_both);
    if flags.stats {
        identity.print_with(&[near.stats(), far.stats()]);
    }
    result
}

/// Runs both directions, and then `close`.
fn relay(sender: Sender, receiver: &Receiver, close: impl FnOnce() -> Result<()>) -> Result<()> {
    let progress = progress_bar();
    let (report, input_failure) = mpsc::channel();
    // Never joined: after a failure it may stay blocked on stdin for ever.
    let input = thread::Builder::new().spawn({
        let progress = progress.clone();
        move || {
            // The other direction reports the channel's own errors, behind what was delivered.
            if let Err(error) = send_stdin(&sender, &progress)
                && !error.is::<immring::Error>()
            {
                _ = report.send(error);
            }
        }
    });
    input.context("cannot start a thread: raise `ulimit -u`, or the container's limit on pids")?;
    let result = write_stdout(receiver, &progress).and_then(|()| close());
    progress.finish_and_clear();
    result.map_err(|error| input_failure.try_recv().unwrap_or(error))
}

/// The kernel reads straight into the ring's mirror.
fn send_stdin(sender: &Sender, progress: &ProgressBar) -> Result<()> {
    let chunk = sender.max_message();
    anyhow::ensure!(chunk > 0, "the largest message is 0 bytes, so nothing can be sent");
    loop {
        let mut slot = sender.reserve(chunk)?;
        let len = read_stdin(&mut slot).context("cannot read stdin")?;
        if len == 0 {
            drop(slot);
            return Ok(sender.shutdown()?);
        }
        slot.truncate(len);
        slot.commit();
        sender.flush()?;
        progress.inc(len as u64);
    }
}

fn read_stdin(buffer: &mut [u8]) -> io::Result<usize> {
    let stdin = rustix::stdio::stdin();
    loop {
        match rustix::io::read(stdin, &mut *buffer) {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None),
            result => return Ok(result?),
        }
    }
}

/// The kernel writes straight from the ring.
fn write_stdout(receiver: &Receiver, progress: &ProgressBar) -> Result<()> {
    let shares_terminal = io::stdout().is_terminal();
    while let Some(message) = receiver.recv()? {
        let write = || message.write_to(rustix::stdio::stdout());
        if let Err(error) = if shares_terminal { progress.suspend(write) } else { write() } {
            // Releasing it would tell the peer that it has been written out.
            mem::forget(message);
            return Err(error).context("cannot write stdout");
        }
        progress.inc(message.len() as u64);
    }
    // Whoever reads stdout may need its end in order to end stdin.
    let null = File::options().write(true).open("/dev/null").context("cannot open /dev/null")?;
    rustix::stdio::dup2_stdout(null).context("cannot close stdout")
}

/// It draws only on a terminal.
fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{spinner} {binary_bytes} sent and received, {binary_bytes_per_sec}",
    );
    ProgressBar::no_length().with_style(style.expect("the template is valid"))
}
