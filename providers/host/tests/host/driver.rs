//! Queue pairs with no channel on them.

use std::fmt::Debug;
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use immring::driver::{
    Atomic, Capabilities, Completion, Listener, Memory, Opening, Payload, QueuePair, Request,
    ShapeError, Status,
};
use immring::transfer::{Refusal, Rights};
use immring::{Config, ErrorKind, Result, Transport};

use crate::fork::{assert_forked, in_child};
use crate::rig::Rig;
use crate::support::*;

everywhere_and_on_verbs!(
    every_operation_is_reported_with_its_facts,
    the_longest_list_is_granted_and_carried,
    a_bad_request_is_refused_and_the_queue_pair_goes_on,
    a_full_queue_of_quiet_requests_drains,
    a_failure_names_its_request,
    dropped_memory_outlives_its_work,
    a_peer_that_leaves_is_noticed_after_its_last_message,
    the_descriptor_wakes_an_event_loop,
    a_forked_child_is_refused,
);

const AREA: usize = 1 << 16;
const DEPTH: u32 = 8;

struct End {
    queue: QueuePair,
    memory: Memory,
}

impl End {
    fn open(mut opening: Opening) -> Self {
        let mut rights = Rights::all();
        rights.set(Rights::ATOMIC, opening.limits().capabilities.contains(Capabilities::ATOMICS));
        let memory = opening.memory(AREA, rights).unwrap();
        opening.post_recv(0, memory.span(0..1)).unwrap();
        Self { queue: opening.establish().unwrap(), memory }
    }

    #[track_caller]
    fn next(&mut self) -> Completion {
        promptly(|| self.queue.wait(Some(PATIENCE))).unwrap()
    }

    /// Posts one request and waits for it.
    #[track_caller]
    fn carry_out(queue: &mut QueuePair, request: Request<'_>) {
        queue.post(77, request).unwrap();
        assert_eq!(queue.wait(Some(PATIENCE)).unwrap(), Completion::Finished { tag: 77 });
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        assert_eq!(self.memory.copy_to(offset, &mut bytes), len);
        bytes
    }

    /// Whether the provider is one that keeps every fact.
    fn keeps_facts(&self) -> bool {
        !matches!(self.queue.provider(), "tcp" | "shm")
    }

    fn can(&self, capability: Capabilities) -> bool {
        self.queue.limits().capabilities.contains(capability)
    }
}

/// Two ends that have greeted each other, the dialling one first, and have nothing posted.
fn ends(rig: &Rig) -> (End, End) {
    ends_with(rig, rig.small().send_depth(DEPTH).receives(DEPTH))
}

fn ends_with(rig: &Rig, config: Config) -> (End, End) {
    let greet = |opening, is_dialler| {
        let mut end = End::open(opening);
        let hello = Request::send(Payload::Inline(&[0]), None);
        if is_dialler {
            end.queue.post(1, hello).unwrap();
        }
        let mut completions = vec![end.next()];
        if !is_dialler {
            end.queue.post(1, hello).unwrap();
        }
        completions.push(end.next());
        assert!(completions.contains(&Completion::Received { tag: 0, len: 1, imm: None }));
        assert!(completions.contains(&Completion::Finished { tag: 1 }));
        end
    };
    if let Rig::Sim(options) = rig {
        let (a, b) = Opening::pair(*options, &config).unwrap();
        return both(|| greet(a, true), move || greet(b, false));
    }
    let mut listener = Listener::bind(rig.any_port(), &config).unwrap();
    let address = listener.local_addr();
    both(
        || greet(Opening::dial(address, &config).unwrap(), true),
        move || greet(listener.accept(Some(PATIENCE)).unwrap(), false),
    )
}

