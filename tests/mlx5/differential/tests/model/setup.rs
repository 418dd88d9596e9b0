//! Creating queues, their doorbell registers, and tearing them down.

use std::collections::HashSet;
use std::iter::from_fn;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;
use std::{panic, slice, thread};

use immring_core::provider::{CompletionQueue, Event, Flags, Imm, QueuePair, Source};
use immring_mlx5::Mlx5;
use immring_mlx5_model::{Counter, Model, Options};
use immring_verbs::{
    Context, DeviceCq, DeviceQp, Driver, Error, Plain, ProtectionDomain, QueueSizes, sys,
};

use crate::loopback::{DEVICE, Loopback, SIZES, finish, post_immediate, set_variable};

/// Scatter-to-CQE would leave the buffer of a receive of up to 32 or 64 bytes untouched.
fn short_receives_reach_their_buffers(model: &Model, entry_bytes: &str) {
    set_variable("MLX5_CQE_SIZE", entry_bytes);
    let mut end = Loopback::<Mlx5>::new();
    for len in 1..=65 {
        let payload = vec![len; len.into()];
        // SAFETY: the queues are empty, and the memory outlives the queue pair.
        unsafe {
            end.qp.post_recv(end.memory.local(0, 128));
            end.qp.send(Source::Inline(&payload), Flags::SIGNALLED);
        }
        end.qp.ring().unwrap();
        model.settle();
        assert_eq!(finish(&mut end.qp, &mut end.cq), (1, vec![Event::Received(len.into())]));
        // SAFETY: the model writes only while it is stepped.
        let buffer =
            unsafe { slice::from_raw_parts(end.memory.as_ptr().as_ptr(), payload.len() + 1) };
        assert_eq!(buffer, [&payload[..], &[0]].concat());
    }
}

#[test]
fn scatter_to_cqe_is_off_with_64_byte_entries() {
    Options::new().stepped().run_test(|model| short_receives_reach_their_buffers(model, "64"));
}

#[test]
fn scatter_to_cqe_is_off_with_128_byte_entries() {
    Options::new().stepped().run_test(|model| short_receives_reach_their_buffers(model, "128"));
}

#[test]
fn signatures_are_refused_by_name() {
    Options::new().stepped().run_test(|_| {
        set_variable("MLX5_QP_SIGNATURE", "1");
        let error = Mlx5::create_cq(&Context::open(DEVICE).unwrap(), 4).unwrap_err();
        assert!(error.to_string().contains("MLX5_QP_SIGNATURE"), "{error}");
    });
}

#[test]
fn sizes_are_granted_reduced_or_refused() {
    Options::new().stepped().run_test(|_| {
        let context = Context::open(DEVICE).unwrap();
        let domain = ProtectionDomain::new(&context).unwrap();
        let cq = Mlx5::create_cq(&context, 4).unwrap();
        let create = |send, recv, inline| {
            let mut qp = Mlx5::create_qp(&domain, &cq, QueueSizes::new(send, recv, inline))?;
            let (limits, blocks) = (qp.limits(), qp.describe().send_blocks);
            Ok((limits.send_depth, limits.recv_depth, limits.max_inline, blocks))
        };
        assert_eq!(create(0, 0, 0).unwrap(), (1, 4, 0, 1));
        assert_eq!(create(100, 100, 64).unwrap(), (100, 128, 64, 256));
        // The default on mlx5 takes no more of a ring than the usual one.
        assert_eq!(create(127, 127, 92).unwrap(), (127, 128, 92, 512));
        assert_eq!(create(127, 127, 204).unwrap(), (127, 128, 204, 512));
        assert_eq!(create(4, 4, u32::MAX).unwrap(), (4, 4, 972, 64));
        assert_eq!(create(16384, 4, 220).unwrap(), (16384, 4, 64, 32768));
        assert!(matches!(create(1 << 20, 4, 0), Err(Error::DeviceLimit { .. })));
    });
}

#[test]
fn a_wish_for_lists_is_granted_up_to_the_drivers_limit() {
    Options::new().stepped().run_test(|_| {
        let context = Context::open(DEVICE).unwrap();
        let domain = ProtectionDomain::new(&context).unwrap();
        let (cq, plain_cq) = (Mlx5::create_cq(&context, 4), Plain::create_cq(&context, 4));
        for wish in (0..=33).chain([u32::MAX]) {
            let sizes = QueueSizes::new(4, 4, 0).with_gather(wish);
            let direct = Mlx5::create_qp(&domain, cq.as_ref().unwrap(), sizes).unwrap();
            let plain = Plain::create_qp(&domain, plain_cq.as_ref().unwrap(), sizes).unwrap();
            for granted in [direct.shapes().max_gather, plain.shapes().max_gather] {
                assert!((wish.clamp(1, 30)..=30).contains(&granted), "{granted} for {wish}");
            }
        }
    });
}

/// Takes every thread domain that the device has left, for good.
fn exhaust_thread_domains(context: &Arc<Context>) {
    // SAFETY: the context is open.
    let allocate = || unsafe { sys::ibv_alloc_td(context.as_ptr(), &mut Default::default()) };
    assert_ne!(from_fn(|| NonNull::new(allocate())).count(), 0);
}

fn takes_a_lock(end: &Loopback<Mlx5>) -> bool {
    let platform = format!("{:?}", end.qp.platform());
    assert!(platform.contains("needs_lock: "), "{platform}");
    platform.contains("needs_lock: true")
}

