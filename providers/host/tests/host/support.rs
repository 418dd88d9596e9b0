//! Small steps that many scenarios share.

use std::fmt::Debug;
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use immring::transfer::{Buffer, Transfer};
use immring::{Channel, ErrorKind, Interest, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// For what must happen.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// For what must not, and for another thread to fall asleep.
pub(crate) const MOMENT: Duration = Duration::from_millis(30);

/// Bytes that differ with the seed, and do not repeat along the way.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    let mut word = (seed as u64 + 1).wrapping_mul(0xd134_2543_de82_ef95);
    for chunk in bytes.as_chunks_mut().0 {
        word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
        *chunk = word.to_be_bytes();
    }
    bytes.truncate(len);
    bytes
}

/// A stream's messages: of all sizes up to 1 KiB, and the first is empty.
pub(crate) fn nth(number: usize) -> Vec<u8> {
    pattern(number, number * number * 37 % 1025 % [1025, 70][number % 2])
}

#[track_caller]
pub(crate) fn next(channel: &Channel) -> Vec<u8> {
    channel.recv().unwrap().expect("the stream has ended").to_vec()
}

#[track_caller]
pub(crate) fn assert_works(a: &Channel, b: &Channel) {
    for (from, to) in [(a, b), (b, a)] {
        from.send(b"still there").unwrap();
        assert_eq!(next(to), b"still there");
    }
}

#[track_caller]
pub(crate) fn kind<T: Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// `None` if the call would have blocked.
#[track_caller]
pub(crate) fn done<T>(result: Result<T>) -> Option<T> {
    match result {
        Err(error) if error.would_block() => None,
        result => Some(result.unwrap()),
    }
}

/// Sends the first messages of a stream until the peer has to read, and returns how many.
pub(crate) fn fill(channel: &Channel) -> usize {
    let mut sent = 0;
    loop {
        if done(channel.try_send(&nth(sent))).is_some() {
            sent += 1;
        } else if channel.wait(Interest::WRITABLE, Some(MOMENT)).is_err() {
            return sent;
        }
    }
}

/// Sends and receives a stream at once on one thread, and then closes.
pub(crate) fn exchange(channel: Channel, count: usize) {
    let (mut sent, mut received) = (0, 0);
    while sent < count || received < count {
        let mut interest = Interest::empty();
        interest.set(Interest::WRITABLE, sent < count);
        interest.set(Interest::READABLE, received < count);
        promptly(|| channel.wait(interest, Some(PATIENCE))).unwrap();
        while sent < count && done(channel.try_send(&nth(sent))).is_some() {
            sent += 1;
        }
        while received < count
            && let Some(message) = done(channel.try_recv())
        {
            assert_eq!(message.unwrap().to_vec(), nth(received));
            received += 1;
        }
    }
    channel.close().unwrap();
}

/// Runs both at once.
pub(crate) fn both<A, B: Send>(
    here: impl FnOnce() -> A,
    there: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let there = scope.spawn(there);
        (here(), there.join().unwrap())
    })
}

pub(crate) fn close_both(a: Channel, b: Channel) {
    both(|| a.close().unwrap(), || b.close().unwrap());
}

/// A sleeper that has lost its wake-up still finds its message when the timeout wakes it.
#[track_caller]
pub(crate) fn promptly<T>(call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
    result
}

#[track_caller]
pub(crate) fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

pub(crate) fn readable(descriptors: &[BorrowedFd<'_>], timeout: Duration) -> bool {
    let mut polled: Vec<_> = descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout = Timespec::try_from(timeout).unwrap();
    rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout))).unwrap() > 0
}

pub(crate) fn buffer_of(channel: &Channel, bytes: &[u8]) -> Buffer {
    let mut buffer = channel.buffer(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

/// Starts one transfer and waits for it.
#[track_caller]
pub(crate) fn carry_out(channel: &Channel, transfer: Transfer) -> immring::transfer::Finished {
    let id = channel.start(transfer, None).unwrap();
    let finished = channel.finish().unwrap().unwrap();
    assert_eq!(finished.id, id);
    finished
}

/// As `mem::forget`, but the leak checker can still reach the value.
pub(crate) fn forget<T: Send + 'static>(value: T) {
    static FORGOTTEN: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
    FORGOTTEN.lock().unwrap().push(Box::new(value));
}

/// Whether the current test has its process to itself. If not, runs it again in one that does.
pub(crate) fn alone() -> bool {
    const MARK: &str = "IMMRING_TEST_ALONE";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let output = command.env(MARK, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
    assert!(status.success() && report.contains("1 passed"), "{status}: {report}{errors}");
    false
}
