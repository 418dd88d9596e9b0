//! Each mistake ends the command promptly, with its cause.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use crate::process::{PROMPT, Running, immring};
use crate::site::Site;

#[track_caller]
pub(crate) fn assert_refused(command: &mut Command, causes: &[&str]) {
    Running::start(command).wait(PROMPT).failed(causes);
}

#[test]
fn a_missing_library_is_named_with_its_package() {
    for (variable, library, package) in [
        ("IMMRING_LIBIBVERBS", "libibverbs.so.1", "apt install libibverbs1"),
        ("IMMRING_LIBRDMACM", "librdmacm.so.1", "apt install librdmacm1"),
    ] {
        let mut command = immring("pipe --listen 127.0.0.1:0");
        assert_refused(command.env(variable, "/nonexistent"), &[library, package]);
    }
}

#[test]
fn an_impossible_ring_size_is_refused() {
    for place in ["--loopback", "--listen 127.0.0.1:0"] {
        for size in ["0", "128", "5000", "2GiB", "4GiB"] {
            let mut command = immring(&format!("pipe {place} --ring-size {size}"));
            assert_refused(&mut command, &["ring size must be a power of two from 256"]);
        }
    }
    assert_refused(&mut immring("pipe --loopback --ring-size big"), &["invalid value 'big'"]);
}

#[test]
fn impossible_flags_are_refused_with_the_reason() {
    for (words, cause) in [
        ("pipe --loopback --notify poll --wait sleep", "nothing would wake a sleeper"),
        ("pipe --listen 127.0.0.1:0 --notify poll --wait sleep", "nothing would wake a sleeper"),
        ("pipe --loopback --ring-size 4KiB --max-message 4KiB", "can be at most 3063 bytes"),
        ("pipe --loopback --max-message 0", "nothing can be sent"),
        ("pipe --loopback --peer-timeout 0.01", "at least 100 ms"),
        ("pipe --loopback --connect-timeout=-1", "--connect-timeout"),
        ("pipe --listen 127.0.0.1:0 --mtu 1500", "256, 512, 1024, 2048 or 4096"),
        ("pipe --listen 127.0.0.1:0 --mtu 1024", "only the tcp bootstrap"),
        ("pipe --listen 127.0.0.1:0 --traffic-class 256", "only 8 bits"),
        ("pipe --listen 127.0.0.1:0 --service-level 16", "at most 15"),
        ("pipe --listen 127.0.0.1:0 --pkey 0x8000", "name no partition"),
        ("pipe --listen 127.0.0.1", "host:port or [v6]:port"),
        ("pipe --loopback 127.0.0.1:0", "cannot be used with"),
        ("pipe", "<ADDR>"),
    ] {
        assert_refused(&mut immring(words), &[cause]);
    }
}

mod any_device {
    use std::fs::File;
    use std::io::{self, Read};
    use std::process::Stdio;
    use std::thread;
    use std::time::{Duration, Instant};

