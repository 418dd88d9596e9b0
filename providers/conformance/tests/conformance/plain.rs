//! The plain libibverbs provider.

mod rdma_device {
    use immring_conformance::device::DeviceHarness;
    use immring_verbs::Plain;

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn conforms() {
        immring_conformance::run(&mut DeviceHarness::<Plain>::new().with_driver_level());
    }
}

mod in_guest {
    use immring_conformance::device::DeviceHarness;
    use immring_conformance::run_case;
    use immring_verbs::{Bootstrap, Plain};

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn every_way_of_connecting_carries_every_operation() {
        for (device, address, bootstrap) in [
            ("rxe0", "2001:db8:1::1", Bootstrap::Cm),
            ("siw0", "2001:db8:2::1", Bootstrap::Cm),
            ("rxe0", "192.0.2.1", Bootstrap::Tcp),
            ("rxe0", "2001:db8:1::1", Bootstrap::Tcp),
            ("rxe0", "127.0.0.1", Bootstrap::Tcp),
        ] {
            println!("{device} at {address} by {bootstrap:?}");
            let mut harness = DeviceHarness::<Plain>::on(device, address, bootstrap);
            run_case(&mut harness, "write");
            run_case(&mut harness, "read");
            if device == "rxe0" {
                run_case(&mut harness, "atomics");
                run_case(&mut harness, "send_without_a_receive");
            }
        }
    }
}
