//! The `immring` command.

#![forbid(unsafe_code)]

mod connection;
mod doctor;
mod perf;
mod pipe;
mod stats;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

/// Flow-controlled messages over RDMA, TCP or shared memory
#[derive(Parser)]
#[command(name = "immring", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log connection set-up and failures on stderr
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    Pipe(pipe::Args),
    Perf(perf::Args),
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  immring completions bash > ~/.local/share/bash-completion/completions/immring"
    )]
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if cli.verbose {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::DEBUG)
            .with_writer(io::stderr)
            .init();
    }
    let result = match cli.command {
        Command::Pipe(args) => pipe::run(&args),
        Command::Perf(args) => perf::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => completions(shell),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "immring: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "immring", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
