//! A peer that overwrites shared memory in the middle of a busy connection.

use immring_core::provider::{
    Access, Atomic, CompletionQueue, Event, Flags, Imm, Local, QueuePair, Remote, Source, Status,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{AREA, End, Memory, PRIVATE, WINDOW};

const SEEDS: u64 = if cfg!(miri) { 3 } else { 2000 };
const SECRET: [u8; 64] = [0xa5; 64];
const STEPS: usize = 8;

/// An end that keeps the posting rules, and holds its completions to them.
struct Worker {
    end: End,
    unfinished: u32,
    receives: u32,
    failure: Option<Status>,
}

impl Worker {
    fn post(&mut self, rng: &mut SmallRng) {
        let port = &mut self.end.port;
        let local = Local { addr: 0, len: rng.random_range(0..600), key: PRIVATE };
        let remote = Remote { addr: 1024, key: if rng.random() { WINDOW } else { PRIVATE } };
        let (from, flags) = (Source::Registered(local), Flags::SIGNALLED);
        // SAFETY: there is room for each, and the end keeps its memory.
        unsafe {
            for _ in self.receives..8 {
                port.post_recv(Local { addr: 2048, len: 600, key: PRIVATE });
            }
            self.receives = 8;
            // Fewer than the peer has receives, however late it polls.
            if self.unfinished == 3 {
                return;
            }
            match rng.random_range(0..5) {
                0 => port.write(from, remote, None, flags),
                1 => port.write(from, remote, Some(Imm::new(1)), flags),
                2 => port.send(from, flags),
                3 => port.read(remote, local, flags),
                _ => port.atomic(Atomic::FetchAdd(1), remote, Local { len: 8, ..local }, flags),
            }
        }
        self.unfinished += 1;
        port.ring().unwrap();
    }

    fn poll(&mut self) {
        while let Some(completion) = self.end.port.poll() {
            assert_eq!(self.failure, None, "a completion after the failure");
            match completion.event {
                Event::Finished(ticket) => {
                    // SAFETY: it is passed once, as it is polled.
                    let finished = unsafe { self.end.port.retire(ticket) };
                    self.unfinished = self.unfinished.checked_sub(finished).unwrap();
                }
                Event::Failed(status) => self.failure = Some(status),
                event => {
                    assert!(!matches!(event, Event::Received(601..)));
                    self.receives = self.receives.checked_sub(1).unwrap();
                }
            }
        }
    }
}

/// Returns how the first end has failed, if it has. AddressSanitizer watches the bounds.
fn run(seed: u64, mut scribble: impl FnMut(&mut SmallRng, &End)) -> Option<Status> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut workers =
        End::pair().map(|end| Worker { end, unfinished: 0, receives: 0, failure: None });
    let (secret, _) = workers[0].end.parts.allocate(SECRET.len(), Access::LOCAL_WRITE);
    secret.put(0, &SECRET);
    // SAFETY: as in `post`.
    unsafe { workers[1].end.port.post_recv(Local { addr: 2048, len: 600, key: PRIVATE }) };
    workers[1].receives = 1;
    for step in 0..80 {
        let worker = &mut workers[step % 2];
        worker.poll();
        worker.post(rng);
        scribble(rng, &workers[0].end);
    }
    let [mut victim, peer] = workers;
    victim.poll();
    assert_eq!(secret.get(0, SECRET.len()), SECRET, "seed {seed}");
    let leaked = peer.end.private.get(0, AREA).windows(16).any(|it| it == &SECRET[..16]);
    assert!(!leaked, "seed {seed}");
    victim.failure
}

#[test]
fn the_same_traffic_is_healthy_if_left_alone() {
    for seed in 0..SEEDS / 3 {
        assert_eq!(run(seed, |_, _| {}), None, "seed {seed}");
    }
}

