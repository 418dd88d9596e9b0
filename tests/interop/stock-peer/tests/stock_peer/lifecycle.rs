//! Creating and destroying the queues.

mod in_guest {
    use std::fs;
    use std::process::Command;

    use immring_core::provider::QueuePair;
    use immring_rxe::Rxe;
    use immring_siw::Siw;
    use immring_verbs::command::require_driver;
    use immring_verbs::{Context, Driver, DriverKind, Error, ProtectionDomain, QueueSizes};

    use crate::end::{End, Role};
    use crate::{Device, RXE, SIW, alone, exchange};

    fn mapped_rings() -> usize {
        fs::read_to_string("/proc/self/maps").unwrap().matches("/dev/infiniband/uverbs").count()
    }

    /// This process's mapped rings, descriptors, and queues in the kernel.
    fn resources() -> [usize; 4] {
        let in_kernel = |kind| {
            let output = Command::new("rdma").args(["resource", "show", kind]).output().unwrap();
            // SAFETY: no preconditions. The kernel names the thread that created a queue.
            let ours = format!(" pid {} ", unsafe { libc::gettid() });
            String::from_utf8(output.stdout).unwrap().matches(&ours).count()
        };
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        [mapped_rings(), descriptors, in_kernel("cq"), in_kernel("qp")]
    }

    fn check_leaks<D: Driver>(device: Device) {
        // Closing the context would hide a leak, so it stays open.
        let context = Context::open(device.name).unwrap();
        let before @ [rings, descriptors, cqs, qps] = resources();
        let (domain, sizes) =
            (ProtectionDomain::new(&context).unwrap(), QueueSizes::new(5, 3, 999));
        let cq = D::create_cq(&context, 24).unwrap();
        let mut pairs = [(); 3].map(|()| D::create_qp(&domain, &cq, sizes).unwrap());
        pairs[0].stop().unwrap();
        drop((cq, domain));
        assert_eq!(resources(), [rings + 6, descriptors + 1, cqs + 1, qps + 2]);
        drop(pairs);
        assert_eq!(resources(), before);
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn nothing_leaks() {
        let _turn = alone();
        check_leaks::<Rxe>(RXE);
        check_leaks::<Siw>(SIW);
    }

    /// Forks once. The child looks for rings, and drops its copy of the end.
    fn fork_once<D: Driver>() -> impl FnMut(End<D>) -> End<D> {
        let mut forked = false;
        move |mut end| {
            if std::mem::replace(&mut forked, true) {
                return end;
            }
            // SAFETY: the child leaves by `_exit`, and the other tests' threads are waiting.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let unharmed = mapped_rings() == 0 && end.qp.stop().is_err();
                drop(end);
                // SAFETY: no preconditions.
                unsafe { libc::_exit(i32::from(!unharmed)) };
            }
            let mut status = -1;
            // SAFETY: `status` is writable.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
            assert_eq!(mapped_rings(), 3);
            end
        }
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn a_forked_child_has_no_rings_and_leaves_the_connection_alone() {
        let _turn = alone();
        let printed = exchange::run::<Rxe>(RXE, Role::Connecting, fork_once());
        assert_eq!(printed, exchange::printed_on_rxe());
        let printed = exchange::run::<Siw>(SIW, Role::Connecting, fork_once());
        assert_eq!(printed, exchange::printed_on_siw());
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn wrong_devices_versions_and_sizes_are_refused() {
        let _turn = alone();
        let (rxe, siw) = (Context::open(RXE.name).unwrap(), Context::open(SIW.name).unwrap());
        let says = |error: Error, words| assert!(error.to_string().contains(words), "{error}");
        says(Rxe::create_cq(&siw, 1).unwrap_err(), "its driver is not rxe");
        says(Siw::create_cq(&rxe, 1).unwrap_err(), "its driver is not siw");
        says(require_driver(rxe.device(), DriverKind::Rxe, 3).unwrap_err(), "has version 2");
        says(Rxe::create_cq(&rxe, u32::MAX).unwrap_err(), "completion queue entries");

        let (domain, cq) = (ProtectionDomain::new(&siw).unwrap(), Siw::create_cq(&siw, 1).unwrap());
        let too_deep = QueueSizes::new(32769, 1, 0);
        says(Siw::create_qp(&domain, &cq, too_deep).unwrap_err(), "at most 32768 send queue");
    }
}
