//! The plain provider, beyond the conformance suite.

use immring_core::provider::{CompletionQueue, Event, Flags, Local, QueuePair, Remote, Source};
use immring_verbs::Region;

use crate::support::{End, eventually, next_event};

const NOWHERE: Remote = Remote { addr: 0, key: 0 };

fn finish(end: &mut End) {
    end.qp.ring().unwrap();
    let Event::Finished(ticket) = next_event(end) else { panic!("the request failed") };
    // SAFETY: the ticket was just polled.
    assert_eq!(unsafe { end.qp.retire(ticket) }, 1);
}

/// Sends one message, and checks that it arrives.
fn deliver(from: &mut End, source: Source<'_>, to: &mut End, inbox: &Region, expected: &[u8]) {
    // SAFETY: each request is finished before the next, and the inbox is read only once filled.
    unsafe {
        to.qp.post_recv(inbox.local(0, 4096));
        from.qp.send(source, Flags::SIGNALLED);
        finish(from);
        let arrival = eventually(|| {
            // siw can sit on a connection's first message until more bytes follow.
            from.qp.write(Source::Inline(&[]), NOWHERE, None, Flags::SIGNALLED);
            finish(from);
            to.cq.as_mut().unwrap().poll()
        });
        assert_eq!(arrival.event, Event::Received(expected.len() as u32));
        assert_eq!(std::slice::from_raw_parts(inbox.as_ptr().as_ptr(), expected.len()), expected);
    }
}

mod rdma_device {
    use immring_conformance::device::readable;
    use immring_verbs::{DeviceCq, Error, ProtectionDomain};

    use super::*;
    use crate::support::{PATIENCE, alone, in_forked_child, new_qp, page, test_device, test_pair};

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn the_inline_limit_adapts_and_can_be_filled() {
        for (wish, least) in [(0, 0), (64, 32), (4000, 32)] {
            let (mut first, mut second) = test_pair(wish);
            let granted = first.qp.limits().max_inline;
            assert!((least..=wish).contains(&granted), "{granted} of {wish}");
            let (outbox, inbox) = (page(&first), page(&second));
            let bytes: Vec<u8> = (0..granted).map(|index| index as u8 | 1).collect();
            deliver(&mut first, Source::Inline(&bytes), &mut second, &inbox, &bytes);
            let longer = Source::Registered(outbox.local(0, granted + 1));
            deliver(&mut first, longer, &mut second, &inbox, &vec![0; bytes.len() + 1]);
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn an_empty_read_takes_no_length_from_an_earlier_request() {
        let (mut first, mut second) = test_pair(64);
        let inbox = page(&second);
        for _ in 0..16 {
            deliver(
                &mut first,
                Source::Inline(b"fills a slot"),
                &mut second,
                &inbox,
                b"fills a slot",
            );
        }
        for _ in 0..8 {
            // SAFETY: the request names no memory, and is finished at once.
            unsafe { first.qp.read(NOWHERE, Local { addr: 0, len: 0, key: 0 }, Flags::SIGNALLED) };
            finish(&mut first);
        }
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn teardown_waits_for_no_event_whether_taken_or_not() {
        let (mut first, mut second) = test_pair(64);
        let inbox = page(&second);
        for end in [&mut first, &mut second] {
            end.cq.as_mut().unwrap().arm().unwrap();
        }
        deliver(&mut first, Source::Inline(b"wake"), &mut second, &inbox, b"wake");
        for end in [&first, &second] {
            assert!(readable(&[end.cq.as_ref().unwrap().event_fd()], PATIENCE));
        }
        assert_eq!(first.cq.as_mut().unwrap().take_events().unwrap(), 1);
        // The completion queues go first: their queue pairs keep what they need.
        drop((first.cq.take(), second.cq.take()));
        let teardown = std::thread::spawn({
            let queue_pairs = (first.qp, second.qp);
            move || drop(queue_pairs)
        });
        eventually(|| teardown.is_finished().then_some(()));
    }

    #[test]
    #[ignore = "needs an RDMA device: run `cargo xtask test`"]
    fn a_forked_child_that_drops_everything_harms_nothing() {
        if !alone() {
            return;
        }
        let (first, second) = test_pair(64);
        let inbox = page(&second);
        let all = in_forked_child((first, second, inbox), |(mut first, _, _)| {
            let inherited = ProtectionDomain::new(first.domain.context());
            new_qp(&test_device());
            matches!(inherited, Err(Error::Forked))
                && matches!(first.connection.poll_disconnected(), Err(Error::Forked))
        });
        let (mut first, mut second, inbox) = all;
        deliver(&mut first, Source::Inline(b"intact"), &mut second, &inbox, b"intact");
        assert!(!second.connection.poll_disconnected().unwrap());
    }
}

mod in_guest {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::task::Wake;

    use immring_conformance::Shape;
    use immring_conformance::device::DeviceHarness;
    use immring_verbs::{AsyncFailure, Bootstrap, Context, DeviceCq, DeviceQp, Driver, Plain};

    use super::*;
    use crate::support::RXE;

    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn an_overflow_reaches_its_own_queue_and_does_not_block_teardown() {
        let context = Context::open("rxe0").unwrap();
        let cq = Plain::create_cq(&context, 1).unwrap();
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        cq.watch().set_waker(woken.clone().into());
        let shape = Shape { send_depth: 16, recv_depth: 1, max_inline: 0 };
        let mut harness = DeviceHarness::<Plain>::on("rxe0", RXE, Bootstrap::Cm);
        let (mut first, second) = harness.pair::<Plain, Plain>(shape, Some(&cq));
        for _ in 0..=cq.capacity() {
            // SAFETY: the requests name no memory, and fit the send queue.
            unsafe { first.qp.write(Source::Inline(&[]), NOWHERE, None, Flags::SIGNALLED) };
        }
        first.qp.ring().unwrap();
        eventually(|| {
            context.dispatch_events().unwrap();
            woken.0.load(SeqCst).then_some(())
        });
        assert_eq!(cq.watch().failure(), Some(AsyncFailure::CompletionQueue));
        assert_eq!(second.cq.as_ref().unwrap().watch().failure(), None);
        assert_eq!(second.qp.watch().failure(), None);
        drop(first);
        let teardown = std::thread::spawn(move || drop(cq));
        eventually(|| teardown.is_finished().then_some(()));
    }
}
