//! Which replicas a pool has: those in its config, in its file, behind its DNS names, and added
//! through the admin API. An empty or failed answer keeps the last good one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::AsyncReadExt;

use super::replica::Member;
use super::{Pool, Role};
use crate::config::{self, ReplicaUrl};

/// Any more in one pool are ignored, with a warning.
const MAX_REPLICAS: usize = 1024;

/// A longer file is refused.
const MAX_FILE: u64 = 1 << 20;

const FILE_INTERVAL: Duration = Duration::from_millis(400);
const READS_PER_LOOKUP: u32 = 5;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Sources {
    /// The file and DNS have been tried once.
    pub searched: bool,
    pub from_file: Vec<ReplicaUrl>,
    pub addresses: BTreeMap<String, BTreeSet<IpAddr>>,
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

    pub fn members(&mut self, config: &config::Pool) -> BTreeMap<String, Member> {
        let mut members = BTreeMap::new();
        for (url, role) in self.urls(config) {
            let addresses: Vec<_> = match self.addresses.get(&url.host) {
                _ if !url.each_address => vec![None],
                found => found.into_iter().flatten().copied().map(Some).collect(),
            };
            let found = addresses.into_iter().map(|address| Member { url: url.clone(), address, role });
            members.extend(found.map(|member| (member.name(), member)));
        }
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
        self.set_members(sources.members(&self.settings().config));
    }
}

/// Follows a pool's file and DNS names until the pool is dropped.
pub(super) async fn run(pool: Weak<Pool>) {
    let (mut last_read, mut acted_on) = (None, None);
    let mut failing = BTreeSet::new();
    for round in (0..READS_PER_LOOKUP).cycle() {
        let Some(pool) = pool.upgrade() else { return };
        let settings = pool.settings();
        let read = match &settings.config.replicas_file {
            Some(path) => read_file(path).await,
            None => Ok(Vec::new()),
        };
        // Only what reads the same twice is acted on, so that a half-written file is not.
        let steady = last_read.replace(read.clone()).is_none_or(|last| last == read);
        if steady && acted_on.replace(read.clone()).is_none_or(|last| last != read) {
            match read {
                Ok(urls) => pool.change(|sources| sources.from_file = urls),
                Err(error) => tracing::warn!("pool {} keeps its replicas: {error}", pool.name),
            }
        }
        let names = names(&pool.sources.lock(), &settings.config);
        pool.sources.lock().addresses.retain(|host, _| names.contains(host));
        failing.retain(|host| names.contains(host));
        let is_new =
            |host: &String| !failing.contains(host) && !pool.sources.lock().addresses.contains_key(host);
        let due: Vec<_> = names.into_iter().filter(|host| round == 0 || is_new(host)).collect();
        // Together, so that one name that hangs does not keep the others waiting in turn.
        let answers = join_all(due.iter().map(|host| lookup(host))).await;
        for (host, answer) in due.into_iter().zip(answers) {
            let known = pool.sources.lock().addresses.get(&host).cloned();
            match answer {
                Ok(found) if failing.remove(&host) || known.as_ref() != Some(&found) => {
                    pool.change(|sources| drop(sources.addresses.insert(host, found)));
                }
                Err(error) if failing.insert(host) => {
                    tracing::warn!("pool {} keeps its replicas: {error}", pool.name)
                }
                _ => (),
            }
        }
        pool.sources.lock().searched = true;
        drop(pool);
        tokio::time::sleep(FILE_INTERVAL).await;
    }
}

/// The names whose every address is a replica.
pub(super) fn names(sources: &Sources, config: &config::Pool) -> BTreeSet<String> {
    sources.urls(config).filter(|(url, _)| url.each_address).map(|(url, _)| url.host.clone()).collect()
}

pub(super) async fn read_file(path: &Path) -> Result<Vec<ReplicaUrl>, String> {
    let read = async {
        let mut text = String::new();
        let length = tokio::fs::File::open(path).await?.take(MAX_FILE + 1).read_to_string(&mut text).await?;
        if length as u64 > MAX_FILE {
            Err(std::io::Error::other("it is longer than 1 MiB"))
        } else {
            Ok(text)
        }
    };
    let text = read.await.map_err(|error| error.to_string());
    let urls = text.and_then(|text| ReplicaUrl::parse_list(&text));
    let urls =
        urls.and_then(|urls| if urls.is_empty() { Err("it lists no replica".into()) } else { Ok(urls) });
    urls.map_err(|error| format!("{}: {error}", path.display()))
}

pub(super) async fn lookup(host: &str) -> Result<BTreeSet<IpAddr>, String> {
    let found =
        tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.trim_matches(['[', ']']), 0)))
            .await;
    let found = found.map_err(std::io::Error::from).flatten().map_err(|error| format!("{host}: {error}"))?;
    let addresses: BTreeSet<_> = found.map(|address| address.ip()).collect();
    if addresses.is_empty() { Err(format!("{host} has no address")) } else { Ok(addresses) }
}