    use super::assert_refused;
    use crate::process::{PROMPT, Running};
    use crate::site::Site;

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn nobody_listening_is_named() {
        let site = Site::given();
        let (listener, address) = Running::listen(&mut site.listener("pipe"));
        drop(listener);
        assert_refused(&mut site.client("pipe", &address), &["nobody is listening", &address]);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn a_listener_that_never_answers_meets_the_connect_timeout() {
        let site = Site::given();
        let start = Instant::now();
        let (listener, address) = Running::listen(&mut site.listener("pipe"));
        let start_up = start.elapsed();
        listener.signal(libc::SIGSTOP);
        let mut client = Running::start(&mut site.client("pipe --connect-timeout 1", &address));
        // siw holds up the exit for 10 s, or until the listener goes. The report must come sooner.
        client.line(Duration::from_secs(9) + 2 * start_up);
        drop(listener);
        client.wait(PROMPT).failed(&["timed out after 1s", "did not answer"]);
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn a_peer_killed_mid_stream_is_never_a_clean_end() {
        for sender_dies in [true, false] {
            let (site, zeroes) = (Site::given(), File::open("/dev/zero").unwrap());
            let (sender, address) = Running::listen(site.listener("pipe").stdin(zeroes));
            let mut receiver = Running::start(site.client("pipe", &address).stdout(Stdio::piped()));
            let mut output = receiver.stdout();
            output.read_exact(&mut [0; 200_000]).unwrap();
            let (victim, survivor) =
                if sender_dies { (sender, receiver) } else { (receiver, sender) };
            drop(victim);
            thread::spawn(move || io::copy(&mut output, &mut io::sink()));
            survivor.wait(PROMPT).failed(&["disconnected without closing"]);
        }
    }

    #[test]
    #[ignore = "needs a device: run `cargo xtask test`"]
    fn modes_that_do_not_fit_are_named_at_both_ends() {
        let site = Site::given();
        let (listener, address) = Running::listen(&mut site.listener("pipe --notify poll"));
        assert_refused(&mut site.client("pipe", &address), &["no common notify mode"]);
        listener.wait(PROMPT).failed(&["no common notify mode"]);
    }
}

/// A bare connection, and then a request for a web page.
fn assert_health_checks_are_ignored(site: &Site) {
    let (mut listener, address) = Running::listen(&mut site.listener("pipe"));
    for request in ["", "GET /health HTTP/1.1\r\nHost: immring\r\n\r\n"] {
        TcpStream::connect(&address).unwrap().write_all(request.as_bytes()).unwrap();
        assert!(listener.line(PROMPT).unwrap().starts_with("ignored: "));
    }
    Running::start(&mut site.client("pipe", &address)).wait(PROMPT).succeeded();
    listener.wait(PROMPT).succeeded();
}

#[test]
fn health_checks_do_not_end_a_tcp_listener() {
    assert_health_checks_are_ignored(&Site::at("127.0.0.1").with("--transport tcp"));
}

mod in_guest {
    use std::io::Write;
    use std::process::Stdio;

    use immring_verbs::{Listener, Options};

    use super::assert_refused;
    use crate::process::{PROMPT, Running, immring, without_devices};
    use crate::site::Site;
    use crate::stranger::{Stranger, rnr_naks};

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn health_checks_do_not_end_the_tcp_bootstrap() {
        super::assert_health_checks_are_ignored(&Site::rxe().with("--bootstrap tcp"));
    }

    /// The stranger first dials the command, and is then dialled by it.
    fn assert_greeting_refused(greeting: fn(&Stranger) -> Vec<u8>, cause: &str) {
        let greet = |stranger: Stranger| {
            let message = greeting(&stranger);
            stranger.say(&message)
        };
        for ip in ["192.0.2.1", "198.51.100.1"] {
            let site = Site::at(ip);
            // An empty variable names no transport.
            let (listener, address) =
                Running::listen(site.listener("pipe").env("IMMRING_TRANSPORT", ""));
            let _stranger = greet(Stranger::dial(&address));
            listener.wait(PROMPT).failed(&[cause]);

            let address = format!("{ip}:0").parse().unwrap();
            let mut listener = Listener::bind(address, &Options::default()).unwrap();
            let address = listener.local_addr().to_string();
            let client = Running::start(&mut site.client("pipe", &address));
            let _stranger = greet(Stranger::accept(&mut listener).after_hearing());
            client.wait(PROMPT).failed(&[cause]);
        }
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_strangers_hello_is_named() {
        assert_greeting_refused(|_| b"GET / HTTP/1.1\r\n".into(), "the peer is not immring");
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn no_common_wire_version_is_named() {
        let cause = "no common wire version: the peer speaks 9 to 9";
        assert_greeting_refused(|stranger| stranger.hello(9), cause);
    }

    /// The peer claims receives that it never posted, as one with a credit bug would.
    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn rnr_retries_are_off() {
        let naks = rnr_naks();
        let (mut listener, address) =
            Running::listen(Site::rxe().listener("pipe").stdin(Stdio::piped()));
        let stranger = Stranger::dial(&address);
        let hello = stranger.hello(1);
        let _stranger = stranger.say(&hello);
        let mut input = listener.stdin();
        input.write_all(b"one message").unwrap();
        listener.wait(PROMPT).failed(&["no receive"]);
        assert_eq!(rnr_naks(), naks + 1);
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn no_device_is_named_with_a_remedy() {
        for words in
            ["--listen 192.0.2.1:0", "192.0.2.1:7471", "--listen 127.0.0.1:0 --bootstrap tcp"]
        {
            let mut command = without_devices(&format!("pipe {words}"));
            assert_refused(&mut command, &["no RDMA device", "rdma link add"]);
        }
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn a_wrong_device_or_address_is_refused_with_the_choices() {
        assert_refused(&mut Site::rxe().listener("pipe --device mlx9"), &["mlx9", "rxe0, siw0"]);
        assert_refused(&mut Site::rxe().listener("pipe --device siw0"), &["siw0", "rxe0"]);
        assert_refused(&mut immring("pipe --listen 127.0.0.1:0"), &["rxe0 has 192.0.2.1"]);
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn imm_forced_on_siw_is_refused_at_either_end() {
        let (site, causes) = (Site::siw(), ["needs immediates", "iWARP"]);
        assert_refused(&mut site.listener("pipe --notify imm"), &causes);
        let (_listener, address) = Running::listen(&mut site.listener("pipe"));
        assert_refused(&mut site.client("pipe --notify imm", &address), &causes);
    }

    #[test]
    #[ignore = "needs the guest: run `cargo xtask test`"]
    fn the_tcp_bootstrap_is_refused_on_siw_with_the_reason() {
        let site = Site::siw().with("--bootstrap tcp --device siw0");
        let causes = ["siw0 is an iWARP device", "use the cm bootstrap"];
        assert_refused(&mut site.listener("pipe"), &causes);
        assert_refused(&mut site.client("pipe", "198.51.100.1:7471"), &causes);
    }
}
