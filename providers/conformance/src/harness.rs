//! What a provider supplies to be tested.

use std::time::Duration;

use immring_core::provider::{Access, Capabilities, CompletionQueue, QueuePair, Shapes};

/// The least that a queue pair must be granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Unfinished requests.
    pub send_depth: u32,
    /// Posted receives.
    pub recv_depth: u32,
    /// Inline bytes. A device that has fewer may grant fewer.
    pub max_inline: u32,
}

/// What the provider is known to offer, so that the suite never skips a case by accident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    /// Exactly what a connected queue pair reports.
    pub capabilities: Capabilities,
    /// Whether [`Harness::connect_beside`] is implemented.
    pub shares_completion_queues: bool,
}

/// How a device addresses a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keys {
    /// The first byte.
    pub addr: u64,
    /// The local key.
    pub local: u32,
    /// The remote key.
    pub remote: u32,
}

/// Makes connections on one provider. Its methods panic on failure.
pub trait Harness {
    /// One end of a connection.
    type End: End;

    /// What the suite should find.
    fn expected(&self) -> Expected;

    /// The least [`QueuePair::shapes`] to be found, if the provider serves the driver level. Its
    /// [reports](CompletionQueue::poll_report) must then have every fact but the vendor's syndrome.
    fn driver_level(&self) -> Option<Shapes> {
        None
    }

    /// Whether the device works only inside the suite's calls, so that waiting is counted in
    /// calls to [`End::progress`] rather than by the clock.
    fn is_stepped(&self) -> bool {
        false
    }

    /// Connects two fresh ends, the connecting one first, with RNR retries off, READs allowed
    /// both ways and nothing posted. Each has its own completion queue, with room for all the
    /// requests and receives that were granted.
    fn connect(&mut self, shape: Shape) -> [Self::End; 2];

    /// Like `connect`, but the first end reports to the completion queue of `host`, which came
    /// first from `connect`. The suite never calls `completions` or `wait` on that new end, and
    /// drops it before `host`.
    fn connect_beside(&mut self, host: &mut Self::End, shape: Shape) -> Option<[Self::End; 2]> {
        let _ = (host, shape);
        None
    }
}

/// A queue pair and all that belongs to it. Dropping it ends the device's access to its memory.
pub trait End {
    /// The queue pair.
    fn queue(&mut self) -> &mut dyn QueuePair;

    /// Its completion queue.
    fn completions(&mut self) -> &mut dyn CompletionQueue;

    /// Registers whole pages with the queue pair's protection domain.
    ///
    /// # Safety
    ///
    /// They stay mapped until this end has been dropped.
    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys;

    /// Ends a registration.
    fn deregister(&mut self, keys: Keys);

    /// Lets the device work a little. The suite calls it on both ends whenever it waits.
    fn progress(&mut self) {
        std::thread::yield_now();
    }

    /// Takes one wake-up of the completion queue, or returns `false` after `timeout`, which may
    /// be zero. It neither arms nor polls.
    fn wait(&mut self, timeout: Duration) -> bool;
}
