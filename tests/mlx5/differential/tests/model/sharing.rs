//! What the users of one device share, and what its keys allow it.

use std::collections::HashSet;
use std::iter::from_fn;
use std::ptr::NonNull;
use std::sync::Arc;

use immring_core::provider::{Access, Flags, QueuePair, Source};
use immring_mlx5::Mlx5;
use immring_mlx5_model::{Options, transitions};
use immring_verbs::{Context, DeviceQp, Driver, Region, Usage, sys};

use crate::loopback::{DEVICE, Loopback, SIZES, finish, post_immediate, set_variable};

fn take_register(context: &Context) -> Option<NonNull<sys::ibv_td>> {
    // SAFETY: the context is open.
    NonNull::new(unsafe { sys::ibv_alloc_td(context.as_ptr(), &mut Default::default()) })
}

fn another_process_gets_a_register() -> bool {
    let gets_one = || Context::open(DEVICE).is_ok_and(|it| take_register(&it).is_some());
    let mut status = 0;
    // SAFETY: the model and the allocator survive a fork, and the child never returns.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(gets_one().into()),
            child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
        }
    }
    assert!(libc::WIFEXITED(status));
    libc::WEXITSTATUS(status) == 1
}

fn count_own_registers(context: &Arc<Context>) -> (usize, Vec<Loopback<Mlx5>>) {
    let mut ends: Vec<_> = (0..40).map(|_| Loopback::<Mlx5>::on(context)).collect();
    let own = ends.iter_mut().map(|end| end.qp.describe()).filter(|it| it.blueflame_bytes > 0);
    (own.count(), ends)
}

#[test]
fn many_queue_pairs_leave_uar_pages_for_other_processes() {
    Options::new().uar_pages(12).run_test(|_| {
        let context = Context::open(DEVICE).unwrap();
        let (own, _ends) = count_own_registers(&context);
        assert!(another_process_gets_a_register());
        assert_eq!(own, 15);

        assert_eq!(from_fn(|| take_register(&context)).count(), 6);
        assert!(!another_process_gets_a_register());
    });
}

#[test]
fn libmlx5s_variable_sets_how_many_registers_are_taken() {
    Options::new().run_test(|_| {
        set_variable("MLX5_TOTAL_UUARS", "32");
        assert_eq!(count_own_registers(&Context::open(DEVICE).unwrap()).0, 31);
    });
}

#[test]
fn a_hubs_queue_pairs_share_a_register_without_a_lock() {
    Options::new().stepped().run_test(|model| {
        let Loopback { mut cq, memory, .. } = Loopback::<Mlx5>::new();
        let make = Mlx5::qp_maker(&cq).unwrap();
        let mut pairs: Vec<_> = (0..40).map(|_| make(memory.domain(), SIZES).unwrap()).collect();
        let registers: HashSet<_> = pairs.iter_mut().map(|qp| qp.describe().register).collect();
        assert_eq!(registers.len(), 5);
        for (nth, qp) in pairs.iter_mut().enumerate() {
            assert_eq!(qp.describe().blueflame_bytes > 0, nth < 4);
            assert!(format!("{:?}", qp.platform()).contains("needs_lock: false"));
            transitions(qp.id()).iter().for_each(|(attr, mask)| qp.modify(attr, *mask).unwrap());
            post_immediate(qp, &memory, 7);
            qp.ring().unwrap();
            model.settle();
            assert_eq!(finish(qp, &mut cq).0, 1);
        }
    });
}

/// Which of two WRITEs to one byte stays, under a strict key and under a relaxed one.
fn assert_survivors(options: Options, expected: [u8; 2]) {
    options.stepped().run_test(|model| {
        let survivors = [Usage::empty(), Usage::RELAXED].map(|usage| {
            let mut end = Loopback::<Mlx5>::new();
            let domain = end.memory.domain();
            let byte = NonNull::slice_from_raw_parts(end.memory.as_ptr(), 1);
            // SAFETY: the byte outlives the key, the queue is empty, and the model is stepped.
            unsafe {
                let key = Region::register_with(domain, byte, Access::all(), usage).unwrap();
                end.qp.write(Source::Inline(&[1]), key.remote(), None, Flags::empty());
                end.qp.write(Source::Inline(&[2]), key.remote(), None, Flags::SIGNALLED);
                end.qp.ring().unwrap();
                model.settle();
                end.memory.as_ptr().read()
            }
        });
        assert_eq!(survivors, expected);
    });
}

#[test]
fn writes_are_reordered_under_a_relaxed_key() {
    assert_survivors(Options::new(), [2, 1]);
}

#[test]
fn writes_are_reordered_under_any_key_by_adaptive_routing() {
    assert_survivors(Options::new().adaptive_routing(), [1, 1]);
}
