//! Which replica holds each stored response.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Destination, Fleet, Replica};
use crate::observe::FairBuffer;
use crate::store::Notice;

/// At most [`MAX_OWNERS`], of about 200 bytes each. The oldest of the tenant that has the most are forgotten first.
pub(super) struct Owners(Mutex<Table>);

struct Table {
    /// By a hash of a response's id and tenant.
    owners: FxHashMap<[u64; 2], Owner>,
    keys: FairBuffer<[u64; 2]>,
}

#[derive(Clone)]
pub(super) struct Owner {
    pub pool: Arc<str>,
    pub replica: u64,
    pub model: Arc<str>,
}

const MAX_OWNERS: usize = 200_000;

impl Owners {
    pub fn new() -> Self {
        Self(Mutex::new(Table { owners: FxHashMap::default(), keys: FairBuffer::new(MAX_OWNERS) }))
    }

    pub fn insert(&self, tenant: u64, key: [u64; 2], owner: Owner) {
        let Table { owners, keys } = &mut *self.0.lock();
        if owners.insert(key, owner).is_none() {
            keys.push(tenant, key, 1, |old| drop(owners.remove(&old)));
        }
    }

    fn get(&self, key: &[u64; 2]) -> Option<Owner> {
        self.0.lock().owners.get(key).cloned()
    }
}

impl Fleet {
    /// Notes that `replica` holds a stored response.
    pub fn remember(&self, tenant: u64, key: [u64; 2], route: &Destination, replica: &Replica) {
        let owner =
            Owner { pool: route.pool.name.clone(), replica: replica.identity, model: route.model.clone() };
        if let Some(store) = &self.store {
            let (pool, model) = (owner.pool.to_string(), owner.model.to_string());
            store.publish(Notice::Stored { key, pool, replica: owner.replica, model, tenant });
        }
        self.owners.insert(tenant, key, owner);
    }

    /// The way back to a stored response, while its replica is in the fleet.
    pub fn recall(&self, key: &[u64; 2]) -> Option<Destination> {
        let owner = self.owners.get(key)?;
        // A pool that has been renamed still has the replica.
        let pools = self.pool(&owner.pool).map_or_else(|| self.pools(), |pool| vec![pool]);
        pools.into_iter().find_map(|pool| {
            let only = pool.replicas().into_iter().find(|replica| replica.identity == owner.replica)?;
            Some(Destination { pool, model: owner.model.clone(), only: Some(only), side: None })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_that_fills_the_table_forgets_only_its_own_responses() {
        let (owners, owner) = (Owners::new(), Owner { pool: "p".into(), replica: 1, model: "m".into() });
        owners.insert(1, [1, 0], owner.clone());
        for number in 0..MAX_OWNERS as u64 {
            owners.insert(2, [2, number], owner.clone());
        }
        assert_eq!([[1, 0], [2, 0], [2, 1]].map(|key| owners.get(&key).is_some()), [true, false, true]);
    }
}
