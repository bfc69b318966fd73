//! `hopwise keygen`.

use std::process::ExitCode;

use anstream::{print, println};
use anyhow::{anyhow, ensure};
use jiff::Timestamp;
use serde_json::json;

use crate::config::{self, Key, Secret};

#[derive(clap::Args)]
pub struct Args {
    /// The tenant that the key is for
    #[arg(default_value = "NAME")]
    tenant: String,
    /// What the key is called in logs and usage [default: the start of its hash]
    #[arg(long)]
    label: Option<String>,
    /// When the key stops working, such as 2027-01-01 or 2027-01-01T12:00:00Z
    #[arg(long, value_name = "DATE", value_parser = Key::parse_expiry)]
    expires: Option<Timestamp>,
    /// Print one JSON object, with the key, its hash and the config that accepts it
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(config::is_name(&args.tenant), "a tenant's name has 1 to 64 letters, digits, '-', '_' and '.'");
    ensure!(args.label.as_deref().is_none_or(Key::is_label), "a label is one line of 1 to 64 characters");
    ensure!(args.expires.is_none_or(|at| at > Timestamp::now()), "--expires is in the past");
    let random = ring::rand::generate(&ring::rand::SystemRandom::new())
        .map_err(|_| anyhow!("the system has no random numbers"))?;
    let key = format!("sk-hw-{}", hex::encode::<[u8; 24]>(random.expose()));
    let digest = Secret::digest(key.as_bytes());
    let hash = format!("sha256:{}", hex::encode(digest));
    let config = table(args, &hash);
    if args.json {
        let label = args.label.clone().unwrap_or_else(|| Key::default_label(&digest));
        let (tenant, expires) = (&args.tenant, args.expires);
        println!(
            "{}",
            json!({"tenant": tenant, "key": key, "hash": hash, "label": label, "expires": expires, "config": config})
        );
    } else {
        print!(
            "{key}\n\nThat is the key, and it is not kept anywhere. The config needs only its hash:\n\n{config}"
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// The tenant's table. A string in JSON with no control character is also one in TOML.
fn table(args: &Args, hash: &str) -> String {
    let label = args.label.as_ref().map(|label| format!(", label = {}", json!(label))).unwrap_or_default();
    let expires = args.expires.map(|at| format!(", expires = \"{at}\"")).unwrap_or_default();
    let entry = match label + &expires {
        more if more.is_empty() => format!("\"{hash}\""),
        more => format!("{{ key = \"{hash}\"{more} }}"),
    };
    let name = if args.tenant.contains('.') { json!(args.tenant).to_string() } else { args.tenant.clone() };
    format!("[tenants.{name}]\nkeys = [{entry}]\n")
}
