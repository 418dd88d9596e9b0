//! The immring side of `cargo xtask bench`. All but `memory` run on the stepped mlx5 model.

mod connect;
mod fixed;
mod fronts;
mod hub;
mod memory;
mod messages;
mod meter;
mod provider;
mod tasks;
mod transfers;

use anyhow::{Context, Result, bail};
use immring::{Mode, Notify, Provider};
use immring_mlx5_model::Model;

use self::connect::config;
use self::meter::Row;

const USAGE: &str = "usage: immring-bench OPERATIONS SHAPE[:NUMBER]...
       immring-bench memory IP";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [word, address] if word == "memory" => memory::report(address.parse()?),
        [operations, names @ ..] if !names.is_empty() => {
            let model =
                &Model::attach().context("run this under `cargo xtask mlx5-model --stepped`")?;
            let operations = operations.parse()?;
            names.iter().try_for_each(|name| {
                measure(Row { model, name, operations }).with_context(|| format!("in row {name}"))
            })
        }
        _ => bail!(USAGE),
    }
}

fn measure(row: Row<'_>) -> Result<()> {
    let (shape, number) = row.name.split_once(':').unwrap_or((row.name, "0"));
    let number = number.parse()?;
    let polled = || config().notify(Notify::Poll);
    match shape {
        "post" | "poll" => provider::measure(row),
        "fixed-send" => fixed::send(row),
        "fixed-reserve" => fixed::reserve(row),
        "fixed-message" => fixed::message(row, 1),
        "fixed-batch" => fixed::batch(row),
        "ring-times" => fixed::message(row, number),
        "hub-idle" => hub::beside_idle(row, number),
        "hub-busy" => hub::busy(row, number),
        "sending-tasks" => tasks::sending(row, number),
        "receiving-tasks" => tasks::receiving(row, number),
        "idle" => messages::idle(row),
        "pages" => transfers::pages(row, number),
        // From here on, the number is a length.
        "send" => messages::send(row, number),
        "message" => messages::one_way(row, &config(), Mode::Imm, number),
        "marker" => messages::one_way(row, &polled(), Mode::Marker, number),
        "trailer" => messages::one_way(row, &polled(), Mode::Trailer, number),
        "verbs" => messages::one_way(row, &config().provider(Provider::VERBS), Mode::Imm, number),
        "held" => messages::held(row, number),
        "ping-pong" => messages::ping_pong(row, number),
        "event-loop" => fronts::event_loop(row, meter::BURST, number),
        "wake" => fronts::event_loop(row, 1, number),
        "stream" => fronts::stream(row, number),
        "split" => fronts::split(row, number),
        "tokio" => tasks::alone(row, number),
        "latest" => fronts::latest(row, number),
        "transfer" => transfers::whole(row, number),
        _ => bail!("there is no such shape"),
    }
}
