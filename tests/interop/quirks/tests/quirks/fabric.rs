//! The traffic class, service level and partition, as the queue pairs are given them.

use std::sync::mpsc;
use std::thread;

use immring::{Channel, Config, Error, Listener};
use immring_quirks::Shim;
use immring_verbs::sys::{self, ibv_qp_attr};

use crate::site::{PATIENCE, Site};

/// Connects, sends a message, and gives each end's key index, service level and traffic class, in
/// ascending order. A path without a global header has no class.
fn settings(shim: &Shim, site: &Site, ends: [Config; 2]) -> Vec<(u16, u8, Option<u8>)> {
    let (seen, calls) = mpsc::channel();
    shim.before(move |call| {
        if call.name == "ibv_modify_qp" {
            // SAFETY: the second argument is the attributes.
            let attr = unsafe { *(call.arguments[1] as *const ibv_qp_attr) };
            _ = seen.send((call.arguments[0], attr));
        }
    });
    let [dialler, listener] = connect(site, ends).map(Result::unwrap);
    dialler.send(b"marked").unwrap();
    assert_eq!(listener.recv().unwrap().unwrap().to_vec(), b"marked");
    let calls: Vec<_> = calls.try_iter().collect();
    let to = |state| calls.iter().filter(move |(_, attr)| attr.qp_state == state);
    let end = |(qp, ibv_qp_attr { ah_attr: path, .. }): &(usize, ibv_qp_attr)| {
        let (_, init) = to(sys::IBV_QPS_INIT).rfind(|it| it.0 == *qp).unwrap();
        (init.pkey_index, path.sl, (path.is_global == 1).then_some(path.grh.traffic_class))
    };
    let mut ends: Vec<_> = to(sys::IBV_QPS_RTR).map(end).collect();
    ends.sort();
    ends
}

fn connect(site: &Site, [dialler, listener]: [Config; 2]) -> [Result<Channel, Error>; 2] {
    let listener = Listener::bind(site.any_port, &listener).unwrap();
    thread::scope(|scope| {
        let accepted = scope.spawn(|| listener.accept_timeout(PATIENCE / 4));
        [Channel::connect(listener.local_addr(), &dialler), accepted.join().unwrap()]
    })
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: &Result<T, Error>, words: &[&str]) {
    let message = outcome.as_ref().unwrap_err().to_string();
    assert!(words.iter().all(|words| message.contains(words)), "{message}");
}

/// Each has a model of its own, with an InfiniBand port.
mod nic {
    use immring::{Provider, Transport};
    use immring_mlx5_model::Options;

    use super::*;

    #[test]
    fn fabric_settings_reach_the_queue_pairs_on_infiniband() {
        Options::new().pedantic().run_test(|_| {
            let (shim, site) = (Shim::take(), Site::model(Provider::AUTO));
            let plain = || site.config.clone().transport(Transport::RDMA);
            assert_eq!(settings(&shim, &site, [plain(), plain()]), [(0, 0, None); 2]);
            // The full member's entry wins, however the key is written.
            let ends = [plain().pkey(1).service_level(15).traffic_class(106), plain().pkey(0x8001)];
            assert_eq!(settings(&shim, &site, ends), [(2, 0, Some(0)), (2, 15, Some(106))]);
        });
    }

    #[test]
    fn fabric_settings_that_could_carry_nothing_are_refused() {
        Options::new().run_test(|_| {
            let site = Site::model(Provider::AUTO);
            let plain = || site.config.clone().transport(Transport::RDMA);
            let absent = Listener::bind(site.any_port, &plain().pkey(0x8007));
            assert_refused(&absent, &["not in partition 0x8007", "0xffff, 0x0001, 0x8001"]);
            let [apart, _] = connect(&site, [plain().pkey(0x8001), plain()]);
            assert_refused(&apart, &["0x8001", "0xffff", "one partition"]);
            let [both_limited, _] = connect(&site, [plain().pkey(2), plain().pkey(2)]);
            assert_refused(&both_limited, &["full member"]);
        });
    }
}

mod in_guest {
    use immring::Bootstrap;

    use super::*;

    #[test]
    #[ignore = "needs rxe: run `cargo xtask test`"]
    fn fabric_settings_reach_the_queue_pairs_on_roce() {
        let (shim, site) = (Shim::take(), Site::rxe());
        let by_cm = || site.config.clone().pkey(0xffff).service_level(0);
        // rdma_cm carries the dialler's class to the listener, unless that has its own.
        let ends = [by_cm().traffic_class(106), by_cm()];
        assert_eq!(settings(&shim, &site, ends), [(0, 0, Some(106)); 2]);
        let ends = [by_cm(), by_cm().traffic_class(96)];
        assert_eq!(settings(&shim, &site, ends), [(0, 0, Some(0)), (0, 0, Some(96))]);
        let by_tcp = || by_cm().bootstrap(Bootstrap::Tcp);
        let ends = [by_tcp().traffic_class(106).service_level(3), by_tcp()];
        assert_eq!(settings(&shim, &site, ends), [(0, 0, Some(0)), (0, 3, Some(106))]);
    }

    #[test]
    #[ignore = "needs rxe and siw: run `cargo xtask test`"]
    fn fabric_settings_that_cannot_be_applied_are_never_ignored() {
        let (_shim, site) = (Shim::take(), Site::rxe());
        let plain = || site.config.clone();
        for (config, words) in [
            (plain().service_level(3), "service level 0, not 3"),
            (plain().pkey(0x8001), "partition 0xffff, not 0x8001"),
        ] {
            let words = [words, "tcp bootstrap"];
            assert_refused(&connect(&site, [config.clone(), plain()])[0], &words);
            assert_refused(&connect(&site, [plain(), config])[1], &words);
        }
        let too_high = plain().bootstrap(Bootstrap::Tcp).service_level(8);
        assert_refused(&Listener::bind(site.any_port, &too_high), &["from 0 to 7"]);
        let site = Site::siw();
        for (config, words) in [
            (site.config.clone().traffic_class(106), "siw sets no traffic class"),
            (site.config.clone().service_level(1), "iWARP has no service level"),
            (site.config.clone().pkey(0x8001), "or partition key"),
        ] {
            assert_refused(&Listener::bind(site.any_port, &config), &[words]);
            assert_refused(&Channel::connect((site.any_port.ip(), 9), &config), &[words]);
        }
    }
}
