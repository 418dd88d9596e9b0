//! Bulk transfers, and the messages behind them.

use std::num::NonZeroU32;

use immring_core::provider::{Access, Atomic, Remote, Status};
use immring_core::transfer::{Operation, Refusal, Token, Transfer, Transfers};
use immring_core::{Error, Mode};
use immring_sim::Side::{self, A, B};
use immring_sim::{Transport, Violation};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{Buffer, Config, Rig, SimLink, commit, ready, recv};

pub(crate) type BulkRig = Rig<Transfers>;

pub(crate) fn connect(config: Config, fragment: u32) -> BulkRig {
    config.connect().with_transfers(Transfers::with_fragment(NonZeroU32::new(fragment).unwrap()))
}

pub(crate) fn local(rig: &BulkRig, side: Side, len: usize) -> Buffer {
    let mut access = Access::LOCAL_WRITE;
    access.set(Access::REMOTE_WRITE, rig.net.config().device.transport == Transport::Iwarp);
    rig.net.buffer(side, len, access)
}

pub(crate) fn grant(rig: &BulkRig, side: Side, len: usize, rights: Access) -> (Buffer, Token) {
    let buffer = rig.net.buffer(side, len, rights | Access::LOCAL_WRITE);
    let token = Token::new(buffer.region.remote(0), len as u64, rights);
    (buffer, Token::from_bytes(&token.to_bytes()).unwrap())
}

pub(crate) fn whole(operation: Operation, buffer: &Buffer, token: Token) -> Transfer {
    let (local_addr, local_key) = (buffer.region.addr, buffer.region.local_key);
    Transfer { operation, local_addr, local_key, len: buffer.len as u64, token, offset: 0 }
}

pub(crate) fn start(
    link: &SimLink<Transfers>,
    transfer: &Transfer,
    note: Option<&[u8]>,
) -> Result<(), Error> {
    // SAFETY: buffers live as long as the fabric, and are never referenced.
    unsafe { link.try_start(transfer, note) }
}

