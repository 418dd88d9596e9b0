//! The two providers never use the data path of libibverbs.
//!
//! `ibv_post_send` and its kin are inline calls through a table in the context, so no symbol
//! would betray them. One test reads the sources, and one replaces the table's entries.

use std::fs;
use std::path::Path;

/// Searches the code under `path`, and returns how many files that was.
fn search(path: &Path) -> usize {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| search(&entry.unwrap().path())).sum();
    }
    let text = fs::read_to_string(path).unwrap();
    for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
        for name in ["ibv_post", "ibv_poll", "ibv_wr_", "ibv_req_notify", ".ops", "Plain"] {
            assert!(!line.contains(name), "{} has: {line}", path.display());
        }
    }
    1
}

#[test]
fn the_sources_do_not_name_it() {
    let providers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../providers");
    for part in ["rxe/src", "siw/src", "verbs/src/command", "verbs/src/command.rs"] {
        assert!(search(&providers.join(part)) > 0);
    }
}

mod in_guest {
    use std::ffi::c_int;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use immring_core::provider::CompletionQueue;
    use immring_rxe::Rxe;
    use immring_siw::Siw;
    use immring_verbs::{Context, DeviceCq, Driver, Plain};

    use crate::end::{End, Role};
    use crate::{Device, RXE, SIW, alone, exchange};

    static CALLS: AtomicU32 = AtomicU32::new(0);

    extern "C" fn trap2<A, B>(_: A, _: B) -> c_int {
        CALLS.fetch_add(1, Relaxed);
        0
    }

    extern "C" fn trap3<A, B, C>(a: A, b: B, _: C) -> c_int {
        trap2(a, b)
    }

    fn check<D: Driver>(device: Device) {
        // Every connection of this process shares the context, and it closes after this test.
        let context = Context::open(device.name).unwrap();
        // SAFETY: the context is open, and no other thread is using it.
        let ops = unsafe { &mut (*context.as_ptr()).ops };
        ops.post_send = Some(trap3);
        ops.post_recv = Some(trap3);
        ops.poll_cq = Some(trap3);
        ops.req_notify_cq = Some(trap2);

        exchange::run(device, Role::Connecting, |mut end: End<D>| {
            assert_eq!(end.cq.watch().context().as_ptr(), context.as_ptr());
            end.cq.arm().unwrap();
            end
        });
        assert_eq!(CALLS.load(Relaxed), 0);

        Plain::create_cq(&context, 1).unwrap().poll();
        assert_eq!(CALLS.swap(0, Relaxed), 1, "the traps should catch the verbs provider");
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn traffic_flows_with_it_disabled() {
        let _turn = alone();
        check::<Rxe>(RXE);
        check::<Siw>(SIW);
    }
}
