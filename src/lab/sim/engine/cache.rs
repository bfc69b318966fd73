//! KV memory in blocks, with a prefix cache in whatever running sequences do not hold.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

/// Holds at most `capacity` blocks; the least recently released one makes room for a new one.
pub struct BlockCache {
    capacity: u32,
    /// Blocks that sequences hold, each counted once.
    held: u32,
    /// Cached blocks that nobody holds.
    evictable: u32,
    index: FxHashMap<u64, u32>,
    /// Slot `RING` closes the circular list of evictable blocks: its `next` is the oldest.
    slots: Vec<Slot>,
    vacant: Vec<u32>,
}

/// One sequence's blocks.
#[derive(Default)]
pub struct Holding {
    /// The slots of its leading blocks, which others can find by hash.
    shared: Vec<u32>,
    /// The rest: not yet computed, partial, or output.
    private: u32,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    hash: u64,
    holders: u32,
    previous: u32,
    next: u32,
}

const RING: u32 = 0;

impl BlockCache {
    pub fn new(capacity: u32) -> Self {
        let slots = vec![Slot::default()];
        Self { capacity, held: 0, evictable: 0, index: FxHashMap::default(), slots, vacant: Vec::new() }
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn usage(&self) -> f64 {
        f64::from(self.held) / f64::from(self.capacity.max(1))
    }

    /// Fills an empty holding with `blocks` blocks, reusing as much of `prefix` as is cached, and
    /// returns how many were reused. If they do not fit, nothing changes.
    pub fn claim(&mut self, holding: &mut Holding, prefix: &[u64], blocks: u32) -> Option<u32> {
        holding.shared.extend(prefix.iter().map_while(|hash| self.index.get(hash)));
        let in_use = holding.shared.iter().filter(|slot| self.slots[**slot as usize].holders > 0).count();
        if blocks - in_use as u32 > self.capacity - self.held {
            holding.shared.clear();
            return None;
        }
        for &slot in &holding.shared {
            self.hold(slot);
        }
        self.grow(holding, blocks);
        Some(holding.shared.len() as u32)
    }

    /// Brings a holding up to `blocks`, evicting as needed. False if memory is full.
    pub fn grow(&mut self, holding: &mut Holding, blocks: u32) -> bool {
        let more = blocks.saturating_sub(holding.shared.len() as u32 + holding.private);
        if more > self.capacity - self.held {
            return false;
        }
        holding.private += more;
        self.held += more;
        while self.evictable > self.capacity - self.held {
            let oldest = self.slot(RING).next;
            self.unlink(oldest);
            self.index.remove(&self.slots[oldest as usize].hash);
            self.vacant.push(oldest);
        }
        true
    }

    /// Lets others find the holding's leading blocks, which are now computed and have these hashes.
    pub fn publish(&mut self, holding: &mut Holding, hashes: &[u64]) {
        for &hash in hashes.iter().skip(holding.shared.len()) {
            holding.private -= 1;
            let slot = match self.index.entry(hash) {
                Entry::Occupied(entry) => {
                    // Somebody else computed it too; one copy is enough.
                    let slot = *entry.get();
                    self.held -= 1;
                    self.hold(slot);
                    slot
                }
                Entry::Vacant(entry) => {
                    let slot = self.vacant.pop().unwrap_or_else(|| {
                        self.slots.push(Slot::default());
                        self.slots.len() as u32 - 1
                    });
                    self.slots[slot as usize] = Slot { hash, holders: 1, ..Slot::default() };
                    *entry.insert(slot)
                }
            };
            holding.shared.push(slot);
        }
    }

    /// Empties a holding. Its tail is evicted first, being of no use without its head.
    pub fn release(&mut self, holding: &mut Holding) {
        self.held -= std::mem::take(&mut holding.private);
        while let Some(slot) = holding.shared.pop() {
            self.slot(slot).holders -= 1;
            if self.slot(slot).holders == 0 {
                let newest = std::mem::replace(&mut self.slot(RING).previous, slot);
                self.slot(newest).next = slot;
                self.slot(slot).previous = newest;
                self.slot(slot).next = RING;
                self.held -= 1;
                self.evictable += 1;
            }
        }
    }

    fn hold(&mut self, slot: u32) {
        if self.slot(slot).holders == 0 {
            self.unlink(slot);
            self.held += 1;
        }
        self.slot(slot).holders += 1;
    }

    fn unlink(&mut self, slot: u32) {
        let Slot { previous, next, .. } = *self.slot(slot);
        self.slot(previous).next = next;
        self.slot(next).previous = previous;
        self.evictable -= 1;
    }

    fn slot(&mut self, slot: u32) -> &mut Slot {
        &mut self.slots[slot as usize]
    }
}
