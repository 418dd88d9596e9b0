//! Builds, provisions and tests immring.

mod bench;
mod bindings;
mod cargo;
mod compat;
mod cross;
mod demo;
mod devices;
mod fuzz;
mod install;
mod model;
mod package;
mod pipe;
mod process;
mod provision;
mod sanitize;
mod setup;
mod test;
mod vm;

use std::process::ExitCode;

use clap::Parser;

/// The variable that changes the library's default transport.
const TRANSPORT: &str = "IMMRING_TRANSPORT";

/// Builds, provisions and tests immring.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Stream a file between two processes, check it and print their speed
    Demo(demo::Args),
    /// Set up and run every check and test
    Test(test::Args),
    /// Measure immring beside its peers, and compare the ratios with the targets
    Bench(bench::Args),
    /// Build, measure and run on bare-metal and foreign CPUs
    Cross(cross::Args),
    /// Run a command in a QEMU guest that has the devices rxe0 and siw0
    Vm(vm::Args),
    /// Run a command on a software model of an mlx5 NIC, as device mlx5_0
    Mlx5Model(model::Args),
    /// Make rxe and siw devices on this machine's own kernel
    Up(provision::Args),
    /// Remove what `up` made
    Down,
    /// Build the C libraries, and install them with their headers and pkg-config files
    InstallC(install::Args),
    /// Check the crates, the C header and the wire format against the release
    Compat(compat::Args),
    /// Install, depend on and package the last commit as a user would, with no C tools
    Package,
    /// Fuzz the parsers under AddressSanitizer
    Fuzz(fuzz::Args),
    /// Run the suites that need no device under AddressSanitizer and ThreadSanitizer
    Sanitize(sanitize::Args),
    /// Regenerate the rdma-core bindings
    Bindings,
}

fn main() -> ExitCode {
    process::remember_xtask();
    let done = |()| ExitCode::SUCCESS;
    let task = Task::parse();
    // These run the user's own command. For the rest, it would change what is tested or measured.
    if !matches!(task, Task::Vm(_) | Task::Mlx5Model(_)) {
        // SAFETY: no other thread has started.
        unsafe { std::env::remove_var(TRANSPORT) };
    }
    let result = match task {
        Task::Demo(args) => demo::run(args).map(done),
        Task::Test(args) => test::run(args),
        Task::Bench(args) => bench::run(args),
        Task::Cross(args) => cross::run(args).map(done),
        Task::Vm(args) => vm::run(args),
        Task::Mlx5Model(args) => model::run(args),
        Task::Up(args) => provision::up(args).map(done),
        Task::Down => provision::down().map(done),
        Task::InstallC(args) => install::run(args).map(done),
        Task::Compat(args) => compat::run(args).map(done),
        Task::Package => package::run().map(done),
        Task::Fuzz(args) => fuzz::run(args).map(done),
        Task::Sanitize(args) => sanitize::run(args).map(done),
        Task::Bindings => bindings::run(cargo::root()).map(done),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
