//! A run's result, for people and for scripts.

use std::time::Duration;

use hdrhistogram::Histogram;
use immring::Channel;
use indicatif::{DecimalBytes, HumanCount};
use serde_json::json;

use super::measure::Outcome;
use super::plan::Plan;

const BAR_WIDTH: u64 = 40;

pub(super) fn json(channel: &Channel, plan: &Plan, outcome: &Outcome) -> String {
    let mut object = match outcome {
        Outcome::Elapsed(elapsed) => {
            let (messages, bytes) = rates(plan, *elapsed);
            let unit = if plan.test.moves_pages() { "transfers_per_sec" } else { "msgs_per_sec" };
            json!({ unit: messages, "bytes_per_sec": bytes })
        }
        Outcome::Latency(histogram) => json!({ "latency_ns": {
            "p50": histogram.value_at_quantile(0.5),
            "p99": histogram.value_at_quantile(0.99),
            "mean": histogram.mean(),
        }}),
    };
    object["provider"] = channel.provider().into();
    object["mode"] = channel.send_mode().to_string().into();
    object["size"] = plan.size.into();
    object["count"] = plan.count.into();
    object[if plan.test.moves_pages() { "pages" } else { "batch" }] = plan.batch.into();
    format!("{object}\n")
}

pub(super) fn table(channel: &Channel, plan: &Plan, outcome: &Outcome) -> String {
    let (unit, each) = if plan.test.moves_pages() {
        ("transfers", "pages in each")
    } else {
        ("messages", "for each flush")
    };
    let mut rows = vec![
        (
            "device",
            format!(
                "{} ({} provider, {} mode)",
                channel.device(),
                channel.provider(),
                channel.send_mode()
            ),
        ),
        ("size", format!("{} bytes", HumanCount(plan.size as u64))),
        ("count", format!("{}, with {} {each}", HumanCount(plan.count), plan.batch)),
    ];
    let chart = match outcome {
        Outcome::Elapsed(elapsed) => {
            let (messages, bytes) = rates(plan, *elapsed);
            rows.push(("time", format!("{elapsed:.3?}")));
            rows.push((unit, format!("{}/s", HumanCount(messages as u64))));
            rows.push(("payload", format!("{}/s", DecimalBytes(bytes as u64))));
            String::new()
        }
        Outcome::Latency(histogram) => {
            let quantiles =
                [("min", 0.0), ("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
            rows.extend(
                quantiles
                    .map(|(name, quantile)| (name, time(histogram.value_at_quantile(quantile)))),
            );
            rows.push(("mean", time(histogram.mean() as u64)));
            chart(histogram)
        }
    };
    rows.iter().map(|(name, value)| format!("{name:<10}{value}\n")).chain([chart]).collect()
}

/// Messages or transfers, and bytes, per second.
fn rates(plan: &Plan, elapsed: Duration) -> (f64, f64) {
    let messages = plan.count as f64 / elapsed.as_secs_f64();
    let pages = if plan.test.moves_pages() { plan.batch } else { 1 };
    (messages, messages * plan.size as f64 * pages as f64)
}

/// Each bucket ends at twice the one before.
fn chart(histogram: &Histogram<u64>) -> String {
    let buckets: Vec<_> = histogram
        .iter_log(histogram.min().max(1).next_power_of_two(), 2.0)
        .map(|bucket| (bucket.value_iterated_to(), bucket.count_since_last_iteration()))
        .collect();
    let fullest = buckets.iter().map(|&(_, count)| count).max().unwrap_or(1);
    let bars = buckets.iter().map(|&(limit, count)| {
        let bar = "#".repeat((count * BAR_WIDTH).div_ceil(fullest) as usize);
        format!("up to {:>9} {count:>10} {bar}\n", time(limit))
    });
    ["\nhalf round trips\n".to_owned()].into_iter().chain(bars).collect()
}

fn time(nanoseconds: u64) -> String {
    format!("{:.2?}", Duration::from_nanos(nanoseconds))
}
