//! Two connected ends, and ways to wait for them.

use std::mem;
use std::time::{Duration, Instant};

use immring_core::provider::{Event, Flags, Source};

use crate::End;
use crate::peer::{Peer, SCRATCH};

/// How long to go on: by the clock, and by rounds for a device that has no clock.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    time: Duration,
    rounds: u32,
}

impl Wait {
    /// For what must happen.
    pub(crate) const LONG: Self = Self { time: Duration::from_secs(30), rounds: 50_000 };
    /// For what must not.
    const SHORT: Self = Self { time: Duration::from_millis(30), rounds: 200 };

    /// Returns whether `round` succeeded in time.
    pub(crate) fn repeat(self, stepped: bool, mut round: impl FnMut() -> bool) -> bool {
        if (0..self.rounds.min(if stepped { u32::MAX } else { 8 })).any(|_| round()) {
            return true;
        }
        let start = Instant::now();
        while !stepped && start.elapsed() < self.time {
            if round() {
                return true;
            }
        }
        false
    }
}

/// In the cases, `a` makes the requests and `b` is their target.
pub(crate) struct Pair<'h> {
    pub(crate) a: Peer<'h>,
    pub(crate) b: Peer<'h>,
    pub(crate) stepped: bool,
    /// Whether reports have to be complete.
    pub(crate) keeps_facts: bool,
}

impl<'h> Pair<'h> {
    pub(crate) fn new<E: End + 'h>(ends: [E; 2], stepped: bool) -> Self {
        let [a, b] = ends.map(|end| Peer::new(Box::new(end)));
        Self { a, b, stepped, keeps_facts: false }
    }

    /// On iWARP the connecting end must speak first, and siw can sit on that first message until
    /// more bytes follow. `poll` takes completions for both ends.
    pub(crate) fn greet(&mut self, mut poll: impl FnMut(&mut Self)) {
        self.b.post_recv(SCRATCH, 8);
        self.a.send(self.a.source(SCRATCH, 8), Flags::SIGNALLED);
        self.a.ring();
        let mut nudged = Instant::now();
        let greeted = Wait::LONG.repeat(self.stepped, || {
            self.progress();
            poll(self);
            self.assert_healthy("the greeting");
            let arrived = !self.b.arrivals.is_empty();
            if !arrived && !self.stepped && self.a.is_idle() && nudged.elapsed() > Wait::SHORT.time
            {
                self.a.write(Source::Inline(&[]), self.b.remote(SCRATCH), None, Flags::SIGNALLED);
                self.a.ring();
                nudged = Instant::now();
            }
            arrived && self.a.is_idle()
        });
        assert!(greeted, "timed out waiting for the greeting");
        assert_eq!(self.b.arrivals.pop_front(), Some(Event::Received(8)));
    }

    pub(crate) fn swap(&mut self) {
        mem::swap(&mut self.a, &mut self.b);
    }

    pub(crate) fn progress(&mut self) {
        self.a.end.progress();
        self.b.end.progress();
    }

    pub(crate) fn poll(&mut self) {
        self.a.poll();
        self.b.poll();
    }

    #[track_caller]
    pub(crate) fn assert_healthy(&self, what: &str) {
        let (a, b) = (&self.a.failures, &self.b.failures);
        assert!(a.is_empty() && b.is_empty(), "waiting for {what}: failures {a:?} and {b:?}");
    }

    /// Lets the device work, without polling, until `done`.
    #[track_caller]
    pub(crate) fn watch(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let happened = Wait::LONG.repeat(self.stepped, || {
            done(self) || {
                self.progress();
                false
            }
        });
        assert!(happened, "timed out waiting for {what}");
    }

    /// Polls both ends until `done`. Neither may fail.
    #[track_caller]
    pub(crate) fn until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        self.watch(what, |pair| {
            done(pair) || {
                pair.poll();
                pair.assert_healthy(what);
                done(pair)
            }
        });
    }

    /// Rings, and waits until all of `a`'s requests are finished.
    #[track_caller]
    pub(crate) fn finish(&mut self) {
        self.a.ring();
        self.until("requests to finish", |pair| pair.a.is_idle());
    }

    /// Rings, and waits until all of `a`'s requests have taken effect at `b`, which is not
    /// polled. Only a READ proves that on every transport.
    #[track_caller]
    pub(crate) fn barrier(&mut self) {
        self.a.read(self.b.remote(SCRATCH), self.a.local(SCRATCH, 8), Flags::SIGNALLED);
        self.a.ring();
        self.watch("a READ to finish", |pair| {
            pair.a.poll();
            pair.assert_healthy("a READ to finish");
            pair.a.is_idle()
        });
    }

    /// The next completion of one of `b`'s receives.
    #[track_caller]
    pub(crate) fn arrival(&mut self) -> Event {
        self.until("a receive to complete", |pair| !pair.b.arrivals.is_empty());
        self.b.arrivals.pop_front().unwrap()
    }

    /// Gives the device time to do what it must not.
    pub(crate) fn linger(&mut self) {
        Wait::SHORT.repeat(self.stepped, || {
            self.progress();
            false
        });
    }
}
