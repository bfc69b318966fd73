//! `hopwise check`: everything that `serve` would refuse, and what it would find.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;

use super::serve::{Source, runtime};
use crate::config::Config;
use crate::fleet::{self, Finding, Plan};
use crate::lab::client::printable;
use crate::proxy::TlsConfig;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Also ask each replica what it is, and say what is degraded. Sends no inference
    #[arg(long)]
    connect: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = Arc::new(args.source.load()?);
    config.check_admin().map_err(anyhow::Error::msg)?;
    config.tls.as_ref().map(TlsConfig::load).transpose()?;
    let plan = Plan::new(config.clone())?;
    println!("The config is valid: {}.", summary(&config));
    for warning in config.warnings() {
        println!("warning: {warning}");
    }
    if !args.connect {
        for note in fleet::unsalted(&config) {
            println!("{note}");
        }
        return Ok(ExitCode::SUCCESS);
    }
    let findings = runtime(Some(NonZeroUsize::MIN))?.block_on(fleet::inspect(&plan));
    for Finding { pool, replica, found, degraded, advice } in &findings {
        match found {
            Ok(found) => println!("\n{pool} {replica}: {}", printable(found)),
            Err(error) => println!("\n{pool} {replica}: cannot serve: {}", printable(error)),
        }
        for text in degraded {
            println!("  degraded: {text}");
        }
        for text in advice {
            println!("  note: {text}");
        }
    }
    Ok(if findings.iter().all(|finding| finding.found.is_ok()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn summary(config: &Config) -> String {
    let counts = [
        ("pool", "pools", config.pools.len()),
        ("class", "classes", config.classes.len()),
        ("tenant", "tenants", config.tenants.len()),
    ];
    let [pools, classes, tenants] =
        counts.map(|(one, many, count)| format!("{count} {}", if count == 1 { one } else { many }));
    format!(
        "{pools}, {classes}, {tenants}, response cache {}",
        if config.cache.is_some() { "on" } else { "off" }
    )
}
