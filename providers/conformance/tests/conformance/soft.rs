//! The providers for the kernel's software devices.

mod in_guest {
    use immring_conformance::device::DeviceHarness;
    use immring_rxe::Rxe;
    use immring_siw::Siw;
    use immring_verbs::Bootstrap;

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn rxe_conforms() {
        let harness = DeviceHarness::<Rxe>::on("rxe0", "192.0.2.1", Bootstrap::Cm);
        immring_conformance::run(&mut harness.with_driver_level());
    }

    #[test]
    #[ignore = "needs siw: run `cargo xtask test`"]
    fn siw_conforms() {
        let harness = DeviceHarness::<Siw>::on("siw0", "198.51.100.1", Bootstrap::Cm);
        immring_conformance::run(&mut harness.with_driver_level());
    }
}