fn every_operation_is_reported_with_its_facts(rig: &Rig) {
    let (mut a, mut b) = ends(rig);
    let (shapes, bytes) = (a.queue.shapes(), pattern(1, 9000));
    assert_eq!(shapes.max_gather >= 4, a.keeps_facts(), "{shapes:?}");
    assert_eq!(shapes.send_with_imm, a.keeps_facts() && !rig.is_iwarp());
    a.memory.copy_from(0, &bytes);
    let ranges = [5000..9000, 7..7, 0..1, 1..5000];
    let ranges = &ranges[..4.min(shapes.max_gather as usize)];
    let spans: Vec<_> = ranges.iter().map(|range| a.memory.span(range.clone())).collect();
    let joined: Vec<u8> = ranges.iter().flat_map(|range| bytes[range.clone()].to_vec()).collect();
    let (list, len) = (Payload::Gather(&spans), joined.len());

    let imm = shapes.send_with_imm.then_some(0x0102_0304);
    b.queue.post_recv(5, b.memory.span(100..100 + len)).unwrap();
    // On shm, only the receiver's own calls place a long SEND.
    let send = || End::carry_out(&mut a.queue, Request::send(list, imm));
    assert_eq!(both(send, || b.next()).1, Completion::Received { tag: 5, len, imm });
    assert!(b.bytes(100, len) == joined);

    let place = b.memory.token().part(20_000..).unwrap();
    if a.can(Capabilities::IMMEDIATE) {
        b.queue.post_recv(6, b.memory.span(0..1)).unwrap();
        End::carry_out(&mut a.queue, Request::write(list, place, Some(9)));
        assert_eq!(
            b.next(),
            Completion::Written { tag: 6, len: b.keeps_facts().then_some(len), imm: 9 }
        );
    } else {
        End::carry_out(&mut a.queue, Request::write(list, place, None));
    }
    End::carry_out(&mut a.queue, Request::read(place, a.memory.span(30_000..30_000 + len)));
    assert!(a.bytes(30_000, len) == joined);

    if a.can(Capabilities::ATOMICS) {
        let word = b.memory.token().part(40_000..).unwrap();
        for _ in 0..2 {
            let add = Request::atomic(Atomic::FetchAdd(21), word, a.memory.span(0..8));
            End::carry_out(&mut a.queue, add.fenced());
        }
        assert_eq!([a.bytes(0, 8), b.bytes(40_000, 8)], [21_u64, 42].map(u64::to_ne_bytes));
    }
}

fn the_longest_list_is_granted_and_carried(rig: &Rig) {
    let (mut a, mut b) = ends_with(rig, rig.small().max_gather(u32::MAX));
    let longest = a.queue.shapes().max_gather as usize;
    let stated = [("mlx5", 30), ("rxe", 32), ("siw", 6), ("tcp", 1), ("shm", 1)];
    let stated = stated.into_iter().find(|(provider, _)| *provider == a.queue.provider());
    assert!(stated.map_or(longest > 1, |(_, spans)| spans == longest), "{longest}");
    let mut bytes = pattern(3, longest);
    a.memory.copy_from(0, &bytes);
    let spans: Vec<_> = (0..longest).rev().map(|at| a.memory.span(at..at + 1)).collect();
    b.queue.post_recv(1, b.memory.span(0..longest)).unwrap();
    End::carry_out(&mut a.queue, Request::send(Payload::Gather(&spans), None));
    assert_eq!(b.next(), Completion::Received { tag: 1, len: longest, imm: None });
    bytes.reverse();
    assert_eq!(b.bytes(0, longest), bytes);
}

#[track_caller]
fn assert_refused<E>(result: Result<()>, cause: E)
where
    E: std::error::Error + Debug + PartialEq + 'static,
{
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.is_fatal()), (ErrorKind::Refused, false), "{error}");
    assert_eq!(error.get_ref().unwrap().downcast_ref(), Some(&cause));
}

