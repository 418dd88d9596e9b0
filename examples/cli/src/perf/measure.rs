//! The two ends of a run.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use immring::Channel;

use super::pages;
use super::plan::{Plan, Test};

pub(super) enum Outcome {
    Elapsed(Duration),
    /// Half round trips, in nanoseconds.
    Latency(Histogram<u64>),
}

pub(super) fn drive(channel: &Channel, plan: &Plan) -> Result<Outcome> {
    if plan.test.moves_pages() {
        return pages::drive(channel, plan);
    }
    // A size that is too large fails here, before the listener starts to count.
    drop(channel.reserve(plan.size)?);
    plan.send(channel)?;
    confirmation(channel, 0)?;
    let mut flow = Flow::new(channel, plan);
    match plan.test {
        Test::Bw | Test::Write | Test::Read => {
            let start = Instant::now();
            while flow.sent < plan.count {
                flow.send_batch(plan.batch.min(plan.count - flow.sent))?;
            }
            confirmation(channel, plan.count)?;
            Ok(Outcome::Elapsed(start.elapsed()))
        }
        Test::Lat => {
            let mut round_trip =
                || flow.send_batch(plan.batch).and_then(|()| flow.receive(plan.batch));
            (0..plan.warm_up()).try_for_each(|_| round_trip())?;
            let mut histogram = Histogram::new(3)?;
            let mut before = Instant::now();
            for _ in 0..plan.count {
                round_trip()?;
                // One reading ends this round and starts the next, so no time goes uncounted.
                let now = Instant::now();
                histogram.record(((now - before).as_nanos() / 2).try_into()?)?;
                before = now;
            }
            Ok(Outcome::Latency(histogram))
        }
    }
}

pub(super) fn serve(channel: &Channel, test: Test) -> Result<()> {
    let plan = Plan::receive(channel, test)?;
    let mut flow = Flow::new(channel, &plan);
    if !test.moves_pages() {
        channel.send(&0u64.to_be_bytes())?;
    }
    match test {
        Test::Write | Test::Read => pages::serve(channel, &plan)?,
        Test::Bw => {
            flow.receive(plan.count)?;
            channel.send(&flow.received.to_be_bytes())?;
        }
        Test::Lat => {
            for _ in 0..plan.count.saturating_add(plan.warm_up()) {
                flow.receive(plan.batch)?;
                flow.send_batch(plan.batch)?;
            }
        }
    }
    ensure!(channel.recv()?.is_none(), "the client sent more than it announced");
    Ok(())
}

/// Waits for the listener to say how many messages it has checked.
pub(super) fn confirmation(channel: &Channel, expected: u64) -> Result<()> {
    let message = channel.recv()?.context("the listener closed in the middle of the run")?;
    ensure!(
        message.to_vec() == expected.to_be_bytes(),
        "the listener did not confirm {expected} messages"
    );
    Ok(())
}

/// Numbered messages. Each starts with as much of its number as fits, low byte first; like
/// perftest's, the rest of the payload is neither written nor read.
struct Flow<'a> {
    channel: &'a Channel,
    size: usize,
    sent: u64,
    received: u64,
}

impl<'a> Flow<'a> {
    fn new(channel: &'a Channel, plan: &Plan) -> Self {
        Self { channel, size: plan.size, sent: 0, received: 0 }
    }

    fn send_batch(&mut self, count: u64) -> Result<()> {
        for _ in 0..count {
            let mut slot = self.channel.reserve(self.size)?;
            match slot.first_chunk_mut() {
                Some(number) => *number = self.sent.to_le_bytes(),
                None => slot.copy_from_slice(&self.sent.to_le_bytes()[..self.size]),
            }
            slot.commit();
            self.sent += 1;
        }
        Ok(self.channel.flush()?)
    }

    fn receive(&mut self, count: u64) -> Result<()> {
        for _ in 0..count {
            let due = self.received;
            let message = self
                .channel
                .recv()?
                .with_context(|| format!("the run ended after {due} messages"))?;
            // Bytes that a short message lacks keep the value that is expected.
            let mut number = due.to_le_bytes();
            message.copy_to(0, &mut number);
            ensure!(
                message.len() == self.size && number == due.to_le_bytes(),
                "message {due} is out of sequence or has the wrong size"
            );
            self.received += 1;
        }
        Ok(())
    }
}
