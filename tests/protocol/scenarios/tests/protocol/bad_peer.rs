//! A peer that breaks the rules ends its own channel with a protocol error, and does no more.

use immring_core::provider::{Event, Imm, Status};
use immring_core::{Error, Mode, Violation};
use immring_sim::{Side, Transport};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{Config, SimLink, bytes, fill, recv};
use crate::rogue::{
    FIN, FIN_ACK, MAX_MESSAGE, RECEIVES, RING, Rogue, control, header, records_send,
};

/// After one good message, `offence` is committed on each of `configs`.
#[track_caller]
fn assert_caught(
    configs: impl IntoIterator<Item = Config>,
    violation: Violation,
    offence: impl Fn(&mut Rogue, &SimLink),
) {
    for config in configs {
        let (mut rogue, victim) = Rogue::connect(config);
        rogue.message(b"good");
        assert_eq!(recv(&victim).unwrap().unwrap(), b"good");
        offence(&mut rogue, &victim);
        _ = victim.poll();
        let error = Error::Protocol(violation);
        assert_eq!(recv(&victim), Err(error));

        // Good behaviour from now on changes nothing, and gets no answer.
        let requests = rogue.net.counters(Side::B).requests();
        rogue.send(&control(FIN, 0, 0, 0));
        assert_eq!((recv(&victim), victim.try_flush()), (Err(error), Err(error)));
        assert_eq!((victim.try_close(), victim.is_closed()), (Err(error), false));
        assert_eq!(rogue.net.counters(Side::B).requests(), requests);
        assert_eq!(rogue.net.fabric().violation(Side::B), None);
    }
}

fn notified() -> impl Iterator<Item = Config> {
    Config::each().filter(|config| !config.mode.is_polled())
}

fn polled() -> impl Iterator<Item = Config> {
    Config::each().filter(|config| config.mode.is_polled())
}

#[test]
fn a_lawful_stranger_is_understood() {
    for config in Config::each() {
        let (mut rogue, victim) = Rogue::connect(config);
        for payload in [&b""[..], b"8 bytes!", &[7; MAX_MESSAGE as usize]] {
            rogue.message(payload);
            assert_eq!(recv(&victim).unwrap().unwrap(), payload);
        }
        rogue.send(&control(FIN, 1, 0, 0));
        assert_eq!((recv(&victim), victim.try_close()), (Ok(None), Err(Error::WouldBlock)));
        rogue.send(&control(FIN_ACK, 0, 0, 0));
        assert_eq!(victim.try_close(), Ok(()));
    }
}

#[test]
fn what_a_link_writes_is_as_documented() {
    let (mut rogue, victim) = Rogue::connect(Config::imm());
    rogue.message(&[0; 248]);
    recv(&victim).unwrap();
    victim.try_send(b"sixteen bytes...").unwrap();
    assert_eq!(rogue.arrivals(), [Event::Immediate(Imm::from_wire([0, 0, 0x30, 0x42]))]);
    assert_eq!(rogue.ring.get(0, 24), b"\0\0\0\x10\0\0\0\x01sixteen bytes...");
    victim.shutdown().unwrap();
    assert_eq!(rogue.arrivals(), [Event::Received(12)]);
    assert_eq!(rogue.last_send(12), control(FIN, 0, 0, 0));
}

#[test]
fn the_last_credit_is_kept_for_a_return() {
    for config in notified() {
        let (mut rogue, victim) = Rogue::connect(config);
        assert_eq!(fill(&victim, 8), RECEIVES as usize - 2);
        rogue.message(b"a receive to return");
        assert_eq!(fill(&victim, 8), 1);
    }
}

#[test]
fn wrong_record_lengths() {
    for len in [MAX_MESSAGE + 1, RING, 1 << 31, u32::MAX - 14, u32::MAX] {
        assert_caught(Config::each(), Violation::RecordLength, |it, _| it.record(len, &[0; 2000]));
    }
    // More than was announced, or than had been written when FIN came.
    assert_caught(notified(), Violation::RecordLength, |it, _| it.record(9, &[0; 8]));
    assert_caught(
        [Config::new(Transport::Roce, Mode::Trailer)],
        Violation::RecordLength,
        |it, _| {
            it.record(100, &[0; 8]);
            it.send(&control(FIN, 0, 0, 0));
        },
    );
}

