//! SENDs and WRITEs complete while earlier READs are still waiting for their answers.

use std::collections::VecDeque;

use immring_core::provider::{Flags, QueuePair as _, Source, Ticket};
use immring_siw::QueuePair;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::kernel::{HERE, Kernel, SLOTS, THERE};

fn post(qp: &mut QueuePair<&Kernel>, is_read: bool, flags: Flags) {
    if is_read {
        unsafe { qp.read(THERE, HERE, flags) }
    } else {
        unsafe { qp.write(Source::Registered(HERE), THERE, None, flags) }
    }
}

#[test]
fn only_what_follows_a_read_waits_for_it() {
    let kernel = Kernel::at(0);
    let mut qp = kernel.open();
    let [before, read, after] = [false, true, false].map(|is_read| {
        post(&mut qp, is_read, Flags::SIGNALLED);
        Ticket(kernel.fetch().unwrap().id as u32)
    });
    assert_eq!([before, after, read].map(|ticket| unsafe { qp.retire(ticket) }), [1, 0, 2]);
}

#[test]
fn the_prefix_never_passes_unfinished_work_and_always_catches_up() {
    for seed in 0..300 {
        // Tickets wrap at 2^31 requests, and the counters at 2^32.
        let kernel = Kernel::at([0, (1 << 31) - 20, u32::MAX - 20][seed as usize % 3]);
        let mut random = SmallRng::seed_from_u64(seed);
        let mut qp = kernel.open();
        let (mut posted, mut fetched, mut finished, mut reported) = (0, 0, 0, 0);
        let mut reads = VecDeque::new();
        for _ in 0..400 {
            let completion = match random.random_range(0..4) {
                0 if posted - finished < SLOTS => {
                    let fills_queue = posted - finished == SLOTS - 1;
                    let signal = fills_queue || random.random();
                    let flags = if signal { Flags::SIGNALLED } else { Flags::empty() };
                    post(&mut qp, random.random_ratio(1, 3), flags);
                    posted += 1;
                    None
                }
                1 => kernel.fetch().and_then(|request| {
                    fetched += 1;
                    if request.opcode == 1 {
                        reads.push_back((fetched, request));
                        return None;
                    }
                    Some((fetched, request))
                }),
                2 => reads.pop_front(),
                _ => {
                    let (description, doorbell) = qp.into_parts();
                    qp = unsafe { QueuePair::new(description, doorbell) }.unwrap();
                    None
                }
            };
            let Some((number, request)) = completion.filter(|(_, r)| r.flags & 4 != 0) else {
                continue;
            };
            finished += unsafe { qp.retire(Ticket(request.id as u32)) };
            reported = reported.max(number);
            let safe = reads.front().map_or(reported, |(read, _)| reported.min(read - 1));
            assert!(finished <= safe, "seed {seed}: finished {finished} of {safe}");
            if request.opcode == 1 {
                assert!(finished >= number, "seed {seed}: a READ finishes all before it");
            }
            if reads.is_empty() && fetched == posted {
                assert_eq!(finished, reported, "seed {seed}");
            }
        }
        assert!(finished > 40, "seed {seed} stalled before the wrap, at {finished}");
    }
}
