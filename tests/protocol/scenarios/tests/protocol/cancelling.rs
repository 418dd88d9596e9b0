//! Cancelling transfers that have not begun.

use std::collections::VecDeque;

use immring_core::Error;
use immring_core::provider::Access;
use immring_core::transfer::{Operation, Transfer, Transfers};
use immring_sim::Side::{A, B};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{Buffer, Config, ready};
use crate::transfers::{BulkRig, grant, local, start, whole};

/// Writes single words, one at a time, each to a place of its own.
struct Words {
    rig: BulkRig,
    first: Transfer,
    theirs: Buffer,
}

impl Words {
    fn new(config: Config, count: usize) -> Self {
        let rig = config.connect().with_transfers(Transfers::with_window(8));
        rig.settle();
        let (theirs, token) = grant(&rig, B, 8 * count, Access::REMOTE_WRITE);
        let ours = local(&rig, A, 8);
        ours.put(0, &[0xff; 8]);
        Self { first: whole(Operation::Write, &ours, token), rig, theirs }
    }

    fn start(&self, nth: usize, note: Option<&[u8]>) -> Result<(), Error> {
        start(&self.rig.a, &Transfer { offset: 8 * nth as u64, ..self.first }, note)
    }

    fn finish(&self) -> Option<Result<(), Error>> {
        self.rig.eventually(|| self.rig.a.try_finish())
    }
}

#[test]
fn any_that_waits_can_be_cancelled_and_is_reported_in_its_turn() {
    const COUNT: usize = 300;
    for (config, seed) in Config::each().zip(0..) {
        let (words, mut rng) =
            (Words::new(config.unruly(seed), COUNT), SmallRng::seed_from_u64(seed));
        let (link, mut unreported, mut cancelled) = (&words.rig.a, VecDeque::new(), Vec::new());
        while cancelled.len() < COUNT || !unreported.is_empty() {
            let (next, nth) = (cancelled.len(), rng.random_range(0..=unreported.len()));
            match rng.random_range(0..24) {
                0 if next < COUNT && ready(words.start(next, None)).is_some() => {
                    unreported.push_back(next);
                    cancelled.push(false);
                }
                1 if link.cancel(nth) => {
                    assert!(!std::mem::replace(&mut cancelled[unreported[nth]], true));
                }
                2..5 => {
                    if let Some(outcome) = ready(link.try_finish()).flatten() {
                        let expected = cancelled[unreported.pop_front().unwrap()];
                        assert_eq!(outcome, if expected { Err(Error::Cancelled) } else { Ok(()) });
                    }
                }
                _ => _ = words.rig.net.fabric().step(),
            }
        }
        words.rig.close();
        let untouched = words.theirs.words().iter().map(|word| word.get() as u8 != 0xff);
        assert_eq!(Vec::from_iter(untouched), cancelled);
        let done = cancelled.iter().filter(|&&cancelled| !cancelled).count();
        assert!((20..COUNT - 20).contains(&done), "only {done} were carried out");
        assert_eq!(link.stats().transfers, done as u64);
    }
}

#[test]
fn one_that_has_begun_goes_ahead_and_a_cancelled_note_is_not_sent() {
    for config in Config::each() {
        let words = Words::new(config, 3);
        let link = &words.rig.a;
        // The notes pass the end of the ring at many places.
        for round in 0..200 {
            let notes = [1, 2].map(|nth| vec![nth; (round * 7 + 13 * nth as usize) % 60]);
            assert!(link.would_begin());
            words.start(0, None).unwrap();
            assert!(!link.would_begin());
            words.start(1, Some(&notes[0])).unwrap();
            words.start(2, Some(&notes[1])).unwrap();
            assert_eq!([0, 1, 1, 3].map(|nth| link.cancel(nth)), [false, true, false, false]);
            let outcomes = [(); 4].map(|()| words.finish());
            assert_eq!(outcomes, [Some(Ok(())), Some(Err(Error::Cancelled)), Some(Ok(())), None]);
            assert_eq!(words.rig.recv(B).unwrap(), notes[1]);
            words.rig.settle();
        }
        assert_eq!(link.stats().messages_sent, 200);
    }
    assert!(!Error::Cancelled.is_fatal());
}

#[test]
fn sixteen_can_be_cancelled_and_unreported_even_on_a_link_that_fails() {
    let words = Words::new(Config::imm().unruly(1), 18);
    let link = &words.rig.a;
    for nth in 0..18 {
        words.start(nth, None).unwrap();
        assert_eq!(link.cancel(nth), (1..=16).contains(&nth));
    }
    link.fail(Error::PeerTimeout);
    for nth in 0..18 {
        let cause = if (1..=16).contains(&nth) { Error::Cancelled } else { Error::PeerTimeout };
        assert!(link.has_finished());
        assert_eq!(link.try_finish(), Ok(Some(Err(cause))));
    }
    assert_eq!(link.try_finish(), Ok(None));
}
