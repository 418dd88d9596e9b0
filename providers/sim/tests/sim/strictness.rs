//! Every broken rule is named, and fails the connection.

use immring_core::provider::{
    Access, Capabilities, CompletionQueue, Event, Flags, Limits, QueuePair, Remote, Source, Status,
    Ticket,
};
use immring_sim::{Error, Fabric, Options, Side, Transport, Violation};

use crate::rig::{End, LEN, QUIET, SIGNALLED, ends, fabric, iwarp};

type Breach = fn(&mut End<'_>, &mut End<'_>);

#[track_caller]
fn assert_caught(adjust: fn(&mut Options), violation: Violation, status: Status, breach: Breach) {
    let fabric = fabric(|options| {
        (options.send_depth, options.recv_depth) = (2, 2);
        adjust(options);
    });
    let [mut a, mut b] = ends(&fabric);
    breach(&mut a, &mut b);
    a.ring();
    assert_eq!(Side::BOTH.map(|side| fabric.borrow().violation(side)), [Some(violation), None]);
    let failure = a.events().into_iter().find(|event| matches!(event, Event::Failed(_)));
    assert_eq!(failure, Some(Event::Failed(status)));
    assert_eq!(b.bytes(), [0; LEN]);
}

#[test]
fn keys_bounds_and_rights() {
    let remote = |violation, breach| assert_caught(|_| {}, violation, Status::RemoteAccess, breach);
    remote(Violation::RemoteKey, |a, b| {
        let to = Remote { key: b.region.local_key, ..b.region.remote(0) };
        a.write(Source::Inline(&[1]), to, QUIET);
    });
    remote(Violation::RemoteKey, |a, _| a.write(Source::Inline(&[1]), a.region.remote(0), QUIET));
    remote(Violation::RemoteBounds, |a, b| {
        a.write(Source::Inline(&[1, 1]), b.region.remote(LEN as u64 - 1), QUIET);
    });
    remote(Violation::RemoteBounds, |a, b| a.add(b.region.remote(8u64.wrapping_neg())));
    remote(Violation::RemoteRights, |a, b| {
        a.write(Source::Inline(&[1]), b.register(Access::REMOTE_READ).unwrap().remote(0), QUIET);
    });
    remote(Violation::RemoteRights, |a, b| {
        a.add(b.register(Access::all() - Access::REMOTE_ATOMIC).unwrap().remote(0));
    });

    let local =
        |violation, breach| assert_caught(|_| {}, violation, Status::LocalProtection, breach);
    local(Violation::LocalKey, |a, b| a.write(b.source(1), b.region.remote(0), QUIET));
    local(Violation::LocalBounds, |a, b| a.write(a.source(u32::MAX), b.region.remote(0), QUIET));
    local(Violation::LocalRights, |a, b| {
        a.read(b.region.remote(0), a.register(Access::empty()).unwrap().local(0, 1), QUIET);
    });
}

#[test]
fn what_only_hardware_refuses() {
    assert_caught(iwarp, Violation::LocalRights, Status::LocalProtection, |a, b| {
        a.read(b.region.remote(0), a.register(Access::LOCAL_WRITE).unwrap().local(0, 1), QUIET);
    });
    assert_caught(iwarp, Violation::RemoteKey, Status::Flushed, |a, _| {
        a.post_recv(1);
        a.write(Source::Inline(&[]), Remote { addr: 0, key: 0 }, QUIET);
    });
    let short = |options: &mut Options| options.max_request = 8;
    assert_caught(short, Violation::RequestTooLong, Status::LocalLength, |a, b| {
        a.fill(1);
        a.write(a.source(9), b.region.remote(0), QUIET);
    });
}

#[test]
fn receives() {
    let rnr = |breach| {
        assert_caught(|_| {}, Violation::ReceiverNotReady, Status::ReceiverNotReady, breach);
    };
    rnr(|a, _| a.send(Source::Inline(&[]), QUIET));
    rnr(|a, b| a.notify(b.region.remote(0)));
    assert_caught(iwarp, Violation::ReceiverNotReady, Status::Flushed, |a, _| {
        a.post_recv(1);
        a.send(Source::Inline(&[]), QUIET);
    });
    assert_caught(
        |_| {},
        Violation::ReceiveTooShort,
        Status::RemoteInvalidRequest,
        |a, b| {
            b.post_recv(1);
            a.send(Source::Inline(&[1, 1]), QUIET);
        },
    );
}

