//! Which replicas a pool has: those in its config, in its file, behind its DNS names and
//! Services, and added through the admin API. A failed answer keeps the last good one. So does an empty
//! one, except from Kubernetes, which can tell a Service with no pods from a failure.

pub mod dns;
pub mod file;
pub mod kubernetes;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::replica::Member;
use super::{Pool, Role};
use crate::config::{self, ReplicaUrl, Service};

/// Any more in one pool are ignored, with a warning.
const MAX_REPLICAS: usize = 1024;

const FILE_INTERVAL: Duration = Duration::from_millis(400);
const READS_PER_LOOKUP: u32 = 5;

#[derive(Default)]
pub struct Sources {
    /// The file that was last read, well or not.
    file_tried: Option<PathBuf>,
    pub from_file: Vec<ReplicaUrl>,
    pub addresses: BTreeMap<String, BTreeSet<IpAddr>>,
    /// The names whose last look-up failed.
    failing: BTreeSet<String>,
    pub services: BTreeMap<Service, kubernetes::Known>,
    /// The replicas whose pods are terminating, by name.
    terminating: BTreeSet<String>,
    /// The admin API's changes, which last until the process ends. By name.
    added: BTreeMap<String, (ReplicaUrl, Role)>,
    removed: BTreeSet<String>,
}

impl Sources {
    pub fn urls<'a>(&'a self, config: &'a config::Pool) -> impl Iterator<Item = (&'a ReplicaUrl, Role)> {
        let main = config.replicas.iter().chain(&self.from_file).map(|url| (url, Role::Main));
        let prefill = config.prefill.iter().map(|url| (url, Role::Prefill));
        main.chain(prefill).chain(self.added.values().map(|(url, role)| (url, *role)))
    }

    /// The names whose every address is a replica.
    pub fn names(&self, config: &config::Pool) -> BTreeSet<String> {
        self.urls(config).filter(|(url, _)| url.each_address).map(|(url, _)| url.host.clone()).collect()
    }

    /// The Services to follow: those of replicas, and those of exporters.
    pub fn service_names(&self, config: &config::Pool) -> BTreeSet<Service> {
        let exporters = config.dcgm.iter().filter_map(|exporter| exporter.url.as_ref());
        self.urls(config).map(|(url, _)| url).chain(exporters).filter_map(|url| url.service.clone()).collect()
    }

    /// Whether the file, a name or a Service has yet to be tried.
    fn is_searching(&self, config: &config::Pool) -> bool {
        config.replicas_file.is_some() && self.file_tried != config.replicas_file
            || self.urls(config).any(|(url, _)| url.each_address && !self.has_tried(&url.host))
            || self
                .urls(config)
                .filter_map(|(url, _)| url.service.as_ref())
                .any(|service| !self.services.contains_key(service))
    }

    fn has_tried(&self, host: &str) -> bool {
        self.addresses.contains_key(host) || self.failing.contains(host)
    }

    pub fn members(&mut self, config: &config::Pool) -> BTreeMap<String, Member> {
        let (mut members, mut terminating) = (BTreeMap::new(), BTreeSet::new());
        for (url, role) in self.urls(config) {
            if let Some(service) = &url.service {
                for (address, endpoint) in
                    self.services.get(service).into_iter().flat_map(|known| &known.endpoints)
                {
                    let member = Member::of_pod(url, *address, &endpoint.pod, role);
                    if endpoint.is_terminating {
                        terminating.insert(member.name());
                    }
                    members.insert(member.name(), member);
                }
                continue;
            }
            let addresses: Vec<_> = match self.addresses.get(&url.host) {
                _ if !url.each_address => vec![None],
                found => found.into_iter().flatten().copied().map(Some).collect(),
            };
            let found =
                addresses.into_iter().map(|address| Member { url: url.clone(), address, pod: None, role });
            members.extend(found.map(|member| (member.name(), member)));
        }
        self.terminating = terminating;
        // A removal is forgotten once nothing names the replica, so that it can come back.
        self.removed.retain(|name| members.remove(name).is_some());
        if members.len() > MAX_REPLICAS {
            tracing::warn!("a pool has {} replicas; only {MAX_REPLICAS} are used", members.len());
        }
        members.into_iter().take(MAX_REPLICAS).collect()
    }
}

impl Pool {
    /// Returns whether there was room.
    pub fn add(self: &Arc<Self>, url: ReplicaUrl, role: Role) -> bool {
        let has_room = self.replicas().len() < MAX_REPLICAS && self.sources.lock().added.len() < MAX_REPLICAS;
        if has_room {
            self.change(|sources| {
                sources.removed.remove(&url.name());
                sources.added.insert(url.name(), (url, role));
            });
        }
        has_room
    }

    pub fn remove(self: &Arc<Self>, name: &str) {
        self.change(|sources| {
            sources.added.remove(name);
            sources.removed.insert(name.to_owned());
        });
    }

    pub(super) fn reconcile(self: &Arc<Self>) {
        self.change(|_| ());
    }

    fn change(self: &Arc<Self>, edit: impl FnOnce(&mut Sources)) {
        let mut sources = self.sources.lock();
        edit(&mut sources);
        let config = &self.settings().config;
        let was_terminating = std::mem::take(&mut sources.terminating);
        let mut members = sources.members(config);
        let staying: BTreeMap<_, _> = (self.replicas().into_iter())
            .filter(|replica| members.get(&*replica.name) == Some(&replica.member))
            .map(|replica| (replica.name.to_string(), replica))
            .collect();
        // A pod that is on its way out drains if it is a replica, and otherwise never becomes one.
        members.retain(|name, _| !sources.terminating.contains(name) || staying.contains_key(name));
        self.set_members(members, sources.is_searching(config));
        for name in sources.terminating.symmetric_difference(&was_terminating) {
            let is_terminating = sources.terminating.contains(name);
            if let Some(replica) = staying.get(name).filter(|replica| replica.is_draining() != is_terminating)
            {
                self.set_draining(replica, is_terminating, None);
            }
        }
    }

    /// The Services that it follows, each with why its endpoints may be out of date.
    pub fn services(&self) -> Vec<(String, Option<String>)> {
        let sources = self.sources.lock();
        sources.services.iter().map(|(service, known)| (service.to_string(), known.error.clone())).collect()
    }
}

/// Follows a pool's file, DNS names and Services until the pool is dropped.
pub(super) async fn run(pool: Weak<Pool>) {
    let mut file = file::Watcher::default();
    let mut services = kubernetes::Watchers::default();
    for round in (0..READS_PER_LOOKUP).cycle() {
        let Some(pool) = pool.upgrade() else { return };
        file.poll(&pool).await;
        services.poll(&pool);
        dns::poll(&pool, round == 0).await;
        drop(pool);
        tokio::time::sleep(FILE_INTERVAL).await;
    }
}
