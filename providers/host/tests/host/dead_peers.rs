//! A peer's death is reported within the peer timeout, whatever calls are made and at whatever rate.

use std::io::{IoSlice, Write};
use std::thread;
use std::time::{Duration, Instant};

use immring::{Channel, Config, Error, ErrorKind, Event, Hub, Interest, Result, Stream};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::rig::Rig;
use crate::spy::IS_DEAF;
use crate::support::*;

everywhere!(own_traffic_hides_no_peer_that_has_left);

mod silence {
    use super::own_traffic_hides_no_dead_peer;

    on_devices!(own_traffic_hides_no_dead_peer);
}

const TIMEOUT: Duration = Duration::from_secs(2);
/// For the test's own threads to be scheduled.
const SLACK: Duration = Duration::from_millis(200);

/// Makes one of a front's calls, by its number. Those that send come first, and none waits long.
type Calls = Box<dyn FnMut(usize) -> Result<()>>;
/// Keeps the other end, which is never called.
type Peer = Box<dyn Send>;
type Front = fn(&Rig, &Config) -> (Calls, Peer);

const FRONTS: &[(&str, usize, Front)] = &[
    ("blocking", 8, blocking),
    ("split", 4, split),
    ("stream", 1, stream),
    ("latest", 2, latest),
    #[cfg(feature = "tokio")]
    ("tokio", 2, asynchronous),
];

fn impatient_pair(rig: &Rig, config: &Config) -> (Channel, Peer) {
    let (channel, peer) = rig.pair(config);
    channel.set_send_timeout(Some(Duration::ZERO));
    channel.set_recv_timeout(Some(Duration::ZERO));
    (channel, Box::new(peer))
}

fn blocking(rig: &Rig, config: &Config) -> (Calls, Peer) {
    let (channel, peer) = impatient_pair(rig, config);
    let calls = move |number| match number {
        0 => channel.send(b"beat"),
        1 => channel.try_send(b"beat"),
        2 => channel.send_vectored(&[IoSlice::new(b"beat")]),
        3 => channel.reserve(4).map(|slot| slot.commit()),
        4 => channel.flush(),
        5 => channel.try_recv().map(drop),
        6 => channel.recv().map(drop),
        _ => channel.arm(Interest::WRITABLE).and_then(|_| channel.try_flush()),
    };
    (Box::new(calls), peer)
}

fn split(rig: &Rig, config: &Config) -> (Calls, Peer) {
    let (channel, peer) = impatient_pair(rig, config);
    let (sender, receiver) = channel.split();
    let calls = move |number| match number {
        0 => sender.send(b"beat"),
        1 => sender.try_send(b"beat"),
        2 => sender.flush(),
        _ => receiver.try_recv().map(drop),
    };
    (Box::new(calls), peer)
}

fn stream(rig: &Rig, config: &Config) -> (Calls, Peer) {
    let (channel, peer) = impatient_pair(rig, config);
    let mut stream = Stream::new(channel);
    let calls = move |_| stream.write_all(b"beat").map_err(|it| it.downcast::<Error>().unwrap());
    (Box::new(calls), peer)
}

fn latest(rig: &Rig, config: &Config) -> (Calls, Peer) {
    let (mut writer, reader) = rig.latest_pair::<u64>(config);
    let calls = move |number| if number == 0 { writer.publish(&7) } else { writer.try_flush() };
    (Box::new(calls), Box::new(reader))
}

#[cfg(feature = "tokio")]
fn asynchronous(rig: &Rig, config: &Config) -> (Calls, Peer) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (channel, peer) = rig.pair(config);
    let channel = runtime.block_on(async { immring::tokio::Channel::from_std(channel) }).unwrap();
    let calls = move |number| {
        let call =
            async { if number == 0 { channel.send(b"beat").await } else { channel.flush().await } };
        runtime
            .block_on(async { tokio::time::timeout(Duration::ZERO, call).await.unwrap_or(Ok(())) })
    };
    (Box::new(calls), Box::new(peer))
}