#[test]
fn wrong_amounts_written() {
    for written in [4, RING, u32::MAX - 7] {
        assert_caught(notified(), Violation::BytesWritten, |it, _| {
            it.send(&control(0, 0, 0, written))
        });
    }
    assert_caught([Config::imm()], Violation::BytesWritten, |it, _| {
        it.write(0, &[], Some(0xffff_f000))
    });
    assert_caught(notified(), Violation::BytesWritten, |it, _| it.send(&records_send(&[0; 12])));
}

#[test]
fn records_in_a_send_cannot_reach_a_held_message() {
    for config in notified() {
        let (mut rogue, victim) = Rogue::connect(config);
        (0..4).for_each(|nth| rogue.message(&[nth; 1000]));
        let held = victim.try_recv().unwrap().unwrap();
        rogue.send(&records_send(&[header(200), vec![9; 200]].concat()));
        assert_eq!(victim.poll(), Err(Error::Protocol(Violation::BytesWritten)));
        assert_eq!(bytes(&held), [0; 1000]);
        // What came before the offence can still be read.
        for nth in 1..4 {
            assert_eq!(recv(&victim).unwrap().unwrap(), [nth; 1000]);
        }
        assert_eq!(recv(&victim), Err(Error::Protocol(Violation::BytesWritten)));
    }
}

#[test]
fn credits_and_bytes_that_it_was_never_given() {
    // It may return one, for the HELLO.
    for credits in [2, u16::MAX] {
        assert_caught(Config::each(), Violation::CreditsReturned, |it, _| {
            it.send(&control(0, credits, 0, 0))
        });
    }
    for freed in [4, 40, u32::MAX - 7] {
        assert_caught(Config::each(), Violation::BytesReturned, |it, victim| {
            victim.try_send(&[0; 24]).unwrap();
            it.send(&control(0, 0, freed, 0));
        });
    }
    assert_caught([Config::imm()], Violation::CreditsReturned, |it, _| {
        it.write(0, &[], Some(2 << 5))
    });
    assert_caught([Config::imm()], Violation::BytesReturned, |it, _| it.write(0, &[], Some(1)));
}

#[test]
fn sending_without_credit() {
    for config in Config::each() {
        let (mut rogue, victim) = Rogue::connect(config);
        // It returns no credits, so the victim soon cannot return any either.
        let error = (0..10 * RECEIVES).find_map(|_| {
            rogue.send(&control(0, 0, 0, 0));
            victim.poll().err()
        });
        assert_eq!(error, Some(Error::Protocol(Violation::CreditsExceeded)));
    }
}

#[test]
fn malformed_sends() {
    let good = control(0, 0, 0, 0);
    let (unknown_kind, too_long) = ([&[3], &good[1..]].concat(), [&good[..], &[0]].concat());
    let sends =
        [&[][..], &good[..11], &too_long, &unknown_kind, &control(4, 0, 0, 0), &records_send(&[])];
    for send in sends {
        assert_caught(Config::each(), Violation::Control, |it, _| it.send(send));
    }
    assert_caught(Config::each(), Violation::Control, |it, _| it.send(&it.hello()));
}

#[test]
fn announcing_in_a_mode_that_was_not_agreed() {
    let others = Config::each().filter(|it| it.device.transport == Transport::Roce).skip(1);
    assert_caught(others, Violation::WrongMode, |it, _| it.write(0, &[], Some(0)));
    assert_caught(polled(), Violation::WrongMode, |it, _| it.send(&control(0, 0, 0, 8)));
    assert_caught(polled(), Violation::WrongMode, |it, _| it.send(&records_send(&header(0))));
}

#[test]
fn messages_after_fin() {
    let fin = |rogue: &mut Rogue, victim: &SimLink| {
        rogue.send(&control(FIN, 0, 0, 0));
        assert_eq!(recv(victim), Ok(None));
    };
    assert_caught(Config::each(), Violation::AfterFin, |it, victim| {
        fin(it, victim);
        it.message(b"late");
    });
    assert_caught(Config::each(), Violation::AfterFin, |it, victim| {
        fin(it, victim);
        it.send(&control(FIN, 0, 0, 0));
    });
}

