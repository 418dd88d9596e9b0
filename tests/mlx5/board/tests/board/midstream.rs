//! A link that is handed over carries on exactly as if it had not been.

use immring_core::handover::Description;
use immring_core::provider::{Access, Remote};
use immring_core::transfer::{Operation, Token, Transfer, Transfers};
use immring_core::{Error, Notify, Stats};
use immring_mlx5_board::{Software, hand_over};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{Link, MODES, connect, message};

const MESSAGES: usize = 150;

/// Through bytes, and through a view of memory in which no address can be used.
fn moved(link: Link) -> Link {
    const ELSEWHERE: u64 = 0x5a5a << 48;
    let mut description = hand_over(link);
    description.translate(|_, address, _| Some(address + ELSEWHERE)).unwrap();
    let unaligned = [&[0], description.as_bytes()].concat();
    let mut description = Description::from_bytes(&unaligned[1..]).unwrap();
    description.translate(|_, address, _| address.checked_sub(ELSEWHERE)).unwrap();
    unsafe { immring_mlx5::attach(&description, Software) }.unwrap()
}

#[derive(Default)]
struct Application {
    sent: usize,
    received: usize,
    closed: bool,
}

impl Application {
    fn act(&mut self, link: &Link, action: u32) -> Result<(), Error> {
        match action {
            0 if self.sent < MESSAGES => link.try_send(&message(self.sent))?,
            1..4 if self.sent < MESSAGES => {
                let message = message(self.sent);
                let mut slot = link.try_reserve(message.len())?;
                slot.copy_from_slice(&message);
                slot.commit();
            }
            0..4 => {
                link.try_close()?;
                self.closed = true;
                return Ok(());
            }
            4 => return link.try_flush(),
            5 if self.sent % 16 == 1 => {
                link.probe();
                return Ok(());
            }
            _ => return self.receive_two(link),
        }
        self.sent += 1;
        Ok(())
    }

    /// Holds both at once, which uses the release marks.
    fn receive_two(&mut self, link: &Link) -> Result<(), Error> {
        let mut held = Vec::new();
        while held.len() < 2
            && let Some(received) = link.try_recv()?
        {
            assert_eq!(unsafe { received.as_bytes() }, message(self.received));
            self.received += 1;
            held.push(received);
        }
        Ok(())
    }
}

/// Runs a seeded conversation to its close, and returns each action's outcome and counters.
fn converse(mode: (Notify, bool), seed: u64, between: fn(Link) -> Link) -> Vec<impl Eq + use<>> {
    let (mut board, mut links) = connect(mode);
    let mut random = SmallRng::seed_from_u64(seed);
    let mut ends = [Application::default(), Application::default()];
    let mut trace: Vec<(Result<(), Error>, Stats, u64)> = Vec::new();
    while !ends.iter().all(|end| end.closed) {
        assert!(trace.len() < 100_000, "{mode:?}, seed {seed}: stalled");
        let side = random.random_range(0..2u32) as usize;
        let outcome = ends[side].act(&links[side], random.random_range(0..8));
        assert!(!outcome.is_err_and(Error::is_fatal), "{mode:?}, seed {seed}: {outcome:?}");
        trace.push((outcome, links[side].stats(), links[side].signs_of_life()));
        links = links.map(between);
        if random.random_ratio(1, 4) {
            board.step();
        }
    }
    assert_eq!(ends.map(|end| end.received), [MESSAGES; 2]);
    trace
}

#[test]
fn a_hand_over_after_every_call_changes_nothing() {
    for mode in MODES {
        for seed in 0..4 {
            let same = converse(mode, seed, moved) == converse(mode, seed, |link| link);
            assert!(same, "{mode:?}, seed {seed}");
        }
    }
}

#[test]
fn a_link_with_something_outstanding_comes_back() {
    let (mut board, [sender, receiver]) = connect(MODES[0]);
    sender.try_send(b"kept").unwrap();
    board.step();
    std::mem::forget(receiver.try_recv().unwrap());
    assert_eq!(receiver.hand_over().unwrap_err().1, Error::Unread);

    std::mem::forget(sender.try_reserve(1).unwrap());
    let (sender, error) = sender.hand_over().unwrap_err();
    assert_eq!(error, Error::Reserved);
    sender.fail(Error::Disconnected);
    assert_eq!(sender.hand_over().unwrap_err().1, Error::Disconnected);
}

#[test]
fn transfers_must_have_been_reported() {
    let (mut board, [link, peer]) = connect(MODES[0]);
    let (link, peer) = (hand_over(link), hand_over(peer));
    let ring = Remote { addr: peer.link.exposed.addr, key: peer.link.exposed.key };
    let transfer = Transfer {
        operation: Operation::Write,
        local_addr: link.link.private.addr,
        local_key: link.link.private.key,
        len: 64,
        token: Token::new(ring, 64, Access::REMOTE_WRITE),
        offset: 0,
    };
    let link = unsafe { immring_mlx5::attach(&link, Software) }.unwrap();
    let link = link.with_transfers(Transfers::default());
    unsafe { link.try_start(&transfer, None) }.unwrap();

    let (link, error) = link.hand_over().unwrap_err();
    assert_eq!(error, Error::WouldBlock);
    board.step();
    link.poll().unwrap();
    assert_eq!(link.describe(), Err(Error::WouldBlock));
    assert_eq!(link.try_finish(), Ok(Some(Ok(()))));
    assert!(link.hand_over().is_ok());
}
