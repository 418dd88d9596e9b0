//! The flags that make a connection, shared by `pipe` and `perf`.

use std::io::{self, Write};
use std::num::TryFromIntError;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use immring::{Channel, Config, ErrorKind, Listener, Mtu, Transport};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Flags {
    /// What carries the channel [default: $IMMRING_TRANSPORT, or rdma]
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(["rdma", "tcp", "shm", "auto"]).try_map(|name| name.parse::<Transport>()))]
    transport: Option<Transport>,
    /// Let another user's process be the peer on shm; both ends must
    #[arg(long, hide_short_help = true)]
    allow_other_users: bool,
    /// How the receiver learns of data
    #[arg(long, value_name = "MODE", default_value = "auto")]
    notify: Notify,
    /// Bytes in each direction's ring, a power of two such as 64KiB; the smaller end's is used
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    ring_size: Option<usize>,
    /// The longest message [default: a quarter of the ring]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max_message: Option<usize>,
    /// How to wait [default: sleep, or spin with `--notify poll`]
    #[arg(long, value_name = "HOW")]
    wait: Option<Wait>,
    /// How long to spin before sleeping
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, hide_short_help = true)]
    spin: Option<Duration>,
    /// Receives kept posted, which bound the peer's flushes in flight
    #[arg(long, value_name = "N", hide_short_help = true)]
    receives: Option<u32>,
    /// Requests in flight
    #[arg(long, value_name = "N", hide_short_help = true)]
    send_depth: Option<u32>,
    /// Ask for a completion for one request in this many [default: half the send depth]
    #[arg(long, value_name = "N", hide_short_help = true)]
    signal_interval: Option<u32>,
    /// Copy batches up to this long into the work request
    #[arg(long, value_name = "BYTES", hide_short_help = true)]
    max_inline: Option<u32>,
    /// Bytes of transfers that the device has at once [default: 4MiB]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, hide_short_help = true)]
    transfer_window: Option<usize>,
    /// The RDMA device, such as mlx5_0 [default: the address decides]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The code that drives the device
    #[arg(long, default_value = "auto")]
    provider: Provider,
    /// How the two ends find each other
    #[arg(long, value_name = "HOW", default_value = "cm")]
    bootstrap: Bootstrap,
    /// The device's port, with `--bootstrap tcp`
    #[arg(long, value_name = "NUMBER")]
    ib_port: Option<u8>,
    /// The entry of the port's GID table, with `--bootstrap tcp`
    #[arg(long, value_name = "INDEX")]
    gid_index: Option<u32>,
    /// A bound on the path MTU, with `--bootstrap tcp`
    #[arg(long, value_name = "BYTES", value_parser = parse_mtu)]
    mtu: Option<Mtu>,
    /// The traffic class of RDMA packets: four times the DSCP, plus the ECN bits
    #[arg(long, value_name = "CLASS", value_parser = parse_number::<u8>)]
    traffic_class: Option<u8>,
    /// InfiniBand's service level, or the Ethernet priority; rdma_cm's path must have it
    #[arg(long, value_name = "LEVEL", value_parser = parse_number::<u8>)]
    service_level: Option<u8>,
    /// The InfiniBand partition, such as 0x8001; with rdma_cm, ADDR must be in it
    #[arg(long, value_name = "KEY", value_parser = parse_number::<u16>)]
    pkey: Option<u16>,
    /// How long a handshake may take [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    connect_timeout: Option<Duration>,
    /// How soon to notice a crashed host or a cut link; 0 sends no probes [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    peer_timeout: Option<Duration>,
    /// How long RoCE and InfiniBand wait before each retransmission [default: a seventh of the
    /// peer timeout; at most 0.067 on rxe]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    retransmit_timeout: Option<Duration>,
    /// Print the provider, the mode and the counters on stderr at the end
    #[arg(long)]
    pub(crate) stats: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Notify {
    /// imm if both ends can, otherwise send
    Auto,
    /// By the immediate of the WRITE; not on iWARP
    Imm,
    /// By a SEND behind the WRITE
    Send,
    /// From memory alone; both ends must choose it, and they spin
    Poll,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wait {
    /// Until the device reports a completion
    Sleep,
    /// Keep a CPU busy
    Spin,
}

#[derive(Clone, Copy, ValueEnum)]
enum Provider {
    /// Direct for mlx5, rxe and siw, otherwise verbs
    Auto,
    /// Plain libibverbs
    Verbs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Bootstrap {
    /// rdma_cm; ADDR is the RDMA device's own
    Cm,
    /// Over TCP at ADDR, on any network; not for iWARP
    Tcp,
}

impl Flags {
    pub(crate) fn config(&self) -> Config {
        let mut config = Config::new()
            .allow_other_users(self.allow_other_users)
            .notify(match self.notify {
                Notify::Auto => immring::Notify::Auto,
                Notify::Imm => immring::Notify::Imm,
                Notify::Send => immring::Notify::Send,
                Notify::Poll => immring::Notify::Poll,
            })
            .provider(match self.provider {
                Provider::Auto => immring::Provider::AUTO,
                Provider::Verbs => immring::Provider::VERBS,
            })
            .bootstrap(match self.bootstrap {
                Bootstrap::Cm => immring::Bootstrap::Cm,
                Bootstrap::Tcp => immring::Bootstrap::Tcp,
            });
        let wait = self.wait.map(|wait| match wait {
            Wait::Sleep => immring::Wait::Sleep,
            Wait::Spin => immring::Wait::Spin,
        });
        let peer_timeout = self.peer_timeout.map(|timeout| (!timeout.is_zero()).then_some(timeout));
        config = set(config, self.transport, Config::transport);
        config = set(config, self.transfer_window, Config::transfer_window);
        config = set(config, wait, Config::wait);
        config = set(config, self.spin, Config::spin_before_sleep);
        config = set(config, self.receives, Config::receives);
        config = set(config, self.send_depth, Config::send_depth);
        config = set(config, self.signal_interval, Config::signal_interval);
        config = set(config, self.max_inline, Config::max_inline);
        config = set(config, self.ring_size, Config::ring_size);
        config = set(config, self.max_message, Config::max_message);
        config = set(config, self.device.clone(), Config::device);
        config = set(config, self.ib_port, Config::port);
        config = set(config, self.gid_index, Config::gid_index);
        config = set(config, self.mtu, Config::mtu);
        config = set(config, self.traffic_class, Config::traffic_class);
        config = set(config, self.service_level, Config::service_level);
        config = set(config, self.pkey, Config::pkey);
        config = set(config, self.connect_timeout, Config::connect_timeout);
        config = set(config, peer_timeout, Config::peer_timeout);
        set(config, self.retransmit_timeout, Config::retransmit_timeout)
    }

    /// Connects to `address`, or accepts one connection on it.
    pub(crate) fn open(&self, address: &str, listen: bool) -> Result<Channel> {
        if !listen {
            return Ok(Channel::connect(address, &self.config())?);
        }
        let listener = Listener::bind(address, &self.config())?;
        // One write, so that a script never reads half of the line.
        io::stderr().write_all(format!("listening on {}\n", listener.local_addr()).as_bytes())?;
        loop {
            match listener.accept() {
                Err(error) if self.is_passer_by(error.kind()) => eprintln!("ignored: {error}"),
                result => return Ok(result?),
            }
        }
    }

    /// Whether a failed handshake was a health check or a scan, rather than the client.
    fn is_passer_by(&self, kind: ErrorKind) -> bool {
        // Nothing reaches an rdma_cm port by accident, and then speaks.
        let only_cm = matches!(self.bootstrap, Bootstrap::Cm)
            && self.config().chosen_transport().is_ok_and(|it| it == Transport::RDMA);
        match kind {
            ErrorKind::Disconnected | ErrorKind::TimedOut => true,
            ErrorKind::Stranger => !only_cm,
            _ => false,
        }
    }
}

fn set<T>(config: Config, value: Option<T>, setter: fn(Config, T) -> Config) -> Config {
    match value {
        Some(value) => setter(config, value),
        None => config,
    }
}

/// Every suffix is binary: 64K, 64KB and 64KiB are the same.
pub(crate) fn parse_bytes(text: &str) -> Result<usize> {
    Ok(parse_size::Config::new().with_binary().parse_size(text)?.try_into()?)
}

/// In decimal, or after `0x` in hexadecimal, as sysfs and the switches' manuals write these.
fn parse_number<T: TryFrom<u64, Error = TryFromIntError>>(text: &str) -> Result<T> {
    let number = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    T::try_from(number?).map_err(|_| anyhow!("it has only {} bits", 8 * size_of::<T>()))
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn parse_mtu(text: &str) -> Result<Mtu, &'static str> {
    text.parse().ok().and_then(Mtu::new).ok_or("the MTU must be 256, 512, 1024, 2048 or 4096")
}
