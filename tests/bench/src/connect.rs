//! Making both ends of a channel on one thread.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use immring::{Bootstrap, Channel, Config, Connecting, Listener};
use immring_mlx5_model::Model;

pub(crate) fn config() -> Config {
    // Callgrind is slow.
    Config::new().bootstrap(Bootstrap::Tcp).connect_timeout(Duration::from_secs(600))
}

pub(crate) fn pair(model: &Model, config: &Config) -> Result<(Channel, Channel)> {
    let (client, server) = connect(Ipv4Addr::LOCALHOST.into(), config, || model.settle())?;
    for end in [&client, &server] {
        ensure!(end.device() == "mlx5_0", "the device is {}", end.device());
        // Nothing steps the model during a call, so a wait would never end.
        end.set_send_timeout(Some(Duration::ZERO));
        end.set_recv_timeout(Some(Duration::ZERO));
    }
    Ok((client, server))
}

/// Makes both ends on this thread, calling `step` between attempts.
pub(crate) fn connect(ip: IpAddr, config: &Config, step: impl Fn()) -> Result<(Channel, Channel)> {
    let listener = Listener::bind((ip, 0), config)?;
    let mut connecting = Connecting::start(listener.local_addr(), config)?;
    let (mut client, mut server) = (None, None);
    while client.is_none() || server.is_none() {
        if client.is_none() {
            client = ready(connecting.try_finish())?;
        }
        step();
        if server.is_none() {
            server = ready(listener.try_accept())?;
        }
        step();
    }
    client.zip(server).context("both ends are connected")
}

/// `None` if the call would have blocked.
pub(crate) fn ready<T>(attempt: immring::Result<T>) -> Result<Option<T>> {
    match attempt {
        Err(error) if error.would_block() => Ok(None),
        result => Ok(Some(result?)),
    }
}
