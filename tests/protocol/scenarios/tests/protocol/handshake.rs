//! HELLOs: those that fit together, those that do not, and garbage.

use immring_core::provider::{Capabilities, Event, QueuePair, Status};
use immring_core::{Error, Mode, Notify, Params, Service, Setup, SetupError};
use immring_sim::{Side, Transport, open};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::app::{Load, run};
use crate::rig::{Config, Net, Rig, recv};
use crate::rogue::Rogue;

fn transports() -> [Config; 2] {
    [Config::imm(), Config::new(Transport::Iwarp, Mode::Send)]
}

#[test]
fn one_end_without_immediates_makes_both_fall_back() {
    for lacking in Side::BOTH {
        let net = Net::new(Config::imm().with(|it| it.notify = Notify::Auto).unruly(1));
        // Dropping this handle would stop the queue pair, so it lasts as long as the test.
        let (handle, _) = open(net.clone(), lacking);
        let mut limits = handle.limits();
        limits.capabilities -= Capabilities::IMMEDIATE;
        net.fabric().set_limits(lacking, limits).unwrap();

        let mut setups = Side::BOTH.map(|side| net.setup(side).unwrap());
        assert_eq!(net.shake_hands(&mut setups), [Ok(true); 2]);
        let [a, b] = setups.map(Setup::finish);
        assert_eq!([a.send_mode(), b.send_mode()], [Mode::Send; 2]);
        run(&Rig { a, b, net }, Load::both_ways(100));
    }
}

#[test]
fn both_ends_name_a_mismatch_even_if_the_acceptor_leaves_at_once() {
    use Service::{LatestReader, LatestWriter, Messages};
    use SetupError::{NoCommonMode, ValueSize, WrongService};
    type Mismatch = (fn(&mut [Params; 2]), [SetupError; 2]);
    let mismatches: [Mismatch; 3] = [
        (
            |[a, b]| (a.notify, b.notify) = (Notify::Poll, Notify::Auto),
            [NoCommonMode { ours: Notify::Poll }, NoCommonMode { ours: Notify::Auto }],
        ),
        (
            |[_, b]| b.service = LatestReader,
            [WrongService { ours: Messages }, WrongService { ours: LatestReader }],
        ),
        (
            |[a, b]| (a.service, b.service, b.max_message) = (LatestWriter, LatestReader, 8),
            [ValueSize { ours: 1024, theirs: 8 }, ValueSize { ours: 8, theirs: 1024 }],
        ),
    ];
    for config in transports() {
        for (seed, (adjust, errors)) in (0..30).zip(mismatches.into_iter().cycle()) {
            let mut config = config.unruly(seed);
            adjust(&mut config.params);
            let net = Net::new(config);
            let [mut a, mut b] = Side::BOTH.map(|side| net.setup(side).unwrap());
            assert_eq!(a.poll(), Ok(false));
            while b.poll() == Ok(false) {
                assert!(net.fabric().step(), "the refusal stalled");
            }
            let refusal = b.poll();
            drop(b);
            net.fabric().run();
            assert_eq!([a.poll(), refusal], errors.map(Err));
            net.assert_lawful();
        }
    }
}

#[test]
fn nudges_do_no_harm() {
    for config in Config::each() {
        for nudges in 0..6 {
            let net = Net::new(config.minimal().unruly(nudges));
            let mut setups = Side::BOTH.map(|side| net.setup(side).unwrap());
            for _ in 0..nudges {
                assert_eq!(setups[0].poll(), Ok(false));
                setups[0].nudge();
                net.fabric().step();
            }
            assert_eq!(net.shake_hands(&mut setups), [Ok(true); 2]);
            let [a, b] = setups.map(Setup::finish);
            run(&Rig { a, b, net }, Load::both_ways(20));
        }
    }
}

#[test]
fn a_peer_that_dies_before_its_hello_is_an_error() {
    let [roce, iwarp] = transports();
    for (config, status) in [(roce, Status::RetriesExhausted), (iwarp, Status::Flushed)] {
        let net = Net::new(config);
        let mut setup = net.setup(Side::A).unwrap();
        net.fabric().kill(Side::B);
        assert_eq!(setup.poll(), Err(SetupError::Link(Error::Device(status))));
        assert_eq!(recv(&setup.finish()).map_err(Error::is_fatal), Err(true));
    }
}

#[test]
fn bad_hellos_are_named() {
    use SetupError::{MalformedHello, NoCommonVersion, Stranger, WrongService};
    type Spoil = fn(&mut Vec<u8>);
    let cases: [(Spoil, SetupError); 10] = [
        (|it| *it = b"GET / HTTP/1.1\r\n".to_vec(), Stranger),
        (|it| it.clear(), Stranger),
        (|it| it.truncate(9), MalformedHello),
        (|it| it.truncate(43), MalformedHello),
        (|it| it[8..10].copy_from_slice(&[2, 5]), NoCommonVersion { lowest: 2, highest: 5 }),
        (|it| it[10] = 9, WrongService { ours: Service::Messages }),
        (|it| it[31] = 1, MalformedHello),
        (|it| it[32..36].fill(0xff), MalformedHello),
        (|it| it[39] = 2, MalformedHello),
        (|it| it[36..40].fill(0xff), MalformedHello),
    ];
    for config in transports() {
        for (spoil, error) in cases {
            let (mut rogue, mut victim) = Rogue::new(config);
            let mut hello = rogue.hello();
            spoil(&mut hello);
            rogue.send(&hello);
            assert_eq!(victim.poll(), Err(error));
            let answer = (error != Stranger).then_some(Event::Received(44));
            assert_eq!(rogue.arrivals(), answer.as_slice());

            // Its link is good for nothing, and says so.
            rogue.send(&rogue.hello());
            let link = victim.finish();
            assert!(recv(&link).unwrap_err().is_fatal());
            assert!(link.try_send(b"").unwrap_err().is_fatal());
            assert!(link.try_close().unwrap_err().is_fatal());
            assert_eq!(link.stop(), Ok(()));
        }
    }
}

#[test]
fn an_immediate_is_no_hello() {
    let (mut rogue, mut victim) = Rogue::new(Config::imm());
    rogue.write(0, &[], Some(1));
    assert_eq!(victim.poll(), Err(SetupError::Stranger));
}

#[test]
fn a_later_version_is_understood() {
    let (mut rogue, mut victim) = Rogue::new(Config::imm());
    let mut hello = rogue.hello();
    (hello[9], hello[11], hello[12]) = (7, 0xff, 0xff);
    hello.resize(256, 0xff);
    rogue.send(&hello);
    assert_eq!(victim.poll(), Ok(true));
}

/// Whatever a HELLO claims, the link that results stays within its own memory and queues.
#[test]
fn mutated_hellos_do_no_harm() {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut accepted = 0;
    for config in Config::each().flat_map(|config| [config; 200]) {
        let (mut rogue, mut victim) = Rogue::new(config);
        let mut hello = rogue.hello();
        for _ in 0..rng.random_range(1..4) {
            hello[rng.random_range(8..44)] = [0, 1, 0x80, rng.random()][rng.random_range(0..4)];
        }
        rogue.send(&hello);
        let outcome = victim.poll();
        assert_ne!(outcome, Ok(false));
        accepted += u32::from(outcome.is_ok());
        let link = victim.finish();
        assert!(link.max_message() <= 1024 && link.ring_size() <= 4096);
        let _sent =
            (0..100).take_while(|_| link.try_send(&vec![1; link.max_message()]).is_ok()).count();
        assert!(recv(&link).is_err());
    }
    assert!((200..1200).contains(&accepted), "{accepted} of 1400 were accepted");
}
