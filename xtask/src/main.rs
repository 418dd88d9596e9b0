//! Builds, provisions and tests immring.

mod setup;
mod vm;

use std::process::ExitCode;

use clap::Parser;

/// Builds, provisions and tests immring.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Run a command in a QEMU guest that has the devices rxe0 and siw0
    Vm(vm::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Vm(args) => vm::run(args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
