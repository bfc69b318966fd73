//! A part of the budget, as a guard.

use std::sync::Arc;

use bytes::Bytes;

use super::budget::{Budget, Resource, Share};
use super::reclaim::Room;
use super::slot::Slot;
use crate::api::ApiError;

/// An amount of one resource that a tenant holds, and gives back on drop.
pub struct Held {
    budget: Arc<Budget>,
    share: Arc<Share>,
    /// The connection whose eviction would free it.
    slot: Option<Arc<Slot>>,
    resource: Resource,
    amount: usize,
}

/// A claim beyond this leaves a quarter of the limit to its tenant's smaller ones.
const LARGE: usize = 1 << 20;

impl Held {
    /// Holds nothing yet.
    pub fn new(budget: &Arc<Budget>, share: &Arc<Share>, resource: Resource) -> Self {
        Self { budget: budget.clone(), share: share.clone(), slot: None, resource, amount: 0 }
    }

    /// An empty one for the same request.
    pub fn sibling(&self, resource: Resource) -> Self {
        self.detached(resource).on(self.slot.clone())
    }

    /// An empty one for the same tenant, which may outlive the request.
    pub fn detached(&self, resource: Resource) -> Self {
        Self::new(&self.budget, &self.share, resource)
    }

    /// Holds `amount`, as [`Self::set`] does.
    pub fn with(mut self, amount: usize) -> Self {
        self.set(amount);
        self
    }

    pub fn amount(&self) -> usize {
        self.amount
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// What its tenant holds of this resource, for its weight.
    pub fn load(&self) -> f64 {
        self.share.load(self.share.used(self.resource))
    }

    /// Holds `amount` whether there is room or not. It is for less than before, or for memory that is in use already.
    pub fn set(&mut self, amount: usize) {
        let change = amount.wrapping_sub(std::mem::replace(&mut self.amount, amount));
        if change == 0 {
            return;
        }
        for &resource in self.counted_as() {
            self.budget.totals.add(resource, change);
            self.share.used.add(resource, change);
            if let Some(slot) = &self.slot {
                slot.held.add(resource, change);
            }
        }
        if self.resource == Resource::Cache {
            self.budget.totals.add(Resource::Memory, change);
        }
    }

    /// Grows to `amount`, and waits briefly if others must give way first.
    pub async fn claim(&mut self, amount: usize) -> Result<(), ApiError> {
        let before = self.amount;
        if amount <= before {
            return Ok(());
        }
        if amount > LARGE
            && let Some(resource) = self.crowded_by(amount - before, amount)
        {
            return Err(self.budget.refusal(resource));
        }
        // It is counted before it waits, so that nobody else gets what is freed for it.
        self.set(amount);
        for &resource in self.counted_as() {
            if let Err(error) = self.budget.await_room(resource, &self.share).await {
                self.set(before);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Grows to `amount` at once, for a buffer that its request can do without. While others give way, the total may be
    /// over the limit by an eighth.
    pub fn try_grow(&mut self, amount: usize) -> bool {
        let before = self.amount;
        if amount <= before {
            return true;
        }
        if self.crowded_by(amount - before, 0).is_some() {
            return false;
        }
        self.set(amount);
        let fits =
            self.counted_as().iter().all(|&resource| match self.budget.reclaim(resource, &self.share) {
                Room::Now => true,
                Room::Soon => self.budget.excess(resource) <= self.budget.limit(resource) / 8,
                Room::Never => false,
            });
        if !fits {
            self.set(before);
        }
        fits
    }

    /// Whether it may be kept for longer than it must be: there is plenty, or another tenant holds more.
    pub fn may_keep(&self) -> bool {
        self.counted_as().iter().all(|&resource| {
            let cached = if resource == Resource::Memory { self.budget.total(Resource::Cache) } else { 0 };
            self.budget.total(resource).saturating_sub(cached) <= self.budget.limit(resource) / 4 * 3
                || !self.budget.heavier_than(&self.share, resource).is_empty()
        })
    }

    pub(super) fn on(mut self, slot: Option<Arc<Slot>>) -> Self {
        self.slot = slot;
        self
    }

    /// The resource of which `more` would give its tenant over three quarters, and over `least`.
    fn crowded_by(&self, more: usize, least: usize) -> Option<Resource> {
        self.counted_as().iter().copied().find(|&resource| {
            let most = (self.budget.limit(resource) / 4 * 3).max(least);
            self.share.used(resource).saturating_add(more) > most
        })
    }

    fn counted_as(&self) -> &'static [Resource] {
        match self.resource {
            Resource::Connections => &[Resource::Connections],
            Resource::Memory => &[Resource::Memory],
            Resource::Bodies => &[Resource::Bodies, Resource::Memory],
            Resource::Cache => &[Resource::Cache],
            Resource::Shared => &[Resource::Shared],
            Resource::Leaving => &[Resource::Leaving],
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// The same bytes, which keep `guard` until the last piece of them is dropped.
pub fn attach(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    struct Guarded<G> {
        bytes: Bytes,
        _guard: G,
    }

    impl<G> AsRef<[u8]> for Guarded<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }

    Bytes::from_owner(Guarded { bytes, _guard: guard })
}
