//! A hash map in parts, each of which grows and is swept by itself. No step then keeps a pool's lock for long.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

#[derive(Debug)]
pub(super) struct Sharded<K, V, const SHARDS: usize> {
    shards: Box<[FxHashMap<K, V>; SHARDS]>,
    len: usize,
}

impl<K, V, const SHARDS: usize> Default for Sharded<K, V, SHARDS> {
    fn default() -> Self {
        Self { shards: Box::new(std::array::from_fn(|_| FxHashMap::default())), len: 0 }
    }
}

impl<K: Hash + Eq, V, const SHARDS: usize> Sharded<K, V, SHARDS> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.shards[Self::place(key)].get(key)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.shards[Self::place(key)].get_mut(key)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let old = self.shards[Self::place(&key)].insert(key, value);
        self.len += usize::from(old.is_none());
        old
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let old = self.shards[Self::place(key)].remove(key);
        self.len -= usize::from(old.is_some());
        old
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.shards.iter().flatten()
    }

    /// Numbers wrap around.
    pub fn shard(&self, number: usize) -> &FxHashMap<K, V> {
        &self.shards[number % SHARDS]
    }

    pub fn retain_in(&mut self, number: usize, keep: impl FnMut(&K, &mut V) -> bool) {
        let shard = &mut self.shards[number % SHARDS];
        let before = shard.len();
        shard.retain(keep);
        self.len -= before - shard.len();
        if shard.capacity() > 4 * before {
            shard.shrink_to(before);
        }
    }

    /// A table places its entries by the lowest and the highest bits of their hashes, so this takes others.
    fn place(key: &K) -> usize {
        (FxBuildHasher.hash_one(key) >> 16) as usize % SHARDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consecutive_keys_spread_over_the_shards_and_are_counted() {
        let mut map = Sharded::<u64, u64, 32>::default();
        for key in (0..8192).chain(0..100) {
            map.insert(key, key);
        }
        assert!((0..32).all(|shard| (200..320).contains(&map.shard(shard).len())));
        let swept = map.shard(3).len();
        map.retain_in(35, |_, _| false);
        assert_eq!((map.len(), map.iter().count()), (8192 - swept, 8192 - swept));
    }
}
