//! Two ports on shared memory, any word of which can change between their calls. Each keeps to its
//! keys, reports no more than was posted, and comes to an end.

use std::ptr::NonNull;
use std::slice;

use arbitrary::{Result, Unstructured};
use immring_core::Region;
use immring_core::provider::{
    Access, Atomic, CompletionQueue, Event, Flags, Imm, Local, QueuePair, Remote, Source,
};
use immring_shm::{Layout, Port, Receive, Registration, Request, Segment};

use crate::buffer::Buffer;

const LAYOUT: Layout = Layout::SMALLEST;
const DEPTH: usize = 4;
const AREA: usize = 1024;
const RECEIVE: u32 = 300;
/// Each end's areas by key: its window, an open one, and one that is closed to the peer.
const RIGHTS: [Access; 3] = [Access::all(), Access::all(), Access::LOCAL_WRITE];
const OPEN: u32 = 1;
/// What each byte of the closed area adds to the one before it.
const STEP: u8 = 37;

type Engine<'a> = immring_shm::Engine<&'a [Registration], (), [Request; DEPTH]>;

struct End<'a> {
    port: Port<Engine<'a>, [Receive; LAYOUT.receives()]>,
    unfinished: u32,
    receives: usize,
    has_failed: bool,
}

pub(crate) fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let shared = [(); 2].map(|()| Buffer::aligned(LAYOUT.bytes(), 128));
    let areas = [(); 2].map(|()| RIGHTS.map(|_| Buffer::new(AREA)));
    let secret: [u8; AREA] = std::array::from_fn(|at| (at as u8).wrapping_mul(STEP));
    let start = |buffer: &Buffer| NonNull::new(buffer.start).unwrap();
    let region = |end: usize, key: usize| Region {
        start: start(&areas[end][key]),
        len: AREA,
        addr: 0,
        key: key as u32,
    };
    // SAFETY: every buffer has the stated size and alignment, and outlives both ends.
    let (segments, keys) = unsafe {
        areas.iter().for_each(|[.., closed]| closed.start.copy_from(secret.as_ptr(), AREA));
        let keys = |end| [0, 1, 2].map(|key| Registration::new(region(end, key), RIGHTS[key]));
        (shared.each_ref().map(|buffer| Segment::new(start(buffer), LAYOUT)), [0, 1].map(keys))
    };
    let mut ends = [0, 1].map(|end| {
        let engine = Engine::new(segments[end], &keys[end][..], (), [Request::EMPTY; DEPTH]);
        let mut port = Port::new(0, engine, [Receive::EMPTY; _]).unwrap();
        // SAFETY: as above.
        unsafe { port.connect(segments[1 - end], Some(region(1 - end, 0))) };
        End { port, unfinished: 0, receives: 0, has_failed: false }
    });
    ends.iter_mut().for_each(End::poll);

    while !input.is_empty() {
        let end = input.int_in_range(0..=1)?;
        match input.int_in_range(0..=3)? {
            0 | 1 => ends[end].post(input)?,
            2 => ends[end].poll(),
            _ => {
                let word = input.choose_index(LAYOUT.bytes() / 4)?;
                // SAFETY: an aligned word of the segment.
                unsafe { *shared[end].start.cast::<u32>().add(word) ^= input.arbitrary::<u32>()? };
            }
        }
    }
    ends.iter_mut().for_each(End::poll);

    for [window, open, closed] in &areas {
        // SAFETY: the whole of an area, which no port is using.
        let bytes = |area: &Buffer| unsafe { slice::from_raw_parts(area.start, AREA) };
        assert!(bytes(closed) == secret, "closed memory was written");
        // The input may have spelt it out, but hardly at this length.
        let follows = |a: &u8, b: &u8| b.wrapping_sub(*a) == STEP;
        let reveals = |area| bytes(area).chunk_by(follows).any(|run| run.len() >= 32);
        assert!(!reveals(window) && !reveals(open), "closed memory was read");
    }
    Ok(())
}

impl End<'_> {
    fn post(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        let local = Local { addr: 0, len: input.int_in_range(0..=700)?, key: OPEN };
        let remote = Remote { addr: input.int_in_range(0..=400)?, key: input.int_in_range(0..=2)? };
        let (from, flags) =
            (Source::Registered(local), Flags::from_bits_truncate(input.arbitrary()?));
        let operation = input.int_in_range(0..=4)?;
        if self.unfinished as usize == DEPTH {
            return Ok(());
        }
        self.unfinished += 1;
        let (word, at) = (Local { len: 8, ..local }, Remote { addr: remote.addr & !7, ..remote });
        // SAFETY: there is room, and all memory outlives the port.
        unsafe {
            match operation {
                0 => self.port.write(from, remote, None, flags),
                1 => self.port.write(from, remote, Some(Imm::new(1)), flags),
                2 => self.port.send(from, flags),
                3 => self.port.read(remote, local, flags - Flags::FENCE),
                _ => self.port.atomic(Atomic::FetchAdd(1), at, word, flags),
            }
        }
        assert_eq!(self.port.ring(), Ok(()));
        Ok(())
    }

    fn poll(&mut self) {
        while let Some(completion) = self.port.poll() {
            assert!(!self.has_failed, "a completion after the failure");
            match completion.event {
                // SAFETY: the ticket is passed once, as it is polled.
                Event::Finished(ticket) => self.unfinished -= unsafe { self.port.retire(ticket) },
                Event::Failed(_) => self.has_failed = true,
                event => {
                    assert!(!matches!(event, Event::Received(len) if len > RECEIVE));
                    self.receives = self.receives.checked_sub(1).expect("a receive to complete");
                }
            }
            assert!(self.unfinished as usize <= DEPTH, "more finished than was posted");
        }
        for _ in self.receives..LAYOUT.receives() {
            // SAFETY: there is room, and all memory outlives the port.
            unsafe { self.port.post_recv(Local { addr: 700, len: RECEIVE, key: OPEN }) };
        }
        self.receives = LAYOUT.receives();
    }
}
