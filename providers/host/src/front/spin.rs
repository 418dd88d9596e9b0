//! How long to spin before sleeping.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::Config;

/// Where an adaptive spin starts, and the part of it that keeps the CPU.
const SHORTEST: Duration = Duration::from_micros(20);
const LONGEST: Duration = Duration::from_millis(2);
/// A fixed spin that is longer looks out for a dead peer meanwhile.
const BRIEF: Duration = Duration::from_millis(10);

/// What a waiting call does before its next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spin {
    /// It keeps the CPU: on a busy machine, yielding would give away a whole time slice.
    Brief,
    /// The same, unless the device needs it. The last waits were short, so an answer is on its way.
    Expectant,
    /// It yields, since whoever it waits for may need this CPU.
    Polite,
    /// Without end, or nearly.
    Long,
    Over,
}

impl Spin {
    pub(super) fn is_brief(self) -> bool {
        matches!(self, Self::Brief | Self::Expectant)
    }

    pub(super) fn pause(self, device_needs_cpu: bool) {
        match self {
            Self::Polite => thread::yield_now(),
            Self::Expectant | Self::Long if device_needs_cpu => thread::yield_now(),
            _ => hint::spin_loop(),
        }
    }
}

/// Unless it was set, the spin follows the waits: it grows to twice one that it just failed to
/// outlast, and halves with each that is too long for any spin.
#[derive(Debug)]
pub(super) struct Spinner {
    /// `None` never sleeps.
    length: Cell<Option<Duration>>,
    adapts: bool,
}

/// One wait's spin.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spinning {
    /// `None` if no clock is needed.
    start: Option<Instant>,
    is_over: bool,
}

impl Spinner {
    pub(super) fn new(config: &Config) -> Self {
        let length = config.sleeps().then(|| config.spin_before_sleep.unwrap_or(SHORTEST));
        Self { length: Cell::new(length), adapts: config.spin_before_sleep.is_none() }
    }

    pub(super) fn start(&self) -> Spinning {
        let length = self.length.get();
        Spinning {
            start: length.filter(|it| !it.is_zero()).map(|_| Instant::now()),
            is_over: length == Some(Duration::ZERO),
        }
    }

    pub(super) fn next(&self, spinning: &mut Spinning) -> Spin {
        match spinning.start.zip(self.length.get()) {
            _ if spinning.is_over => Spin::Over,
            None => Spin::Long,
            Some((start, length)) => self.after(start.elapsed(), length, spinning),
        }
    }

    fn after(&self, elapsed: Duration, length: Duration, spinning: &mut Spinning) -> Spin {
        if elapsed >= length {
            spinning.is_over = true;
            self.adapt(length / 2);
            Spin::Over
        } else if self.adapts && elapsed >= SHORTEST {
            Spin::Polite
        } else if self.adapts && length > SHORTEST {
            Spin::Expectant
        } else if length <= BRIEF {
            Spin::Brief
        } else {
            Spin::Long
        }
    }

    /// Takes note that the wait has got what it was waiting for.
    #[inline]
    pub(super) fn succeeded(&self, spinning: &Spinning) {
        if let Some(start) = spinning.start.filter(|_| spinning.is_over) {
            self.outlast(start.elapsed());
        }
    }

    fn outlast(&self, wait: Duration) {
        if wait <= LONGEST {
            self.adapt(2 * wait);
        }
    }

    fn adapt(&self, length: Duration) {
        if self.adapts {
            self.length.set(Some(length.clamp(SHORTEST, LONGEST)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how long it spun.
    fn wait(spinner: &Spinner, micros: u64) -> Duration {
        let (length, wait) = (spinner.length.get().unwrap(), Duration::from_micros(micros));
        if spinner.after(wait, length, &mut spinner.start()) == Spin::Over {
            spinner.outlast(wait);
        }
        length.min(wait)
    }

    #[test]
    fn the_spin_follows_short_waits_within_its_bound_and_gives_up_on_long_ones() {
        let spinner = Spinner::new(&Config::new());
        let spins = [400, 400, 700, 1900, 1900].map(|micros| wait(&spinner, micros).as_micros());
        assert_eq!(spins, [20, 400, 700, 800, 1900]);
        let idle = [1_000_000; 9].map(|micros| wait(&spinner, micros).as_micros());
        assert_eq!(idle, [2000, 1000, 500, 250, 125, 62, 31, 20, 20]);
    }

    #[test]
    fn only_a_spin_that_has_grown_offers_the_device_its_cpu_at_once() {
        let spinner = Spinner::new(&Config::new());
        let first = |micros| {
            wait(&spinner, micros);
            spinner.after(Duration::ZERO, spinner.length.get().unwrap(), &mut spinner.start())
        };
        assert_eq!([1_000_000, 400].map(first), [Spin::Brief, Spin::Expectant]);
    }

    #[test]
    fn a_spin_that_was_set_stays() {
        let spinner = Spinner::new(&Config::new().spin_before_sleep(Duration::from_micros(50)));
        assert_eq!([400, 400, 9000, 400].map(|micros| wait(&spinner, micros).as_micros()), [50; 4]);
    }
}
