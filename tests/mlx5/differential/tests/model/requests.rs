//! The provider and libmlx5 write the same bytes for the same requests.

use std::collections::HashSet;
use std::iter::from_fn;
use std::ops::Range;

use immring_core::provider::{Atomic, CompletionQueue, Event, Flags, Imm, QueuePair};
use immring_mlx5::Mlx5;
use immring_mlx5_model::{Model, Options, Region};
use immring_verbs::{DeviceCq, sys};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::library::Library;
use crate::loopback::{Loopback, MAX_GATHER, SIZES, finish};
use crate::request::{Operation, Request, random_local};

/// Makes an entry of whole blocks, or a plain doorbell, comparable. It checks and clears the
/// queue pair's number, and clears the bytes that libmlx5 leaves undefined. Those are:
///
/// - the rest of the last block, after the last segment;
/// - the padding of inline payload;
/// - the compare operand of fetch-and-add.
fn defined(mut entry: Vec<u8>, request: &Request, qpn: u32) -> Vec<u8> {
    assert_eq!(entry[4..7], qpn.to_be_bytes()[1..]);
    entry[4..7].fill(0);
    let head = if matches!(request.operation, Operation::Send(_)) { 16 } else { 32 };
    let end = match &request.inline {
        Some(payload) if !payload.is_empty() => head + 4 + payload.len(),
        _ => usize::from(entry[7]) * 16,
    };
    let mut clear = |range: Range<usize>| entry.get_mut(range).unwrap_or_default().fill(0);
    clear(end..end.next_multiple_of(64));
    if matches!(request.operation, Operation::Atomic(Atomic::FetchAdd(_))) {
        clear(40..48);
    }
    entry
}

/// What one side has written for a batch.
#[derive(Debug, PartialEq)]
struct Written {
    entries: Vec<Vec<u8>>,
    record: Vec<u8>,
    /// Both buffers of the doorbell register.
    register: Vec<Vec<u8>>,
}

impl Written {
    /// Reads the batch that starts after `blocks` blocks.
    fn read(model: &Model, qpn: u32, mut blocks: usize, batch: &[Request]) -> Self {
        let ring = model.peek(Region::SendRing, qpn);
        let block = |index: usize| &ring[index * 64 % ring.len()..][..64];
        let entries = batch.iter().map(|request| {
            let first = blocks;
            blocks += usize::from(block(first)[7]).div_ceil(4);
            defined((first..blocks).map(block).collect::<Vec<_>>().concat(), request, qpn)
        });

        // The page has two registers, and the model clears them at each step.
        let page = model.peek(Region::Doorbells, qpn);
        let is_written = |bytes: &[u8]| bytes.iter().any(|&byte| byte != 0);
        let registers: Vec<_> = page.chunks(512).filter(|register| is_written(register)).collect();
        assert_eq!(registers.len(), 1, "registers written");
        let buffer = |buffer: &[u8]| match is_written(&buffer[8..]) {
            true => defined(buffer.to_vec(), batch.last().unwrap(), qpn),
            false if is_written(buffer) => {
                defined(buffer[..8].to_vec(), batch.last().unwrap(), qpn)
            }
            false => Vec::new(),
        };
        Self {
            entries: entries.collect(),
            record: model.peek(Region::QpRecord, qpn),
            register: registers[0].chunks(256).map(buffer).collect(),
        }
    }
}

/// The provider beside libmlx5.
struct Sides<'a> {
    model: &'a Model,
    ours: Loopback<Mlx5>,
    library: Library,
    blocks: usize,
    posted: u64,
    finished: u64,
    in_parts: u32,
}

impl<'a> Sides<'a> {
    fn new(model: &'a Model) -> Self {
        let (ours, library) = (Loopback::new(), Library::new());
        Self { model, ours, library, blocks: 0, posted: 0, finished: 0, in_parts: 0 }
    }

    fn post(&mut self, batch: &[Request]) -> Written {
        self.library.post(batch);
        if matches!(batch, [lone] if self.posted.is_multiple_of(2) && lone.post_in_parts(&mut self.ours.qp))
        {
            self.in_parts += 1;
        } else {
            batch.iter().for_each(|request| request.post(&mut self.ours.qp));
        }
        self.ours.qp.ring().unwrap();
        let [ours, theirs] = [self.ours.qp.id(), self.library.number()]
            .map(|qpn| Written::read(self.model, qpn, self.blocks, batch));
        assert_eq!(ours, theirs, "after {} requests: {batch:?}", self.posted);
        self.posted += batch.len() as u64;
        self.blocks += ours.entries.iter().map(|entry| entry.len() / 64).sum::<usize>();
        self.model.settle();
        ours
    }

