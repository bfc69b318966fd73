//! Replicas that are the addresses of a `dns+` name.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::fleet::Pool;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Looks up the pool's new names, or `all` of them.
pub async fn poll(pool: &Arc<Pool>, all: bool) {
    let due: Vec<_> = {
        let mut sources = pool.sources.lock();
        let names = sources.names(&pool.settings().config);
        sources.addresses.retain(|host, _| names.contains(host));
        sources.failing.retain(|host| names.contains(host));
        names.into_iter().filter(|host| all || !sources.has_tried(host)).collect()
    };
    // Together, so that one name that hangs does not keep the others waiting in turn.
    let answers = join_all(due.iter().map(|host| lookup(host))).await;
    for (host, answer) in due.into_iter().zip(answers) {
        let mut sources = pool.sources.lock();
        let has_changed = match answer {
            Ok(found) => {
                sources.failing.remove(&host);
                sources.addresses.insert(host, found.clone()) != Some(found)
            }
            Err(error) => {
                let is_new = sources.failing.insert(host);
                if is_new {
                    tracing::warn!("pool {} keeps its replicas: {error}", pool.name);
                }
                is_new
            }
        };
        drop(sources);
        if has_changed {
            pool.reconcile();
        }
    }
}

pub async fn lookup(host: &str) -> Result<BTreeSet<IpAddr>, String> {
    let found =
        tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)))
            .await;
    let found = found.map_err(std::io::Error::from).flatten().map_err(|error| format!("{host}: {error}"))?;
    let addresses: BTreeSet<_> = found.map(|address| address.ip()).collect();
    if addresses.is_empty() { Err(format!("{host} has no address")) } else { Ok(addresses) }
}
