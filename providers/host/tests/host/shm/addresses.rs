//! Who reaches whom.

use std::io;
use std::net::{SocketAddr, TcpListener};

use immring::{Channel, Config, Connecting, ErrorKind, Listener, Result};

use super::{config, listen};
use crate::rig::join;
use crate::support::*;

fn at(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

#[track_caller]
fn assert_reaches(listener: &Listener, address: SocketAddr, config: &Config) -> [SocketAddr; 2] {
    let mut connecting = Connecting::start(address, config).unwrap();
    let (mut client, mut server) = (None, None);
    let (client, server): (Channel, Channel) = eventually(|| {
        client = client.take().or_else(|| done(connecting.try_finish()));
        server = server.take().or_else(|| done(listener.try_accept()));
        (client.is_some() && server.is_some()).then(|| client.take().zip(server.take()))?
    });
    assert_works(&client, &server);
    assert_eq!((client.provider(), server.provider()), ("shm", "shm"));
    assert_eq!(client.local_addr(), server.peer_addr());
    assert_eq!(client.peer_addr(), server.local_addr());
    [server.local_addr().unwrap(), server.peer_addr().unwrap()]
}

/// It is the first poll that fails, so no time is lost.
#[track_caller]
fn refusal(address: SocketAddr) -> ErrorKind {
    kind(Connecting::start(address, &config()).unwrap().try_finish())
}

#[track_caller]
fn os_error(bound: Result<Listener>) -> io::ErrorKind {
    bound.unwrap_err().get_ref().unwrap().downcast_ref::<io::Error>().unwrap().kind()
}

#[test]
fn a_listener_serves_what_it_would_on_tcp() {
    // A process that another test is starting would keep a closed listener's address for a moment.
    if !alone() {
        return;
    }
    let holder = Listener::bind("0.0.0.0:0", &config()).unwrap();
    let port = holder.local_addr().port();
    assert_ne!(port, 0);
    let dialled = ["127.0.0.1", "127.0.0.2", "::ffff:127.0.0.1", "::1"];
    let mut listener = Some(holder);
    for (ip, served) in [
        ("0.0.0.0", [true, true, true, false]),
        ("::", [true; 4]),
        ("127.0.0.1", [true, false, true, false]),
        ("::1", [false, false, false, true]),
    ] {
        drop(listener.take());
        let listener = listener.insert(Listener::bind(at(ip, port), &config()).unwrap());
        assert_eq!(listener.local_addr(), at(ip, port));
        for (address, is_served) in dialled.map(|ip| at(ip, port)).into_iter().zip(served) {
            if is_served {
                let [local, _] = assert_reaches(listener, address, &config());
                assert_eq!(local, SocketAddr::new(address.ip().to_canonical(), port));
            } else {
                assert_eq!(refusal(address), ErrorKind::ConnectionRefused, "{address} on {ip}");
            }
        }
    }
}

#[test]
fn overlapping_addresses_are_in_use() {
    if !alone() {
        return;
    }
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let bind = |ip| Listener::bind(at(ip, tcp.local_addr().unwrap().port()), &config());
    for (first, second, overlap) in [
        ("127.0.0.1", "127.0.0.1", true),
        ("127.0.0.2", "0.0.0.0", true),
        ("127.0.0.1", "::", true),
        ("::1", "::", true),
        ("0.0.0.0", "::", true),
        ("127.0.0.1", "127.0.0.2", false),
        ("::1", "0.0.0.0", false),
    ] {
        for (first, second) in [(first, second), (second, first)] {
            let _first = bind(first).unwrap();
            match bind(second) {
                bound if overlap => assert_eq!(os_error(bound), io::ErrorKind::AddrInUse),
                bound => drop(bound.unwrap()),
            }
        }
    }
}

#[test]
fn tcp_may_share_a_chosen_port_and_peers_have_their_own() {
    let listener = listen(&config());
    TcpListener::bind(listener.local_addr()).unwrap();
    let [(_a, first), (_b, second)] = [(); 2].map(|()| join(&listener, &config()));
    assert_ne!(first.peer_addr(), second.peer_addr());
}

mod in_guest {
    use std::process::Command;
    use std::{fs, thread};

    use rustix::process::Uid;
    use rustix::thread::{UnshareFlags, set_thread_res_uid, unshare_unsafe};

    use super::*;

    #[test]
    #[ignore = "needs root: run `cargo xtask test`"]
    fn only_this_machines_addresses_are_reached() {
        if !alone() {
            return;
        }
        // SAFETY: this thread gets a network of its own, and keeps its descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        let own = ["198.51.100.1", "198.51.100.2", "2001:db8::1"];
        for command in [
            "link set lo up".into(),
            format!("address add {}/32 dev lo", own[0]),
            format!("address add {}/32 dev lo", own[1]),
            format!("address add {}/128 dev lo", own[2]),
            "route add default dev lo".into(),
            "-6 route add default dev lo".into(),
        ] {
            assert!(Command::new("ip").args(command.split(' ')).status().unwrap().success());
        }
        let listener = Listener::bind("[::]:7471", &config()).unwrap();
        for binds_anywhere in ["0", "1"] {
            for family in ["ipv4", "ipv6"] {
                fs::write(format!("/proc/sys/net/{family}/ip_nonlocal_bind"), binds_anywhere)
                    .unwrap();
            }
            for address in own.map(|ip| at(ip, 7471)) {
                let dial = || Connecting::start(address, &config()).unwrap().try_finish();
                eventually(|| dial().unwrap_err().would_block().then_some(()));
                assert!(listener.accept_timeout(PATIENCE).is_err(), "that dialler has left");
                assert_eq!(assert_reaches(&listener, address, &config())[0], address);
            }
            for other in ["198.51.100.3", "2001:db8::2", "224.0.0.1", "255.255.255.255"] {
                assert_eq!(refusal(at(other, 7471)), ErrorKind::Unreachable, "{other}");
                let bound = Listener::bind(at(other, 7472), &config());
                assert_eq!(os_error(bound), io::ErrorKind::AddrNotAvailable);
            }
        }
    }

    #[test]
    #[ignore = "needs root: run `cargo xtask test`"]
    fn another_user_needs_the_consent_of_both_ends() {
        if !alone() {
            return;
        }
        let config = |allowed| config().allow_other_users(allowed);
        for (listener_allows, dialler_allows) in [(false, true), (true, false), (true, true)] {
            let listener = listen(&config(listener_allows));
            let address = listener.local_addr();
            let dialler = thread::spawn(move || {
                let nobody = Uid::from_raw(65534);
                set_thread_res_uid(nobody, nobody, nobody).unwrap();
                Channel::connect(address, &config(dialler_allows))
            });
            match (listener.accept_timeout(PATIENCE), dialler.join().unwrap()) {
                (Ok(server), Ok(client)) if listener_allows && dialler_allows => {
                    assert_works(&client, &server);
                }
                (Err(accepting), Err(dialling)) if listener_allows != dialler_allows => {
                    assert_eq!(dialling.kind(), ErrorKind::ConnectionRefused);
                    let (refusal, user) =
                        if dialler_allows { (accepting, 65534) } else { (dialling, 0) };
                    assert!(refusal.to_string().contains(&format!("user {user}:")), "{refusal}");
                }
                outcome => panic!("{outcome:?}"),
            }
        }
    }
}
