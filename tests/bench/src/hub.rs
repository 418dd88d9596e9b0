//! Messages through a [`Hub`], beside idle channels.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use immring::{Event, Hub};
use immring_mlx5_model::Model;

use crate::channel::{config, ready, receive, send_each};
use crate::meter::{self, BURST};

/// Both ends are in hubs. Each message is an event of its own, which is a hub's worst case.
pub(crate) fn row(model: &Model, idle: usize, operations: u64) -> Result<()> {
    // Keepalives follow the clock and not the messages, and callgrind stretches time.
    let config = config().ring_size(4096).peer_timeout(Some(Duration::from_secs(24 * 3600)));
    let (mut clients, mut server) = (Hub::new(&config)?, Hub::new(&config)?);
    let address = server.listen("127.0.0.1:0")?;
    let channels = (0..=idle).map(|_| clients.connect(address)).collect::<Result<Vec<_>, _>>()?;
    let mut opened = 0;
    while opened < 2 * channels.len() {
        opened += take_events(&mut clients)? + take_events(&mut server)?;
        model.settle();
    }
    let sender = clients.get(channels[idle / 2]).context("the channel is open")?;

    let mut numbers = 0..;
    meter::row("hub", operations, BURST, |meter| {
        for number in numbers.by_ref().take(BURST as usize) {
            meter.run(true, || send_each(sender, number..number + 1))?;
            model.settle();
            meter.run(true, || {
                let Event::Ready(id) = server.wait(Some(Duration::ZERO))? else {
                    bail!("the hub has other news");
                };
                receive(server.get(id).context("the channel is open")?, number..number + 1)
            })?;
        }
        Ok(())
    })
}

/// Returns how many channels have opened.
fn take_events(hub: &mut Hub) -> Result<usize> {
    let mut opened = 0;
    while let Some(event) = ready(hub.try_wait())? {
        match event {
            Event::Opened(_) => opened += 1,
            Event::ConnectFailed(_, error) | Event::AcceptFailed(error) => bail!(error),
            _ => {}
        }
    }
    Ok(opened)
}
