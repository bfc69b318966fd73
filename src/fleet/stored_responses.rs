//! Which replica holds each stored response.

use std::sync::Arc;

use super::{Destination, Fleet, Replica};
use crate::store::Notice;

/// By a hash of a response's id and owner. The least used of [`MAX_OWNERS`], about 200 bytes each, are forgotten first.
pub(super) struct Owners(moka::sync::Cache<[u64; 2], Owner>);

#[derive(Clone)]
pub(super) struct Owner {
    pub pool: Arc<str>,
    pub replica: u64,
    pub model: Arc<str>,
}

const MAX_OWNERS: u64 = 200_000;

impl Owners {
    pub fn new() -> Self {
        Self(moka::sync::Cache::new(MAX_OWNERS))
    }

    pub fn insert(&self, key: [u64; 2], owner: Owner) {
        self.0.insert(key, owner);
    }
}

impl Fleet {
    /// Notes that `replica` holds a stored response.
    pub fn remember(&self, key: [u64; 2], route: &Destination, replica: &Replica) {
        let owner =
            Owner { pool: route.pool.name.clone(), replica: replica.identity, model: route.model.clone() };
        if let Some(store) = &self.store {
            let (pool, model) = (owner.pool.to_string(), owner.model.to_string());
            store.publish(Notice::Stored { key, pool, replica: owner.replica, model });
        }
        self.owners.insert(key, owner);
    }

    /// The way back to a stored response, while its replica is in the fleet.
    pub fn recall(&self, key: &[u64; 2]) -> Option<Destination> {
        let owner = self.owners.0.get(key)?;
        // A pool that has been renamed still has the replica.
        let pools = self.pool(&owner.pool).map_or_else(|| self.pools(), |pool| vec![pool]);
        pools.into_iter().find_map(|pool| {
            let only = pool.replicas().into_iter().find(|replica| replica.identity == owner.replica)?;
            Some(Destination { pool, model: owner.model.clone(), only: Some(only), side: None })
        })
    }
}
