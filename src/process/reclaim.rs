//! Making room at a limit. The cache shrinks first, then idle connections close, and last the tenant that is furthest
//! over its share loses its largest or newest request. Nothing here runs while there is room.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::budget::{Budget, Resource, Share};
use super::slot::{Slot, State};
use crate::api::ApiError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Now,
    /// Connections or requests have been told to end.
    Soon,
    Never,
}

/// A tenant that could give something back.
struct Debtor {
    share: Arc<Share>,
    /// What it holds, without the requests that have been told to end.
    used: usize,
    /// What each of its other requests holds, and when that began.
    requests: Vec<(usize, Instant, Arc<Slot>)>,
}

/// However full the gateway is, this many connections may be open to say whose request they bring.
const MAX_NEWCOMERS: usize = 32;

/// A connection that has been idle for less than this probably has a request on its way.
const GRACE: Duration = Duration::from_millis(250);

/// How long a request waits for others to give way, and how often it looks.
const PATIENCE: Duration = Duration::from_secs(2);
const RECHECK: Duration = Duration::from_millis(2);

/// What a request holds is partly an estimate, so no more than this many end before the result is looked at.
const MAX_EVICTIONS: usize = 32;

impl Budget {
    /// Waits until the total, which includes the caller's claim, is within the limit.
    pub(super) async fn await_room(&self, resource: Resource, share: &Share) -> Result<(), ApiError> {
        let mut give_up_at = None;
        loop {
            match self.reclaim(resource, share) {
                Room::Now => return Ok(()),
                Room::Soon if Instant::now() < *give_up_at.get_or_insert(Instant::now() + PATIENCE) => {
                    Box::pin(tokio::time::sleep(RECHECK)).await;
                }
                Room::Soon | Room::Never => return Err(self.refusal(resource)),
            }
        }
    }

    pub(super) fn reclaim(&self, resource: Resource, share: &Share) -> Room {
        let idle_leaving = if resource == Resource::Memory { self.make_room_for_buffers() } else { 0 };
        let excess = self.excess(resource);
        if excess == 0 {
            return Room::Now;
        }
        if excess <= idle_leaving
            || self.take_back(resource, share, excess - idle_leaving)
            || idle_leaving > 0
        {
            return Room::Soon;
        }
        // Those that were told to end may have just done so.
        if self.excess(resource) == 0 { Room::Now } else { Room::Never }
    }

    /// Says whether a connection that has just been counted is within the limit, or has another's place.
    pub(super) fn make_room_for_connection(&self) -> bool {
        self.make_room_for_buffers();
        let excess = self.open_connections().saturating_sub(self.limit(Resource::Connections));
        if excess == 0 {
            return true;
        }
        if self.close_idle(Resource::Connections, GRACE) {
            return true;
        }
        if excess > MAX_NEWCOMERS && self.idle_connections() > MAX_NEWCOMERS {
            self.close_idle(Resource::Connections, Duration::ZERO);
        }
        false
    }

    /// Frees memory that no request holds, and returns how much of it is yet to go. Idle connections keep an eighth
    /// of the limit, so that one tenant's uploads do not close everybody's pooled connections.
    pub(super) fn make_room_for_buffers(&self) -> usize {
        if self.excess(Resource::Memory) == 0 {
            return 0;
        }
        if let Some(cache) = self.cache.get().and_then(Weak::upgrade) {
            cache.shrink();
        }
        let spare = self.nobody.used(Resource::Memory).saturating_sub(self.limit(Resource::Memory) / 8);
        while self.total(Resource::Leaving) < spare.min(self.excess(Resource::Memory)) {
            let grace = if self.idle_connections() > MAX_NEWCOMERS { Duration::ZERO } else { GRACE };
            if !self.close_idle(Resource::Memory, grace) {
                break;
            }
        }
        self.total(Resource::Leaving)
    }

