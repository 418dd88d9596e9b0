//! Sleeping, event loops and the keepalive.

use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use immring::{Channel, ErrorKind, Interest};
use mio::unix::SourceFd;
use mio::{Events, Poll, Token};

use crate::rig::Rig;
use crate::support::*;

everywhere!(
    an_idle_channel_without_a_keepalive_never_wakes,
    an_idle_channel_wakes_only_for_its_keepalive,
    an_edge_triggered_loop_misses_nothing,
    channels_share_nothing_that_limits_an_event_loop,
);

/// How often this thread has gone to sleep, and the CPU time that it has used.
fn usage() -> (i64, Duration) {
    // SAFETY: any bytes are a valid `rusage`, and the call only fills it.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    (usage.ru_nvcsw, time(usage.ru_utime) + time(usage.ru_stime))
}

fn an_idle_channel_without_a_keepalive_never_wakes(rig: &Rig) {
    let (a, b) = rig.pair(&rig.small().peer_timeout(None));
    assert_works(&a, &b);
    // A completion of the traffic above may still be on its way.
    eventually(|| {
        assert!(b.arm(Interest::READABLE).unwrap().is_empty());
        (!readable(&[b.as_fd()], 5 * MOMENT)).then_some(())
    });
    b.set_recv_timeout(Some(10 * MOMENT));
    let before = usage();
    assert_eq!(kind(b.recv()), ErrorKind::TimedOut);
    let after = usage();
    assert!(after.0 - before.0 <= 4 && after.1 - before.1 < 5 * MOMENT, "{before:?} {after:?}");
}

fn an_idle_channel_wakes_only_for_its_keepalive(rig: &Rig) {
    const TICK: Duration = Duration::from_millis(250);
    let (a, b) = rig.pair(&rig.small().peer_timeout(Some(8 * TICK)));
    let (start, mut wake_ups) = (Instant::now(), 0);
    // Until the first probe, which the peer's device answers by itself. tcp and shm ask the kernel
    // in its place, so they are watched for longer than a probe would take to come.
    let (doorbells, probes) = (b.stats().doorbells, !matches!(rig, Rig::Software(_)));
    while b.stats().doorbells == doorbells && (probes || start.elapsed() < 4 * TICK) {
        assert!(readable(&[b.as_fd()], PATIENCE));
        assert!(b.arm(Interest::READABLE).unwrap().is_empty());
        wake_ups += 1;
    }
    let ticks = start.elapsed().div_duration_f32(TICK) as u32 + 1;
    assert!(wake_ups <= ticks + 3, "{wake_ups} wake-ups in {ticks} ticks");
    assert_eq!(b.stats().doorbells > doorbells, probes);
    assert_eq!((b.stats().writes, b.stats().control_sends), (0, 0));
    assert_works(&a, &b);
}

fn watch(poll: &Poll, channel: &Channel, token: usize) {
    let source = &mut SourceFd(&channel.as_raw_fd());
    poll.registry().register(source, Token(token), mio::Interest::READABLE).unwrap();
}

/// One thread drives both ends, and touches an end only when mio has named it.
fn an_edge_triggered_loop_misses_nothing(rig: &Rig) {
    const COUNT: usize = 150;
    let (a, b) = rig.pair(&rig.sleepy());
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(2));
    watch(&poll, &a, 0);
    watch(&poll, &b, 1);
    let advance = |(channel, sent, received): &mut (Channel, usize, usize)| loop {
        let mut interest = Interest::empty();
        interest.set(Interest::WRITABLE, *sent < COUNT);
        interest.set(Interest::READABLE, *received < COUNT);
        if interest.is_empty() {
            if done(channel.try_close()).is_some() {
                return true;
            }
            interest = Interest::CLOSED;
        }
        let ready = channel.arm(interest).unwrap();
        if ready.is_empty() {
            return false;
        }
        if ready.contains(Interest::READABLE) {
            assert_eq!(channel.try_recv().unwrap().unwrap().to_vec(), nth(*received));
            *received += 1;
        }
        if ready.contains(Interest::WRITABLE) && done(channel.try_send(&nth(*sent))).is_some() {
            *sent += 1;
        }
    };
    let mut ends = [(a, 0, 0), (b, 0, 0)];
    let mut closed = ends.each_mut().map(advance);
    while closed != [true; 2] {
        poll.poll(&mut events, Some(PATIENCE)).unwrap();
        assert!(!events.is_empty(), "a wake-up was lost");
        for Token(end) in events.iter().map(|event| event.token()) {
            closed[end] = advance(&mut ends[end]);
        }
    }
}

/// Linux allows 500 paths from one descriptor through nested epoll instances. If channels had a
/// descriptor in common, no event loop could watch more than that many.
fn channels_share_nothing_that_limits_an_event_loop(rig: &Rig) {
    let pairs = [(); 4].map(|()| rig.pair(&rig.small()));
    let loops = [(); 64].map(|()| Poll::new().unwrap());
    for (a, b) in &pairs {
        for poll in &loops {
            watch(poll, a, 0);
            watch(poll, b, 1);
        }
        assert_works(a, b);
    }
}