#[test]
fn stray_words_break_no_rule() {
    let scribble = |rng: &mut SmallRng, end: &End| {
        for _ in 0..4 {
            let segment = &end.parts.memory[rng.random_range(0..2)];
            let at = rng.random_range(0..segment.len() / 4) * 4;
            let old = u32::from_ne_bytes(segment.get(at, 4).try_into().unwrap());
            let words = [rng.random(), rng.random_range(0..8), old.wrapping_add(64), old ^ 1];
            segment.put(at, &words[rng.random_range(0..4)].to_ne_bytes());
        }
    };
    let failures: Vec<_> = (0..SEEDS).filter_map(|seed| run(seed, scribble)).collect();
    assert!(cfg!(miri) || failures.contains(&Status::BadResponse));
    assert!(cfg!(miri) || failures.contains(&Status::LocalAccess));
}

#[test]
fn a_segment_full_of_noise_is_named() {
    for seed in 0..SEEDS / 3 {
        let mut steps = 0;
        let scribble = |rng: &mut SmallRng, end: &End| {
            steps += 1;
            if steps == 20 {
                let segment = &end.parts.memory[0];
                segment.put(0, &(0..segment.len()).map(|_| rng.random()).collect::<Vec<_>>());
            }
        };
        let failure = run(seed, scribble);
        assert!(matches!(failure, Some(Status::BadResponse | Status::Flushed)), "{failure:?}");
    }
}

/// One request of each kind, whose receives and answers land between guards. Before each poll,
/// `tamper` is given the step and the segment of the end that is about to look.
fn guarded_exchange(mut tamper: impl FnMut(usize, &Memory)) -> Vec<Status> {
    const LANDINGS: [(u64, u32); 4] = [(0, 100), (512, 300), (1024, 100), (1536, 8)];
    let mut ends = End::pair();
    let guarded = ends.each_mut().map(|end| end.parts.allocate(AREA, Access::LOCAL_WRITE));
    guarded.iter().for_each(|(memory, _)| memory.put(0, &[SECRET[0]; AREA]));
    let [short, long, read, word] =
        LANDINGS.map(|(addr, len)| Local { addr, len, key: guarded[0].1.key });
    let from = |len| Source::Registered(Local { addr: 0, len, key: PRIVATE });
    let (remote, [a, b]) = (Remote { addr: 64, key: PRIVATE }, &mut ends);
    // SAFETY: there is room for each, and the ends keep their memory.
    unsafe {
        [short, long].into_iter().for_each(|into| b.port.post_recv(into));
        a.port.write(from(10), remote, None, Flags::empty());
        a.port.send(from(50), Flags::empty());
        a.port.read(remote, read, Flags::empty());
        a.port.atomic(Atomic::FetchAdd(1), remote, word, Flags::empty());
        a.port.send(from(300), Flags::SIGNALLED);
    }
    a.port.ring().unwrap();
    let mut events = Vec::new();
    for step in 0..STEPS {
        let end = &mut ends[(step + 1) % 2];
        tamper(step, &end.parts.memory[0]);
        events.extend(end.events());
    }
    for (memory, _) in &guarded {
        LANDINGS
            .iter()
            .for_each(|&(at, len)| memory.put(at as usize, &vec![SECRET[0]; len as usize]));
        assert!(memory.get(0, AREA) == [SECRET[0]; AREA], "a guard was overwritten");
    }
    let failure = |event| if let Event::Failed(status) = event { Some(status) } else { None };
    events.into_iter().filter_map(failure).collect()
}

#[test]
#[cfg_attr(miri, ignore = "it takes hours there")]
fn every_word_in_use_is_checked() {
    let word = |segment: &Memory, at| u32::from_ne_bytes(segment.get(at, 4).try_into().unwrap());
    let mut in_use = Vec::new();
    let note = |step, segment: &Memory| {
        let words = (0..segment.len()).step_by(4).filter(|&at| word(segment, at) != 0);
        in_use.extend(words.map(|at| (step, at, word(segment, at))));
    };
    assert_eq!(guarded_exchange(note), []);
    let mut failures = Vec::new();
    for (when, at, old) in in_use {
        for new in [0, old - 1, old + 1, old + 28, old + 64, 257, 301, 1 << 20, !0] {
            failures.extend(guarded_exchange(|step, segment| {
                if step == when {
                    segment.put(at, &new.to_ne_bytes());
                }
            }));
        }
    }
    for status in [Status::BadResponse, Status::LocalAccess, Status::LocalLength] {
        assert!(failures.contains(&status), "never {status:?}");
    }
}
