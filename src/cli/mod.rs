//! The commands, and the wiring between the layers.

mod certs;
mod check;
mod demo;
mod instance;
mod keygen;
mod logging;
mod plan;
mod record;
mod resources;
mod serve;
mod state;
mod supervisor;
mod upgrade;
mod usage;

use std::process::ExitCode;

use anstream::eprintln;
use clap::{Parser, Subcommand};

use crate::lab;
pub use instance::Instance;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway, simulated replicas and some traffic, all in one process
    Demo(demo::Args),
    /// Run the gateway
    Serve(serve::Args),
    /// Validate a config, and with --connect look at its replicas
    Check(check::Args),
    /// Make an API key, and the hash of it that goes in the config
    Keygen(keygen::Args),
    /// Report what tenants have used and spent, from one or several gateways
    Usage(usage::Args),
    /// Save a gateway's traffic as a trace, and what it has learned of its replicas as a profile
    Record(record::Args),
    /// Make certificates for development
    Certs(certs::Args),
    /// Send a few requests, and draw where their time went
    Probe(Box<lab::probe::Args>),
    /// Load-test any OpenAI-style endpoint with open-loop arrivals
    Bench(Box<lab::bench::Args>),
    /// Run a workload against the scheduler and simulated replicas, on a virtual clock
    Replay(Box<lab::replay::Args>),
    /// Say how many replicas a traffic needs, what limits them, and what a request costs
    Plan(Box<plan::Args>),
    /// Run simulated replicas, to try a config or a load test with no GPU
    Sim(Box<lab::sim::Args>),
}

/// Runs the command named on the command line.
pub fn main() -> ExitCode {
    pingora_core::tls::install_default_crypto_provider();
    let result = match Cli::parse().command {
        Command::Demo(args) => demo::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Keygen(args) => keygen::run(&args),
        Command::Usage(args) => usage::run(&args),
        Command::Record(args) => record::run(&args),
        Command::Certs(args) => certs::run(&args),
        Command::Probe(args) => lab::probe::run(&args),
        Command::Bench(args) => lab::bench::run(*args),
        Command::Replay(args) => lab::replay::run(*args).or_else(unless_reader_left),
        Command::Plan(args) => plan::run(*args),
        Command::Sim(args) => lab::sim::run(*args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// For a command that writes only to stdout, and has no more to do once a reader such as `head` has seen enough.
fn unless_reader_left(error: anyhow::Error) -> anyhow::Result<ExitCode> {
    match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
        Some(std::io::ErrorKind::BrokenPipe) => Ok(ExitCode::SUCCESS),
        _ => Err(error),
    }
}
