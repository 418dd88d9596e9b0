//! The client's first message, which tells the listener what the run is.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use immring::Channel;

const MAGIC: u64 = u64::from_be_bytes(*b"immperf1");

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Test {
    /// Half the round trip of a message that is answered at once
    Lat,
    /// Messages and bytes per second, one way, until the receiver has confirmed the last
    Bw,
    /// Bytes per second, in transfers that write scattered pages
    Write,
    /// The same, reading
    Read,
}

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) test: Test,
    pub(super) size: usize,
    pub(super) count: u64,
    /// Messages for each flush, or pages in each transfer.
    pub(super) batch: u64,
}

impl Test {
    pub(super) fn moves_pages(self) -> bool {
        matches!(self, Self::Write | Self::Read)
    }
}

impl Plan {
    pub(super) fn send(&self, channel: &Channel) -> Result<()> {
        let words = [MAGIC, self.test as u64, self.size as u64, self.count, self.batch];
        Ok(channel.send(words.map(u64::to_be_bytes).as_flattened())?)
    }

    pub(super) fn receive(channel: &Channel, test: Test) -> Result<Self> {
        let message = channel.recv()?.context("the peer closed without asking for a run")?;
        let mut words = [[0; 8]; 5];
        let whole = message.copy_to(0, words.as_flattened_mut()) == size_of_val(&words);
        let [magic, asked, size, count, batch] = words.map(u64::from_be_bytes);
        ensure!(
            whole && magic == MAGIC && count > 0 && batch > 0,
            "the peer is not `immring perf`"
        );
        ensure!(
            asked == test as u64,
            "the client asks for the other test: run the same one at both ends"
        );
        Ok(Self { test, size: size.try_into()?, count, batch })
    }

    /// Round trips that are not measured, while caches and the scheduler settle.
    pub(super) fn warm_up(&self) -> u64 {
        (self.count / 10).min(100)
    }
}
