//! What messages, and waiting for them, assume.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use immring::latest::{Reader, Writer};
use immring::{Channel, ErrorKind, Event, Hub, Interest, Notify, Provider};
use rustix::event::{PollFd, PollFlags, poll};

use super::site::{DoesNotApply, Site, both, compare, excuse, pattern};

const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// Long enough for a peer whose device does not answer to be taken for dead.
pub(super) const IDLE: Duration = Duration::from_millis(2500);

pub(super) fn flow(site: &Site, notify: Notify) -> Result<()> {
    let pair = site.pair(&site.config(|it| it.notify(notify)));
    let (a, b) = pair.map_err(|error| excuse(&[ErrorKind::Unsupported], error))?;
    // More than a queue's depth of small ones, and then several laps of the ring.
    let large = (1..=32).map(|step| a.max_message() * step / 32 - step % 2);
    let sizes: Vec<_> = (0..300).chain(large).collect();
    exchange(a, b, &sizes)
}

/// One provider would undo its own mistake.
pub(super) fn byte_order(site: &Site) -> Result<()> {
    let (own, _) = site.pair(&site.config)?;
    let is_plain = own.provider() == Provider::VERBS.name_for(own.device())?;
    let other = if is_plain { Provider::AUTO } else { Provider::VERBS };
    ensure!(
        other.name_for(own.device())? != own.provider(),
        DoesNotApply("no other provider drives this device".into())
    );
    let config = site.config(|it| it.notify(Notify::Imm));
    let pair = site.unlike_pair(&config, &config.clone().provider(other));
    let (a, b) = pair.map_err(|error| excuse(&[ErrorKind::Unsupported], error))?;
    exchange(a, b, &[1, 300, 5000])
}

pub(super) fn inline(site: &Site) -> Result<()> {
    let sizes: Vec<_> = (0..=264).step_by(3).collect();
    let (a, b) = site.pair(&site.config(|it| it.max_inline(256)))?;
    exchange(a, b, &sizes)
}

/// Sends messages of these sizes one way and then the other, and closes.
fn exchange(a: Channel, b: Channel, sizes: &[usize]) -> Result<()> {
    let messages = || sizes.iter().enumerate().map(|(number, &len)| (number, pattern(number, len)));
    let send = |end: &Channel| messages().try_for_each(|(_, message)| end.send(&message));
    let receive = |end: &Channel| {
        messages().try_for_each(|(number, message)| {
            compare(format_args!("message {number}"), &next(end)?, &message)
        })
    };
    both(
        move || {
            send(&a)?;
            receive(&a)?;
            Ok(a.close()?)
        },
        move || {
            receive(&b)?;
            send(&b)?;
            Ok(b.close()?)
        },
    )
}

pub(super) fn next(end: &Channel) -> Result<Vec<u8>> {
    Ok(end.recv()?.context("the channel ended early")?.to_vec())
}

pub(super) fn wake_up(site: &Site) -> Result<()> {
    // A keepalive's timer would wake the sleeper anyway.
    let (a, b) = site.pair(&site.config(|it| it.peer_timeout(None)))?;
    let patience = site.patience().map(TryInto::try_into).transpose()?;
    // More rounds than an mlx5 queue has arming numbers.
    for round in 0..8 {
        ensure!(b.arm(Interest::READABLE)?.is_empty(), "a message came from nowhere");
        a.send(&[round])?;
        loop {
            let ready = poll(&mut [PollFd::new(&b, PollFlags::IN)], patience.as_ref())?;
            ensure!(ready > 0, "message {round} woke nobody");
            if !b.arm(Interest::READABLE)?.is_empty() {
                break;
            }
        }
        compare("the message", &next(&b)?, &[round])?;
    }
    Ok(())
}

pub(super) fn hub(site: &Site) -> Result<()> {
    let mut hub = Hub::new(&site.config)?;
    let (address, waker) = (hub.listen(site.address)?, hub.waker());
    let clients = || {
        let connect = || Channel::connect(address, &site.config);
        let ends = [connect()?, connect()?];
        (0..).zip(&ends).try_for_each(|(number, end)| end.send(&[number]))?;
        (0..).zip(&ends).try_for_each(|(number, end)| {
            end.set_recv_timeout(site.patience());
            compare("an echo", &next(end)?, &[number])
        })
    };
    let echo = |end: &Channel| -> immring::Result<()> {
        while let Some(message) = end.try_recv()? {
            end.try_send(&message.to_vec())?;
        }
        Ok(())
    };
    let clients = || {
        let outcome = clients();
        waker.wake();
        outcome
    };
    both(clients, move || {
        loop {
            match hub.wait(site.patience())? {
                // A failure here shows at the client.
                Event::Ready(id) => _ = hub.get(id).map(echo),
                Event::AcceptFailed(error) => return Err(error.into()),
                Event::Woken => return Ok(()),
                _ => {}
            }
        }
    })
}

/// The peer makes no call, so only its device can show that it lives.
pub(super) fn probe(site: &Site) -> Result<()> {
    let (a, b) = site.pair(&site.config(|it| it.peer_timeout(Some(PEER_TIMEOUT))))?;
    match a.wait(Interest::READABLE, Some(IDLE)) {
        Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
        Err(_) => {}
        Ok(_) => bail!("a message came from nowhere: {:?}", next(&a)?),
    }
    exchange(a, b, &[1])
}

pub(super) fn disconnect(site: &Site) -> Result<()> {
    let (a, b) = site.pair(&site.config(|it| it.peer_timeout(None)))?;
    drop(a);
    match b.recv() {
        Err(error) if error.kind() == ErrorKind::Disconnected => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => bail!("it looked like a message, or a clean end"),
    }
}

pub(super) fn latest(site: &Site) -> Result<()> {
    type Value = [u32; 64];
    const LAST: u32 = 300;
    let listener = Reader::<Value>::listen(site.address, &site.config)?;
    let (mut writer, mut reader) =
        site.meet(|at| Writer::<Value>::connect(at, &site.config), listener)?;
    writer.set_timeout(site.patience());
    reader.set_timeout(site.patience());
    both(
        move || {
            (1..=LAST).try_for_each(|number| writer.publish(&[number; 64]))?;
            Ok(writer.close()?)
        },
        move || {
            let mut newest = 0;
            while let Some(value) = reader.wait_for_change(site.patience())? {
                ensure!(value == [value[0]; 64], "value {} is torn", value[0]);
                ensure!(value[0] > newest, "value {} came after {newest}", value[0]);
                newest = value[0];
            }
            ensure!(newest == LAST, "the last value was {newest}, not {LAST}");
            Ok(reader.close()?)
        },
    )
}
