//! Asks a pool's DCGM exporters about its replicas' GPUs. What they say explains, and never steers.

mod page;

use std::collections::BTreeMap;
use std::sync::Weak;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::discovery::Sources;
use super::replica::Member;
use super::{Pool, Replica, Role, Settings};
use crate::config::{Dcgm, ReplicaUrl};
use crate::observe::GpuTrouble;
pub use page::Gpu;

const INTERVAL: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(3);
/// Exporters that are asked at once, each for a page of at most 8 MiB.
const AT_ONCE: usize = 16;
/// The last reading stands until this many scrapes in a row have failed, so that one does not reset an alert.
const MAX_FAILURES: u32 = 3;

/// A replica's GPUs by index, or why nothing is known of them.
pub type Gpus = Result<BTreeMap<u32, Gpu>, String>;

/// Where one replica's GPUs are reported.
pub(super) struct Link<'a> {
    entry: &'a Dcgm,
    exporter: Result<Member, String>,
}

#[derive(Default)]
struct Exporter {
    gpus: BTreeMap<u32, Gpu>,
    failures: u32,
    error: String,
}

/// Runs until the pool is dropped.
pub(super) async fn run(pool: Weak<Pool>) {
    let mut exporters = BTreeMap::<String, Exporter>::new();
    while let Some(pool) = pool.upgrade() {
        let (settings, replicas) = (pool.settings(), pool.replicas());
        let links: Vec<_> = {
            let sources = pool.sources.lock();
            replicas.iter().map(|replica| Link::of(&replica.member, &settings, &sources)).collect()
        };
        drop(pool);
        let wanted = links.iter().flatten().flat_map(|link| &link.exporter);
        let wanted: BTreeMap<_, _> = wanted.map(|exporter| (exporter.name(), exporter)).collect();
        exporters.retain(|name, _| wanted.contains_key(name));
        for batch in Vec::from_iter(wanted).chunks(AT_ONCE) {
            let pages = join_all(batch.iter().map(|(_, exporter)| fetch(exporter, &settings))).await;
            for ((name, _), page) in batch.iter().zip(pages) {
                exporters.entry(name.clone()).or_default().absorb(page);
            }
        }
        for (replica, link) in replicas.iter().zip(&links) {
            let exporter = |member: &Member| exporters.get(&member.name());
            replica.set_gpus(link.as_ref().map(|link| link.gpus(&replica.member, exporter)));
        }
        sleep(INTERVAL).await;
    }
}

/// The pool's `api_key` is for its replicas, and is not sent.
async fn fetch(exporter: &Member, settings: &Settings) -> Result<String, String> {
    let connections = exporter.connections();
    match timeout(PATIENCE, connections.call("GET", "/metrics", &settings.exporter_client, b"")).await {
        Ok(Ok((head, body))) if head.status == 200 => Ok(String::from_utf8_lossy(&body).into_owned()),
        Ok(Ok((head, _))) => Err(format!("/metrics answered {}", head.status)),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("it did not answer in time".into()),
    }
}

impl Exporter {
    fn absorb(&mut self, page: Result<String, String>) {
        match page.map(|text| page::read(&text, &self.gpus, Instant::now())) {
            Ok(gpus) if !gpus.is_empty() => *self = Self { gpus, ..Self::default() },
            failed => {
                self.failures = self.failures.saturating_add(1);
                self.error = failed.err().unwrap_or_else(|| "its page has no DCGM series".into());
            }
        }
    }
}

impl<'a> Link<'a> {
    /// By the first entry that is for `replica`. `None` if the pool names no exporter.
    pub fn of(replica: &Member, settings: &'a Settings, sources: &Sources) -> Option<Self> {
        let entries = &settings.config.dcgm;
        let name = entries.first().map(|_| replica.name())?;
        let mut own =
            entries.iter().filter(|entry| entry.replicas.is_empty() || entry.replicas.contains(&name));
        let link =
            own.find_map(|entry| Some(Self { entry, exporter: Ok(exporter_for(replica, entry, sources)?) }));
        let missing = "no exporter in `dcgm` is on its host or node, or names it in `replicas`";
        link.or(Some(Self { entry: entries.first()?, exporter: Err(missing.into()) }))
    }