#[test]
fn stray_fin_acks() {
    assert_caught(Config::each(), Violation::StrayFinAck, |it, _| {
        it.send(&control(FIN_ACK, 0, 0, 0))
    });
    assert_caught(Config::each(), Violation::StrayFinAck, |it, victim| {
        victim.shutdown().unwrap();
        it.send(&control(FIN_ACK, 0, 0, 0));
        it.send(&control(FIN_ACK, 0, 0, 0));
    });
}

#[test]
fn a_record_rewritten_while_held_yields_wrong_bytes_and_nothing_worse() {
    for config in Config::each() {
        let (mut rogue, victim) = Rogue::connect(config);
        rogue.message(b"first");
        rogue.message(b"second");
        let held = [(); 2].map(|()| victim.try_recv().unwrap().unwrap());
        rogue.write(0, &[0xff; 32], None);
        assert_eq!(held.each_ref().map(bytes), [vec![0xff; 5], vec![0xff; 6]]);
        drop(held);
        rogue.message(b"third");
        assert_eq!(recv(&victim).unwrap().unwrap(), b"third");
    }
}

#[test]
fn a_fresh_ring_exposes_no_old_memory() {
    for config in notified() {
        let (mut rogue, victim) = Rogue::connect(config);
        rogue.write(0, &header(MAX_MESSAGE), None);
        rogue.send(&control(0, 0, 0, MAX_MESSAGE + 8));
        assert_eq!(recv(&victim).unwrap().unwrap(), [0; MAX_MESSAGE as usize]);
    }
    // Nor does a slot that is committed unwritten.
    let (rogue, victim) = Rogue::connect(Config::imm());
    victim.try_reserve(1001).unwrap().commit();
    victim.try_flush().unwrap();
    assert_eq!(rogue.ring.get(8, 1008), [0; 1008]);
}

#[test]
fn its_key_opens_nothing_but_the_ring() {
    for config in Config::each() {
        let (mut rogue, victim) = Rogue::connect(config);
        rogue.write(config.params[1].exposed_bytes() as u64, &[9], None);
        assert_eq!(
            rogue.net.fabric().violation(Side::A),
            Some(immring_sim::Violation::RemoteBounds)
        );
        assert_eq!(recv(&victim), Err(Error::Device(Status::Flushed)));
    }
}

/// Plausible nonsense, against a victim that sends, holds and releases. The rig's guards and the
/// arithmetic's overflow checks do most of the judging.
#[test]
fn random_offences_never_panic_or_leave_the_ring() {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut delivered = 0;
    for config in Config::each().flat_map(|config| [config; 300]) {
        let (mut rogue, victim) = Rogue::connect(config.depths(64, 8));
        let mut held = Vec::new();
        for _ in 0..40 {
            let len = rng.random_range(0..=MAX_MESSAGE + 8);
            match rng.random_range(0..16) {
                0..5 => rogue.message(&vec![1; len as usize]),
                5 => rogue.write(
                    (rng.random_range(0..RING) & !7).into(),
                    &header(len).repeat(64),
                    None,
                ),
                6 => rogue.send(&records_send(&header(len % 8).repeat(1 + len as usize % 31))),
                7 => {
                    let mut rarely = |value: u32| if rng.random_ratio(1, 4) { value } else { 0 };
                    let (flags, credits) = (rarely(len % 4) as u8, rarely(len % 3) as u16);
                    rogue.send(&control(flags, credits, rarely(len & 0x78), rarely(len & !7)));
                }
                8 | 9 => _ = victim.try_send(&vec![2; len as usize]),
                10 | 11 if !held.is_empty() => _ = held.swap_remove(len as usize % held.len()),
                _ => {
                    if let Ok(Some(message)) = victim.try_recv() {
                        assert!(bytes(&message).len() <= MAX_MESSAGE as usize);
                        held.push(message);
                        delivered += 1;
                    }
                }
            }
        }
        assert_eq!(rogue.net.fabric().violation(Side::B), None);
    }
    assert!(delivered > 5000, "only {delivered} messages got through");
}
