//! What rdma_cm says on other NICs and other networks.

mod in_guest {
    use std::collections::BTreeSet;
    use std::os::unix::thread::JoinHandleExt;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::sync::{Arc, mpsc};
    use std::thread;
    use std::time::{Duration, Instant};

    use immring::{Bootstrap, Channel, Config, ErrorKind, Event, Hub, Listener};
    use immring_quirks::{Call, Shim};
    use immring_verbs::sys::{self, ibv_context, rdma_cm_event, rdma_conn_param};

    use crate::site::{PATIENCE, Site};
    use crate::spare::{Spare, sh};

    const MOMENT: Duration = Duration::from_millis(20);

    /// Makes a call, and lets `edit` change the event that it yields, if it does.
    fn forward(call: Call, edit: impl Fn(&mut rdma_cm_event)) -> usize {
        let (reads_event, event) = (call.name == "rdma_get_cm_event", call.arguments[1]);
        // SAFETY: the call is unchanged, and its event is ours until it is acknowledged.
        unsafe {
            let code = call.forward();
            if reads_event && code as i32 == 0 {
                edit(&mut **(event as *mut *mut rdma_cm_event));
            }
            code
        }
    }

    #[track_caller]
    fn assert_works(a: &Channel, b: &Channel) {
        a.send(b"there").unwrap();
        assert_eq!(b.recv().unwrap().unwrap().to_vec(), b"there");
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn a_zero_read_depth_in_a_request_means_unknown_only_on_iwarp() {
        let shim = Shim::take();
        // As irdma does.
        shim.replace(|call| {
            forward(call, |event| {
                if event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
                    event.param.conn.responder_resources = 0;
                }
            })
        });
        let (a, b) = Site::siw().pair(&Site::siw().config);
        assert_works(&a, &b);
        let site = Site::rxe();
        let listener = Listener::bind(site.any_port, &site.config).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| Channel::connect(listener.local_addr(), &site.config).unwrap_err());
            assert_eq!(listener.accept_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Mismatch);
        });
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn a_stale_connection_is_dialled_again_with_another_queue_pair() {
        let (shim, site, (seen, numbers)) = (Shim::take(), Site::rxe(), mpsc::channel());
        shim.replace(move |call| {
            if call.name == "rdma_connect" {
                // SAFETY: the second argument is the parameters.
                _ = seen.send(unsafe { (*(call.arguments[1] as *const rdma_conn_param)).qp_num });
            }
            forward(call, |event| {
                if event.event == sys::RDMA_CM_EVENT_REJECTED {
                    event.status = 10;
                }
            })
        });
        for (refusals, dials) in [(1, 2), (9, 4)] {
            let asked = AtomicUsize::new(0);
            let config =
                site.config.clone().accept_if(move |_| asked.fetch_add(1, SeqCst) >= refusals);
            let listener = Listener::bind(site.any_port, &config).unwrap();
            let outcome = thread::scope(|scope| {
                scope.spawn(|| (0..dials).map(|_| listener.accept_timeout(PATIENCE)).last());
                Channel::connect(listener.local_addr(), &site.config)
            });
            assert_eq!(numbers.try_iter().collect::<BTreeSet<_>>().len(), dials);
            match outcome {
                Ok(_) => assert_eq!(refusals, 1),
                Err(error) => assert!(refusals > 1 && error.to_string().contains("old connection")),
            }
        }
    }

    #[test]
    #[ignore = "needs soft devices: run `cargo xtask test`"]
    fn a_device_without_reliable_connections_is_named_first() {
        let (shim, _spare) = (Shim::take(), Spare::add("rxe"));
        // As EFA is. It has no IP address either.
        sh(&format!("ip address flush dev {}", Spare::INTERFACE));
        shim.replace(|call| {
            let opens = call.name == "ibv_open_device";
            // SAFETY: the call is unchanged, and gives a context, which keeps its device.
            unsafe {
                let context = call.forward();
                if opens {
                    let device = &mut *(*(context as *mut ibv_context)).device;
                    if std::ffi::CStr::from_ptr(device.name.as_ptr()).to_str() == Ok(Spare::NAME) {
                        device.transport_type = sys::IBV_TRANSPORT_UNSPECIFIED;
                    }
                }
                context
            }
        });
        for bootstrap in [Bootstrap::Cm, Bootstrap::Tcp] {
            let config = Config::new().device(Spare::NAME).bootstrap(bootstrap);
            let listened = Listener::bind("0.0.0.0:0", &config).unwrap_err();
            for error in [listened, Channel::connect("127.0.0.1:9", &config).unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::Unsupported);
                assert!(error.to_string().contains("no reliable connections"), "{error}");
            }
        }
    }

    /// Counts the events of one kind that are read.
    fn count(shim: &Shim, kind: sys::rdma_cm_event_type) -> Arc<AtomicUsize> {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        shim.replace(move |call| {
            forward(call, |event| _ = counter.fetch_add((event.event == kind).into(), SeqCst))
        });
        count
    }

    /// A carrier that drops for a moment clears the neighbour table, and that is all it takes.
    #[test]
    #[ignore = "needs soft devices: run `cargo xtask test`"]
    fn a_passing_event_is_not_taken_for_the_end() {
        let (shim, spare) = (Shim::take(), Spare::add("rxe"));
        let unreachable = count(&shim, sys::RDMA_CM_EVENT_UNREACHABLE);
        let site = Site { config: Config::for_many_channels(), any_port: spare.any_port };
        let (a, b) = site.pair(&site.config);
        let mut hub = Hub::new(&site.config).unwrap();
        let address = hub.listen(site.any_port).unwrap();
        let dialled = hub.connect(address).unwrap();
        while !matches!(hub.wait(Some(PATIENCE)).unwrap(), Event::Opened(id) if id == dialled) {}

        let (ip, interface) = (address.ip(), Spare::INTERFACE);
        sh(&format!("ip neighbour replace {ip} lladdr 02:00:00:00:00:99 dev {interface}"));
        let start = Instant::now();
        // Only diallers hear of it.
        while unreachable.load(SeqCst) < 2 {
            assert!(start.elapsed() < PATIENCE, "the event never came");
            _ = hub.wait(Some(MOMENT));
            assert!(a.try_recv().unwrap_err().would_block());
        }
        _ = hub.wait(Some(MOMENT));
        assert!(hub.get(dialled).unwrap().try_recv().unwrap_err().would_block());
        assert_works(&a, &b);
    }

    #[test]
    #[ignore = "needs soft devices: run `cargo xtask test`"]
    fn a_listener_binds_again_when_its_bond_fails_over() {
        let (shim, spare) = (Shim::take(), Spare::on_bond());
        let (listened, listens) = mpsc::channel();
        shim.before(move |call| {
            if call.name == "rdma_listen" {
                _ = listened.send(());
            }
        });
        let config = Config::for_many_channels();
        let listener = Listener::bind(spare.any_port, &config).unwrap();
        listens.try_recv().unwrap();
        spare.fail_over();
        let start = Instant::now();
        while listens.try_recv().is_err() {
            assert!(start.elapsed() < PATIENCE, "it kept its old binding");
            assert_eq!(listener.accept_timeout(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
        }
        thread::scope(|scope| {
            let accepted = scope.spawn(|| listener.accept_timeout(PATIENCE).unwrap());
            let dialled = Channel::connect(listener.local_addr(), &config).unwrap();
            assert_works(&dialled, &accepted.join().unwrap());
        });
    }

    fn dial_under_signals(port: u16, dials: usize) -> Vec<Result<Channel, ErrorKind>> {
        extern "C" fn ignore(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGUSR1, ignore as *const () as _) };
        let site = Site::siw();
        let dial = move |_| Channel::connect((site.any_port.ip(), port), &site.config);
        let dialler = thread::spawn(move || (0..dials).map(dial).collect::<Vec<_>>());
        while !dialler.is_finished() {
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(dialler.as_pthread_t(), libc::SIGUSR1) };
            thread::sleep(Duration::from_millis(1));
        }
        dialler.join().unwrap().into_iter().map(|it| it.map_err(|error| error.kind())).collect()
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn signals_while_dialling_do_no_harm() {
        const DIALS: usize = 10;
        let (_shim, site) = (Shim::take(), Site::siw());
        // First with nobody listening: a dialler that hangs up would kill a listener.
        for outcome in dial_under_signals(9, 3 * DIALS) {
            assert_eq!(outcome.unwrap_err(), ErrorKind::ConnectionRefused);
        }
        let listener = Listener::bind(site.any_port, &site.config).unwrap();
        thread::scope(|scope| {
            let accepted = scope.spawn(|| [(); DIALS].map(|()| listener.accept_timeout(PATIENCE)));
            let dialled = dial_under_signals(listener.local_addr().port(), DIALS);
            for (a, b) in dialled.into_iter().zip(accepted.join().unwrap()) {
                assert_works(&a.unwrap(), &b.unwrap());
            }
        });
    }
}
