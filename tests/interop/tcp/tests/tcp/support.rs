//! Steps that the scenarios share.

use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use immring::transfer::{Rights, Token, Transfer};
use immring::{Channel, Config, Listener, Transport};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// For what must happen.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const LOOPBACK: &str = "127.0.0.1:0";
/// Tells a test that runs itself again which part to play.
const PART: &str = "IMMRING_TEST_PART";

pub(crate) fn config() -> Config {
    Config::new().transport(Transport::TCP).connect_timeout(PATIENCE)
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

pub(crate) fn patient(channel: Channel) -> Channel {
    channel.set_send_timeout(Some(PATIENCE));
    channel.set_recv_timeout(Some(PATIENCE));
    channel
}

/// The accepting and the connecting end.
pub(crate) fn join(listener: &Listener, config: &Config) -> (Channel, Channel) {
    let address = listener.local_addr();
    both(
        || patient(listener.accept_timeout(PATIENCE).unwrap()),
        || patient(Channel::connect(address, config).unwrap()),
    )
}

pub(crate) fn pair(config: &Config) -> (Channel, Channel) {
    join(&Listener::bind(LOOPBACK, config).unwrap(), config)
}

/// Bytes that differ with the seed, and do not repeat along the way.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (nth, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *word = ((seed << 32 | nth) as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
    }
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub(crate) fn next(channel: &Channel) -> Vec<u8> {
    channel.recv().unwrap().expect("the stream has ended").to_vec()
}

/// Sends messages of many sizes each way, a few at a time.
pub(crate) fn converse(a: Channel, b: Channel, rounds: usize) -> (Channel, Channel) {
    let talk = |channel: Channel, seed| {
        let most = channel.max_message();
        let message = |seed, round: usize| pattern(seed, round.pow(3) * 37 % most);
        for round in 0..rounds {
            channel.send(&message(seed, round)).unwrap();
            assert!(next(&channel) == message(1 - seed, round), "message {round} differs");
        }
        channel
    };
    both(|| talk(a, 0), || talk(b, 1))
}

/// `mover` writes to a grant and reads it back, while `owner` makes no call.
pub(crate) fn write_and_read_back(mover: &Channel, owner: &Channel, len: usize) {
    let shared = owner.shared_buffer(len).unwrap();
    let grant = shared.grant(.., Rights::READ | Rights::WRITE).unwrap();
    owner.send(&grant.token().to_bytes()).unwrap();
    let token = Token::from_bytes(&next(mover)).unwrap();
    let (mut buffer, bytes) = (mover.buffer(len).unwrap(), pattern(7, len));
    buffer.copy_from_slice(&bytes);
    buffer = carry_out(mover, Transfer::write(buffer, token)).unwrap();
    assert!(shared.to_vec() == bytes, "the bytes written differ");
    buffer.fill(0);
    assert!(*carry_out(mover, Transfer::read(token, buffer)).unwrap() == bytes);
}

pub(crate) fn carry_out(
    channel: &Channel,
    transfer: Transfer,
) -> immring::Result<immring::transfer::Buffer> {
    channel.start(transfer, None).unwrap();
    channel.finish()?.unwrap().into_result()
}

pub(crate) fn close_both(a: Channel, b: Channel) {
    both(|| a.close().unwrap(), || b.close().unwrap());
}

/// The current test, to be run again in a process of its own.
fn again(part: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    command.env(PART, part);
    command
}

pub(crate) fn part() -> Option<String> {
    env::var(PART).ok()
}

/// Whether the current test has its process to itself. If not, runs it again in one that does.
pub(crate) fn alone() -> bool {
    part().is_some() || {
        let output = again("alone").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{report}");
        false
    }
}

/// The current test in another process, playing a [`part`]. Dropping it kills the process.
pub(crate) struct Peer(Child);

impl Peer {
    pub(crate) fn start(part: &str) -> Self {
        Self(again(part).stdout(Stdio::null()).spawn().unwrap())
    }

    pub(crate) fn stop(&self) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, Signal::STOP).unwrap();
        assert!(waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
    }

    pub(crate) fn assert_succeeds(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
