//! The wake-up rule of split halves and of tokio, in every interleaving, under loom.
//!
//! The rule is the crate's own source file. The modules here stand in for what it imports: a
//! connection whose device wakes once for each arming, and nothing else ever does. A lost wake-up
//! is a thread that sleeps for ever, which loom reports as a deadlock.

#[allow(clippy::explicit_auto_deref, reason = "the real `wait_readable` is generic")]
#[path = "../../src/front/shared/waiters.rs"]
#[allow(dead_code, reason = "the crate uses the rest")]
mod waiters;

mod model;

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicUsize};
    pub(crate) use loom::sync::{Mutex, MutexGuard};

    pub(crate) mod thread {
        pub(crate) use loom::thread::{Thread, current, park, yield_now};

        pub(crate) fn park_timeout(_: std::time::Duration) {
            unreachable!("no call here has a timeout");
        }
    }
}

mod front {
    pub(crate) use crate::{model as spin, model as wait};
}

use std::sync::Arc;
use std::task::Waker;

use loom::sync::Mutex;
use loom::thread;
use {model as connection, model as reactor};

use crate::model::{Connection, Deadline, Device, Pause, Spin};
use crate::waiters::{Line, Place, Waiters};

type Result<T, E = ()> = std::result::Result<T, E>;

struct Shared {
    connection: Mutex<Connection>,
    waiters: Arc<Waiters>,
    device: Arc<Device>,
}

/// Each of `lines` is a caller that waits for one completion of its own kind.
fn check(lines: &'static [Line], wait: fn(&Shared, Line)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(if lines.len() > 2 { 2 } else { 3 });
    model.check(move || {
        let device = Arc::<Device>::default();
        let connection = Mutex::new(Connection::new(&device));
        let shared = Arc::new(Shared { connection, waiters: Arc::default(), device });
        let spawn = |&line| {
            let shared = shared.clone();
            thread::spawn(move || wait(&shared, line))
        };
        let callers: Vec<_> = lines.iter().map(spawn).collect();
        lines.iter().for_each(|&line| shared.device.complete(line));
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        assert!(shared.waiters.is_empty());
    });
}

fn block(shared: &Shared, line: Line) {
    let mut place = Place::new(line);
    let pause = Pause { spin: Spin::Over, deadline: Deadline::Never };
    let lock = || Ok(shared.connection.lock().unwrap());
    let attempt = |connection: &loom::sync::MutexGuard<'_, Connection>, is_turn: bool| {
        Ok(if is_turn && connection.attempt(line) { Ok(()) } else { Err(pause) })
    };
    shared.waiters.block(&mut place, lock, attempt, &Waker::from(shared.device.clone())).unwrap();
    shared.waiters.leave(&mut place);
}

mod split {
    use super::*;

    #[test]
    fn a_sender_and_a_receiver_are_both_woken() {
        check(&[Line::Send, Line::Receive], block);
    }

    #[test]
    fn each_in_a_line_is_woken() {
        check(&[Line::Receive, Line::Receive], block);
        check(&[Line::Send, Line::Send, Line::Unordered], block);
    }
}

#[cfg(feature = "tokio")]
mod tokio {
    use std::task::{Poll, Wake};

    use super::*;

    struct Task(loom::sync::Notify);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.notify();
        }
    }

    impl Wake for Waiters {
        fn wake(self: Arc<Self>) {
            self.wake_first();
        }
    }

    fn poll(shared: &Shared, place: &mut Place, line: Line, waker: &Waker) -> Poll<Result<()>> {
        let connection = shared.connection.lock().unwrap();
        let attempt = || connection.attempt(line).then_some(Ok(()));
        let readable = || shared.device.poll_readable(shared.waiters.clone().into()).map(Ok);
        shared.waiters.poll(place, &connection, attempt, readable, waker)
    }

    fn run(shared: &Shared, line: Line) {
        let (task, mut place) = (Arc::new(Task(loom::sync::Notify::new())), Place::new(line));
        while poll(shared, &mut place, line, &task.clone().into()).is_pending() {
            task.0.wait();
        }
        shared.waiters.leave(&mut place);
    }

    /// Gives up after one poll, and then starts again at the back.
    fn cancel_and_run(shared: &Shared, line: Line) {
        let mut place = Place::new(line);
        let first = poll(shared, &mut place, line, Waker::noop());
        shared.waiters.leave(&mut place);
        if first.is_pending() {
            run(shared, line);
        }
    }

    #[test]
    fn a_sender_and_a_receiver_are_both_woken() {
        check(&[Line::Send, Line::Receive], run);
    }

    #[test]
    fn each_in_a_line_is_woken() {
        check(&[Line::Receive, Line::Receive], run);
        check(&[Line::Send, Line::Send, Line::Unordered], run);
    }

    #[test]
    fn a_cancelled_task_takes_no_wakeup_with_it() {
        check(&[Line::Receive, Line::Receive], cancel_and_run);
    }
}