fn word(seed: u64, nth: usize) -> u64 {
    (seed << 32 | nth as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(crate) fn paint(buffer: &Buffer, seed: u64) {
    buffer.words().iter().enumerate().for_each(|(nth, cell)| cell.set(word(seed, nth)));
}

pub(crate) fn is_painted(buffer: &Buffer, seed: u64) -> bool {
    buffer.words().iter().enumerate().all(|(nth, cell)| cell.get() == word(seed, nth))
}

#[test]
fn sixty_four_mebibytes_each_way_through_sixteen_entries() {
    const LEN: usize = 64 << 20;
    for config in [Config::imm(), Config::new(Transport::Iwarp, Mode::Send)] {
        let rig = config.depths(8, 16).unruly(1).connect().with_transfers(Transfers::default());
        let ours = local(&rig, A, LEN);
        let (theirs, token) = grant(&rig, B, LEN, Access::REMOTE_READ | Access::REMOTE_WRITE);
        let directions = [(Operation::Write, &ours, &theirs), (Operation::Read, &theirs, &ours)];
        for (seed, (operation, from, to)) in (1..).zip(directions) {
            paint(from, seed);
            start(&rig.a, &whole(operation, &ours, token), Some(b"done")).unwrap();
            assert_eq!(rig.recv(B).unwrap(), b"done");
            assert_eq!(rig.eventually(|| rig.a.try_finish()), Some(Ok(())));
            assert!(is_painted(to, seed));
        }
        rig.close();
    }
}

/// A probe would have to wait behind it.
#[test]
fn a_transfer_under_way_is_a_sign_of_life_on_iwarp() {
    for operation in [Operation::Write, Operation::Read] {
        let rig = connect(Config::new(Transport::Iwarp, Mode::Send).depths(8, 8), 64);
        let (_, token) = grant(&rig, B, 4096, Access::REMOTE_READ | Access::REMOTE_WRITE);
        start(&rig.a, &whole(operation, &local(&rig, A, 4096), token), None).unwrap();
        for _ in 0..3 {
            let before = rig.a.signs_of_life();
            assert_eq!(rig.a.try_finish(), Err(Error::WouldBlock));
            assert!(rig.a.signs_of_life() > before);
        }
    }
}

/// One transfer of a script, with memory of its own at both ends.
struct Job {
    transfer: Transfer,
    ours: Buffer,
    theirs: Buffer,
}

/// A starts transfers among ordinary messages, and reuses its buffer when each is reported. B
/// overwrites its own the moment the note arrives, and chatters back.
fn race(rig: &BulkRig, rng: &mut SmallRng) {
    const JOBS: usize = 24;
    let job = |nth| {
        let len = 8 * [0, 1, 8, 9, 100][rng.random_range(0..5)];
        let ours = local(rig, A, len);
        let (theirs, token) = grant(rig, B, len, Access::REMOTE_READ | Access::REMOTE_WRITE);
        let operation = if rng.random() { Operation::Read } else { Operation::Write };
        paint(if operation == Operation::Read { &theirs } else { &ours }, nth as u64);
        Job { transfer: whole(operation, &ours, token), ours, theirs }
    };
    let jobs: Vec<_> = (0..JOBS).map(job).collect();
    let (mut started, mut noted, mut finished) = (0, 0, 0);
    for _ in 0..1_000_000 {
        match rng.random_range(0..12) {
            0 | 1 if started < JOBS => {
                let note = vec![started as u8; rng.random_range(1..60)];
                started +=
                    ready(start(&rig.a, &jobs[started].transfer, Some(&note))).iter().count();
            }
            2 => _ = ready(rig.link(Side::BOTH[rng.random_range(0..2)]).try_send(&[])),
            3 => _ = ready(recv(&rig.a)),
            4 => {
                if let Some(outcome) = ready(rig.a.try_finish()).flatten() {
                    let Job { transfer, ours, theirs } = &jobs[finished];
                    assert_eq!(outcome, Ok(()));
                    assert!(is_painted(ours, finished as u64), "{transfer:?} is corrupt");
                    assert!(finished < noted || is_painted(theirs, finished as u64));
                    paint(ours, 99);
                    finished += 1;
                }
            }
            5..8 => {
                if let Some(&[nth, ..]) = ready(recv(&rig.b)).flatten().as_deref() {
                    assert_eq!(usize::from(nth), noted);
                    assert!(is_painted(&jobs[noted].theirs, nth.into()), "a note came early");
                    paint(&jobs[noted].theirs, 98);
                    noted += 1;
                }
            }
            _ => _ = rig.net.fabric().step(),
        }
        if (noted, finished) == (JOBS, JOBS) {
            return rig.net.assert_lawful();
        }
    }
    panic!("stalled with {started} started, {noted} noted and {finished} finished");
}

#[test]
fn a_peer_that_overwrites_its_buffer_on_the_note_corrupts_nothing() {
    for config in Config::each().flat_map(|it| [it.minimal(), it.depths(8, 16), it.depths(4, 128)])
    {
        for seed in 0..20 {
            race(&connect(config.unruly(seed), 64), &mut SmallRng::seed_from_u64(seed));
        }
    }
}

#[test]
fn only_a_note_holds_later_messages_back() {
    for config in Config::each() {
        for note in [Some(&b"note"[..]), None] {
            let rig = connect(config.unruly(1), 64);
            let ours = local(&rig, A, 8000);
            let (theirs, token) = grant(&rig, B, 8000, Access::REMOTE_WRITE);
            paint(&ours, 1);
            start(&rig.a, &whole(Operation::Write, &ours, token), note).unwrap();
            commit(&rig.a, b"later").unwrap();
            let arrived = (0..100_000).any(|_| {
                rig.a.poll().unwrap();
                rig.net.fabric().step();
                ready(recv(&rig.b)).flatten().is_some_and(|message| message == b"later")
            });
            assert!(arrived);
            assert_eq!(is_painted(&theirs, 1), note.is_some());
        }
    }
}

#[test]
fn fin_waits_for_transfers() {
    for config in Config::each() {
        let rig = connect(config.minimal().unruly(1), 64);
        let (ours, (theirs, token)) =
            (local(&rig, A, 800), grant(&rig, B, 800, Access::REMOTE_READ));
        paint(&theirs, 1);
        start(&rig.a, &whole(Operation::Read, &ours, token), None).unwrap();
        rig.a.shutdown().unwrap();
        let ended = (0..10_000).any(|_| {
            rig.net.fabric().step();
            rig.a.poll().unwrap();
            ready(recv(&rig.b)) == Some(None)
        });
        assert!(ended && is_painted(&ours, 1));
        assert_eq!([rig.a.try_finish(), rig.a.try_finish()], [Ok(Some(Ok(()))), Ok(None)]);
        assert_eq!(
            start(&rig.a, &whole(Operation::Read, &ours, token), None),
            Err(Error::Shutdown)
        );
        rig.close();
    }
}

#[test]
fn atomics_finish_before_their_note() {
    for seed in 0..20 {
        let rig = connect(Config::imm().unruly(seed), 4);
        let (earlier, (counter, token)) =
            (local(&rig, A, 8), grant(&rig, B, 8, Access::REMOTE_ATOMIC));
        counter.words()[0].set(40);
        let steps = [
            (Atomic::FetchAdd(2), 40, 42),
            (Atomic::CompareSwap { expected: 40, new: 7 }, 42, 42),
            (Atomic::CompareSwap { expected: 42, new: 7 }, 42, 7),
        ];
        for (atomic, before, after) in steps {
            start(&rig.a, &whole(Operation::Atomic(atomic), &earlier, token), Some(b"")).unwrap();
            while ready(recv(&rig.b)).is_none() {
                assert!(rig.net.fabric().step());
            }
            assert_eq!(counter.words()[0].get(), after);
            assert_eq!(rig.eventually(|| rig.a.try_finish()), Some(Ok(())));
            assert_eq!(earlier.words()[0].get(), before);
        }
    }
}

#[test]
fn bad_transfers_are_refused_locally() {
    const ADD: Operation = Operation::Atomic(Atomic::FetchAdd(1));
    for config in [Config::imm(), Config::new(Transport::Iwarp, Mode::Send)] {
        let rig = connect(config, 64);
        let ours = local(&rig, A, 8);
        let (_, token) = grant(&rig, B, 64, Access::REMOTE_READ | Access::REMOTE_ATOMIC);
        let (_, write_only) = grant(&rig, B, 64, Access::REMOTE_WRITE);
        let (read, add) = (whole(Operation::Read, &ours, token), whole(ADD, &ours, token));
        let atomic = |refusal| if rig.a.has_atomics() { refusal } else { Refusal::NoAtomics };
        assert_eq!(rig.a.has_atomics(), config.device.transport == Transport::Roce);
        let cases = [
            (Transfer { offset: 57, ..read }, Refusal::OutsideGrant),
            (Transfer { offset: u64::MAX, ..read }, Refusal::OutsideGrant),
            (Transfer { len: u64::MAX, offset: 1, ..read }, Refusal::OutsideGrant),
            (Transfer { operation: Operation::Write, ..read }, Refusal::NotGranted),
            (Transfer { token: write_only, ..read }, Refusal::NotGranted),
            (Transfer { token: write_only, ..add }, atomic(Refusal::NotGranted)),
            (Transfer { offset: 4, ..add }, atomic(Refusal::Misaligned)),
            (Transfer { len: 4, ..add }, atomic(Refusal::Misaligned)),
            (Transfer { local_addr: add.local_addr + 4, ..add }, atomic(Refusal::Misaligned)),
        ];
        let before = rig.net.counters(A);
        for (transfer, refusal) in cases {
            assert_eq!(start(&rig.a, &transfer, Some(b"note")), Err(Error::Refused(refusal)));
        }
        assert_eq!(start(&rig.a, &read, Some(&[0; 1025])), Err(Error::TooLarge { max: 1024 }));
        assert_eq!((rig.a.try_finish(), rig.net.counters(A)), (Ok(None), before));

        start(&rig.a, &Transfer { offset: 56, ..read }, Some(b"good")).unwrap();
        assert_eq!(rig.recv(B).unwrap(), b"good");
        assert_eq!(rig.a.try_finish(), Ok(Some(Ok(()))));
    }
}

#[test]
fn a_forged_or_revoked_token_touches_nothing_and_ends_the_channel() {
    type Spoil = fn(&BulkRig, &Buffer) -> (Remote, Violation);
    let spoilers: [Spoil; 3] = [
        |_, it| {
            (
                Remote { key: it.region.remote_key ^ 0x5500, addr: it.region.addr },
                Violation::RemoteKey,
            )
        },
        |_, it| (it.region.remote(it.len as u64 - 8), Violation::RemoteBounds),
        |rig, it| {
            assert!(rig.net.fabric().deregister(B, it.region.local_key));
            (it.region.remote(0), Violation::RemoteKey)
        },
    ];
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
    for config in Config::each() {
        for (seed, spoil) in (0..12).zip(spoilers.into_iter().cycle()) {
            let rig = connect(config.unruly(seed), 64);
            let (ours, (theirs, _)) = (local(&rig, A, 128), grant(&rig, B, 128, rights));
            paint(&ours, 1);
            paint(&theirs, 2);
            let (place, violation) = spoil(&rig, &theirs);
            let operation = if seed % 2 == 0 { Operation::Write } else { Operation::Read };
            let transfer = whole(operation, &ours, Token::new(place, 128, rights));
            start(&rig.a, &transfer, Some(b"never")).unwrap();
            start(&rig.a, &transfer, None).unwrap();
            rig.net.fabric().run();

            let iwarp = config.device.transport == Transport::Iwarp;
            let error = Error::Device(if iwarp { Status::Flushed } else { Status::RemoteAccess });
            let outcomes = [(); 3].map(|()| rig.a.try_finish().unwrap());
            assert_eq!(outcomes, [Some(Err(error)), Some(Err(error)), None]);
            assert_eq!(rig.a.try_send(b""), Err(error));
            assert_eq!(recv(&rig.b), Err(Error::Device(Status::Flushed)));
            assert_eq!(rig.net.fabric().violation(A), Some(violation));
            assert!(is_painted(&ours, 1) && is_painted(&theirs, 2));
        }
    }
}

#[test]
fn a_failed_transfer_is_reported_only_once_the_device_has_let_go() {
    let rig = connect(Config::imm().unruly(1), 64);
    let (ours, (_, token)) = (local(&rig, A, 128), grant(&rig, B, 128, Access::REMOTE_READ));
    start(&rig.a, &whole(Operation::Read, &ours, token), None).unwrap();
    rig.a.fail(Error::PeerTimeout);
    assert_eq!(rig.a.try_finish(), Ok(Some(Err(Error::PeerTimeout))));
    paint(&ours, 1);
    rig.net.fabric().run();
    assert!(is_painted(&ours, 1));
}
