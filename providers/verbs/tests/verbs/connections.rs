use immring_verbs::{Connection, Error, Listener, Mtu, Options};

use crate::support::at;

#[test]
fn options_that_cannot_be_honoured_are_refused() {
    let (mut with_mtu, mut with_retries) = (Options::default(), Options::default());
    with_mtu.mtu = Mtu::new(1024);
    with_retries.rnr_retry = 8;
    for options in [with_mtu, with_retries] {
        let address = at("127.0.0.1", 0);
        assert!(matches!(Connection::dial(address, &options), Err(Error::InvalidOption(_))));
        assert!(matches!(Listener::bind(address, &options), Err(Error::InvalidOption(_))));
    }
}

mod rdma_device {
    use std::thread;

    use immring_verbs::{Connection, Error, Listener};

    use crate::support::{connect, dial, new_qp, test_device, test_listener, wait};

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn either_end_sees_the_other_leave() {
        let (mut listener, options) = test_listener();
        let address = listener.local_addr();
        for dialler_leaves in [true, false] {
            let [first, second] = connect(&mut listener, address, &options);
            assert_eq!((first.1.peer_addr(), second.1.local_addr()), (address, address));
            assert_eq!(first.1.local_addr().ip(), second.1.peer_addr().ip());
            let (leaver, mut stayer) =
                if dialler_leaves { (first, second) } else { (second, first) };
            assert!(!stayer.1.poll_disconnected().unwrap());
            drop(leaver);
            wait(&mut stayer.1, |it| Ok(it.poll_disconnected()?.then_some(()))).unwrap();
            assert!(stayer.1.poll_disconnected().unwrap());
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn a_closed_listener_is_nobody_listening() {
        let (listener, options) = test_listener();
        let address = listener.local_addr();
        drop(listener);
        let error = dial(address, &options).unwrap_err();
        assert!(
            matches!(error, Error::NobodyListening { peer, .. } if peer == address),
            "{error:?}"
        );
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn a_waiting_request_delays_no_other_and_is_rejected_when_dropped() {
        let (mut listener, options) = test_listener();
        let address = listener.local_addr();
        thread::scope(|scope| {
            let dialler = scope.spawn(|| dial(address, &options));
            let waiting = wait(&mut listener, Listener::poll).unwrap();
            connect(&mut listener, address, &options);
            drop((listener, waiting));
            let error = dialler.join().unwrap().unwrap_err();
            assert!(matches!(error, Error::Rejected { .. }), "{error:?}");
        });
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn steps_out_of_order_are_refused() {
        let (listener, options) = test_listener();
        let mut connection = Connection::dial(listener.local_addr(), &options).unwrap();
        let early = connection.poll_established(&mut new_qp(&test_device()));
        assert!(matches!(early, Err(Error::OutOfOrder("poll_established"))));
    }
}

mod in_guest {
    use std::process::Command;
    use std::{fs, thread};

    use immring_verbs::{Bootstrap, Connection, Error, Listener};

    use crate::support::{RXE, SIW, alone, at, dial, establish, eventually, new_qp, options, wait};

    /// This process's descriptors, and the kernel objects that stem from this thread.
    fn resources() -> (usize, usize) {
        // One process, as starting programs is slow in the guest.
        let script = "printf 'resource show %s\\n' cm_id qp cq pd | rdma -b -";
        let listing = Command::new("sh").args(["-c", script]).output().unwrap();
        assert!(listing.status.success(), "{listing:?}");
        // SAFETY: `gettid` has no preconditions.
        let ours = format!(" pid {} ", unsafe { libc::gettid() });
        let objects = String::from_utf8_lossy(&listing.stdout).matches(&ours).count();
        (fs::read_dir("/proc/self/fd").unwrap().count(), objects)
    }

    fn rejections_leak_nothing(device: &str, ip: &str, bootstrap: Bootstrap, count: u32) {
        if !alone() {
            return;
        }
        // Naming the device spares TCP a search, but would cost rdma_cm one.
        let options = options(bootstrap, Some(device).filter(|_| bootstrap == Bootstrap::Tcp));
        let mut listener = Listener::bind(at(ip, 0), &options).unwrap();
        let address = listener.local_addr();
        let mut reject = |count| {
            thread::scope(|scope| {
                scope.spawn(|| {
                    for _ in 0..count {
                        let mut request = wait(&mut listener, Listener::poll).unwrap();
                        wait(&mut request, Connection::poll_device).unwrap();
                    }
                });
                for _ in 0..count {
                    let error = dial(address, &options).unwrap_err();
                    assert!(matches!(error, Error::Rejected { .. }), "{error:?}");
                }
            });
        };
        // librdmacm keeps a context of its own from the first use of a device.
        reject(1);
        let before = resources();
        assert!(before.1 > 0 || bootstrap == Bootstrap::Tcp, "the listener was not counted");
        reject(count);
        assert_eq!(resources(), before);
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn a_hundred_rejected_connects_leak_nothing_on_rxe() {
        rejections_leak_nothing("rxe0", RXE, Bootstrap::Cm, 100);
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn a_hundred_rejected_connects_leak_nothing_on_siw() {
        rejections_leak_nothing("siw0", SIW, Bootstrap::Cm, 100);
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn rejected_connects_leak_nothing_over_tcp() {
        rejections_leak_nothing("rxe0", RXE, Bootstrap::Tcp, 10);
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn a_dialler_that_gives_up_abandons_its_request() {
        for bootstrap in [Bootstrap::Cm, Bootstrap::Tcp] {
            let options = options(bootstrap, None);
            let mut listener = Listener::bind(at(RXE, 0), &options).unwrap();
            let mut dialler = Connection::dial(listener.local_addr(), &options).unwrap();
            let mut request = None;
            let context = eventually(|| {
                request = request.take().or_else(|| listener.poll().unwrap());
                request.as_mut().map(|request| request.poll_device().unwrap());
                dialler.poll_device().unwrap()
            });
            let mut qp = new_qp(&context);
            dialler.prepare(&mut qp).unwrap();
            assert!(!dialler.poll_established(&mut qp).unwrap());
            let request = request.unwrap_or_else(|| wait(&mut listener, Listener::poll).unwrap());
            drop((qp, dialler));
            let error = establish(request).unwrap_err();
            assert!(matches!(error, Error::Abandoned { .. }), "{bootstrap:?}: {error:?}");
        }
    }
}
