//! `post_request` and `poll_report`. A provider that leaves them to their defaults must refuse what
//! it cannot do, and may leave facts out, but never state a wrong one.

use std::fmt::Debug;

use immring_core::provider::{
    Capabilities, Event, Gather, Imm, Local, Remote, Request, ShapeError, Source, Status,
};

use super::errors::FORGERY;
use super::operations::{TO, each_payload};
use super::{QUIET, SIGNALLED};
use crate::pages::{PAGE, pattern};
use crate::pair::Pair;
use crate::peer::{Blame, LARGE, SCRATCH};

/// Its bytes all differ, so that any swap shows.
const IMM: Imm = Imm::new(0x89ab_cdef);

#[track_caller]
fn assert_fact<T: Debug + PartialEq>(
    pair: &Pair<'_>,
    found: Option<T>,
    truth: Option<T>,
    what: &str,
) {
    if pair.keeps_facts || found.is_some() {
        assert_eq!(found, truth, "{what}");
    }
}

/// Rings, and checks the report of the next arrival at `b`.
#[track_caller]
fn assert_arrives(pair: &mut Pair<'_>, event: Event, len: usize, imm: Option<Imm>) {
    pair.a.ring();
    pair.b.takes_reports = true;
    assert_eq!(pair.arrival(), event);
    pair.b.takes_reports = false;
    let report = pair.b.last_arrival.take().unwrap();
    assert_fact(pair, report.len, Some(len as u32), "the length of an arrival");
    assert_fact(pair, report.imm, imm, "the immediate of an arrival");
    assert_eq!((report.failed, report.vendor_syndrome), (None, None));
}

fn with_gather(source: Source<'_>, post: impl FnOnce(Gather<'_>)) {
    match source {
        Source::Inline(bytes) => post(Gather::Inline(bytes)),
        Source::Registered(span) => post(Gather::List(&[span])),
    }
}

/// Every other SEND has none, which shows an immediate that is left over or made up.
pub(crate) fn a_send_keeps_its_immediate(pair: &mut Pair<'_>) {
    let mut immediates = [Some(IMM), None, Some(Imm::new(0)), None].into_iter().cycle();
    each_payload(pair, |pair, source, len| {
        let imm = immediates.next().flatten().filter(|_| pair.a.shapes.send_with_imm);
        pair.b.post_recv(TO, len.max(1));
        with_gather(source, |from| pair.a.post(Request::send(from, imm, SIGNALLED)).unwrap());
        assert_arrives(pair, Event::Received(len as u32), len, imm);
    });
}

pub(crate) fn an_immediate_keeps_its_length(pair: &mut Pair<'_>) {
    each_payload(pair, |pair, source, len| {
        let to = pair.b.remote(TO);
        pair.b.post_recv(0, 1);
        with_gather(source, |from| {
            pair.a.post(Request::write(from, to, Some(IMM), SIGNALLED)).unwrap()
        });
        assert_arrives(pair, Event::Immediate(IMM), len, Some(IMM));
    });
}

/// Puts `bytes` into `a`'s memory from `offset` on, in pieces of these lengths that lie backwards and
/// apart. An empty piece has no valid key.
fn scatter(pair: &Pair<'_>, offset: usize, bytes: &[u8], lens: &[usize]) -> Vec<Local> {
    let (mut end, mut rest) = (offset + bytes.len() + lens.len(), bytes);
    let piece = |&len: &usize| {
        end -= len + 1;
        pair.a.memory.put(end, rest.split_off(..len).unwrap());
        if len == 0 { Local { addr: 1, len: 0, key: FORGERY } } else { pair.a.local(end, len) }
    };
    lens.iter().map(piece).collect()
}

pub(crate) fn lists_are_joined_in_order(pair: &mut Pair<'_>) {
    const LENS: [usize; 7] = [1, 0, 4097, 13, 64, 1500, 7];
    let longest = pair.a.shapes.max_gather as usize;
    let mut lists: Vec<Vec<_>> = (0..=longest)
        .map(|count| LENS.into_iter().cycle().skip(count).take(count).collect())
        .collect();
    lists.extend([0, 3, LARGE / longest].map(|len| vec![len; longest]));
    for (seed, lens) in lists.iter().enumerate() {
        let len = lens.iter().sum();
        for is_send in [true, false] {
            let bytes = pattern(2 * seed + usize::from(is_send), len);
            let spans = scatter(pair, 0, &bytes, lens);
            let (from, to) = (Gather::List(&spans), pair.b.remote(TO));
            pair.b.memory.clear(0, TO + len + 16);
            if is_send {
                let imm = Some(IMM).filter(|_| pair.a.shapes.send_with_imm && seed % 2 == 0);
                pair.b.post_recv(TO, len.max(1));
                pair.a.post(Request::send(from, imm, SIGNALLED)).unwrap();
                assert_arrives(pair, Event::Received(len as u32), len, imm);
            } else if pair.a.can(Capabilities::IMMEDIATE) && seed % 2 == 1 {
                pair.b.post_recv(0, 1);
                pair.a.post(Request::write(from, to, Some(IMM), SIGNALLED)).unwrap();
                assert_arrives(pair, Event::Immediate(IMM), len, Some(IMM));
            } else {
                pair.a.post(Request::write(from, to, None, QUIET)).unwrap();
                pair.barrier();
            }
            pair.b.memory.assert_holds(TO, &bytes, &format!("spans of {lens:?}"));
            pair.b.memory.assert_clear(TO + len, 16, "after a list");
            pair.finish();
        }
    }
}

