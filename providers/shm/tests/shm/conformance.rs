//! The conformance suite, with its memory inside the window and outside it.

use std::cell::Cell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use immring_conformance::{Expected, Harness, Keys, Shape};
use immring_core::Region;
use immring_core::provider::{Access, Capabilities, CompletionQueue, QueuePair};
use immring_shm::Layout;

use crate::rig::{self, Parts, Port};

struct Shm {
    lane_bytes: u32,
    has_window: bool,
}

/// Its first registration is the window, so it connects once the peer has made that.
struct End {
    port: Port,
    parts: Parts,
    has_window: bool,
    is_connected: bool,
    first_registrations: [Rc<Cell<Option<Region>>>; 2],
}

impl Harness for Shm {
    type End = End;

    fn expected(&self) -> Expected {
        let capabilities =
            Capabilities::IMMEDIATE | Capabilities::ATOMICS | Capabilities::ACKNOWLEDGED;
        Expected { capabilities, shares_completion_queues: false }
    }

    fn is_stepped(&self) -> bool {
        true
    }

    fn connect(&mut self, shape: Shape) -> [End; 2] {
        let layout = Layout::new(shape.recv_depth, self.lane_bytes).unwrap();
        let mut first_registrations: [Rc<_>; 2] = Default::default();
        rig::pair(layout, shape.send_depth).map(|(port, parts)| {
            first_registrations.reverse();
            let (first_registrations, has_window) = (first_registrations.clone(), self.has_window);
            End { port, parts, has_window, is_connected: false, first_registrations }
        })
    }
}

impl End {
    fn port(&mut self) -> &mut Port {
        if let Some(window) = self.first_registrations[1].get().filter(|_| !self.is_connected) {
            self.is_connected = true;
            // SAFETY: the suite keeps both ends' memory for as long as it uses either.
            unsafe { self.port.connect(self.parts.peer, self.has_window.then_some(window)) };
        }
        &mut self.port
    }
}

impl immring_conformance::End for End {
    fn queue(&mut self) -> &mut dyn QueuePair {
        self.port()
    }

    fn completions(&mut self) -> &mut dyn CompletionQueue {
        self.port()
    }

    unsafe fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Keys {
        // SAFETY: passed on to the caller.
        let region =
            unsafe { self.parts.table.register(NonNull::new(start).unwrap(), len, access) };
        self.first_registrations[0].update(|first| first.or(Some(region)));
        Keys { addr: region.addr, local: region.key, remote: region.key }
    }

    fn deregister(&mut self, keys: Keys) {
        self.parts.table.revoke(keys.local);
    }

    fn progress(&mut self) {
        self.parts.engine.serve();
    }

    fn wait(&mut self, _: Duration) -> bool {
        self.parts.bells.port().take(Duration::ZERO)
    }
}

#[test]
fn private_memory_conforms() {
    for lane_bytes in [512, 256 << 10] {
        immring_conformance::run(&mut Shm { lane_bytes, has_window: false });
    }
}

#[test]
fn the_window_conforms() {
    immring_conformance::run(&mut Shm { lane_bytes: 4096, has_window: true });
}
