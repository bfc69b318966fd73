//! `hopwise check`: everything that `serve` would refuse, and what it would find.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::Arc;

use anstream::println;

use super::serve::{Source, runtime};
use crate::config::Config;
use crate::fleet::{self, Experiments, Finding, Plan, Proof};
use crate::lab::client::printable;
use crate::proxy::TlsConfig;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Also ask each replica what it is, and say what is degraded. Sends no inference
    #[arg(long)]
    connect: bool,
    /// With --connect: send each replica one short chat twice, to see which reporting flags it lacks
    #[arg(long, requires = "connect")]
    sample: bool,
    /// With --connect: send a few short requests on each route, to prove that a cache salt keeps tenants' prefixes apart
    #[arg(long, requires = "connect")]
    prove_isolation: bool,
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
    let experiments = Experiments { sample: args.sample, prove_isolation: args.prove_isolation };
    let findings = runtime(Some(NonZeroUsize::MIN))?.block_on(fleet::inspect(&plan, experiments));
    for Finding { pool, replica, found, degraded, advice, proofs, .. } in &findings {
        match found {
            Ok(found) => println!("\n{pool} {replica}: {}", printable(found)),
            Err(error) => println!("\n{pool} {replica}: cannot serve: {}", printable(error)),
        }
        for text in degraded {
            println!("  degraded: {text}");
        }
        for text in advice {
            println!("  note: {}", printable(text));
        }
        for (endpoint, proof) in proofs {
            println!("  {}: {}", endpoint.name(), printable(&proof.to_string()));
        }
    }
    for warning in fleet::unserved(&config, &findings) {
        println!("\nwarning: {}", printable(&warning));
    }
    let mut proofs = findings.iter().flat_map(|finding| &finding.proofs);
    let is_shared = proofs.any(|(_, proof)| matches!(proof, Proof::NotIsolated(_)));
    Ok(if !is_shared && findings.iter().all(|finding| finding.found.is_ok()) {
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
