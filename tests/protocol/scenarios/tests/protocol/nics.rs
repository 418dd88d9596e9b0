//! What a link must not ask of a real NIC.

use immring_core::provider::Limits;
use immring_core::{Mode, Notify, SetupError};
use immring_sim::Side::{self, A, B};
use immring_sim::Transport;

use crate::rig::{Config, Net, commit, ready};

/// MANA carries 16 MiB, and not every version of its driver says so.
#[test]
fn no_write_is_longer_than_a_nic_carries() {
    const LONGEST: usize = Limits::LONGEST_REQUEST as usize;
    let lengths = [1, LONGEST - 32, 100, 3 << 20, 5 << 20, 0, 2 << 20];
    for config in Config::each().filter(|it| it.device.transport == Transport::Roce) {
        // Placing a trailer's WRITE byte by byte is slow, so that form stops short of the wrap.
        let rounds = if config.mode == Mode::Trailer { 1 } else { 2 };
        let sizes = (32 << 20, LONGEST as u32 - 32);
        let rig = config.with(|it| (it.ring_size, it.max_message) = sizes).connect();
        for _ in 0..rounds {
            let before = rig.a.stats().writes;
            lengths.iter().for_each(|&len| commit(&rig.a, &vec![len as u8 | 1; len]).unwrap());
            ready(rig.a.try_flush());
            for len in lengths {
                assert!(rig.recv(B).unwrap() == vec![len as u8 | 1; len]);
            }
            rig.settle();
            assert!((3..=5).contains(&(rig.a.stats().writes - before)));
        }
    }
}

#[test]
fn a_probe_is_an_empty_write_except_on_iwarp() {
    for config in Config::each() {
        let rig = config.connect();
        rig.a.probe();
        rig.settle();
        let posted = rig.net.counters(A);
        let expected = if config.device.transport == Transport::Iwarp { (0, 1) } else { (1, 0) };
        assert_eq!((posted.writes, posted.reads), expected);
    }
}

/// Before the HELLOs, neither a nudge nor the probe behind a refusal has a key of the peer's.
#[test]
fn no_empty_request_names_stag_zero() {
    let mut config = Config::new(Transport::Iwarp, Mode::Send);
    config.params[0].notify = Notify::Poll;
    let net = Net::new(config);
    let mut setups = Side::BOTH.map(|side| net.setup(side).unwrap());
    assert_eq!(setups[0].poll(), Ok(false));
    setups[0].nudge();
    let refusals = config.params.map(|it| Err(SetupError::NoCommonMode { ours: it.notify }));
    assert_eq!(net.shake_hands(&mut setups), refusals);
    assert_eq!((net.counters(A).writes, net.counters(B).reads), (1, 1));
    net.assert_lawful();
}