#[test]
fn without_blueflame_queue_pairs_ring_without_a_lock() {
    Options::new().no_blueflame().run_test(|model| {
        let context = Context::open(DEVICE).unwrap();
        let mut ends = [(); 4].map(|()| Loopback::<Mlx5>::on(&context));
        thread::scope(|scope| {
            for end in &mut ends {
                assert!(end.qp.describe().blueflame_bytes == 0 && !takes_a_lock(end));
                scope.spawn(|| (0..200).for_each(|value| end.exchange(model, value)));
            }
        });
    });
}

#[test]
fn each_queue_pair_has_a_register_until_they_run_out() {
    Options::new().uar_pages(8).run_test(|model| {
        let context = Context::open(DEVICE).unwrap();
        let create = || [(); 4].map(|()| Loopback::<Mlx5>::on(&context));
        let registers = |ends: &mut [Loopback<Mlx5>]| -> HashSet<_> {
            let descriptions = ends.iter_mut().map(|end| end.qp.describe());
            descriptions.map(|qp| (qp.register, qp.blueflame_bytes)).collect()
        };
        let mut early = create();
        exhaust_thread_domains(&context);
        let mut late = create();
        let (own, shared) = (registers(&mut early), Vec::from_iter(registers(&mut late)));
        assert!(own.len() == 4 && own.iter().all(|&(_, blueflame)| blueflame == 256));
        assert!(matches!(shared[..], [(register, 0)] if !own.contains(&(register, 256))));

        assert!(late.iter().all(takes_a_lock) && !early.iter().any(takes_a_lock));

        thread::scope(|scope| {
            for end in early.iter_mut().chain(&mut late) {
                scope.spawn(|| (0..200).for_each(|value| end.exchange(model, value)));
            }
        });
        model.set_stepped(true);
        late[0].exchange(model, 1);

        drop(early);
        assert_eq!(Loopback::<Mlx5>::on(&context).qp.describe().blueflame_bytes, 256);
    });
}

#[test]
fn a_device_with_no_thread_domain_gets_plain_doorbells() {
    Options::new().uar_pages(8).stepped().run_test(|model| {
        let context = Context::open(DEVICE).unwrap();
        // This leaves libmlx5 a register of its own to give out.
        drop(Loopback::<Plain>::on(&context));
        exhaust_thread_domains(&context);
        let mut end = Loopback::<Mlx5>::on(&context);
        assert_eq!(end.qp.describe().blueflame_bytes, 0);
        (0..100).for_each(|value| end.exchange(model, value));
    });
}

#[test]
fn completions_can_be_retired_after_stopping() {
    Options::new().stepped().run_test(|model| {
        let mut end = Loopback::<Mlx5>::new();
        // SAFETY: the queue is empty, and the memory outlives the queue pair.
        unsafe {
            end.qp.write(Source::Inline(&[1; 200]), end.memory.remote(), None, Flags::empty())
        };
        post_immediate(&mut end.qp, &end.memory, 5);
        end.qp.ring().unwrap();
        model.settle();
        end.qp.stop().unwrap();
        assert_eq!(finish(&mut end.qp, &mut end.cq), (2, vec![Event::Immediate(Imm::new(5))]));

        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        assert!(end.qp.modify(&attr, sys::IBV_QP_STATE).is_err());
    });
}

#[test]
fn a_queue_pair_keeps_and_then_frees_what_it_was_made_from() {
    Options::new().stepped().pedantic().run_test(|_| {
        let context = Context::open(DEVICE).unwrap();
        let domain = ProtectionDomain::new(&context).unwrap();
        let cq = Mlx5::create_cq(&context, 4).unwrap();
        let mut qp = Mlx5::create_qp(&domain, &cq, SIZES).unwrap();
        let weak = Arc::downgrade(&context);
        drop((context, domain, cq));
        qp.stop().unwrap();
        drop(qp);
        assert_eq!(weak.strong_count(), 0, "something still holds the context");
    });
}

/// Raises events on two queues, leaves the last of each unread, and drops both.
fn tear_down_after_events(model: &Model, in_a_panic: bool) {
    let mut ends = [(); 2].map(|()| Loopback::<Mlx5>::new());
    let (before, mut taken) = (model.count(Counter::Events), 0);
    for (end, events) in ends.iter_mut().zip([7, 10]) {
        for value in 0..events {
            taken += end.cq.take_events().unwrap();
            end.cq.arm().unwrap();
            end.exchange(model, value);
        }
    }
    assert_eq!((taken, model.count(Counter::Events) - before), (15, 17));
    if in_a_panic {
        panic::panic_any(OnPurpose);
    }
}

struct OnPurpose;

#[test]
fn teardown_after_events_returns_even_in_a_panic() {
    Options::new().stepped().run_test(|_| {
        for in_a_panic in [false, true] {
            // The sender is dropped after the queues.
            let (running, ended) = channel::<()>();
            let thread = thread::spawn(move || {
                let _running = running;
                tear_down_after_events(&Model::attach().unwrap(), in_a_panic);
            });
            let outcome = ended.recv_timeout(Duration::from_secs(60));
            assert_eq!(outcome, Err(RecvTimeoutError::Disconnected), "teardown hangs");
            let panicked = thread.join().err().map(|payload| payload.is::<OnPurpose>());
            assert_eq!(panicked, in_a_panic.then_some(true));
        }
    });
}
