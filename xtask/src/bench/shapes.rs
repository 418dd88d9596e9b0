//! The rows on the mlx5 model, and their targets. `tests/bench` has the work behind each name.

use self::Peer::{Libmlx5, Ours, Ucx};
use super::report::Target::{self, AtMost, Below};

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) name: &'static str,
    pub(super) work: &'static str,
    pub(super) peer: Peer,
    pub(super) instructions: Target,
    /// Without one, the row is not timed.
    pub(super) nanoseconds: Option<Target>,
}

#[derive(Clone, Copy)]
pub(super) enum Peer {
    Ucx(&'static str),
    /// The sum of these rows.
    Libmlx5(&'static [&'static str]),
    Ours(&'static str),
}

const fn shape(name: &'static str, work: &'static str, peer: Peer, instructions: Target) -> Shape {
    Shape { name, work, peer, instructions, nanoseconds: None }
}

/// Beside UCX's row of the same name.
const fn alike(name: &'static str, work: &'static str, instructions: Target) -> Shape {
    shape(name, work, Ucx(name), instructions)
}

/// Beside UCX's plain message of 64 bytes, since it has no such row.
const fn other(name: &'static str, work: &'static str, at_most: f64) -> Shape {
    shape(name, work, Ucx("message:64"), AtMost(at_most))
}

impl Shape {
    const fn timed(self, target: Target) -> Self {
        Self { nanoseconds: Some(target), ..self }
    }
}

const FASTER: Target = Below(1.0);
const NONE: Target = Target::None;

#[rustfmt::skip]
pub(super) const SHAPES: &[Shape] = &[
    alike("message:16", "16 B", AtMost(0.90)).timed(AtMost(1.0)),
    alike("message:64", "64 B", AtMost(0.958)).timed(AtMost(1.0)),
    alike("message:200", "200 B", AtMost(0.915)),
    alike("message:1024", "1 KiB", AtMost(0.875)),
    alike("message:4096", "4 KiB", AtMost(1.0)),
    alike("send:16", "16 B, the sender alone", NONE).timed(NONE),
    alike("send:64", "64 B, the sender alone", NONE).timed(NONE),
    alike("ping-pong:64", "Ping-pong, 64 B, one way", AtMost(0.959)),
    alike("idle", "try_recv with nothing there", AtMost(1.22)),
    other("event-loop:64", "The guide's event loop, 64 B", 1.37),
    alike("wake:64", "The same, woken for each message", NONE),
    other("stream:64", "Stream, 64 B", 1.25),
    other("split:64", "Split halves, 64 B", 1.29),
    other("tokio:64", "tokio, 64 B", 1.65),
    other("hub-busy:1", "Hub, 1 busy channel, 64 B", 1.79),
    other("hub-busy:64", "Hub, 64 busy channels, 64 B", 1.79),
    other("marker:64", "Polled by marker, 64 B", 1.25),
    other("trailer:64", "Polled by trailer, 64 B", 1.01),
    other("latest:64", "Latest value, 64 B", 1.32),
    other("verbs:64", "The verbs provider, 64 B", 2.75),
    other("held:4096", "4 KiB, each held until the next is taken", 3.5),
    other("transfer:4096", "A 4 KiB transfer with its message", 2.06),
    shape("pages:256", "A page in a list of 256, the sender", Libmlx5(&["page"]), AtMost(0.35)),
    shape("sending-tasks:4096", "4,096 tasks send on one channel", Ours("sending-tasks:4"), AtMost(2.0)),
    shape("receiving-tasks:4096", "4,096 tasks receive on one channel", Ours("receiving-tasks:4"), AtMost(2.0)),
    shape("post", "Provider: post 8 B inline, with doorbell", Libmlx5(&["post"]), AtMost(0.33)).timed(FASTER),
    shape("poll", "Provider: poll one completion", Libmlx5(&["poll"]), AtMost(0.30)).timed(FASTER),
    shape("fixed-send", "Constant 16 B: send", Libmlx5(&["post"]), AtMost(0.55)).timed(FASTER),
    shape("fixed-message", "Constant 16 B: both ends", Libmlx5(&["post", "receive", "poll"]), AtMost(0.55)).timed(FASTER),
    shape("fixed-batch", "Constant 16 B: both ends, 16 per flush", Libmlx5(&["post-16", "receive-16", "poll-16"]), AtMost(0.22)).timed(FASTER),
    shape("fixed-reserve", "Constant 16 B: reserve, commit and flush", Libmlx5(&["post"]), NONE).timed(NONE),
    alike("fixed-send", "Constant 16 B: send", NONE).timed(NONE),
    alike("fixed-message", "Constant 16 B: both ends", NONE).timed(NONE),
];