    /// One look, for `hopwise check`.
    pub async fn look(&self, replica: &Member, settings: &Settings) -> Gpus {
        let mut exporter = Exporter::default();
        exporter.absorb(fetch(&self.exporter.clone()?, settings).await);
        self.gpus(replica, |_| Some(&exporter))
    }

    fn gpus<'e>(&self, replica: &Member, find: impl Fn(&Member) -> Option<&'e Exporter>) -> Gpus {
        let member = self.exporter.as_ref().map_err(String::clone)?;
        let exporter = find(member).ok_or("its exporter has not been asked")?;
        if exporter.gpus.is_empty() || exporter.failures >= MAX_FAILURES {
            return Err(format!("the exporter {}: {}", member.name(), exporter.error));
        }
        let knows_pods = exporter.gpus.values().any(|gpu| !gpu.pods.is_empty());
        let pod = replica.pod.as_ref().filter(|pod| knows_pods && !pod.name.is_empty());
        let is_own = |index: &u32, gpu: &Gpu| match pod {
            _ if !self.entry.gpus.is_empty() => self.entry.gpus.contains(index),
            Some(pod) => {
                gpu.pods.iter().any(|(namespace, name)| *namespace == pod.namespace && *name == pod.name)
            }
            None => true,
        };
        let mut own = exporter.gpus.clone();
        own.retain(|index, gpu| is_own(index, gpu));
        if own.is_empty() {
            Err(format!("the exporter {} lists none of its GPUs", member.name()))
        } else {
            Ok(own)
        }
    }
}

fn exporter_for(replica: &Member, entry: &Dcgm, sources: &Sources) -> Option<Member> {
    let Some(url) = &entry.url else {
        let port = entry.port?.get();
        let url = ReplicaUrl {
            tls: false,
            port,
            prefix: String::new(),
            authorization: None,
            ..replica.url.clone()
        };
        return Some(Member { url, ..replica.clone() });
    };
    if let Some(service) = &url.service {
        let node = replica.pod.as_ref().map(|pod| &pod.node).filter(|node| !node.is_empty())?;
        let on_node = sources.services.get(service)?.endpoints.iter().filter(|(_, it)| it.pod.node == *node);
        let (address, endpoint) = on_node.min_by_key(|(_, endpoint)| endpoint.is_terminating)?;
        return Some(Member::of_pod(url, *address, &endpoint.pod, Role::Main));
    }
    let is_beside = match replica.address {
        Some(address) => url.bare_host().parse() == Ok(address),
        None => url.host == replica.url.host,
    };
    let exporter = Member { url: url.clone(), address: None, pod: None, role: Role::Main };
    (is_beside || !entry.replicas.is_empty()).then_some(exporter)
}

impl Replica {
    /// `None` if its pool names no exporter.
    pub fn gpus(&self) -> Option<Gpus> {
        self.gpus.lock().clone()
    }

    fn set_gpus(&self, gpus: Option<Gpus>) {
        let each = gpus.iter().flatten().flat_map(BTreeMap::values);
        let trouble = each.fold(GpuTrouble::default(), |all, gpu| all.union(gpu.trouble));
        let before = std::mem::replace(&mut self.conditions.lock().gpu, trouble);
        if let Some(code) = trouble.xid.filter(|_| trouble.xid != before.xid) {
            tracing::warn!("a GPU of replica {} reports XID error {code}", self.name);
        }
        let mut known = self.gpus.lock();
        if let Some(Err(error)) = &gpus
            && !matches!(&*known, Some(Err(_)))
        {
            tracing::warn!("nothing is known of the GPUs of replica {}: {error}", self.name);
        }
        *known = gpus;
    }
}