    fn idle_connections(&self) -> usize {
        self.open_connections().saturating_sub(self.total(Resource::Connections))
    }

    /// Closes the connection that has been idle for longest, if that is at least `grace`.
    fn close_idle(&self, lacking: Resource, grace: Duration) -> bool {
        let is_idle = |state: &State| state.owner.is_none() && state.evicted.is_none();
        let mut idle = self.slots.idle.lock();
        let mut has_searched = false;
        loop {
            let Some((since, slot)) = idle.last() else {
                if has_searched || self.idle_connections() <= 1 && lacking == Resource::Connections {
                    return false;
                }
                // One search serves many calls, since whatever becomes idle later is younger than all of these.
                self.slots.for_each(|slot, state| {
                    if is_idle(state) {
                        idle.push((state.since, Arc::downgrade(slot)));
                    }
                });
                idle.sort_unstable_by_key(|(since, _)| Reverse(*since));
                has_searched = true;
                continue;
            };
            if let Some(slot) = slot.upgrade()
                && let mut state = slot.state.lock()
                && is_idle(&state)
                && state.since == *since
            {
                if since.elapsed() < grace {
                    return false;
                }
                state.leaving = Some(state.memory.detached(Resource::Leaving).with(state.memory.amount()));
                state.evict(lacking);
                self.closed_idle.fetch_add(1, Relaxed);
                return true;
            }
            idle.pop();
        }
    }

    /// Ends requests of tenants that hold more than `share` does, until `needed` is on its way. Says whether any is.
    fn take_back(&self, resource: Resource, share: &Share, needed: usize) -> bool {
        let (mut debtors, mut leaving) = self.debtors(resource, share);
        let own_load = share.load(share.used(resource));
        for _ in 0..MAX_EVICTIONS {
            if leaving >= needed {
                break;
            }
            let load = |debtor: &Debtor| debtor.share.load(debtor.used);
            let able =
                debtors.iter_mut().filter(|debtor| !debtor.requests.is_empty() && load(debtor) > own_load);
            let Some(debtor) = able.max_by(|a, b| load(a).total_cmp(&load(b))) else { break };
            let Some((amount, since, slot)) = debtor.requests.pop() else { break };
            let mut state = slot.state.lock();
            // The connection may have gone on to another request, even another tenant's.
            if state.since == since && state.evicted.is_none() {
                state.evict(resource);
                self.taken_back.fetch_add(1, Relaxed);
            }
            debtor.used = debtor.used.saturating_sub(amount);
            leaving += amount;
        }
        leaving > 0
    }

    /// Also returns how much they have been told to give back already.
    fn debtors(&self, resource: Resource, share: &Share) -> (Vec<Debtor>, usize) {
        let debtor = |share: Arc<Share>| Debtor { used: share.used(resource), share, requests: Vec::new() };
        let mut debtors: Vec<_> = self.heavier_than(share, resource).into_iter().map(debtor).collect();
        let mut leaving = 0;
        if debtors.is_empty() {
            return (debtors, leaving);
        }
        self.slots.for_each(|slot, state| {
            let Some(owner) = state.owner.as_ref().filter(|_| !state.is_carrier) else { return };
            let Some(debtor) = debtors.iter_mut().find(|debtor| Arc::ptr_eq(&debtor.share, owner)) else {
                return;
            };
            let amount = match resource {
                Resource::Connections => 1,
                Resource::Memory => {
                    state.memory.amount() + slot.held.get(resource) + slot.held.get(Resource::Shared)
                }
                _ => slot.held.get(resource),
            };
            if state.evicted.is_some() {
                debtor.used = debtor.used.saturating_sub(amount);
                leaving += amount;
            } else if amount > 0 {
                debtor.requests.push((amount, state.since, slot.clone()));
            }
        });
        for debtor in &mut debtors {
            debtor.requests.sort_unstable_by_key(|(amount, since, _)| (*amount, *since));
        }
        (debtors, leaving)
    }
}
