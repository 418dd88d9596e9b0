//! How often the stream is called, and which bytes are copied.

use immring_core::Role;
use immring_core::provider::{CompletionQueue, Event, Flags, Imm, QueuePair, Remote, Source};
use immring_iwarp::{Connection, Device, Span};

use crate::frames::{SINK, read, sealed, send, split, write};
use crate::rig::{Lone, MEMORY, pattern};

/// The reads and the writes since this was last asked.
fn calls(end: &Lone) -> (Vec<Vec<Span>>, Vec<Vec<Span>>) {
    let mut socket = end.nic.0.socket.borrow_mut();
    (socket.reads.split_off(0), socket.writes.split_off(0))
}

fn counts(end: &Lone) -> (usize, usize) {
    let (reads, writes) = calls(end);
    (reads.len(), writes.len())
}

fn fresh() -> Lone {
    let end = Lone::opened(Role::Connector, false);
    calls(&end);
    end
}

/// The bytes that went straight between the stream and the end's memory.
fn uncopied(end: &Lone, calls: &[Vec<Span>]) -> usize {
    let spans = calls.iter().flatten();
    spans.filter(|span| (end.at(0)..end.at(MEMORY)).contains(&span.start)).map(|it| it.len).sum()
}

fn flush(end: &mut Lone, count: usize, len: usize) {
    for nth in 0..count {
        let from = Source::Registered(end.local(nth * len, len));
        // SAFETY: the queue has room, and the memory is the end's own.
        unsafe { end.queue.write(from, SINK, Some(Imm::new(1)), Flags::empty()) };
    }
    end.queue.ring().unwrap();
}

#[test]
fn a_flush_is_one_write_and_only_small_payloads_are_copied() {
    let mut end = fresh();
    flush(&mut end, 50, 72);
    let (reads, writes) = calls(&end);
    assert_eq!((reads.len(), writes.len(), writes[0].len()), (0, 1, 1));

    flush(&mut end, 8, 32 << 10);
    let (reads, writes) = calls(&end);
    assert_eq!((reads.len(), writes.len(), uncopied(&end, &writes)), (0, 1, MEMORY));

    end.queue.ring().unwrap();
    assert_eq!(counts(&end), (0, 0));
}

#[test]
fn an_empty_poll_is_one_read_and_so_is_draining_a_burst() {
    let mut end = fresh();
    assert_eq!((end.events(), counts(&end)), (vec![], (1, 0)));
    for number in 1..=10 {
        end.post_recv(0, 64);
        end.input.borrow_mut().bytes.extend(send(number, &[1; 64]));
    }
    assert_eq!((end.events(), counts(&end)), (vec![Event::Received(64); 10], (1, 0)));
}

#[test]
fn the_first_poll_after_arming_asks_the_stream() {
    let mut end = fresh();
    for number in 1..=2 {
        end.post_recv(0, 64);
        end.input.borrow_mut().bytes.extend(send(number, b""));
        end.completions.arm().unwrap();
        assert!(end.completions.poll().is_some());
    }
}

#[test]
fn large_payloads_are_read_into_place_and_small_ones_in_bulk() {
    for (len, most_reads, least_uncopied) in [(32 << 10, 9, 240 << 10), (1024, 10, 0)] {
        let end = fresh();
        let bytes = pattern(MEMORY);
        let frames = bytes.chunks(len).zip(0..).map(|(it, nth)| write(end.remote(nth * len), it));
        end.hear(&frames.collect::<Vec<_>>().concat());
        let (reads, _) = calls(&end);
        assert!(end.get(0, MEMORY) == bytes);
        assert!(reads.len() <= most_reads, "{} reads for frames of {len}", reads.len());
        assert!(uncopied(&end, &reads) >= least_uncopied);
    }
}

#[test]
fn a_crc_is_of_the_bytes_sent_even_if_their_source_changes_meanwhile() {
    let end = Lone::opened(Role::Acceptor, true);
    end.output.borrow_mut().capacity = 3000;
    end.hear(&sealed(read(1, end.remote(0), 5000)));
    let mut said = end.said();
    end.put(0, &pattern(5000));
    end.nic.serve();
    said.extend(end.said());
    assert!(split(&said).len() == 1 && sealed(said.clone()) == said);
}

#[test]
fn a_heartbeat_is_an_empty_write_and_never_piles_up() {
    let end = fresh();
    end.output.borrow_mut().capacity = 5;
    (0..3).for_each(|_| end.nic.with_io(Connection::heartbeat));
    end.output.borrow_mut().capacity = usize::MAX;
    end.nic.serve();
    assert_eq!(end.said(), write(Remote { addr: 0, key: 1 }, b""));
}
