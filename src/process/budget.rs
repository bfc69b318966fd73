//! The limits on connections and memory, and how much of each every tenant holds.
//!
//! Anyone may use what is free. When nothing is, the tenant that holds the most for its weight gives some
//! back to one that holds less: weighted max-min fairness. So a tenant can always have its share.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::slot::Slots;
use crate::api::{ApiError, Code};
use crate::config::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// Connections and HTTP/2 streams that carry an admitted request.
    Connections,
    Memory,
    /// Request bodies. They count as `Memory` as well.
    Bodies,
    /// Stored answers. They count as the process's `Memory`, but not as their tenant's, since they give way first.
    Cache,
    /// Memory that is counted elsewhere and that a request keeps alive. It only marks the request as a large one.
    Shared,
    /// The memory of idle connections that have been told to close.
    Leaving,
}

/// An amount of each resource.
#[derive(Default)]
pub(super) struct Amounts([AtomicUsize; 6]);

#[derive(Default)]
pub struct Budget {
    pub(super) totals: Amounts,
    limits: Amounts,
    /// Holds the connections that carry no admitted request.
    pub(super) nobody: Arc<Share>,
    /// One for each configured tenant, and for each removed one that still holds something.
    shares: Mutex<Vec<Weak<Share>>>,
    pub(super) slots: Slots,
    pub(super) cache: OnceLock<Weak<dyn Shrink>>,
    pub(super) closed_idle: AtomicU64,
    pub(super) taken_back: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    pub memory: usize,
    pub bodies: usize,
}

/// What one tenant holds.
pub struct Share {
    pub(super) used: Amounts,
    /// The bits of an `f32`.
    weight: AtomicU32,
}

/// The response cache, as the budget sees it.
pub trait Shrink: Send + Sync {
    /// Drops answers for as long as [`Budget::is_cache_too_large`].
    fn shrink(&self);
}

impl Amounts {
    pub fn get(&self, resource: Resource) -> usize {
        self.0[resource as usize].load(Relaxed)
    }

    /// A decrease is a `change` that has wrapped around.
    pub fn add(&self, resource: Resource, change: usize) {
        self.0[resource as usize].fetch_add(change, Relaxed);
    }
}

impl Budget {
    /// Takes on a config. What is held stays held, even if it is now too much.
    pub fn configure(&self, limits: Limits, tenants: impl IntoIterator<Item = Arc<Share>>) {
        for (resource, limit) in [
            (Resource::Connections, limits.connections),
            (Resource::Memory, limits.memory),
            (Resource::Bodies, limits.bodies),
        ] {
            self.limits.0[resource as usize].store(limit, Relaxed);
        }
        let mut shares = self.shares.lock();
        shares.extend(tenants.into_iter().map(|share| Arc::downgrade(&share)));
        shares.retain(|share| share.strong_count() > 0);
        shares.sort_unstable_by_key(Weak::as_ptr);
        shares.dedup_by_key(|share| share.as_ptr());
    }

    pub fn set_cache(&self, cache: Weak<dyn Shrink>) {
        self.cache.get_or_init(|| cache);
    }

    pub fn total(&self, resource: Resource) -> usize {
        self.totals.get(resource)
    }

    pub fn limit(&self, resource: Resource) -> usize {
        self.limits.get(resource)
    }

    pub fn free(&self, resource: Resource) -> usize {
        self.limit(resource).saturating_sub(self.total(resource))
    }

    /// Open connections and HTTP/2 streams, idle or not.
    pub fn open_connections(&self) -> usize {
        self.slots.open.get()
    }

    /// How many idle connections have been closed to make room, and how many requests ended.
    pub fn evictions(&self) -> [(&'static str, u64); 2] {
        [("idle", self.closed_idle.load(Relaxed)), ("over_share", self.taken_back.load(Relaxed))]
    }

    /// The cache may have half of the memory. When requests need that, it keeps an eighth.
    pub fn is_cache_too_large(&self) -> bool {
        let (cached, limit) = (self.total(Resource::Cache), self.limit(Resource::Memory));
        cached > limit / 2 || (cached > limit / 8 && self.excess(Resource::Memory) > 0)
    }

    /// The error for a request that gets none of `resource`.
    pub fn refusal(&self, resource: Resource) -> ApiError {
        let all = self.describe(resource);
        Code::QueueFull.because(format!("The gateway holds all the {all} allows. Try again shortly."))
    }

    /// The error for a request that had to give `resource` back.
    pub fn eviction(&self, resource: Resource) -> ApiError {
        Code::QueueFull.because(format!(
            "This request was ended to make room for another tenant's: its own tenant held more than its share \
             of the {} allows. Try again shortly.",
            self.describe(resource)
        ))
    }

    pub(super) fn excess(&self, resource: Resource) -> usize {
        self.total(resource).saturating_sub(self.limit(resource))
    }

    /// The tenants that hold more of `resource` for their weight than `share` does.
    pub(super) fn heavier_than(&self, share: &Share, resource: Resource) -> Vec<Arc<Share>> {
        let own = share.load(share.used(resource));
        let is_heavier =
            |other: &Arc<Share>| !std::ptr::eq(&**other, share) && other.load(other.used(resource)) > own;
        self.shares.lock().iter().filter_map(Weak::upgrade).filter(is_heavier).collect()
    }

    fn describe(&self, resource: Resource) -> String {
        let limit = self.limit(resource);
        match resource {
            Resource::Connections => format!("connections that max_connections ({limit})"),
            Resource::Bodies => format!("request bodies that max_body_memory ({})", Size(limit as u64)),
            _ => format!("memory that max_memory ({})", Size(self.limit(Resource::Memory) as u64)),
        }
    }
}

impl Default for Share {
    fn default() -> Self {
        Self { used: Amounts::default(), weight: 1f32.to_bits().into() }
    }
}

impl Share {
    pub fn set_weight(&self, weight: f32) {
        self.weight.store(weight.to_bits(), Relaxed);
    }

    pub fn used(&self, resource: Resource) -> usize {
        self.used.get(resource)
    }

    /// What `amount` counts for when tenants are compared.
    pub fn load(&self, amount: usize) -> f64 {
        amount as f64 / f64::from(f32::from_bits(self.weight.load(Relaxed)))
    }
}
