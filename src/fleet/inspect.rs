//! A one-off look at every replica of a config: what was found, what is degraded, and what would fix it.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::discovery::{self, Sources};
use super::isolation_proof::{self, Proof};
use super::model_list::ModelLists;
use super::monitor::{self, PATIENCE};
use super::profile::Profile;
use super::ranks::Ranks;
use super::readiness::Readiness;
use super::{Plan, Settings};
use crate::api::Endpoint;
use crate::config::Config;
use crate::engine::{Dialect, Isolation};
use crate::upstream::{ConnectError, ConnectionPool};

#[derive(Debug)]
pub struct Finding {
    pub pool: String,
    pub replica: String,
    /// What it is, or why it cannot serve.
    pub found: Result<String, String>,
    pub degraded: Vec<String>,
    /// What cannot be seen without sending inference.
    pub advice: Vec<String>,
    /// Empty unless they were asked for.
    pub proofs: Vec<(Endpoint, Proof)>,
}

/// A replica that can serve.
struct Seen {
    summary: String,
    profile: Profile,
    first_rank: Option<u32>,
}

/// Sends inference only to `prove_isolation`.
pub async fn inspect(plan: &Plan, prove_isolation: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (pool, settings) in plan.config.pools.keys().zip(&plan.settings) {
        let blank = |replica: &str, found| Finding {
            pool: pool.clone(),
            replica: replica.into(),
            found,
            degraded: Vec::new(),
            advice: Vec::new(),
            proofs: Vec::new(),
        };
        let mut sources = Sources::default();
        if let Some(path) = &settings.config.replicas_file {
            match discovery::file::read(path).await {
                Ok(urls) => sources.from_file = urls,
                Err(error) => findings.push(blank("replicas_file", Err(error))),
            }
        }
        for host in sources.names(&settings.config) {
            match discovery::dns::lookup(&host).await {
                Ok(addresses) => drop(sources.addresses.insert(host, addresses)),
                Err(error) => findings.push(blank(&host, Err(error))),
            }
        }
        let looks = sources.members(&settings.config).into_iter().map(|(name, member)| async move {
            let mut finding = blank(&name, Ok(String::new()));
            let connections = member.connections();
            let seen = timeout(PATIENCE, look(&connections, settings, &mut finding)).await;
            let seen = seen.unwrap_or(Err(ConnectError::TimedOut));
            if let Some(seen) = seen
                .as_ref()
                .ok()
                .filter(|seen| prove_isolation && settings.provider(seen.profile.dialect).is_none())
            {
                finding.proofs =
                    isolation_proof::prove(&connections, settings, &seen.profile, seen.first_rank).await;
            }
            finding.found = seen.map(|seen| seen.summary).map_err(|error| error.to_string());
            finding
        });
        findings.extend(join_all(looks).await);
    }
    findings
}

async fn look(
    connections: &ConnectionPool,
    settings: &Settings,
    finding: &mut Finding,
) -> Result<Seen, ConnectError> {
    let profile = monitor::describe(connections, settings, &ModelLists::default(), None).await?;
    let dialect = profile.dialect;
    if settings.provider(dialect).is_some() {
        connections.connect(&settings.client, || ()).await?;
        finding.advice.push("not checked: only a request shows whether its path and key are right".into());
        return Ok(Seen {
            summary: "a hosted API, which takes connections".into(),
            profile,
            first_rank: None,
        });
    }
    Readiness::default().probe(connections, settings, dialect).await?;
    let scrape = monitor::scrape(connections, settings, dialect).await;
    let mut found = vec![profile.engine()];
    let mut degraded = |text: String| finding.degraded.push(text);
    match &profile.models {
        Some(list) if list.models.is_empty() => degraded("it lists no model, so it gets no requests".into()),
        Some(_) => found.push(format!("serves {}", profile.names().take(8).collect::<Vec<_>>().join(" "))),
        None => degraded(
            "/v1/models gave no list, so it is tried for any model: set the pool's api_key or models".into(),
        ),
    }
    if scrape.asleep == Some(true) {
        degraded("it is asleep, so it gets no requests until it is woken".into());
    }
    found.extend(profile.context_tokens().map(|tokens| format!("context {tokens}")));
    found.extend(profile.slots.map(|slots| format!("{slots} slots")));
    let ranks = Some(scrape.loads.len()).filter(|count| *count > 1);
    found.extend(ranks.map(|count| format!("{count} ranks")));
    let each = if ranks.is_some() { " each" } else { "" };
    found.extend(scrape.cache_tokens.map(|tokens| format!("KV cache {tokens} tokens{each}")));
    match &dialect.gauges {
        Some(_) if scrape.loads.values().any(|load| load.running.is_some()) => {
            found.push("reports load".into())
        }
        Some(gauges) if !gauges.flag.is_empty() => {
            degraded(format!(
                "no load at {}, so others' traffic is unseen: start it with {}",
                gauges.path, gauges.flag
            ));
        }
        _ => degraded("it reports no load, so traffic that bypasses the gateway is unseen".into()),
    }
    if !dialect.streams_usage && settings.config.engine.is_none() {
        degraded(
            "the engine was not recognised: set the pool's engine, if it is one that hopwise knows".into(),
        );
    }
    if settings.has_tenants {
        finding.degraded.extend(profile.sharing());
        finding.advice.extend(profile.routes_with(Isolation::Unknown).map(|routes| {
            format!(
                "it is not known to keep tenants' prefixes apart for {routes}: --prove-isolation finds out"
            )
        }));
    }
    for (flag, what) in [
        (dialect.cached_tokens_flag, "cached tokens"),
        (dialect.times_flag, "its own queue and prefill times"),
    ] {
        finding.advice.extend(flag.map(|flag| match flag {
            "" => format!("it does not report {what}, so they are estimated"),
            _ => format!("not checked: to report {what}, it must be started with {flag}"),
        }));
    }
    let mut ranks = Ranks::default();
    ranks.absorb(&scrape, dialect.addressing.as_ref(), Instant::now());
    Ok(Seen { summary: found.join(", "), profile, first_rank: ranks.address(0) })
}

/// What can be said, without connecting, of pools on which tenants' prefixes cannot be kept apart.
pub fn unsalted(config: &Config) -> Vec<String> {
    let pools = config.pools.iter().filter(|(_, pool)| !config.tenants.is_empty() && pool.provider.is_none());
    let notes = pools.map(|(name, pool)| match pool.engine.map(Dialect::of) {
        Some(dialect) if dialect.salted.is_empty() => format!(
            "warning: pool {name} runs {}, which has no cache salt: tenants share its prefix cache",
            dialect.name
        ),
        _ => format!(
            "note: --connect shows whether pool {name} has the cache salt that keeps tenants' prefixes apart"
        ),
    });
    notes.collect()
}
