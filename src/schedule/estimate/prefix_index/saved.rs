//! A prefix index as it passes to a later process.

use serde::{Deserialize, Serialize};

use super::{Block, Capacity, MAX_BLOCKS, PINNED, PrefixIndex, SHARDS};

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct SavedIndex {
    capacity: Capacity,
    layers: Vec<(u64, f64)>,
    blocks: Vec<SavedBlock>,
}

/// The hash, then a [`Block`]'s `stamp`, `uses`, `beyond`, `bytes` and `last`. Names would double the size.
type SavedBlock = (u64, u64, f32, u32, u32, bool);

impl SavedIndex {
    /// Makes room for one more shard, so that saving it need not.
    pub fn reserve_shard(&mut self) {
        self.blocks.reserve(2 * MAX_BLOCKS / SHARDS);
    }

    /// Keeps the newest blocks, and no more than a sweep would.
    pub fn trim(&mut self, most: usize) {
        let most = most.min(MAX_BLOCKS / 2);
        if self.blocks.len() > most {
            self.blocks.select_nth_unstable_by_key(most, |&(_, stamp, ..)| std::cmp::Reverse(stamp));
            self.blocks.truncate(most);
        }
        self.blocks.shrink_to_fit();
    }
}

impl PrefixIndex {
    /// All but its blocks, which [`PrefixIndex::save_shard`] adds.
    pub fn save(&self) -> SavedIndex {
        SavedIndex { capacity: self.capacity.clone(), blocks: Vec::new(), layers: self.recency.save() }
    }

    /// Running jobs are saved as if they had just ended, since the later process will not hear of that.
    pub fn save_shard(&self, shard: usize, saved: &mut SavedIndex) {
        let stamp_of = |layer: Option<&(u64, f64)>| layer.map_or(0, |&(stamp, _)| stamp);
        let (oldest, newest) = (stamp_of(saved.layers.first()), stamp_of(saved.layers.last()));
        let blocks = self.blocks.shard(shard).iter().filter(|(_, block)| block.stamp >= oldest);
        saved.blocks.extend(blocks.map(|(hash, block)| {
            (*hash, block.stamp.min(newest), block.uses, block.beyond, block.bytes, block.last)
        }));
    }

    pub fn restore(&mut self, mut saved: SavedIndex) {
        saved.trim(self.max_blocks / 2);
        self.capacity.restore(saved.capacity);
        let offset = self.recency.restore(&saved.layers);
        for (hash, stamp, uses, beyond, bytes, last) in saved.blocks {
            let stamp = stamp.saturating_add(offset);
            // A pinned prefix or another gateway's job may be running already.
            if self.blocks.get(&hash).is_none_or(|block| block.stamp != PINNED) {
                let block =
                    Block { stamp, pins: 0, uses, beyond, bytes, last, is_cached: true, is_alone: true };
                self.blocks.insert(hash, block);
            }
        }
        self.settle();
        self.make_room(0);
    }
}
