//! `hopwise keygen`.

use std::process::ExitCode;

use anyhow::anyhow;

use crate::config::Secret;

#[derive(clap::Args)]
pub struct Args {
    /// The tenant that the key is for
    #[arg(default_value = "NAME")]
    tenant: String,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new())
        .map_err(|_| anyhow!("the system has no random numbers"))?;
    let key = format!("sk-hw-{}", hex::encode::<[u8; 24]>(random.expose()));
    println!("{key}\n\nThat is the key, and it is not kept anywhere. The config needs only its hash:\n");
    println!(
        "[tenants.{}]\nkeys = [\"sha256:{}\"]",
        args.tenant,
        hex::encode(Secret::digest(key.as_bytes()))
    );
    Ok(ExitCode::SUCCESS)
}