#[test]
fn overruns() {
    // Executed, even reported, but not retired.
    assert_caught(
        |_| {},
        Violation::SendQueueOverrun,
        Status::Overrun,
        |a, b| {
            for _ in 0..3 {
                a.write(Source::Inline(&[]), b.region.remote(0), SIGNALLED);
                a.ring();
            }
        },
    );
    // One is consumed, but not polled.
    assert_caught(
        |_| {},
        Violation::RecvQueueOverrun,
        Status::Overrun,
        |a, b| {
            a.post_recv(1);
            a.post_recv(1);
            b.send(Source::Inline(&[]), QUIET);
            b.ring();
            a.post_recv(1);
        },
    );
    let shallow = |options: &mut Options| options.completion_depth = Some(1);
    assert_caught(shallow, Violation::CompletionQueueOverrun, Status::Overrun, |a, b| {
        for _ in 0..2 {
            a.write(Source::Inline(&[]), b.region.remote(0), SIGNALLED);
        }
    });
}

#[test]
fn posting_rules() {
    let roce = |violation, breach| assert_caught(|_| {}, violation, Status::LocalOperation, breach);
    roce(Violation::InlineTooLong, |a, _| a.send(Source::Inline(&[0; 65]), QUIET));
    roce(Violation::MisalignedAtomic, |a, b| a.add(b.region.remote(4)));
    roce(Violation::FencedRead, |a, b| {
        a.read(b.region.remote(0), a.region.local(0, 1), Flags::FENCE);
    });
    roce(Violation::EmptyReceive, |a, _| a.post_recv(0));

    let lacks =
        |breach| assert_caught(iwarp, Violation::Unsupported, Status::LocalOperation, breach);
    lacks(|a, b| a.notify(b.region.remote(0)));
    lacks(|a, b| a.add(b.region.remote(0)));
}

#[test]
fn tickets_come_back_once_and_in_order() {
    for (polls, retired) in [(0, &[0][..]), (2, &[1]), (2, &[0, 0]), (1, &[0, 1]), (2, &[9])] {
        let fabric = fabric(|_| {});
        let [mut a, b] = ends(&fabric);
        a.write(Source::Inline(&[]), b.region.remote(0), SIGNALLED);
        a.write(Source::Inline(&[]), b.region.remote(0), SIGNALLED);
        a.ring();
        for _ in 0..polls {
            a.completions.poll().unwrap();
        }
        for &ticket in retired {
            assert_eq!(fabric.borrow().violation(Side::A), None);
            unsafe { a.queue.retire(Ticket(ticket)) };
        }
        assert_eq!(fabric.borrow().violation(Side::A), Some(Violation::Retire));
    }
}

#[test]
fn nothing_is_posted_after_stop() {
    let fabric = fabric(|_| {});
    let [mut a, _b] = ends(&fabric);
    a.queue.stop().unwrap();
    a.post_recv(1);
    assert_eq!(fabric.borrow().violation(Side::A), Some(Violation::PostedAfterStop));
}

#[test]
fn impossible_set_ups_are_refused() {
    let refusal = |adjust: fn(&mut Options)| {
        let mut options = Options::default();
        adjust(&mut options);
        Fabric::new(options).unwrap_err()
    };
    assert_eq!(refusal(|it| it.send_depth = 0), Error::SendDepth(0));
    assert_eq!(refusal(|it| it.send_depth = 129), Error::SendDepth(129));
    assert_eq!(refusal(|it| it.recv_depth = 257), Error::RecvDepth(257));
    assert_eq!(refusal(|it| it.max_inline = 65), Error::Inline { asked: 65, room: 64 });

    let fabric = fabric(|it| it.transport = Transport::Iwarp);
    let [mut a, _b] = ends(&fabric);
    let set =
        |capabilities| fabric.borrow_mut().set_limits(Side::A, Limits::new(1, 1, 0, capabilities));
    assert_eq!(set(Capabilities::IMMEDIATE), Err(Error::Capabilities));
    assert_eq!(set(Capabilities::empty()), Ok(()));
    assert_eq!(a.queue.limits().send_depth, 1);
    a.post_recv(1);
    assert_eq!(set(Capabilities::empty()), Err(Error::InUse));
    assert_eq!(a.register(Access::REMOTE_WRITE), Err(Error::Access));
}

#[test]
fn a_freed_key_goes_to_the_next_registration() {
    let fabric = fabric(|_| {});
    let [a, _b] = ends(&fabric);
    for _ in 1..64 {
        a.register(Access::empty()).unwrap();
    }
    assert_eq!(a.register(Access::empty()), Err(Error::Registrations));
    assert!(fabric.borrow_mut().deregister(Side::A, a.region.local_key));
    assert!(!fabric.borrow_mut().deregister(Side::A, a.region.local_key));
    assert_eq!(a.register(Access::empty()), Ok(a.region));
}
