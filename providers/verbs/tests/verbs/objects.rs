use immring_verbs::{Context, Error, Generation, Mapping, page_size};

use crate::support::{alone, in_forked_child};

#[test]
fn an_unknown_device_is_refused() {
    let error = Context::open("no such device").unwrap_err();
    assert!(matches!(error, Error::NoDevice | Error::UnknownDevice { .. }), "{error}");
}

#[test]
fn a_child_finds_zeros_in_a_mapping_and_changes_nothing() {
    if !alone() {
        return;
    }
    let (mapping, parent) = (Mapping::new(100).unwrap(), Generation::current());
    let start = mapping.as_ptr();
    assert_eq!(start.addr().get() % page_size(), 0);
    // SAFETY: the mapping outlives each use, and nothing else refers to it.
    let swap = |byte| unsafe { start.replace(byte) };
    swap(1);
    let _mapping = in_forked_child(mapping, |_mapping| swap(2) == 0 && !parent.is_current());
    assert_eq!(swap(0), 1);
    assert!(parent.is_current());
}

mod rdma_device {
    use std::sync::Arc;

    use immring_core::provider::Access;
    use immring_verbs::{Driver, Error, Mapping, Plain, ProtectionDomain, QueueSizes, Region};

    use crate::support::test_device;

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn sizes_beyond_the_device_name_its_limit() {
        let context = test_device();
        assert!(Arc::ptr_eq(&context, &test_device()));
        let limits = context.device().limits;
        let named = |error, expected: u32| {
            assert!(matches!(error, Error::DeviceLimit { limit, .. } if limit == expected.into()));
        };
        named(Plain::create_cq(&context, limits.max_cqe + 1).unwrap_err(), limits.max_cqe);
        let cq = Plain::create_cq(&context, 8).unwrap();
        let domain = ProtectionDomain::new(&context).unwrap();
        for sizes in [QueueSizes::new(u32::MAX, 1, 0), QueueSizes::new(1, u32::MAX, 0)] {
            named(Plain::create_qp(&domain, &cq, sizes).unwrap_err(), limits.max_qp_wr);
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn a_region_stays_within_its_mapping_and_keeps_it() {
        let domain = ProtectionDomain::new(&test_device()).unwrap();
        let mapping = Arc::new(Mapping::new(8192).unwrap());
        let register = |range| Region::register(&domain, &mapping, range, Access::REMOTE_WRITE);
        assert!(register(0..8193).is_err() && register(7..7).is_err());
        let region = register(100..8192).unwrap();
        assert_eq!(region.local(4, 1).addr, mapping.as_ptr().addr().get() as u64 + 104);
        assert_eq!(Arc::strong_count(&mapping), 2);
        region.deregister().unwrap();
        assert_eq!(Arc::strong_count(&mapping), 1);
    }
}

mod in_guest {
    use std::sync::Arc;

    use immring_core::provider::Access;
    use immring_verbs::{
        Context, Driver, DriverKind, Error, GidKind, LinkLayer, Mapping, Plain, PortState,
        ProtectionDomain, QueueSizes, Region, Transport, device_names,
    };

    use crate::support::{RXE, SIW, alone, at};

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn another_devices_completion_queue_is_refused() {
        let [rxe, siw] = ["rxe0", "siw0"].map(|name| Context::open(name).unwrap());
        // The kernel would find this one under the other's handle.
        let _own = Plain::create_cq(&rxe, 4).unwrap();
        let (foreign, domain) =
            (Plain::create_cq(&siw, 4).unwrap(), ProtectionDomain::new(&rxe).unwrap());
        let error = Plain::create_qp(&domain, &foreign, QueueSizes::new(2, 2, 0)).unwrap_err();
        assert!(error.to_string().contains("another device's"), "{error}");
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn devices_describe_themselves() {
        for (name, kind, transport, abi, ip) in [
            ("rxe0", DriverKind::Rxe, Transport::InfiniBand, 2, RXE),
            ("siw0", DriverKind::Siw, Transport::Iwarp, 1, SIW),
        ] {
            assert!(device_names().unwrap().contains(&name.into()));
            let context = Context::open(name).unwrap();
            let device = context.device();
            assert_eq!((device.kind, device.transport), (kind, transport));
            assert_eq!(device.abi_version, Some(abi));
            assert_eq!(device.limits.atomics, kind == DriverKind::Rxe);
            let [port] = &context.ports().unwrap()[..] else { panic!("not one port") };
            assert_eq!((port.state, port.link_layer), (PortState::Active, LinkLayer::Ethernet));
            assert!(port.ip_addresses().unwrap().contains(&at(ip, 0).ip()), "{port:?}");
            let is_roce = port.gids.iter().all(|gid| gid.kind == GidKind::RoceV2);
            assert_eq!(is_roce, kind == DriverKind::Rxe);
        }
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn the_locked_memory_error_gives_the_limit_the_need_and_the_remedy() {
        if !alone() {
            return;
        }
        // SAFETY: neither call touches memory, and this test has the process to itself.
        unsafe {
            let limit = libc::rlimit { rlim_cur: 65536, rlim_max: 65536 };
            assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
            assert_eq!(libc::setuid(65534), 0);
        }
        for name in ["rxe0", "siw0"] {
            let domain = ProtectionDomain::new(&Context::open(name).unwrap()).unwrap();
            let mapping = Arc::new(Mapping::new(1 << 20).unwrap());
            let register = |len| Region::register(&domain, &mapping, 0..len, Access::LOCAL_WRITE);
            let error = register(1 << 20).unwrap_err();
            assert!(matches!(error, Error::LockedMemory { pinned: 0, .. }), "{error}");
            for words in ["1048576", "65536", "ulimit -l"] {
                assert!(error.to_string().contains(words), "{error}");
            }
            let _held = register(49152).unwrap();
            let error = register(32768).unwrap_err();
            assert!(matches!(error, Error::LockedMemory { pinned: 49152, .. }), "{error}");
        }
    }
}
