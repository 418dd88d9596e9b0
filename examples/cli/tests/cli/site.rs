//! A device to run two ends on.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};

use crate::process::{Ended, PATIENCE, Running, immring};
use crate::streams::Stream;

pub(crate) struct Site {
    ip: IpAddr,
    flags: String,
    launch: Box<dyn Fn(&str) -> Command>,
}

impl Site {
    /// With no flags, the address alone picks the device.
    pub(crate) fn at(ip: &str) -> Self {
        Self { ip: ip.parse().unwrap(), flags: String::new(), launch: Box::new(immring) }
    }

    pub(crate) fn rxe() -> Self {
        Self::at("192.0.2.1")
    }

    pub(crate) fn siw() -> Self {
        Self::at("198.51.100.1")
    }

    /// The device or transport that an `any_device` test is run on.
    pub(crate) fn given() -> Self {
        let variable = |name| env::var(format!("IMMRING_TEST_{name}")).unwrap();
        if env::var_os("IMMRING_TRANSPORT").is_some() {
            return Self::at(&variable("ADDR"));
        }
        let (device, bootstrap) = (variable("DEVICE"), variable("BOOTSTRAP"));
        Self::at(&variable("ADDR")).with(&format!("--device {device} --bootstrap {bootstrap}"))
    }

    /// Adds flags for both ends.
    pub(crate) fn with(self, flags: &str) -> Self {
        Self { flags: format!("{} {flags}", self.flags), ..self }
    }

    pub(crate) fn launched_by(self, launch: impl Fn(&str) -> Command + 'static) -> Self {
        Self { launch: Box::new(launch), ..self }
    }

    /// `words`, listening on a free port.
    pub(crate) fn listener(&self, words: &str) -> Command {
        self.client(&format!("{words} --listen"), &SocketAddr::new(self.ip, 0).to_string())
    }

    pub(crate) fn client(&self, words: &str, address: &str) -> Command {
        let patient =
            if words.contains("--connect-timeout") { "" } else { "--connect-timeout 120" };
        (self.launch)(&format!("{words} {address} {patient} {}", self.flags))
    }

    /// A listening and a connecting `pipe`, whose input and output the test holds.
    pub(crate) fn open_pipes(&self) -> [Running; 2] {
        let held = |mut command: Command| {
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            command
        };
        let (listener, address) = Running::listen(&mut held(self.listener("pipe")));
        [listener, Running::start(&mut held(self.client("pipe", &address)))]
    }

    /// Pipes `len` bytes each way at once, and checks every one.
    pub(crate) fn exchange(&self, len: u64) -> [Ended; 2] {
        self.exchange_with(len, ["", ""])
    }

    /// The same, with flags for the listener and for the client.
    pub(crate) fn exchange_with(&self, len: u64, flags: [&str; 2]) -> [Ended; 2] {
        println!("{len} bytes each way at {}:{} {flags:?}", self.ip, self.flags);
        let [down, up] = Stream::both_ways(len);
        let [listening, dialling] = flags.map(|flags| format!("pipe --stats {flags}"));
        let (listener, address) = Running::listen(down.attach(&up, &mut self.listener(&listening)));
        let client = Running::start(up.attach(&down, &mut self.client(&dialling, &address)));
        let client = client.wait(PATIENCE);
        assert!(client.status.success(), "{client:?}\nand the listener: {}", listener.last_words());
        let ends = [listener.wait(PATIENCE), client];
        for end in &ends {
            assert_eq!(end.succeeded().count("bytes sent"), len);
            assert_eq!(end.count("bytes received"), len);
        }
        down.assert_copied();
        up.assert_copied();
        ends
    }
}
