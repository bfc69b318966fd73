//! The commands, and the wiring between the layers.

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::lab;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Load-test any OpenAI-style endpoint with open-loop arrivals
    Bench(Box<lab::bench::Args>),
    /// Run a workload against the scheduler and simulated replicas, on a virtual clock
    Replay(Box<lab::replay::Args>),
    /// Run simulated replicas, to try a config or a load test with no GPU
    Sim(Box<lab::sim::Args>),
}

/// Runs the command named on the command line.
pub fn main() -> ExitCode {
    pingora_core::tls::install_default_crypto_provider();
    let result = match Cli::parse().command {
        Command::Bench(args) => lab::bench::run(*args),
        Command::Replay(args) => lab::replay::run(*args),
        Command::Sim(args) => lab::sim::run(*args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
