//! The immring side of `cargo xtask bench`. All but `memory` run on the stepped mlx5 model.

mod channel;
mod hub;
mod memory;
mod meter;
mod provider;

use anyhow::{Context, Result, bail};
use immring_mlx5_model::Model;

const USAGE: &str = "usage: immring-bench provider|channel OPERATIONS
       immring-bench growth RING_FACTOR OPERATIONS
       immring-bench hub IDLE_CHANNELS OPERATIONS
       immring-bench memory IP";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let model = || Model::attach().context("run this under `cargo xtask mlx5-model --stepped`");
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["provider", count] => provider::rows(&model()?, count.parse()?),
        ["channel", count] => channel::rows(&model()?, count.parse()?),
        ["growth", factor, count] => channel::growth(&model()?, factor.parse()?, count.parse()?),
        ["hub", idle, count] => hub::row(&model()?, idle.parse()?, count.parse()?),
        ["memory", address] => memory::report(address.parse()?),
        _ => bail!(USAGE),
    }
}
