//! The stored answers. Each tenant has its own, in order of use, and the tenant that has the most for its weight is
//! the one that loses an answer when the cache is too large.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dashmap::DashMap;
use lru::LruCache;
use parking_lot::Mutex;

use super::rules::Variant;
use super::{Key, Label};
use crate::api::{ApiError, ReplyEnd, ReplyHead};
use crate::process::{self, Budget, Held, Resource};

pub struct Entry {
    pub head: ReplyHead,
    pub end: ReplyEnd,
    pub stored: Instant,
    pub(super) body: Bytes,
    pub(super) label: Label,
    pub(super) variant: Variant,
    /// Counts the body once for all who are reading it, since they keep it alive if it is evicted.
    pub(super) readers: Mutex<Weak<Held>>,
}

#[derive(Default)]
pub(super) struct Entries {
    /// By tenant. None is empty.
    partitions: DashMap<Arc<str>, Partition>,
    /// By [`Cause`].
    evictions: [AtomicU64; 3],
}

struct Partition {
    /// The variants of each answer, oldest first.
    answers: LruCache<Key, Vec<Arc<Entry>>>,
    count: usize,
    memory: Held,
}

#[derive(Clone, Copy)]
pub(super) enum Cause {
    Size,
    Expired,
    Purged,
}

/// What an entry costs beside its text.
const ENTRY_OVERHEAD: usize = 768;

/// How many answers are kept for one key, if they vary with a request's headers.
const MAX_VARIANTS: usize = 8;

/// A body no longer than this is covered by what any request is charged.
const SHORT_BODY: usize = 16 << 10;

impl Entry {
    /// The body, for the request that holds `memory`.
    pub async fn read(&self, memory: &Held) -> Result<Bytes, ApiError> {
        if self.body.len() <= SHORT_BODY {
            return Ok(self.body.clone());
        }
        let mut shared = self.readers.lock().upgrade();
        if shared.is_none() {
            let mut held = memory.detached(Resource::Memory);
            held.claim(self.body.len()).await?;
            *self.readers.lock() = Arc::downgrade(shared.insert(Arc::new(held)));
        }
        Ok(process::attach(
            self.body.clone(),
            (shared, memory.sibling(Resource::Shared).with(self.body.len())),
        ))
    }

    fn size(&self) -> usize {
        self.body.len() + self.head.headers.len() + self.end.terminator.len() + ENTRY_OVERHEAD
    }
}

impl Entries {
    /// The newest variant that `fits`.
    pub fn get(&self, tenant: &str, key: &Key, fits: impl Fn(&Entry) -> bool) -> Option<Arc<Entry>> {
        let mut partition = self.partitions.get_mut(tenant)?;
        partition.answers.get(key)?.iter().rev().find(|entry| fits(entry)).cloned()
    }

    /// `memory` is any of the tenant's.
    pub fn insert(&self, key: Key, entry: Entry, memory: &Held) {
        let mut partition = self.partitions.entry(entry.label.tenant.clone()).or_insert_with(|| Partition {
            answers: LruCache::unbounded(),
            count: 0,
            memory: memory.detached(Resource::Cache),
        });
        let mut variants = partition.take(&key);
        variants.retain(|other| other.variant != entry.variant);
        if variants.len() == MAX_VARIANTS {
            variants.remove(0);
            self.note(Cause::Size, 1);
        }
        variants.push(Arc::new(entry));
        let bytes = partition.memory.amount() + size(&variants);
        partition.memory.set(bytes);
        partition.count += variants.len();
        partition.answers.put(key, variants);
    }

    /// Evicts until the cache is within `max_size`, and within what the budget can spare.
    pub fn shrink(&self, max_size: usize, budget: &Budget) {
        while budget.total(Resource::Cache) > max_size || budget.is_cache_too_large() {
            let loads =
                self.partitions.iter().map(|partition| (partition.memory.load(), partition.key().clone()));
            let Some((_, tenant)) = loads.max_by(|a, b| a.0.total_cmp(&b.0)) else { return };
            self.partitions.remove_if_mut(&tenant, |_, partition| {
                if let Some((&key, _)) = partition.answers.peek_lru() {
                    self.note(Cause::Size, partition.take(&key).len());
                }
                partition.answers.is_empty()
            });
        }
    }

    /// Frees the answers that nobody has asked for since they expired. The rest follow within another `ttl`.
    pub fn expire(&self, ttl: Duration) {
        self.partitions.retain(|_, partition| {
            while let Some((&key, variants)) = partition.answers.peek_lru()
                && variants.iter().all(|entry| entry.stored.elapsed() >= ttl)
            {
                self.note(Cause::Expired, partition.take(&key).len());
            }
            !partition.answers.is_empty()
        });
    }

    /// Returns how many there were.
    pub fn purge(&self, matches: impl Fn(&Label) -> bool) -> usize {
        let mut count = 0;
        self.partitions.retain(|_, partition| {
            let doomed = partition
                .answers
                .iter()
                .filter(|(_, variants)| variants.iter().any(|entry| matches(&entry.label)));
            for key in doomed.map(|(key, _)| *key).collect::<Vec<_>>() {
                count += partition.take(&key).len();
            }
            !partition.answers.is_empty()
        });
        self.note(Cause::Purged, count);
        count
    }

    pub fn clear(&self) {
        self.partitions.clear();
    }

    pub fn has_any(&self, tenant: &str) -> bool {
        self.partitions.contains_key(tenant)
    }

    pub fn count(&self) -> usize {
        self.partitions.iter().map(|partition| partition.count).sum()
    }

    pub fn evictions(&self, cause: Cause) -> u64 {
        self.evictions[cause as usize].load(Relaxed)
    }

    fn note(&self, cause: Cause, count: usize) {
        self.evictions[cause as usize].fetch_add(count as u64, Relaxed);
    }
}

impl Partition {
    fn take(&mut self, key: &Key) -> Vec<Arc<Entry>> {
        let variants = self.answers.pop(key).unwrap_or_default();
        self.memory.set(self.memory.amount() - size(&variants));
        self.count -= variants.len();
        variants
    }
}

fn size(variants: &[Arc<Entry>]) -> usize {
    variants.iter().map(|entry| entry.size()).sum()
}
