//! Corners of rdma_cm.

mod in_guest {
    use std::ffi::{CStr, c_int};
    use std::os::fd::{AsFd, AsRawFd};
    use std::sync::{Mutex, mpsc};
    use std::{mem, thread};

    use immring_quirks::{Shim, symbol};
    use immring_verbs::sys::rdma_cm_id;
    use immring_verbs::{
        Connection, Driver, Listener, Options, Plain, PlainQp, ProtectionDomain, QueueSizes,
        SharedEvents,
    };

    use crate::site::{PATIENCE, Site};

    /// Gets or sets an identifier's vendor, options and mask.
    fn ece(function: &CStr, id: usize, mut ece: [u32; 3]) -> (c_int, [u32; 3]) {
        // SAFETY: both functions have this type, and the identifier is live.
        unsafe {
            let call: unsafe extern "C" fn(usize, &mut [u32; 3]) -> c_int =
                mem::transmute(symbol(function));
            (call(id, &mut ece), ece)
        }
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn a_peer_that_offers_vendor_options_is_granted_none() {
        const VENDOR: u32 = 0x15b3;
        let (shim, site, (seen, calls)) = (Shim::take(), Site::rxe(), mpsc::channel());
        shim.before(move |call| {
            let (function, offer) = match call.name {
                "rdma_connect" => (c"rdma_set_local_ece", [VENDOR, 0x1000_0003, 0]),
                "rdma_establish" => (c"rdma_get_remote_ece", [!0; 3]),
                _ => return,
            };
            seen.send(ece(function, call.arguments[0], offer)).unwrap();
        });
        let (client, server) = site.pair(&site.config);
        let [(0, _), (0, [_, granted, _])] = calls.try_iter().collect::<Vec<_>>()[..] else {
            panic!("the offer was not made, or not answered");
        };
        assert_eq!(granted, 0);
        client.send(b"plain").unwrap();
        assert_eq!(server.recv().unwrap().unwrap().to_vec(), b"plain");
    }

    fn await_input(fd: c_int) {
        let mut polled = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry.
        assert_eq!(unsafe { libc::poll(&mut polled, 1, PATIENCE.as_millis() as c_int) }, 1);
    }

    fn establish(mut connection: Connection) -> (Connection, PlainQp) {
        let fd = connection.as_fd().as_raw_fd();
        let context = loop {
            match connection.poll_device().unwrap() {
                Some(context) => break context,
                None => await_input(fd),
            }
        };
        let (cq, domain) = (Plain::create_cq(&context, 2), ProtectionDomain::new(&context));
        let qp = Plain::create_qp(&domain.unwrap(), &cq.unwrap(), QueueSizes::new(1, 1, 0));
        let mut qp = qp.unwrap();
        connection.prepare(&mut qp).unwrap();
        while !connection.poll_established(&mut qp).unwrap() {
            await_input(fd);
        }
        (connection, qp)
    }

    /// The kernel wakes nobody for the events that it moves to another channel.
    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn a_disconnection_just_before_sharing_is_not_missed() {
        let (shim, options) = (Shim::take(), Options::default());
        let mut listener = Listener::bind(Site::rxe().any_port, &options).unwrap();
        let dialled = Connection::dial(listener.local_addr(), &options).unwrap();
        let client = thread::spawn(|| establish(dialled));
        await_input(listener.as_fd().as_raw_fd());
        let (mut server, _qp) = establish(listener.poll().unwrap().unwrap());
        let client = Mutex::new(client.join().unwrap());
        shim.before(move |call| {
            if call.name == "rdma_migrate_id" {
                client.lock().unwrap().0.disconnect();
                // SAFETY: the first argument is a live identifier.
                await_input(unsafe { (*(*(call.arguments[0] as *const rdma_cm_id)).channel).fd });
            }
        });
        let (shared, waker) = (SharedEvents::new().unwrap(), std::task::Waker::noop());
        server.share_events(&shared, waker.clone()).unwrap();
        assert!(server.poll_disconnected().unwrap());
    }
}