/// A server that always has more to do, and so never sleeps.
fn busy_hub(rig: &Rig, config: &Config) -> (Calls, Peer) {
    let mut hub = Hub::new(config).unwrap();
    let address = hub.listen(rig.any_port()).unwrap();
    let (opened, peer) =
        both(|| hub.wait(Some(PATIENCE)).unwrap(), || Channel::connect(address, config).unwrap());
    let Event::Opened(id) = opened else { panic!("{opened:?}") };
    let calls = move |_| {
        hub.requeue(id);
        hub.try_wait()?;
        hub.get(id).unwrap().try_send(b"beat")
    };
    (Box::new(calls), Box::new(peer))
}

/// Runs each front's first call alone, and then seeded mixes, all at once.
fn each_mix(rig: &Rig, config: &Config, expected: &[ErrorKind], kill: fn(&mut Option<Peer>)) {
    let hub = (!matches!(rig, Rig::Sim(_))).then_some(("hub", 1, busy_hub as Front));
    let fronts: Vec<_> = FRONTS.iter().copied().chain(hub).collect();
    let config = config.clone().ring_size(32 << 10).peer_timeout(Some(TIMEOUT));
    let seeds = fronts.len() * if rig.is_emulated() { 2 } else { 6 };
    let turn_to_connect = std::sync::Mutex::new(());
    thread::scope(|scope| {
        for seed in 0..seeds {
            let (name, count, front) = fronts[seed % fronts.len()];
            let (config, turn) = (&config, &turn_to_connect);
            let is_plain = seed < fronts.len();
            scope.spawn(move || {
                let mut rng = SmallRng::seed_from_u64(seed as u64);
                let mut mix: Vec<_> = (0..count).filter(|_| !is_plain && rng.random()).collect();
                mix.push(if is_plain { 0 } else { rng.random_range(0..count) });
                let (calls, peer) = turn.lock().map(|_turn| front(rig, config)).unwrap();
                let case = format!("seed {seed}: {name}, calls {mix:?}");
                let error = call_until_failure(calls, &mix, rng, peer, kill, &case);
                assert!(expected.contains(&error.kind()), "{case}: {error}");
            });
        }
    });
}

fn call_until_failure(
    mut calls: Calls,
    mix: &[usize],
    mut rng: SmallRng,
    peer: Peer,
    kill: fn(&mut Option<Peer>),
    case: &str,
) -> Error {
    let longest_gap = *[TIMEOUT / 5, TIMEOUT / 10, TIMEOUT / 50].choose(&mut rng).unwrap();
    let end_of_life = Instant::now() + TIMEOUT.mul_f64(rng.random_range(0.0..0.5));
    let (mut peer, mut death) = (Some(peer), None);
    let (mut last_call, mut deadline) = (Instant::now(), TIMEOUT + SLACK);
    loop {
        if death.is_none() && Instant::now() >= end_of_life {
            kill(&mut peer);
            death = Some(Instant::now());
        }
        // The promise is for calls that are at most a quarter of the timeout apart.
        deadline += last_call.elapsed().saturating_sub(TIMEOUT / 4) * 2;
        last_call = Instant::now();
        for _ in 0..*[1, 1, 1, 3].choose(&mut rng).unwrap() {
            if let Some(error) = calls(*mix.choose(&mut rng).unwrap()).err().filter(Error::is_fatal)
            {
                assert!(death.is_some(), "{case}: the peer was alive: {error}");
                return error;
            }
        }
        let since =
            death.map_or(Duration::ZERO, |death| last_call.saturating_duration_since(death));
        assert!(since < deadline, "{case}: unnoticed after {since:?}");
        thread::sleep(longest_gap.mul_f64(rng.random_range(0.3..1.0)));
    }
}

/// A crashed host says nothing, and nothing that is sent to it completes.
fn own_traffic_hides_no_dead_peer(rig: &Rig) {
    each_mix(rig, &rig.spied(rig.config()), &[ErrorKind::PeerTimeout], |_| IS_DEAF.set(true));
}

fn own_traffic_hides_no_peer_that_has_left(rig: &Rig) {
    let expected = [ErrorKind::Disconnected, ErrorKind::PeerTimeout];
    each_mix(rig, &rig.config(), &expected, |peer| *peer = None);
}
