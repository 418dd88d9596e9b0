//! Where a scenario's channels come from.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::{env, thread};

use immring::{Bootstrap, Channel, Config, Connecting, Listener, Provider, latest};
use immring_sim::{Options, Transport};

use crate::support::{PATIENCE, done, readable};

/// Makes two tests of each `fn(&Rig)`: one on the simulated devices, and one on any other.
macro_rules! everywhere {
    ($($scenario:ident),* $(,)?) => {
        mod on_sim {
            $(#[test]
            fn $scenario() {
                crate::rig::Rig::each_simulated(super::$scenario);
            })*
        }
        on_devices!($($scenario),*);
    };
}

/// The same, and a third on the provider for NICs that have no direct one.
macro_rules! everywhere_and_on_verbs {
    ($($scenario:ident),* $(,)?) => {
        everywhere!($($scenario),*);
        mod on_verbs {
            $(fn $scenario(rig: &crate::rig::Rig) {
                super::$scenario(&rig.through_verbs());
            })*
            on_rdma_devices!($($scenario),*);
        }
    };
}

/// Makes a test of each `fn(&Rig)`, for any device but the simulated one, and for tcp and shm.
macro_rules! on_devices {
    ($($scenario:ident),* $(,)?) => {
        mod any_device {
            $(#[test]
            #[ignore = "needs a device or a transport: run `cargo xtask test`"]
            fn $scenario() {
                super::$scenario(&crate::rig::Rig::from_environment());
            })*
        }
    };
}

/// Makes a test of each `fn(&Rig)` that is about rdma-core itself.
macro_rules! on_rdma_devices {
    ($($scenario:ident),* $(,)?) => {
        mod rdma_device {
            $(#[test]
            #[ignore = "needs an RDMA device: run `cargo xtask test`"]
            fn $scenario() {
                super::$scenario(&crate::rig::Rig::from_environment());
            })*
        }
    };
}

/// Makes a test of each `fn(&Rig)` for each of the guest's devices. Nothing else runs meanwhile.
macro_rules! in_guest {
    ($($scenario:ident),* $(,)?) => {
        mod in_guest {
            $(mod $scenario {
                #[test]
                #[ignore = "needs rxe: run `cargo xtask test`"]
                fn rxe() {
                    super::super::$scenario(&crate::rig::Rig::by_cm("rxe0", "192.0.2.1"));
                }

                #[test]
                #[ignore = "needs siw: run `cargo xtask test`"]
                fn siw() {
                    super::super::$scenario(&crate::rig::Rig::by_cm("siw0", "198.51.100.1"));
                }
            })*
        }
    };
}

#[derive(Clone, Debug)]
pub(crate) enum Rig {
    Sim(Options),
    Device {
        name: String,
        ip: IpAddr,
        bootstrap: Bootstrap,
        provider: Provider,
    },
    /// tcp or shm, on loopback.
    Software(immring::Transport),
}

impl Rig {
    pub(crate) fn sim() -> Self {
        Self::Sim(Options::default())
    }

    pub(crate) fn each_simulated(scenario: impl Fn(&Self)) {
        let [mut orderly, mut unruly, mut iwarp] = [Options::default(); 3];
        orderly.in_order_placement = true;
        unruly.reorder = true;
        iwarp.transport = Transport::Iwarp;
        for (name, options) in [("orderly", orderly), ("unruly", unruly), ("iWARP", iwarp)] {
            println!("on the {name} device");
            scenario(&Self::Sim(options));
        }
    }

    pub(crate) fn from_environment() -> Self {
        let get = |name| env::var(format!("IMMRING_TEST_{name}")).unwrap();
        if let Ok(name) = env::var("IMMRING_TRANSPORT") {
            return Self::Software(name.parse().unwrap());
        }
        let bootstrap = if get("BOOTSTRAP") == "tcp" { Bootstrap::Tcp } else { Bootstrap::Cm };
        let (name, ip) = (get("DEVICE"), get("ADDR").parse().unwrap());
        Self::Device { name, ip, bootstrap, provider: Provider::AUTO }
    }

    pub(crate) fn by_cm(name: &str, ip: &str) -> Self {
        let (name, ip) = (name.into(), ip.parse().unwrap());
        Self::Device { name, ip, bootstrap: Bootstrap::Cm, provider: Provider::AUTO }
    }

    pub(crate) fn through_verbs(&self) -> Self {
        let Self::Device { name, ip, bootstrap, .. } = self.clone() else {
            panic!("{self:?} is not an RDMA device");
        };
        Self::Device { name, ip, bootstrap, provider: Provider::VERBS }
    }

