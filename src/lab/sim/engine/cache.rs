//! KV memory in blocks, with a prefix cache in whatever running sequences do not hold.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

/// Holds at most `capacity` blocks on the GPU; the least recently released one makes room for a new
/// one. It moves to the host, which forgets its own oldest block beyond `host_capacity`.
pub struct BlockCache {
    capacity: u32,
    /// Blocks that sequences hold, each counted once.
    held: u32,
    /// Cached blocks that nobody holds.
    evictable: u32,
    host_capacity: u32,
    on_host: u32,
    /// Blocks ever released or published. Each brings a refused claim at most one block nearer to fitting.
    turnover: u64,
    index: FxHashMap<u64, u32>,
    /// Slots `GPU` and `HOST` each close a circular list of evictable blocks: `next` is the oldest.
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
    /// After a refusal, the turnover before which another claim cannot succeed. It spares every step
    /// a search for the long prompt that waits at the head of the queue.
    retry_at: u64,
}

/// The leading blocks of a prompt that were cached.
pub struct Hits {
    pub blocks: u32,
    /// How many of them had to come back from the host.
    pub from_host: u32,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    hash: u64,
    holders: u32,
    /// The list that it is in, while nobody holds it.
    list: u32,
    previous: u32,
    next: u32,
}

const GPU: u32 = 0;
const HOST: u32 = 1;

impl BlockCache {
    pub fn new(capacity: u32, host_capacity: u32) -> Self {
        let slots =
            [GPU, HOST].map(|list| Slot { list, previous: list, next: list, ..Slot::default() }).to_vec();
        Self {
            capacity,
            held: 0,
            evictable: 0,
            host_capacity,
            on_host: 0,
            turnover: 0,
            index: FxHashMap::default(),
            slots,
            vacant: Vec::new(),
        }
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn contains(&self, hash: u64) -> bool {
        self.index.contains_key(&hash)
    }

    pub fn usage(&self) -> f64 {
        f64::from(self.held) / f64::from(self.capacity.max(1))
    }

    /// Fills an empty holding with `blocks` blocks, reusing as much of `prefix` as is cached, and
    /// returns how many were reused. If they do not fit, nothing changes.
    pub fn claim(&mut self, holding: &mut Holding, prefix: &[u64], blocks: u32) -> Option<Hits> {
        if self.turnover < holding.retry_at {
            return None;
        }
        holding.shared.extend(prefix.iter().map_while(|hash| self.index.get(hash)));
        let in_use = holding.shared.iter().filter(|slot| self.slots[**slot as usize].holders > 0).count();
        let shortfall = (blocks - in_use as u32).saturating_sub(self.capacity - self.held);
        if shortfall > 0 {
            holding.retry_at = self.turnover + u64::from(shortfall);
            holding.shared.clear();
            return None;
        }
        let on_host = self.on_host;
        for &slot in &holding.shared {
            self.hold(slot);
        }
        let hits = Hits { blocks: holding.shared.len() as u32, from_host: on_host - self.on_host };
        self.grow(holding, blocks);
        Some(hits)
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
            let oldest = self.slot(GPU).next;
            self.unlink(oldest);
            self.link(oldest, HOST);
        }
        while self.on_host > self.host_capacity {
            let oldest = self.slot(HOST).next;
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
            self.turnover += 1;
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
        self.turnover += u64::from(holding.private) + holding.shared.len() as u64;
        self.held -= std::mem::take(&mut holding.private);
        while let Some(slot) = holding.shared.pop() {
            self.slot(slot).holders -= 1;
            if self.slot(slot).holders == 0 {
                self.link(slot, GPU);
                self.held -= 1;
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

    /// Makes a block the newest of a list.
    fn link(&mut self, slot: u32, list: u32) {
        let newest = std::mem::replace(&mut self.slot(list).previous, slot);
        self.slot(newest).next = slot;
        *self.slot(slot) = Slot { list, previous: newest, next: list, ..*self.slot(slot) };
        *self.length(list) += 1;
    }

    fn unlink(&mut self, slot: u32) {
        let Slot { list, previous, next, .. } = *self.slot(slot);
        self.slot(previous).next = next;
        self.slot(next).previous = previous;
        *self.length(list) -= 1;
    }

    fn length(&mut self, list: u32) -> &mut u32 {
        if list == GPU { &mut self.evictable } else { &mut self.on_host }
    }

    fn slot(&mut self, slot: u32) -> &mut Slot {
        &mut self.slots[slot as usize]
    }
}
