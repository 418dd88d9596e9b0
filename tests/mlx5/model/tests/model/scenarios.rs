//! The scenarios of `scenarios.c`, which drive the mock kernel through libibverbs.

use std::path::PathBuf;
use std::sync::LazyLock;

use immring_mlx5_model::{Options, Port};

use crate::{bounded, compile, succeeded};

pub(crate) static PROGRAM: LazyLock<PathBuf> =
    LazyLock::new(|| compile("scenarios", &["-libverbs", "-lmlx5"]));

#[track_caller]
fn run(scenario: &str, options: Options) {
    let fabric = options.start().unwrap();
    succeeded(&bounded(&fabric, &*PROGRAM).arg(scenario).output().unwrap());
    fabric.finish().unwrap();
}

macro_rules! scenarios {
    ($($name:ident: $($options:expr),+;)*) => {$(
        #[test]
        fn $name() {
            $(run(stringify!($name), $options);)+
        }
    )*};
}

fn stepped() -> Options {
    Options::new().stepped()
}

scenarios! {
    libmlx5_passes_every_check: stepped().pedantic(), stepped().pedantic().port(Port::Roce);
    bad_attributes_are_refused: stepped(), stepped().port(Port::Roce);
    deregistration_takes_effect: stepped();
    events_are_counted_when_read: stepped();
    errors_and_completions_can_be_made_up: stepped();
    scatter_to_cqe_follows_the_flags: stepped();
    uar_pages_run_out: stepped().uar_pages(3);
    data_is_in_order: stepped().data_in_order();
    data_is_in_no_order: stepped();
    a_thousand_queue_pairs_share_a_channel: stepped();
    two_processes_exchange_32_mib_then_one_dies: Options::new();
    an_idle_nic_sleeps: Options::new();
}
