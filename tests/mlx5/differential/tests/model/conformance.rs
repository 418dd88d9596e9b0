//! The conformance suite, on each kind of port and with each size of completion.

use immring_conformance::device::DeviceHarness;
use immring_conformance::{Harness, run};
use immring_core::provider::Capabilities;
use immring_mlx5::Mlx5;
use immring_mlx5_model::{Options, Port};
use immring_verbs::Bootstrap;

use crate::loopback::{DEVICE, set_variable};

fn conforms(options: Options, entry_bytes: &str, in_order: bool) {
    options.run_test(|_| {
        set_variable("MLX5_CQE_SIZE", entry_bytes);
        let harness = DeviceHarness::<Mlx5>::on(DEVICE, "127.0.0.1", Bootstrap::Tcp);
        // libibverbs promises in-order placement only on x86.
        let promised = harness.expected().capabilities.contains(Capabilities::IN_ORDER_PLACEMENT);
        assert_eq!(promised, in_order && cfg!(target_arch = "x86_64"));
        run(&mut harness.with_driver_level());
    });
}

#[test]
fn on_infiniband_with_64_byte_entries() {
    conforms(Options::new(), "64", false);
}

#[test]
fn on_infiniband_with_128_byte_entries_and_reads_overtaken() {
    conforms(Options::new().overtake_reads(), "128", false);
}

#[test]
fn on_roce_with_64_byte_entries_and_data_in_order() {
    conforms(Options::new().port(Port::Roce).data_in_order(), "64", true);
}

#[test]
fn on_roce_with_128_byte_entries() {
    conforms(Options::new().port(Port::Roce), "128", false);
}