fn a_bad_request_is_refused_and_the_queue_pair_goes_on(rig: &Rig) {
    let (mut a, mut b) = ends(rig);
    let (limits, shapes, to) = (a.queue.limits(), a.queue.shapes(), b.memory.token());
    let (word, byte) = (a.memory.span(0..8), Payload::Inline(&[1]));
    let mut post = |request| a.queue.post(0, request);

    let (max, many) = (shapes.max_gather, vec![word; shapes.max_gather as usize + 1]);
    assert_refused(
        post(Request::send(Payload::Gather(&many), None)),
        ShapeError::TooManySpans { max },
    );
    let (max, long) = (limits.max_inline, vec![1; limits.max_inline as usize + 1]);
    assert_refused(
        post(Request::send(Payload::Inline(&long), None)),
        ShapeError::InlineTooLong { max },
    );
    if !shapes.send_with_imm {
        assert_refused(post(Request::send(byte, Some(1))), ShapeError::SendWithImm);
    }
    if rig.is_iwarp() {
        assert_refused(post(Request::write(byte, to, Some(1))), ShapeError::WriteWithImm);
    }

    let private = b.queue.memory(8, Rights::empty()).unwrap();
    let add = |at, into| Request::atomic(Atomic::FetchAdd(1), at, into);
    let misaligned = if rig.is_iwarp() { Refusal::NoAtomics } else { Refusal::Misaligned };
    #[allow(clippy::reversed_empty_ranges, reason = "it is to be refused")]
    for (request, refusal) in [
        (Request::read(to, a.memory.span(1..AREA + 1)), Refusal::OutsideBuffer),
        (Request::read(to, a.memory.span(9..8)), Refusal::OutsideBuffer),
        (Request::read(to, b.memory.span(0..8)), Refusal::ForeignRegion),
        (Request::read(to.part(..7).unwrap(), word), Refusal::OutsideGrant),
        (Request::write(byte, to.part(..0).unwrap(), None), Refusal::OutsideGrant),
        (Request::write(byte, private.token(), None), Refusal::NotGranted),
        (add(to.part(4..).unwrap(), word), misaligned),
        (add(to, a.memory.span(0..4)), misaligned),
    ] {
        assert_refused(post(request), immring_core::Error::Refused(refusal));
    }
    assert_eq!(kind(post(Request::read(to, word).fenced())), ErrorKind::Refused);
    if matches!(rig, Rig::Sim(_)) && rig.is_iwarp() {
        let sink = a.queue.memory(8, Rights::empty()).unwrap();
        assert_eq!(kind(a.queue.post(0, Request::read(to, sink.span(0..8)))), ErrorKind::Refused);
    }
    assert_eq!(kind(b.queue.post_recv(0, b.memory.span(0..0))), ErrorKind::Refused);
    assert_eq!(kind(b.queue.post_recv(0, word)), ErrorKind::Refused);

    (0..DEPTH).for_each(|tag| b.queue.post_recv(tag.into(), b.memory.span(8..9)).unwrap());
    assert_eq!(kind(b.queue.post_recv(99, b.memory.span(8..9))), ErrorKind::WouldBlock);
    End::carry_out(&mut a.queue, Request::send(byte, None));
    assert_eq!(b.next(), Completion::Received { tag: 0, len: 1, imm: None });
    assert_eq!(b.bytes(0, 9), [0, 0, 0, 0, 0, 0, 0, 0, 1]);
}

fn a_full_queue_of_quiet_requests_drains(rig: &Rig) {
    let (mut a, b) = ends(rig);
    assert_eq!(a.queue.limits().send_depth, DEPTH);
    let post = |queue: &mut QueuePair, tag: u64| {
        let place = b.memory.token().part(tag..).unwrap();
        queue.post(tag, Request::write(Payload::Inline(&[tag as u8]), place, None).quiet())
    };
    for tags in (0..5).map(|round| round * u64::from(DEPTH)..(round + 1) * u64::from(DEPTH)) {
        tags.clone().for_each(|tag| post(&mut a.queue, tag).unwrap());
        assert_eq!(kind(post(&mut a.queue, 99)), ErrorKind::WouldBlock);
        tags.for_each(|tag| assert_eq!(a.next(), Completion::Finished { tag }));
    }
    let expected: Vec<_> = (0..5 * DEPTH as u8).collect();
    eventually(|| (b.bytes(0, expected.len()) == expected).then_some(()));
    assert_eq!(kind(a.queue.wait(Some(MOMENT))), ErrorKind::TimedOut);
}

