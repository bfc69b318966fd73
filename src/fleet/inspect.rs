//! A one-off look at every replica of a config: what was found, what is degraded, and what would fix it.

use futures_util::future::join_all;
use tokio::time::timeout;

use super::discovery::{self, Sources};
use super::model_list::ModelLists;
use super::monitor::{self, PATIENCE};
use super::{Plan, Settings};
use crate::api::Endpoint;
use crate::config::Config;
use crate::engine::Dialect;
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
}

pub async fn inspect(plan: &Plan) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (pool, settings) in plan.config.pools.keys().zip(&plan.settings) {
        let blank = |replica: &str, found| Finding {
            pool: pool.clone(),
            replica: replica.into(),
            found,
            degraded: Vec::new(),
            advice: Vec::new(),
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
            let found = timeout(PATIENCE, look(&member.connections(), settings, &mut finding)).await;
            finding.found = found.unwrap_or(Err(ConnectError::TimedOut)).map_err(|error| error.to_string());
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
) -> Result<String, ConnectError> {
    let profile = monitor::describe(connections, settings, &ModelLists::default(), None).await?;
    let dialect = profile.dialect;
    monitor::probe(connections, settings, dialect).await?;
    let scrape = monitor::scrape(connections, settings, dialect).await;
    let mut found = vec![dialect.name.to_owned()];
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
    if settings.has_tenants && dialect.salted.is_empty() {
        degraded(
            "it has no cache salt, so tenants share its prefix cache: give those that must not a pool each"
                .into(),
        );
    }
    let unsalted = Endpoint::GENERATING.into_iter().filter(|endpoint| !dialect.salted.contains(endpoint));
    let unsalted: Vec<_> = unsalted.map(Endpoint::name).collect();
    if settings.has_tenants && !dialect.salted.is_empty() && !unsalted.is_empty() {
        degraded(format!(
            "it has no cache salt for {}, so there tenants share its prefix cache",
            unsalted.join(", ")
        ));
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
    Ok(found.join(", "))
}

/// What can be said, without connecting, of pools on which tenants' prefixes cannot be kept apart.
pub fn unsalted(config: &Config) -> Vec<String> {
    let pools = config.pools.iter().filter(|_| !config.tenants.is_empty());
    let notes = pools.filter_map(|(name, pool)| match pool.engine.map(Dialect::of) {
        Some(dialect) => dialect.salted.is_empty().then(|| {
            format!(
                "warning: pool {name} runs {}, which has no cache salt: tenants share its prefix cache",
                dialect.name
            )
        }),
        None => Some(format!(
            "note: --connect shows whether pool {name} has the cache salt that keeps tenants' prefixes apart"
        )),
    });
    notes.collect()
}