/// Lists of every length lie among other requests, and each is gone before the doorbell.
pub(crate) fn the_send_queue_fills_with_lists(pair: &mut Pair<'_>) {
    let (depth, longest) = (pair.a.limits.send_depth as usize, pair.a.shapes.max_gather as usize);
    let stride = 3 * longest;
    for round in 0..8 {
        let mut expected = vec![0; depth * stride];
        pair.b.memory.clear(0, expected.len());
        for (index, place) in expected.chunks_mut(stride).enumerate() {
            let count = if round % 2 == 0 { longest } else { 1 + (round + index) % longest };
            let bytes = pattern(round * depth + index, 2 * count);
            place[..bytes.len()].copy_from_slice(&bytes);
            let (offset, to) = (index * stride, pair.b.remote(index * stride));
            let flags = if index + 1 == depth { SIGNALLED } else { QUIET };
            if round % 2 == 1 && index % 3 == 0 {
                pair.a.memory.put(offset, &bytes);
                pair.a.write(pair.a.source(offset, bytes.len()), to, None, flags);
            } else {
                let spans = scatter(pair, offset, &bytes, &vec![2; count]);
                pair.a.post(Request::write(Gather::List(&spans), to, None, flags)).unwrap();
            }
        }
        pair.finish();
        pair.barrier();
        pair.b.memory.assert_holds(0, &expected, "a queue of lists");
    }
}

pub(crate) fn unfit_requests_are_refused(pair: &mut Pair<'_>) {
    let (max_gather, max_inline) = (pair.a.shapes.max_gather, pair.a.limits.max_inline);
    let (span, to) = (pair.a.local(0, 8), pair.b.remote(0));
    let (spans, bytes) = (vec![span; max_gather as usize + 1], vec![1; max_inline as usize + 1]);
    let huge = [Local { len: Request::MAX_LEN + 1, ..span }];
    let mut unfit = Vec::new();
    for (from, error) in [
        (Gather::List(&spans), ShapeError::TooManySpans { max: max_gather }),
        (Gather::Inline(&bytes), ShapeError::InlineTooLong { max: max_inline }),
        (Gather::List(&huge), ShapeError::TooLong),
    ] {
        unfit.push((Request::send(from, None, SIGNALLED), error));
        unfit.push((Request::write(from, to, None, SIGNALLED), error));
    }
    let from = Gather::List(&spans[..1]);
    if !pair.a.shapes.send_with_imm {
        unfit.push((Request::send(from, Some(IMM), SIGNALLED), ShapeError::SendWithImm));
    }
    if !pair.a.can(Capabilities::IMMEDIATE) {
        unfit.push((Request::write(from, to, Some(IMM), SIGNALLED), ShapeError::WriteWithImm));
    }
    pair.a.memory.put(0, &pattern(1, 8));
    for (request, error) in unfit {
        assert_eq!(pair.a.post(request), Err(error), "an unfit request");
    }
    pair.barrier();
    pair.b.memory.assert_clear(0, PAGE, "after a refusal");
}

/// Posts a quiet WRITE of `spans` between others, and expects the failure to name it.
#[track_caller]
fn assert_named(pair: &mut Pair<'_>, spans: &[Local], to: Remote) {
    let good = vec![pair.a.local(0, 8); pair.a.shapes.max_gather as usize];
    let elsewhere = pair.b.remote(PAGE);
    pair.a.takes_reports = true;
    pair.a.post_recv(SCRATCH, 8);
    for count in [good.len(), 1, good.len()] {
        pair.a.post(Request::write(Gather::List(&good[..count]), elsewhere, None, QUIET)).unwrap();
    }
    let culprit = Blame::Request(pair.a.posted);
    pair.a.post(Request::write(Gather::List(spans), to, None, QUIET)).unwrap();
    pair.a.post(Request::write(Gather::List(&good), pair.b.remote(0), None, SIGNALLED)).unwrap();
    // siw's doorbell can itself meet the failure.
    _ = pair.a.end.queue().ring();
    pair.watch("a failure to name its request", |pair| {
        pair.poll();
        pair.a.blamed.iter().any(|&blamed| !pair.keeps_facts || blamed == Some(culprit))
    });
    for (&status, &blamed) in pair.a.failures.iter().zip(&pair.a.blamed) {
        if status != Status::Flushed {
            assert_fact(pair, blamed, Some(culprit), "the request that failed");
        }
    }
    pair.linger();
    pair.b.memory.assert_clear(0, PAGE, "after a refused list");
}

pub(crate) fn a_remote_failure_names_its_request(pair: &mut Pair<'_>) {
    pair.a.memory.put(0, &pattern(1, 8));
    let to = Remote { key: pair.b.keys.remote ^ FORGERY, ..pair.b.remote(0) };
    assert_named(pair, &[pair.a.local(0, 8)], to);
    assert_eq!(pair.a.failures[0], Status::RemoteAccess);
}

pub(crate) fn a_bad_last_span_fails_its_list(pair: &mut Pair<'_>) {
    pair.a.memory.put(0, &pattern(2, 8));
    let mut spans = vec![pair.a.local(0, 8); pair.a.shapes.max_gather as usize];
    spans.last_mut().unwrap().key ^= FORGERY;
    assert_named(pair, &spans, pair.b.remote(0));
}

pub(crate) fn a_failure_names_a_receive(pair: &mut Pair<'_>) {
    pair.b.takes_reports = true;
    pair.b.post_recv(0, 100);
    pair.a.send(pair.a.source(0, 101), SIGNALLED);
    pair.a.ring();
    pair.watch("the receive to fail", |pair| {
        pair.poll();
        !pair.b.failures.is_empty()
    });
    assert_fact(pair, pair.b.blamed[0], Some(Blame::Receive), "the work that failed");
}
