//! Which device an address leads to, with rdma_cm.

mod in_guest {
    use std::thread;

    use immring_verbs::{Bootstrap, DeviceQp, Error, Listener, Options};

    use crate::support::{RXE, SIW, at, connect, dial, eventually, options};

    fn cm(device: Option<&str>) -> Options {
        options(Bootstrap::Cm, device)
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn a_wildcard_listener_hears_every_device_and_loopback_means_a_local_one() {
        for (wildcard, peer, named, expected) in [
            ("0.0.0.0", RXE, None, "rxe0"),
            ("0.0.0.0", SIW, None, "siw0"),
            ("0.0.0.0", "127.0.0.1", None, "rxe0"),
            ("0.0.0.0", "0.0.0.0", Some("siw0"), "siw0"),
            ("0.0.0.0", "::ffff:192.0.2.1", None, "rxe0"),
            ("::", "::1", None, "rxe0"),
            ("::", "2001:db8:2::1", None, "siw0"),
        ] {
            println!("{peer} to {wildcard}");
            let mut listener = Listener::bind(at(wildcard, 0), &cm(None)).unwrap();
            let peer = at(peer, listener.local_addr().port());
            for (qp, _) in &connect(&mut listener, peer, &cm(named)) {
                assert_eq!(qp.watch().context().device().name, expected);
            }
        }
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn an_address_without_a_device_lists_those_with_one() {
        for ip in ["127.0.0.1", "::1", "203.0.113.1"] {
            let error = Listener::bind(at(ip, 0), &cm(None)).unwrap_err();
            assert!(matches!(error, Error::NoDeviceForAddress { .. }), "{ip}: {error:?}");
            assert!(error.to_string().contains("rxe0 has 192.0.2.1"), "{error}");
        }
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn an_address_without_a_route_is_unreachable() {
        // The guest has no route to this documentation address, so nothing is sent.
        for bootstrap in [Bootstrap::Cm, Bootstrap::Tcp] {
            let error = dial(at("203.0.113.1", 7471), &options(bootstrap, None)).unwrap_err();
            assert!(matches!(error, Error::Unreachable { .. }), "{bootstrap:?}: {error:?}");
        }
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn a_named_device_is_the_only_one_used() {
        let error = Listener::bind(at(RXE, 0), &cm(Some("siw0"))).unwrap_err();
        assert!(matches!(error, Error::NoDeviceForAddress { .. }), "{error:?}");
        let error = Listener::bind(at(RXE, 0), &cm(Some("rxe9"))).unwrap_err();
        assert!(error.to_string().contains("rxe0, siw0"), "{error}");

        let mut listener = Listener::bind(at("0.0.0.0", 0), &cm(Some("siw0"))).unwrap();
        let peer = at(RXE, listener.local_addr().port());
        let dialler = thread::spawn(move || dial(peer, &cm(None)).unwrap_err());
        eventually(|| {
            assert!(listener.poll().unwrap().is_none());
            dialler.is_finished().then_some(())
        });
        assert!(matches!(dialler.join().unwrap(), Error::Rejected { .. }));
    }
}
