//! Messages through a [`Hub`] at each end. Each is an event of its own, which is a hub's worst case.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use immring::{Channel, ChannelId, Config, Event, Hub};
use immring_mlx5_model::Model;

use crate::connect::{config, ready};
use crate::fixed::{receive, send_each};
use crate::messages::{Inbox, Outbox};
use crate::meter::{BURST, Row};

pub(crate) fn beside_idle(row: Row<'_>, idle: usize) -> Result<()> {
    let (clients, mut server, channels) = hubs(row.model, config().ring_size(4096), idle + 1)?;
    let sender = clients.get(channels[idle / 2]).context("the channel is open")?;
    let mut numbers = 0..;
    row.measure(BURST, |meter| {
        for number in numbers.by_ref().take(BURST as usize) {
            meter.count(|| send_each(sender, number..number + 1))?;
            meter.count(|| receive(next_ready(&mut server)?, number..number + 1))?;
        }
        Ok(())
    })
}

/// Each channel sends 64 bytes in turn, and is served until it would block.
pub(crate) fn busy(row: Row<'_>, count: usize) -> Result<()> {
    let (clients, mut server, channels) = hubs(row.model, config(), count)?;
    let senders: Vec<_> = channels.iter().filter_map(|&id| clients.get(id)).collect();
    let (mut outbox, mut inbox) = (Outbox::new(count as u64, 64), Inbox::new());
    row.measure(count as u64, |meter| {
        meter.count(|| {
            for (sender, message) in senders.iter().zip(&outbox.messages) {
                sender.try_send(message)?;
            }
            Ok(())
        })?;
        meter.count(|| {
            for _ in 0..count {
                inbox.drain(next_ready(&mut server)?)?;
            }
            Ok(())
        })?;
        inbox.check(&mut outbox)
    })
}

#[inline(always)]
fn next_ready(hub: &mut Hub) -> Result<&Channel> {
    let Event::Ready(id) = hub.wait(Some(Duration::ZERO))? else {
        bail!("the hub has other news");
    };
    hub.get(id).context("the channel is open")
}

/// The clients' hub, the server's, and the clients' channels.
fn hubs(model: &Model, config: Config, count: usize) -> Result<(Hub, Hub, Vec<ChannelId>)> {
    // Keepalives follow the clock and not the messages, and callgrind stretches time.
    let config = config.peer_timeout(Some(Duration::from_secs(24 * 3600))).max_handshakes(count);
    let (mut clients, mut server) = (Hub::new(&config)?, Hub::new(&config)?);
    let address = server.listen("127.0.0.1:0")?;
    let channels = (0..count).map(|_| clients.connect(address)).collect::<Result<Vec<_>, _>>()?;
    let mut opened = 0;
    while opened < 2 * count {
        opened += take_events(&mut clients)? + take_events(&mut server)?;
        model.settle();
    }
    Ok((clients, server, channels))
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
