//! A prefix index as it passes to a later process.

use serde::{Deserialize, Serialize};

use super::{Block, Capacity, MAX_BLOCKS, PINNED, PrefixIndex};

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
    /// Keeps the newest blocks, and no more than a sweep would.
    pub fn trim(&mut self, most: usize) {
        let most = most.min(MAX_BLOCKS / 2);
        if self.blocks.len() > most {
            self.blocks.select_nth_unstable_by_key(most, |&(_, stamp, ..)| std::cmp::Reverse(stamp));
            self.blocks.truncate(most);
            self.blocks.shrink_to_fit();
        }
    }
}

impl PrefixIndex {
    /// Running jobs are saved as if they had just ended, since the later process will not hear of that.
    pub fn save(&self) -> SavedIndex {
        let layers = self.recency.save();
        let stamp_of = |layer: Option<&(u64, f64)>| layer.map_or(0, |&(stamp, _)| stamp);
        let (oldest, newest) = (stamp_of(layers.first()), stamp_of(layers.last()));
        let blocks = self.blocks.iter().filter(|(_, block)| block.stamp >= oldest).map(|(hash, block)| {
            (*hash, block.stamp.min(newest), block.uses, block.beyond, block.bytes, block.last)
        });
        SavedIndex { capacity: self.capacity.clone(), blocks: blocks.collect(), layers }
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
        self.sweep();
    }
}
