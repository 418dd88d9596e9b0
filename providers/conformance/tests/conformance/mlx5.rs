//! The mlx5 provider. `tests/mlx5/differential` also runs the suite in each mode of the model.

mod rdma_device {
    use immring_conformance::device::DeviceHarness;
    use immring_mlx5::Mlx5;
    use immring_verbs::{Context, Driver, DriverKind, Error};

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn conforms_or_refuses_another_drivers_device() {
        let context = Context::open(&std::env::var("IMMRING_TEST_DEVICE").unwrap()).unwrap();
        if context.device().kind == DriverKind::Mlx5 {
            immring_conformance::run(&mut DeviceHarness::<Mlx5>::new().with_driver_level());
        } else {
            assert!(matches!(Mlx5::create_cq(&context, 4), Err(Error::Unsupported { .. })));
        }
    }
}
