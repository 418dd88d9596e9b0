//! Choosing a transport.

use std::net::TcpListener;

use immring::{Channel, Config, Domain, ErrorKind, Listener, Transport};

use crate::rig::join;
use crate::support::*;

fn config(transport: Transport) -> Config {
    Config::new().transport(transport).ring_size(4096).connect_timeout(PATIENCE)
}

#[track_caller]
fn provider(listener: &Listener, dialler: &Config) -> &'static str {
    let (a, b) = join(listener, dialler);
    assert_works(&a, &b);
    a.provider()
}

#[test]
fn a_listener_takes_all_that_it_can_and_a_dialler_prefers_shared_memory() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let listener = Listener::bind(address, &config(Transport::AUTO)).unwrap();
        let diallers = [Transport::AUTO, Transport::SHM, Transport::TCP];
        assert_eq!(diallers.map(|it| provider(&listener, &config(it))), ["shm", "shm", "tcp"]);
        assert_eq!(
            kind(Listener::bind(listener.local_addr(), &config(Transport::AUTO))),
            ErrorKind::Os
        );
    }
}

#[test]
fn a_dialler_falls_back_to_tcp_and_names_the_last_failure() {
    let listener = Listener::bind("127.0.0.1:0", &config(Transport::TCP)).unwrap();
    assert_eq!(provider(&listener, &config(Transport::AUTO)), "tcp");
    let nobody = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert_eq!(
        kind(Channel::connect(nobody, &config(Transport::AUTO))),
        ErrorKind::ConnectionRefused
    );
}

#[test]
fn a_software_domain_serves_tcp_and_shm_but_not_rdma() {
    let domain = Domain::software();
    let listener = Listener::bind("127.0.0.1:0", &config(Transport::AUTO).domain(&domain)).unwrap();
    let diallers = [Transport::SHM, Transport::TCP];
    assert_eq!(diallers.map(|it| provider(&listener, &config(it).domain(&domain))), ["shm", "tcp"]);
    assert_eq!(
        kind(Listener::bind("127.0.0.1:0", &config(Transport::RDMA).domain(&domain))),
        ErrorKind::InvalidConfig
    );
}

#[test]
fn the_environment_changes_the_default_only() {
    if !alone() {
        return;
    }
    // SAFETY: this test has its process to itself, and has started no thread.
    let set = |name| unsafe { std::env::set_var("IMMRING_TRANSPORT", name) };
    set("udp");
    let error = Listener::bind("127.0.0.1:0", &Config::new()).unwrap_err();
    assert!(
        error.to_string().contains("IMMRING_TRANSPORT: there is no transport named \"udp\""),
        "{error}"
    );
    set("TCP");
    let listener = Listener::bind("127.0.0.1:0", &config(Transport::AUTO)).unwrap();
    assert_eq!(
        [Config::new(), config(Transport::SHM)].map(|it| provider(&listener, &it)),
        ["tcp", "shm"]
    );
}

mod beside_rdma {
    use super::*;
    use crate::rig::Rig;

    in_guest!(rdma_comes_before_tcp_and_is_passed_over_when_absent);

    fn rdma_comes_before_tcp_and_is_passed_over_when_absent(rig: &Rig) {
        let bind = |transport| Listener::bind(rig.any_port(), &config(transport)).unwrap();
        let direct = if rig.is_iwarp() { "siw" } else { "rxe" };
        let all = bind(Transport::AUTO);
        let diallers = [Transport::AUTO, Transport::RDMA, Transport::TCP];
        assert_eq!(diallers.map(|it| provider(&all, &config(it))), ["shm", direct, "tcp"]);
        // siw waits in the kernel for its listener, which has to be another thread.
        let dial = |listener: Listener| {
            let connect =
                || Channel::connect(listener.local_addr(), &config(Transport::AUTO)).unwrap();
            both(connect, || listener.incoming().flatten().next()).0.provider()
        };
        assert_eq!(dial(bind(Transport::RDMA)), direct);
        // A tcp listener is an iWARP peer like any other.
        assert_eq!(dial(bind(Transport::TCP)), if rig.is_iwarp() { "siw" } else { "tcp" });
    }
}