    /// Polls both, and returns the immediates that arrived.
    fn poll(&mut self) -> Vec<Event> {
        let (finished, events) = finish(&mut self.ours.qp, &mut self.ours.cq);
        let (mut library_finished, mut library_events) = (self.finished, Vec::new());
        for completion in from_fn(|| self.library.poll()) {
            assert_eq!(completion.status, sys::IBV_WC_SUCCESS);
            if completion.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
                library_events.push(crate::completions::event(&completion));
            } else {
                library_finished = completion.wr_id + 1;
            }
        }
        self.finished += u64::from(finished);
        assert_eq!((self.finished, &events), (library_finished, &library_events));
        let [ours, theirs] = self.cqs().map(|cqn| self.model.peek(Region::CqRecord, cqn));
        assert_eq!(ours, theirs, "completion queue records");
        events
    }

    /// Takes the events of the last arming, and arms again.
    fn arm(&mut self) -> u32 {
        let events = self.ours.cq.take_events().unwrap();
        assert_eq!(events, self.library.cq.take_events().unwrap());
        let [our_cq, their_cq] = self.cqs();
        // Both have the same register.
        self.ours.cq.arm().unwrap();
        let ours = self.model.peek(Region::ArmRegister, our_cq);
        self.library.arm();
        let theirs = self.model.peek(Region::ArmRegister, their_cq);
        assert_eq!(ours, [&theirs[..4], &our_cq.to_be_bytes()].concat());
        events
    }

    fn cqs(&self) -> [u32; 2] {
        [self.ours.qp.id(), self.library.number()].map(|qpn| self.model.cqs_of(qpn).0)
    }
}

#[test]
fn random_requests_are_identical_to_the_librarys() {
    Options::new().stepped().run_test(|model| {
        let (mut sides, mut rng) = (Sides::new(model), SmallRng::seed_from_u64(0x6d6c_7835));
        model.dry_run(sides.ours.qp.id());
        model.dry_run(sides.library.number());
        let ring_blocks = sides.ours.qp.describe().send_blocks as usize;
        let (mut opcodes, mut inline_sizes) = (HashSet::new(), HashSet::new());
        let (mut list_sizes, mut wrapped_lists) = (HashSet::new(), 0);
        let (mut blueflame, mut plain, mut wrapped_blueflame, mut events) = (0, 0, 0, 0);

        while sides.posted < 120_000 {
            let room = u64::from(SIZES.send_depth) - (sides.posted - sides.finished);
            let count = if rng.random_ratio(2, 3) { 1 } else { rng.random_range(1..=room) };
            let mut batch: Vec<_> = (0..count).map(|_| Request::random(&mut rng)).collect();
            if count == room {
                batch.last_mut().unwrap().flags |= Flags::SIGNALLED;
            }
            let start = sides.blocks % ring_blocks;
            let written = sides.post(&batch);
            if count == room || rng.random() {
                assert_eq!(sides.poll(), []);
            }
            if rng.random_ratio(1, 50) {
                events += sides.arm();
            }

            opcodes.extend(written.entries.iter().map(|entry| entry[3]));
            inline_sizes.extend(batch.iter().flat_map(|request| &request.inline).map(Vec::len));
            if let [Request { list: Some(spans), .. }] = &batch[..] {
                list_sizes.insert(spans.iter().filter(|span| span.len != 0).count());
                wrapped_lists += u32::from(start + written.entries[0].len() / 64 > ring_blocks);
            }
            if written.register.concat().len() == 8 {
                plain += 1;
            } else {
                blueflame += 1;
                wrapped_blueflame += u32::from(start + written.entries[0].len() / 64 > ring_blocks);
            }
        }

        let (posted, wraps) = (sides.posted, sides.blocks >> 16);
        println!(
            "{posted} requests, {wraps} counter wraps, {plain} plain and {blueflame} BlueFlame \
             doorbells ({wrapped_blueflame} across the ring's end), {events} events, {wrapped_lists} lone lists \
             across the ring's end"
        );
        assert_eq!((opcodes.len(), inline_sizes.len()), (7, SIZES.max_inline as usize + 1));
        assert!(list_sizes.len() == MAX_GATHER as usize + 1 && wrapped_lists > 10);
        assert!(sides.in_parts > 20, "{} were posted in parts", sides.in_parts);
        assert!(wraps >= 2 && plain > 1000 && wrapped_blueflame > 10 && events > 100);
    });
}

#[test]
fn random_receives_are_identical_to_the_librarys() {
    Options::new().stepped().run_test(|model| {
        let (mut sides, mut rng) = (Sides::new(model), SmallRng::seed_from_u64(0x7265_6376));
        while sides.posted < 70_000 {
            let values: Vec<_> =
                (0..rng.random_range(1..=16)).map(|_| Imm::new(rng.random())).collect();
            for _ in &values {
                let into = random_local(&mut rng);
                sides.library.post_recv(into);
                // SAFETY: there is room, and an immediate writes nothing to its receive.
                unsafe { sides.ours.qp.post_recv(into) };
            }
            let [ours, theirs] = [sides.ours.qp.id(), sides.library.number()]
                .map(|qpn| model.peek(Region::ReceiveRing, qpn));
            assert_eq!(ours, theirs);

            let write = |&imm| Request::empty_write(Some(imm), Flags::SIGNALLED);
            sides.post(&values.iter().map(write).collect::<Vec<_>>());
            assert_eq!(sides.poll(), values.into_iter().map(Event::Immediate).collect::<Vec<_>>());
        }
    });
}
