//! A device that is removed while it is in use, and comes back.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use immring::{ChannelId, Error, ErrorKind, Event, Hub};

use crate::site::PATIENCE;

const MOMENT: Duration = Duration::from_millis(20);

#[track_caller]
fn assert_names(device: &str, error: &Error) {
    let message = error.to_string();
    assert!(message.contains(&format!("{device} has failed or was removed")), "{error:?}");
    assert!(error.is_fatal());
}

/// Connects a hub to its own listener, and returns both ends.
fn pair(hub: &mut Hub, address: SocketAddr) -> [ChannelId; 2] {
    hub.connect(address).unwrap();
    [(); 2].map(|()| {
        loop {
            match hub.wait(Some(PATIENCE)).unwrap() {
                Event::Opened(id) => break id,
                Event::Ready(_) => {}
                other => panic!("{other:?}"),
            }
        }
    })
}

/// Runs the hub until `done`, which sees each event.
#[track_caller]
fn run(hub: &mut Hub, mut done: impl FnMut(&mut Hub, Option<Event>) -> bool) {
    let start = Instant::now();
    loop {
        let event =
            hub.wait(Some(MOMENT)).inspect_err(|it| assert_eq!(it.kind(), ErrorKind::TimedOut));
        if done(hub, event.ok()) {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
    }
}

/// Waits until the hub has reported each of these as failed, and removes none.
fn await_failures(hub: &mut Hub, device: &str, channels: &[ChannelId]) {
    let mut left = channels.to_vec();
    run(hub, |hub, event| {
        if let Some(Event::Ready(id)) = event
            && let Err(error) = hub.get(id).unwrap().try_recv()
            && !error.would_block()
        {
            assert_names(device, &error);
            assert!(channels.contains(&id));
            left.retain(|&it| it != id);
        }
        left.is_empty()
    });
}

fn assert_works(hub: &mut Hub, [from, to]: [ChannelId; 2]) {
    hub.get(from).unwrap().try_send(b"still there").unwrap();
    run(hub, |hub, _| hub.get(to).unwrap().try_recv().is_ok());
}

/// Each has a model of its own.
mod nic {
    use std::collections::BTreeMap;
    use std::os::fd::AsRawFd;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::{fs, thread};

    use immring::{Bootstrap, Channel, Config, Provider, Transport};
    use immring_mlx5_model::{Model, Options};
    use immring_verbs::Context;

    use super::*;
    use crate::site::Site;

    #[derive(Default)]
    struct Tally {
        echoes: usize,
        end: Option<Error>,
    }

    /// No tick makes up for news that is missed.
    fn config(provider: Provider) -> Config {
        Config::new().provider(provider).bootstrap(Bootstrap::Tcp).peer_timeout(None)
    }

    /// Descriptors, mappings of registered memory, and bytes of heap.
    fn census() -> [usize; 3] {
        // SAFETY: the call has no preconditions.
        let heap = unsafe { libc::mallinfo2() };
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        [descriptors, maps.matches(" wf").count(), heap.uordblks + heap.hblkhd]
    }

    /// Echoes for four peers on the NIC and one on shm, and removes the NIC in mid-stream.
    fn remove_under_load(model: &Model, hub: &mut Hub, address: SocketAddr, config: &Config) {
        const ROUNDS: usize = 20;
        let stop = AtomicBool::new(false);
        let visit = |transport| {
            let channel = Channel::connect(address, &config.clone().transport(transport))?;
            channel.set_recv_timeout(Some(PATIENCE));
            while !stop.load(SeqCst) {
                channel.send(b"ping")?;
                assert_eq!(channel.recv()?.unwrap().to_vec(), b"ping");
            }
            Ok::<_, Error>(())
        };
        let mut seen = BTreeMap::<ChannelId, Tally>::new();
        let mut serve = |done: &dyn Fn(Vec<&Tally>) -> bool| {
            run(hub, |hub, event| {
                if let Some(Event::Ready(id)) = event {
                    let (channel, Tally { echoes, end }) =
                        (hub.get(id).unwrap(), seen.entry(id).or_default());
                    let echo = || channel.try_send(&channel.try_recv()?.unwrap().to_vec());
                    let error = std::iter::repeat_with(echo)
                        .take(ROUNDS)
                        .find_map(|outcome| outcome.inspect(|()| *echoes += 1).err());
                    match error {
                        Some(error) if error.would_block() => {}
                        Some(error) => *end = hub.remove(id).then_some(error),
                        None => hub.requeue(id),
                    }
                }
                done(seen.values().collect())
            });
            seen.values().find(|it| it.end.is_none()).map(|it| it.echoes)
        };
        let ended = |all: Vec<&Tally>| all.iter().filter(|it| it.end.is_some()).count();
        thread::scope(|scope| {
            let on_nic = [(); 4].map(|()| scope.spawn(|| visit(Transport::RDMA)));
            let on_shm = scope.spawn(|| visit(Transport::SHM));
            serve(&|all| all.len() == 5 && all.iter().all(|it| it.echoes > ROUNDS));
            model.set_present(false);
            let so_far = serve(&|all| ended(all) == 4).unwrap();
            on_nic
                .into_iter()
                .for_each(|it| assert_names("mlx5_0", &it.join().unwrap().unwrap_err()));
            serve(&|all| all.iter().any(|it| it.end.is_none() && it.echoes > so_far + ROUNDS));
            stop.store(true, SeqCst);
            serve(&|all| ended(all) == 5);
            on_shm.join().unwrap().unwrap();
        });
        let ends = seen.values().flat_map(|it| &it.end).filter(|it| it.kind() == ErrorKind::Device);
        assert_eq!(ends.inspect(|error| assert_names("mlx5_0", error)).count(), 4);
        assert_eq!(hub.completion_queues(), 0);
        model.set_present(true);
    }

    #[test]
    fn a_device_removed_under_a_busy_hub_fails_only_its_own_channels_and_leaks_nothing() {
        Options::new().run_test(|model| {
            for config in [Provider::AUTO, Provider::VERBS].map(config) {
                let mut hub = Hub::new(&config.clone().transport(Transport::AUTO)).unwrap();
                let address = hub.listen("127.0.0.1:0").unwrap();
                let first = Arc::downgrade(&Context::open("mlx5_0").unwrap());
                // The listener has the first context until its next request.
                let [_, before, _, after] = [(); 4].map(|()| {
                    remove_under_load(model, &mut hub, address, &config);
                    census()
                });
                assert_eq!(first.strong_count(), 0);
                assert_eq!(before[..2], after[..2]);
                // A round's queue pairs alone take more.
                assert!(after[2] < before[2] + (128 << 10), "{before:?} became {after:?}");
            }
        });
    }

    #[test]
    fn a_removed_device_does_not_keep_a_hub_awake() {
        Options::new().run_test(|model| {
            let mut hub = Hub::new(&config(Provider::AUTO).transport(Transport::RDMA)).unwrap();
            let address = hub.listen("127.0.0.1:0").unwrap();
            let old = pair(&mut hub, address);
            run(&mut hub, |_, event| event.is_none());
            model.set_present(false);
            await_failures(&mut hub, "mlx5_0", &old);
            run(&mut hub, |_, event| event.is_none());
            let mut polled = libc::pollfd { fd: hub.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: there is one entry.
            assert_eq!(unsafe { libc::poll(&mut polled, 1, 0) }, 0);
            // The failed channels are still there.
            model.set_present(true);
            let new = pair(&mut hub, address);
            assert_works(&mut hub, new);
            assert_eq!(hub.completion_queues(), 2);
            old.into_iter().for_each(|id| assert!(hub.remove(id)));
            assert_eq!(hub.completion_queues(), 1);
        });
    }

    #[test]
    fn a_context_whose_removal_nobody_has_read_is_not_used_again() {
        Options::new().run_test(|model| {
            let site = Site::model(Provider::AUTO);
            let _dead = Context::open("mlx5_0").unwrap();
            model.set_present(false);
            model.set_present(true);
            let (a, b) = site.pair(&site.config.clone().transport(Transport::RDMA));
            a.send(b"back").unwrap();
            assert_eq!(b.recv().unwrap().unwrap().to_vec(), b"back");
        });
    }
}

/// These devices cannot be taken away, so `rdma link del` returns only once all have let go.
mod in_guest {
    use std::thread;

    use immring::{Bootstrap, Config, Listener};

    use super::*;
    use crate::site::Site;
    use crate::spare::{Spare, sh};

    const SPARES: [(&str, Bootstrap); 3] =
        [("rxe", Bootstrap::Cm), ("siw", Bootstrap::Cm), ("rxe", Bootstrap::Tcp)];

    fn remove() -> thread::JoinHandle<()> {
        thread::spawn(|| sh(&format!("rdma link del {}", Spare::NAME)))
    }

    #[test]
    #[ignore = "needs root and soft devices: run `cargo xtask test`"]
    fn a_listener_that_outlives_its_device_says_so_and_lets_it_go() {
        let _shim = immring_quirks::Shim::take();
        for driver in ["rxe", "siw"] {
            let (spare, config) = (Spare::add(driver), Config::for_many_channels());
            let listener = Listener::bind(spare.any_port, &config).unwrap();
            let removal = remove();
            assert!(listener.accept_timeout(PATIENCE).is_err());
            let [error] = &Vec::from_iter(listener.incoming().take(2).map(Result::unwrap_err))[..]
            else {
                panic!("it goes on");
            };
            for error in [error, &listener.accept_timeout(Duration::ZERO).unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::NotListening);
                assert_names(Spare::NAME, error);
            }
            assert!((0..10).any(|_| listener.try_accept().unwrap_err().would_block()));
            run(&mut Hub::new(&config).unwrap(), |_, _| removal.is_finished());
        }
    }

    #[test]
    #[ignore = "needs root and soft devices: run `cargo xtask test`"]
    fn a_channel_that_outlives_its_device_does_not_blame_the_peer() {
        let _shim = immring_quirks::Shim::take();
        for (driver, bootstrap) in SPARES {
            let config = Config::for_many_channels().bootstrap(bootstrap);
            let spare = Spare::add(driver);
            let (a, b) = Site { config: config.clone(), any_port: spare.any_port }.pair(&config);
            let removal = remove();
            for channel in [a, b] {
                channel.set_recv_timeout(Some(PATIENCE));
                assert_names(Spare::NAME, &channel.recv().unwrap_err());
            }
            run(&mut Hub::new(&config).unwrap(), |_, _| removal.is_finished());
        }
    }

    #[test]
    #[ignore = "needs root and soft devices: run `cargo xtask test`"]
    fn a_hub_that_outlives_its_device_lets_it_go_even_when_empty() {
        let _shim = immring_quirks::Shim::take();
        for (driver, bootstrap) in SPARES {
            let config = Config::for_many_channels().bootstrap(bootstrap).peer_timeout(None);
            let mut hub = Hub::new(&config).unwrap();
            let address = hub.listen(Site::rxe().any_port).unwrap();
            let elsewhere = pair(&mut hub, address);
            // The second round shows that the device works once it is back.
            for is_empty in [false, true] {
                let spare = Spare::add(driver);
                let address = hub.listen(spare.any_port).unwrap();
                let channels = pair(&mut hub, address);
                assert_works(&mut hub, channels);
                hub.stop_listening();
                let removal = (!is_empty).then(remove);
                if !is_empty {
                    await_failures(&mut hub, Spare::NAME, &channels);
                }
                channels.into_iter().for_each(|id| assert!(hub.remove(id)));
                let removal = removal.unwrap_or_else(remove);
                run(&mut hub, |_, _| removal.is_finished());
                assert_works(&mut hub, elsewhere);
            }
        }
    }
}
