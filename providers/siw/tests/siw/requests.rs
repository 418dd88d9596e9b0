use immring_core::provider::{Fault, Flags, Gather, Local, QueuePair as _, Request, Source};
use immring_siw::{BadDescription, QueuePair, QueuePairDescription};

use crate::kernel::{Fetched, HERE, Kernel, SLOTS, THERE};

fn fetch(post: impl FnOnce(&mut QueuePair<&Kernel>)) -> Fetched {
    let kernel = Kernel::at(0);
    post(&mut kernel.open());
    let request = kernel.fetch().unwrap();
    assert!(kernel.fetch().is_none());
    request
}

/// Posts `count` requests and rings. Returns whether the kernel was called.
fn batch_rings(kernel: &Kernel, qp: &mut QueuePair<&Kernel>, count: u32) -> bool {
    let before = kernel.calls.get();
    (0..count).for_each(|_| unsafe { qp.send(Source::Inline(b"x"), Flags::empty()) });
    qp.ring().unwrap();
    kernel.calls.get() > before
}

#[test]
fn each_operation_is_laid_out() {
    let from = Source::Registered(HERE);
    let write = fetch(|qp| unsafe { qp.write(from, THERE, None, Flags::FENCE) });
    assert_eq!((write.opcode, write.flags, write.remote), (0, 1 | 16, THERE));
    let read = fetch(|qp| unsafe { qp.read(THERE, HERE, Flags::empty()) });
    assert_eq!((read.opcode, read.flags, read.remote), (1, 1 | 4, THERE));
    let send = fetch(|qp| unsafe { qp.send(from, Flags::SIGNALLED) });
    assert_eq!((send.opcode, send.flags), (3, 1 | 4));
    for request in [write, read, send] {
        assert_eq!((request.segments, request.segment), (1, HERE));
    }
}

#[test]
fn inline_bytes_replace_the_later_segments() {
    for len in 1..=80 {
        let payload: Vec<u8> = (0..len).collect();
        let send = fetch(|qp| unsafe { qp.send(Source::Inline(&payload), Flags::empty()) });
        assert_eq!((send.flags, send.segment.len), (1 | 2, len.into()));
        assert_eq!(send.inline[..len.into()], payload);
    }
}

#[test]
fn an_empty_payload_has_no_segment() {
    let empty = Local { len: 0, ..HERE };
    for request in [
        fetch(|qp| unsafe { qp.send(Source::Inline(&[]), Flags::empty()) }),
        fetch(|qp| unsafe { qp.write(Source::Registered(empty), THERE, None, Flags::empty()) }),
        fetch(|qp| unsafe { qp.read(THERE, empty, Flags::empty()) }),
    ] {
        assert_eq!((request.segments, request.segment.len, request.flags & 2), (0, 0, 0));
    }
}

#[test]
fn whatever_tcp_could_borrow_is_signalled() {
    for (len, flags) in [(4095, 1), (4096, 1 | 4), (u32::MAX, 1 | 4)] {
        let from = Source::Registered(Local { len, ..HERE });
        assert_eq!(fetch(|qp| unsafe { qp.send(from, Flags::empty()) }).flags, flags);
        assert_eq!(fetch(|qp| unsafe { qp.write(from, THERE, None, Flags::empty()) }).flags, flags);
    }
}

#[test]
fn a_list_that_tcp_could_borrow_is_signalled_by_its_total() {
    for (last, flags) in [(95, 1), (96, 1 | 4)] {
        let spans = [0, 4000, 0, last].map(|len| Local { len, ..HERE });
        let request = Request::send(Gather::List(&spans), None, Flags::empty());
        let send = fetch(|qp| unsafe { qp.post_request(request) }.unwrap());
        assert_eq!((send.flags, send.segments, send.segment), (flags, 2, spans[1]));
    }
}

#[test]
fn receives_take_effect_at_once_across_the_wrap() {
    let start = u32::MAX - 9;
    let kernel = Kernel::at(start);
    let mut qp = kernel.open();
    for len in 1..20 {
        unsafe { qp.post_recv(Local { len, ..HERE }) };
        let at = kernel.recv.slot(start.wrapping_add(len - 1));
        assert_eq!((kernel.recv.get(at + 8), kernel.recv.get(at + 10)), (1u16.to_ne_bytes(), [1]));
        assert_eq!(kernel.recv.segment(at + 16), Local { len, ..HERE });
        kernel.recv.set(at + 8, &[0; 2]);
    }
    assert_eq!(kernel.calls.get(), 0);
}

#[test]
fn the_doorbell_is_skipped_only_while_the_kernel_is_behind() {
    let kernel = Kernel::at(u32::MAX - 1);
    let mut qp = kernel.open();
    assert!(!batch_rings(&kernel, &mut qp, 0));
    assert!(batch_rings(&kernel, &mut qp, 2));
    kernel.fetch().unwrap();
    assert!(!batch_rings(&kernel, &mut qp, 2));
    while kernel.fetch().is_some() {}
    assert!(batch_rings(&kernel, &mut qp, 1));
}

#[test]
fn a_batch_that_fills_the_ring_is_not_mistaken_for_a_backlog() {
    let kernel = Kernel::at(0);
    assert!(batch_rings(&kernel, &mut kernel.open(), SLOTS));
}

#[test]
fn the_doorbell_is_not_skipped_after_a_failure() {
    let kernel = Kernel::at(0);
    let mut qp = kernel.open();
    unsafe { qp.send(Source::Inline(b"x"), Flags::empty()) };
    kernel.fail_next.set(Some(107));
    assert_eq!(qp.ring(), Err(Fault::Doorbell(107)));
    assert!(batch_rings(&kernel, &mut qp, 1));
}

#[test]
fn a_failed_stop_is_tried_again_and_no_call_follows_it() {
    let kernel = Kernel::at(0);
    let mut qp = kernel.open();
    unsafe { qp.send(Source::Inline(b"x"), Flags::empty()) };
    kernel.fail_next.set(Some(13));
    assert_eq!((qp.stop(), qp.stop()), (Err(Fault::Stop(13)), Ok(())));
    assert_eq!((qp.stop(), qp.ring()), (Ok(()), Ok(())));
    assert_eq!(kernel.calls.get(), 2);
}

#[test]
fn impossible_descriptions_are_refused() {
    let kernel = Kernel::at(0);
    let refusal = |spoil: fn(&mut QueuePairDescription)| {
        let mut description = kernel.description();
        spoil(&mut description);
        unsafe { QueuePair::new(description, ()) }.unwrap_err()
    };
    assert_eq!(refusal(|d| d.send.entries = std::ptr::null_mut()), BadDescription::Address);
    assert_eq!(refusal(|d| d.recv.entries = 4 as *mut u8), BadDescription::Address);
    assert_eq!(refusal(|d| d.send.slots = 12), BadDescription::SlotCount);
    assert_eq!(refusal(|d| d.recv.slots = 1 << 31), BadDescription::SlotCount);
    assert_eq!(refusal(|d| d.send_depth = SLOTS + 1), BadDescription::Depth);
    assert_eq!(refusal(|d| d.recv_depth = SLOTS + 1), BadDescription::Depth);
    assert_eq!(refusal(|d| d.progress.posted = SLOTS + 1), BadDescription::Counters);
    assert_eq!(refusal(|d| d.progress.completed = 1), BadDescription::Counters);
    assert_eq!(refusal(|d| d.progress.reads = 1), BadDescription::Counters);
}