fn a_failure_names_its_request(rig: &Rig) {
    let (mut a, b) = ends(rig);
    let revoked = b.queue.memory(64, Rights::READ).unwrap().token();
    let spans = vec![a.memory.span(0..8); a.queue.shapes().max_gather as usize];
    let write = Request::write(Payload::Gather(&spans), b.memory.token(), None).quiet();
    for (tag, request) in (10..).zip([write, write, Request::read(revoked, spans[0]).quiet()]) {
        a.queue.post(tag, request).unwrap();
    }
    let error = loop {
        match a.queue.wait(Some(PATIENCE)) {
            Ok(completion) => assert!(matches!(completion, Completion::Finished { tag: 10 | 11 })),
            Err(error) => break error,
        }
    };
    assert!(error.is_fatal(), "{error}");
    assert_eq!(a.queue.post(0, write).unwrap_err().to_string(), error.to_string());
    assert_eq!([kind(a.queue.ring()), kind(a.queue.poll())], [error.kind(); 2]);
    // iWARP only drops the connection.
    if !rig.is_iwarp() {
        let failure = a.queue.failure().unwrap();
        assert_eq!((error.kind(), failure.status), (ErrorKind::Access, Status::RemoteAccess));
        assert_eq!((failure.request, failure.receive), (a.keeps_facts().then_some(12), None));
        let in_text = failure.vendor_syndrome.map(|code| format!("vendor syndrome {code:#x}"));
        assert!(error.to_string().contains(&in_text.unwrap_or_default()), "{error}");
    }
}

fn dropped_memory_outlives_its_work(rig: &Rig) {
    let (mut a, mut b) = ends(rig);
    let [from, into] = [&a, &b].map(|end| end.queue.memory(AREA, Rights::empty()).unwrap());
    let bytes = pattern(2, AREA);
    from.copy_from(0, &bytes);
    b.queue.post_recv(1, into.span(0..AREA)).unwrap();
    b.queue.post_recv(2, b.memory.span(0..AREA)).unwrap();
    for tag in [3, 4] {
        a.queue.post(tag, Request::send(Payload::Gather(&[from.span(0..AREA)]), None)).unwrap();
    }
    drop((from, into));
    let (finished, received) = both(|| [a.next(), a.next()], || [b.next(), b.next()]);
    assert_eq!(finished, [3, 4].map(|tag| Completion::Finished { tag }));
    assert_eq!(received, [1, 2].map(|tag| Completion::Received { tag, len: AREA, imm: None }));
    assert!(b.bytes(0, AREA) == bytes);
}

fn a_peer_that_leaves_is_noticed_after_its_last_message(rig: &Rig) {
    for sleeps in [true, false] {
        let (mut a, mut b) = ends(rig);
        b.queue.post_recv(1, b.memory.span(0..8)).unwrap();
        a.queue.post(0, Request::send(Payload::Inline(b"bye"), None).quiet()).unwrap();
        a.queue.post(0, Request::read(b.memory.token(), a.memory.span(0..1))).unwrap();
        assert_eq!([a.next(), a.next()], [Completion::Finished { tag: 0 }; 2]);
        drop(a);
        thread::sleep(MOMENT);
        assert_eq!(b.next(), Completion::Received { tag: 1, len: 3, imm: None });
        let error = match sleeps {
            true => promptly(|| b.queue.wait(Some(PATIENCE))).unwrap_err(),
            false => eventually(|| b.queue.poll().map(|it| assert_eq!(it, None)).err()),
        };
        assert_eq!((error.kind(), error.is_fatal()), (ErrorKind::Disconnected, true), "{error}");
    }
}

