//! Messages through the tokio channel, on a runtime with one thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use immring::tokio::Channel;
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;

use crate::connect::{config, pair, ready};
use crate::messages::{ENDED, Inbox, Outbox, bursts};
use crate::meter::{BURST, Row};

const LEN: usize = 64;
/// More turns of the runtime than a burst can need.
const PATIENCE: usize = 100_000;

pub(crate) fn alone(row: Row<'_>, len: usize) -> Result<()> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    let _entered = runtime.enter();
    let (sender, receiver) = pair(row.model, &config())?;
    let (sender, receiver) = (Channel::from_std(sender)?, Channel::from_std(receiver)?);
    let send = |outbox: &Outbox| {
        runtime.block_on(async {
            for message in &outbox.messages {
                sender.send(message).await?;
            }
            Ok(())
        })
    };
    bursts(row, len, send, |inbox| {
        runtime.block_on(async {
            for _ in 0..BURST {
                inbox.copy(&*receiver.recv().await?.context(ENDED)?);
            }
            Ok(())
        })
    })
}

/// The tasks all send as fast as a plain channel receives.
pub(crate) fn sending(row: Row<'_>, tasks: usize) -> Result<()> {
    let (sender, receiver) = pair(row.model, &config())?;
    let runtime = share(sender, tasks, async |sender| {
        let message = vec![1; std::hint::black_box(LEN)];
        loop {
            sender.send(&message).await?;
        }
    })?;
    let mut inbox = Inbox::new();
    row.measure(BURST, |meter| {
        let (mut missing, mut turns) = (BURST, 0..PATIENCE);
        while missing > 0 {
            turns.next().context("the tasks have stopped sending")?;
            meter.count(|| {
                runtime.block_on(yield_now());
                while missing > 0
                    && let Some(message) = ready(receiver.try_recv())?
                {
                    inbox.copy(&message.context(ENDED)?);
                    missing -= 1;
                }
                Ok(())
            })?;
        }
        Ok(())
    })
}

/// The tasks all wait for what a plain channel sends.
pub(crate) fn receiving(row: Row<'_>, tasks: usize) -> Result<()> {
    static RECEIVED: AtomicU64 = AtomicU64::new(0);
    let (sender, receiver) = pair(row.model, &config())?;
    let runtime = share(receiver, tasks, async |receiver| {
        let mut buffer = [0; 2 * LEN];
        loop {
            ensure!(receiver.recv().await?.context(ENDED)?.copy_to(0, &mut buffer) == LEN);
            RECEIVED.fetch_add(1, Relaxed);
        }
    })?;
    let outbox = Outbox::new(BURST, LEN);
    row.measure(BURST, |meter| {
        RECEIVED.store(0, Relaxed);
        meter.count(|| outbox.send(&sender))?;
        meter.count(|| {
            runtime.block_on(async {
                let mut turns = 0..PATIENCE;
                while RECEIVED.load(Relaxed) < BURST {
                    turns.next().context("the tasks have stopped receiving")?;
                    yield_now().await;
                }
                Ok(())
            })
        })
    })
}

/// A runtime whose tasks share `channel`, and have all begun to wait.
fn share<F: Future<Output = Result<()>> + Send + 'static>(
    channel: immring::Channel,
    tasks: usize,
    task: impl Fn(Arc<Channel>) -> F,
) -> Result<Runtime> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(async {
        let channel = Arc::new(Channel::from_std(channel)?);
        for _ in 0..tasks {
            tokio::spawn(task(channel.clone()));
            yield_now().await;
        }
        anyhow::Ok(())
    })?;
    Ok(runtime)
}
