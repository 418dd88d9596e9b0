//! Addresses as other tools print them.

use immring::{Channel, Config, ErrorKind, Hub, Listener, Transport, resolve};

use crate::rig::Rig;
use crate::support::*;

on_devices!(a_listener_on_every_address_takes_ipv4);

fn a_listener_on_every_address_takes_ipv4(rig: &Rig) {
    let listener = Listener::bind("*:*", &rig.small()).unwrap();
    let address = (rig.any_port().ip(), listener.local_addr().port());
    let accept = || listener.accept_timeout(PATIENCE).unwrap();
    let (a, b) = both(|| Channel::connect(address, &rig.small()).unwrap(), accept);
    assert_works(&a, &b);
}

fn resolved(text: &str, default_port: Option<u16>) -> String {
    let addresses = resolve(text, default_port).unwrap_or_else(|error| panic!("{error}"));
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_address_that_ss_prints_is_accepted() {
    for (text, meaning) in [
        ("192.0.2.1:80", "192.0.2.1:80"),
        (" 192.0.2.1:80 \r\n", "192.0.2.1:80"),
        ("0.0.0.0:*", "0.0.0.0:0"),
        ("*:80", "0.0.0.0:80 [::]:80"),
        ("*:*", "0.0.0.0:0 [::]:0"),
        ("0.0.0.0%lo:80", "127.0.0.1:80"),
        ("[::1]:80", "[::1]:80"),
        ("[::ffff:192.0.2.1]:80", "192.0.2.1:80"),
        ("127.0.0.53%lo:80", "127.0.0.53:80"),
        ("192.0.2.1%elsewhere0:80", "192.0.2.1:80"),
        ("[fe80::1]%lo:80", "[fe80::1%1]:80"),
        ("[fe80::1%lo]:80", "[fe80::1%1]:80"),
        ("[fe80::1%7]:80", "[fe80::1%7]:80"),
        ("[fe80::1]%if7:80", "[fe80::1%7]:80"),
        // Older versions, and netstat, write no brackets.
        (":::80", "[::]:80"),
        ("::1:631", "[::1]:631"),
        ("::ffff:192.0.2.1:80", "192.0.2.1:80"),
        ("fe80::1%lo:80", "[fe80::1%1]:80"),
    ] {
        assert_eq!(resolved(text, None), meaning, "{text}");
    }
    assert!(resolved("localhost:80", None).contains("127.0.0.1:80"));
}

/// ss has its names from the same file, and without one it prints numbers.
#[test]
fn a_service_name_is_accepted_if_the_machine_has_it() {
    let services = std::fs::read_to_string("/etc/services").unwrap_or_default();
    let found = resolve("[::1]:ssh", None).map(|addresses| addresses[0].port()).ok();
    assert_eq!(found, services.contains("\nssh").then_some(22));
}

#[test]
fn every_address_that_ping_prints_is_accepted() {
    for (text, meaning) in [
        ("192.0.2.1", "192.0.2.1:9"),
        ("192.0.2.1:", "192.0.2.1:9"),
        ("192.0.2.1:80", "192.0.2.1:80"),
        ("::1", "[::1]:9"),
        ("::1:", "[::1]:9"),
        ("2001:db8::", "[2001:db8::]:9"),
        ("2001:db8::1:80", "[2001:db8::1:80]:9"),
        ("fe80::1%lo", "[fe80::1%1]:9"),
        ("fe80::1%lo:", "[fe80::1%1]:9"),
        ("peer.example (192.0.2.1)", "192.0.2.1:9"),
        ("peer.example (192.0.2.1):80", "192.0.2.1:80"),
        ("peer(peer.example (2001:db8::1))", "[2001:db8::1]:9"),
        ("fe80::1%lo(fe80::1%lo)", "[fe80::1%1]:9"),
    ] {
        assert_eq!(resolved(text, Some(9)), meaning, "{text}");
    }
}

#[test]
fn a_bad_address_is_refused_with_the_part_that_is_wrong() {
    for (text, cause) in [
        ("", "no port"),
        ("192.0.2.1", "no port"),
        ("2001:db8::1", "no port"),
        ("fe80::1:ab", "no port"),
        ("[::1]", "no port"),
        ("fe80::1%lo", "no port"),
        ("*%nonesuch:80", "no address"),
        ("192.0.2.1:65536", "at most 65535"),
        ("192.0.2.1:nonesuch", "no service is named \"nonesuch\""),
        ("[fe80::1]%nonesuch:80", "no interface is named \"nonesuch\""),
    ] {
        let error = resolve(text, None).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(message.contains(cause) && message.contains(text), "{message}");
    }
}

#[test]
fn every_call_that_takes_text_accepts_those_addresses() {
    let config = Config::new().transport(Transport::TCP);
    Hub::new(&config).unwrap().listen(String::from("127.0.0.1%lo:*")).unwrap();
    let listener = Listener::bind("127.0.0.1%lo:*", &config).unwrap();
    let text = format!("[::ffff:127.0.0.1]%lo:{}", listener.local_addr().port());
    let accept = || listener.accept_timeout(PATIENCE).unwrap();
    both(|| Channel::connect(&text, &config).unwrap(), accept);
    #[cfg(feature = "tokio")]
    {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let connect = immring::tokio::Channel::connect(&*text, &config);
        both(|| runtime.block_on(connect).unwrap(), accept);
    }
}