fn the_descriptor_wakes_an_event_loop(rig: &Rig) {
    let (mut a, mut b) = ends(rig);
    for tag in 0..20 {
        b.queue.post_recv(tag, b.memory.span(0..8)).unwrap();
        assert_eq!(kind(b.queue.wait(Some(Duration::ZERO))), ErrorKind::TimedOut);
        End::carry_out(&mut a.queue, Request::send(Payload::Inline(b"wake"), None));
        let completion = eventually(|| {
            assert!(readable(&[b.queue.as_fd()], PATIENCE));
            b.queue.wait(Some(Duration::ZERO)).ok()
        });
        assert_eq!(completion, Completion::Received { tag, len: 4, imm: None });
    }
}

fn a_forked_child_is_refused(rig: &Rig) {
    let (mut a, b) = in_child(ends(rig), |(mut a, _b)| {
        assert_forked(a.queue.post(0, Request::send(Payload::Inline(&[]), None)));
        assert_forked(a.queue.post_recv(0, a.memory.span(0..1)));
        assert_forked(a.queue.memory(1, Rights::empty()));
        assert_forked(a.queue.ring());
        assert_forked(a.queue.poll());
        assert_forked(a.queue.wait(None));
    });
    End::carry_out(&mut a.queue, Request::read(b.memory.token(), a.memory.span(0..8)));
}

/// MPA lets the accepting end speak only once the other has, which a nudge does in its place.
#[test]
fn nudges_open_an_iwarp_connection_unseen() {
    let config = Rig::Software(Transport::TCP).small().send_depth(2);
    let mut listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let address = listener.local_addr();
    let (mut a, mut b) = both(
        || End::open(Opening::dial(address, &config).unwrap()),
        move || End::open(listener.accept(Some(PATIENCE)).unwrap()),
    );
    b.queue.post(1, Request::send(Payload::Inline(&[1]), None)).unwrap();
    let (received, _) = both(|| a.next(), || b.next());
    assert_eq!(received, Completion::Received { tag: 0, len: 1, imm: None });
    let write = Request::write(Payload::Inline(&[]), b.memory.token(), None);
    let posted = [2, 3, 4].map(|tag| done(a.queue.post(tag, write)).is_some());
    assert_eq!(posted, [true, true, false]);
    assert_eq!([a.next(), a.next()], [2, 3].map(|tag| Completion::Finished { tag }));
}

#[test]
fn connecting_fails_with_its_cause() {
    let (a, b) =
        Opening::pair(Default::default(), &Config::new().connect_timeout(PATIENCE)).unwrap();
    let (established, ()) = both(
        || promptly(|| a.establish()),
        move || {
            thread::sleep(MOMENT);
            drop(b)
        },
    );
    assert_eq!(kind(established), ErrorKind::Disconnected);

    let auto = Config::new().transport(Transport::AUTO);
    assert_eq!(kind(Listener::bind("127.0.0.1:0", &auto)), ErrorKind::InvalidConfig);

    let config = Config::new().transport(Transport::TCP).connect_timeout(MOMENT);
    let mut listener = Listener::bind("127.0.0.1:0", &config.clone().accept_if(|_| false)).unwrap();
    let address = listener.local_addr();
    let connect = |config: &Config| Opening::dial(address, config).and_then(Opening::establish);
    assert_eq!(kind(listener.accept(Some(MOMENT))), ErrorKind::TimedOut);
    assert_eq!(kind(connect(&config)), ErrorKind::TimedOut);
    assert_eq!(kind(listener.accept(Some(PATIENCE))), ErrorKind::ConnectionRefused);
    drop(listener);
    assert_eq!(kind(connect(&config.connect_timeout(PATIENCE))), ErrorKind::ConnectionRefused);
}
