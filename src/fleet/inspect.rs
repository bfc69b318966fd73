//! A one-off look at every replica of a config: what was found, what is degraded, and what would fix it.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::discovery::{self, Sources};
use super::gpus::Link;
use super::isolation_proof::{self, Proof};
use super::model_list::ModelLists;
use super::monitor::{self, PATIENCE};
use super::profile::Profile;
use super::ranks::Ranks;
use super::readiness::Readiness;
use super::{Plan, Settings};
use crate::api::{Endpoint, Report};
use crate::config::{self, Config};
use crate::engine::{Dialect, Isolation};
use crate::upstream::{ConnectError, ConnectionPool};

pub struct Finding {
    pub pool: String,
    pub replica: String,
    /// What it is, or why it cannot serve.
    pub found: Result<String, String>,
    pub degraded: Vec<String>,
    pub advice: Vec<String>,
    /// Empty unless they were asked for.
    pub proofs: Vec<(Endpoint, Proof)>,
    /// `None` if it cannot serve.
    profile: Option<Profile>,
}

/// The inference that may be sent to each replica.
#[derive(Clone, Copy)]
pub struct Experiments {
    pub sample: bool,
    pub prove_isolation: bool,
}

/// A replica that can serve.
struct Seen {
    summary: String,
    profile: Profile,
    first_rank: Option<u32>,
}

/// Sends no inference but that of `experiments`.
pub async fn inspect(plan: &Plan, experiments: Experiments) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (pool, settings) in plan.config.pools.keys().zip(&plan.settings) {
        let blank = |replica: &str, found| Finding {
            pool: pool.clone(),
            replica: replica.into(),
            found,
            degraded: Vec::new(),
            advice: Vec::new(),
            proofs: Vec::new(),
            profile: None,
        };
        let mut sources = Sources::default();
        if let Some(path) = &settings.config.replicas_file {
            match discovery::file::read(path, settings.config.scales_to_zero()).await {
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
        for service in sources.service_names(&settings.config) {
            match discovery::kubernetes::lookup(&settings.kubernetes, &service).await {
                Ok(known) if known.endpoints.is_empty() => {
                    findings.push(blank(&service.to_string(), Err("it has no ready endpoint".into())));
                }
                Ok(known) => drop(sources.services.insert(service, known)),
                Err(error) => findings.push(blank(&service.to_string(), Err(error))),
            }
        }
        let (members, sources) = (sources.members(&settings.config), &sources);
        let looks = members.into_iter().map(|(name, member)| async move {
            let mut finding = blank(&name, Ok(String::new()));
            if let Some(link) = Link::of(&member, settings, sources) {
                match link.look(&member, settings).await {
                    Ok(gpus) => finding.degraded.extend(gpus.iter().filter_map(|(index, gpu)| {
                        Some(format!("its GPU {index} reports {}", gpu.trouble.words()?))
                    })),
                    Err(error) => finding.degraded.push(format!("nothing is known of its GPUs: {error}")),
                }
            }
            let connections = member.connections();
            let seen = timeout(PATIENCE, look(&connections, settings, &mut finding)).await;
            let seen = seen.unwrap_or(Err(ConnectError::TimedOut));
            match seen {
                Ok(Seen { summary, profile, first_rank }) => {
                    // A hosted API has no flags to advise, and charges for every experiment.
                    let is_own = settings.provider(profile.dialect).is_none();
                    if is_own {
                        let asking = isolation_proof::sample(&connections, settings, &profile, first_rank);
                        let sample = if experiments.sample { Some(asking.await) } else { None };
                        finding.advice.extend(reporting(profile.dialect, sample));
                    }
                    if is_own && experiments.prove_isolation {
                        finding.proofs =
                            isolation_proof::prove(&connections, settings, &profile, first_rank).await;
                    }
                    finding.found = Ok(summary);
                    finding.profile = Some(profile);
                }
                Err(error) => finding.found = Err(error.to_string()),
            }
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
    let mut ranks = Ranks::default();
    ranks.absorb(&scrape, dialect.addressing.as_ref(), Instant::now());
    Ok(Seen { summary: found.join(", "), profile, first_rank: ranks.address(0) })
}

/// What an engine's answers leave out. A flag is advised only once a `sample` has shown that it is off.
fn reporting(dialect: &Dialect, sample: Option<Result<Report, String>>) -> Vec<String> {
    let report = sample.as_ref().and_then(|sample| sample.as_ref().ok());
    let cached = report.map(|report| report.usage.cached.is_some());
    let timed = report.map(|report| report.engine.prefill.is_some());
    let (mut notes, mut unknown) = (Vec::new(), Vec::new());
    for (what, flag, is_reported) in [
        ("cached tokens", dialect.cached_tokens_flag, cached),
        ("its own queue and prefill times", dialect.times_flag, timed),
    ] {
        match (flag, is_reported) {
            (_, Some(true)) => notes.push(format!("it reports {what}")),
            (None, None) => (),
            (None | Some(""), _) => notes.push(format!("it does not report {what}, so they are estimated")),
            (Some(flag), Some(false)) => notes.push(format!("it did not report {what}: that needs {flag}")),
            (Some(_), None) => unknown.push(what),
        }
    }
    match sample {
        Some(Err(error)) => notes.push(format!("the sample failed: {error}")),
        _ if unknown.is_empty() => (),
        _ => notes.push(format!(
            "only an answer shows whether it reports {}: --sample finds out",
            unknown.join(", and ")
        )),
    }
    notes
}

/// Names the tables under `[models]` that nothing serves. A replica that did not answer may serve anything.
pub fn unserved(config: &Config, findings: &[Finding]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, model) in &config.models {
        let wanted = model.model.as_deref().unwrap_or(name);
        let in_reach =
            findings.iter().filter(|finding| model.pool.as_ref().is_none_or(|pool| *pool == finding.pool));
        let profiles: Option<Vec<_>> = in_reach.map(|finding| finding.profile.as_ref()).collect();
        let Some(profiles) = profiles else { continue };
        let listed = || profiles.iter().flat_map(|profile| profile.names());
        if profiles.iter().any(|profile| profile.serves(wanted))
            || listed().any(|name| config::matches(wanted, name))
        {
            continue;
        }
        let has = if model.price.is_some() { "has a price" } else { "is configured" };
        let place = model.pool.as_ref().map(|pool| format!(" of pool {pool}")).unwrap_or_default();
        let hint = config::closest(wanted, listed()).map(|meant| format!(": did you mean {meant:?}?"));
        warnings.push(format!(
            "models.{name} {has}, but no replica{place} serves {wanted:?}{}",
            hint.unwrap_or_default()
        ));
    }
    warnings
}

/// What can be said, without connecting, of pools on which tenants' prefixes cannot be kept apart.
pub fn unsalted(config: &Config) -> Vec<String> {
    let pools = config.pools.iter().filter(|(_, pool)| config.has_tenants() && pool.provider.is_none());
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