    pub(crate) fn is_iwarp(&self) -> bool {
        match self {
            Self::Sim(options) => options.transport == Transport::Iwarp,
            // tcp has the immediates and the atomics that iWARP devices lack.
            Self::Software(_) => false,
            Self::Device { name, .. } => {
                let context = immring_verbs::Context::open(name).unwrap();
                context.device().transport == immring_verbs::Transport::Iwarp
            }
        }
    }

    /// Whether the device is a kernel driver, which the tests run under emulation.
    pub(crate) fn is_emulated(&self) -> bool {
        matches!(self, Self::Device { name, .. } if !name.starts_with("mlx5"))
    }

    /// The defaults, for this device.
    pub(crate) fn config(&self) -> Config {
        let config = Config::new().connect_timeout(PATIENCE);
        match self {
            Self::Sim(_) => config,
            Self::Software(transport) => config.transport(*transport),
            Self::Device { name, bootstrap, provider, .. } => {
                config.device(name).bootstrap(*bootstrap).provider(*provider)
            }
        }
    }

    /// A ring of 4 KiB, 8 receives and messages of up to 1 KiB.
    pub(crate) fn small(&self) -> Config {
        self.config().ring_size(4096)
    }

    /// No keepalive, whose ticks would make up for a lost wake-up, and no spinning.
    pub(crate) fn sleepy(&self) -> Config {
        self.small().peer_timeout(None).spin_before_sleep(std::time::Duration::ZERO)
    }

    /// `config`, with [the spy](crate::spy) between the channel and its queues.
    pub(crate) fn spied(&self, config: Config) -> Config {
        match self {
            Self::Software(transport) => config.transport(crate::spy::around(*transport)),
            _ => config.provider(crate::spy::SPY),
        }
    }

    /// An address to listen on.
    pub(crate) fn any_port(&self) -> SocketAddr {
        match self {
            Self::Sim(_) => panic!("the simulated device has no address"),
            Self::Software(_) => SocketAddr::from(([127, 0, 0, 1], 0)),
            Self::Device { ip, .. } => SocketAddr::new(*ip, 0),
        }
    }

    /// The connecting and the accepting end, whose calls time out rather than hang.
    #[track_caller]
    pub(crate) fn pair(&self, config: &Config) -> (Channel, Channel) {
        let (a, b) = match self {
            Self::Sim(options) => Channel::pair_on(*options, config).unwrap(),
            _ => join(&Listener::bind(self.any_port(), config).unwrap(), config),
        };
        (patient(a), patient(b))
    }

    pub(crate) fn latest_pair<T: latest::Value + ?Sized>(
        &self,
        config: &Config,
    ) -> (latest::Writer<T>, latest::Reader<T>) {
        let (writer, reader) = match self {
            Self::Sim(options) => latest::pair_on(*options, config).unwrap(),
            _ => {
                let listener = latest::Reader::listen(self.any_port(), config).unwrap();
                thread::scope(|scope| {
                    let reader = scope.spawn(|| listener.accept_timeout(PATIENCE).unwrap());
                    let writer = latest::Writer::connect(listener.local_addr(), config);
                    (writer.unwrap(), reader.join().unwrap())
                })
            }
        };
        writer.set_timeout(Some(PATIENCE));
        reader.set_timeout(Some(PATIENCE));
        (writer, reader)
    }
}

/// Connects and accepts on one thread, as an event loop would.
#[track_caller]
pub(crate) fn join(listener: &Listener, config: &Config) -> (Channel, Channel) {
    let mut connecting = Connecting::start(listener.local_addr(), config).unwrap();
    let (mut client, mut server) = (None, None);
    loop {
        client = client.or_else(|| done(connecting.try_finish()));
        server = server.or_else(|| done(listener.try_accept()));
        let awaited = match (&client, &server) {
            (None, None) => vec![connecting.as_fd(), listener.as_fd()],
            (None, _) => vec![connecting.as_fd()],
            (_, None) => vec![listener.as_fd()],
            _ => return client.map(patient).zip(server.map(patient)).unwrap(),
        };
        assert!(readable(&awaited, PATIENCE), "the handshake is stuck");
    }
}

pub(crate) fn patient(channel: Channel) -> Channel {
    channel.set_send_timeout(Some(PATIENCE));
    channel.set_recv_timeout(Some(PATIENCE));
    channel
}
