//! What is refused before anything is sent, and what errors turn into.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use immring::{Channel, Config, Error, ErrorKind, Hub, Interest, Listener, Notify, Wait};

use crate::support::PATIENCE;

#[test]
fn impossible_settings_are_refused_with_the_reason() {
    let new = Config::new;
    for (config, words) in [
        (new().ring_size(5000), "power of two"),
        (new().ring_size(usize::MAX), "power of two"),
        (new().ring_size(4096).max_message(4096), "at most"),
        (new().receives(2), "receives"),
        (new().send_depth(0), "depth"),
        (new().signal_interval(1000), "interval"),
        (new().peer_timeout(Some(Duration::ZERO)), "100 ms"),
        (new().max_handshakes(0), "handshake"),
        (new().notify(Notify::Poll).wait(Wait::Sleep), "nothing would wake"),
    ] {
        for error in [
            Channel::pair(&config).unwrap_err(),
            Listener::bind("127.0.0.1:0", &config).unwrap_err(),
            Hub::new(&config).unwrap_err(),
            config.locked_bytes().unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn an_address_needs_a_port() {
    let error = Channel::connect("127.0.0.1", &Config::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidConfig);
    assert!(error.to_string().contains("host:port"), "{error}");
}

#[test]
fn polled_mode_is_refused_by_arm_and_by_a_hub() {
    let config = Config::new().notify(Notify::Poll);
    let (channel, _peer) = Channel::pair(&config).unwrap();
    for error in [channel.arm(Interest::READABLE).unwrap_err(), Hub::new(&config).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("cannot wake"), "{error}");
    }
}

#[test]
fn errors_convert_to_io_errors_and_back() {
    let (a, b) = Channel::pair(&Config::new().ring_size(256)).unwrap();
    a.set_recv_timeout(Some(Duration::ZERO));
    assert_eq!(io::Error::from(a.try_recv().unwrap_err()).kind(), io::ErrorKind::WouldBlock);
    let mut cases = vec![
        (a.recv().unwrap_err(), io::ErrorKind::TimedOut),
        (a.send(&[0; 256]).unwrap_err(), io::ErrorKind::InvalidInput),
        (b.shutdown().and_then(|()| b.send(b"")).unwrap_err(), io::ErrorKind::BrokenPipe),
    ];
    drop(a);
    b.set_recv_timeout(Some(PATIENCE));
    cases.push((b.recv().unwrap_err(), io::ErrorKind::ConnectionReset));
    for (error, expected) in cases {
        let (kind, text) = (error.kind(), error.to_string());
        assert!(text.starts_with("cannot ") && error.source().is_none(), "{text}");
        assert!(text.contains(&error.get_ref().unwrap().to_string()), "{text}");
        assert_eq!(error.is_fatal(), kind == ErrorKind::Disconnected, "{text}");
        let converted = io::Error::from(error);
        assert_eq!((converted.kind(), converted.to_string()), (expected, text));
        assert_eq!(converted.downcast::<Error>().unwrap().kind(), kind);
    }
}
