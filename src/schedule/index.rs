//! Which prefixes one replica is believed to hold.
//!
//! Engines evict the least recently used blocks. Instead of keeping that list, the index keeps a
//! clock that counts the bytes pushed through the cache, and stamps each block when it is used. A
//! block is gone once the clock has moved a cache's worth, the *horizon*, past its stamp. Blocks are
//! remembered for twice that long, so that a hit on one shows the horizon to be too short.

use rustc_hash::FxHashMap;

use super::prompt::{Prompt, covered};

#[derive(Debug, Default)]
pub(super) struct Index {
    /// At most `max_blocks`. When it fills, the older half goes.
    blocks: FxHashMap<u64, Block>,
    max_blocks: usize,
    sweep_at: usize,
    clock: f64,
    /// The cache's size in bytes of text, as reported or guessed.
    capacity: f64,
    /// The logarithm of what hits and misses have shown `capacity` to be wrong by.
    correction: f64,
    horizon: f64,
}

/// The part of a prompt that a replica holds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Match {
    pub blocks: usize,
    pub bytes: f64,
    /// How many recent prompts shared all of it: about 1 for a conversation, many for a system prompt.
    pub uses: f64,
    /// The last prompt through here went on another way, so this one is not its next turn.
    pub forks: bool,
    age: f64,
}

/// What the index believed at dispatch, to be checked against what the engine does.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Belief {
    pub held: Match,
    remembered: Match,
    /// The bytes that several recent prompts share, which are in memory once however many use them.
    pub popular: u64,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    stamp: f64,
    uses: f32,
    /// How far past this block the next prompt is expected to agree with the last one.
    beyond: u32,
    /// The last prompt ended here.
    last: bool,
}

/// A table entry, its control byte and the table's spare room just after it has doubled.
const BLOCK_BYTES: u64 = 64;
/// Keeps a sweep to a millisecond or two, whatever the budget.
const MAX_BLOCKS: usize = 1 << 16;
/// Engines cache whole blocks of their own, so a miss on less text than this proves nothing.
const TELLING_BYTES: f64 = 1024.0;

impl Index {
    pub fn set_budget(&mut self, bytes: u64) {
        self.max_blocks = ((bytes / BLOCK_BYTES) as usize).min(MAX_BLOCKS);
        if self.sweep_at > self.max_blocks {
            self.sweep();
        }
    }

    pub fn set_capacity(&mut self, bytes: f64) {
        self.capacity = bytes.max(TELLING_BYTES);
        self.horizon = self.capacity * self.correction.exp();
    }

    pub fn clear(&mut self) {
        self.blocks = FxHashMap::default();
        self.clock = 0.0;
    }

    pub fn memory(&self) -> u64 {
        self.blocks.len() as u64 * BLOCK_BYTES
    }

    pub fn held_bytes(&self) -> f64 {
        self.clock.min(self.horizon)
    }

    /// `guess` is the likely number of matching blocks. Most replicas hold the same amount of a
    /// prompt, so passing on the last answer usually settles this in two look-ups.
    pub fn find(&self, prompt: &Prompt, guess: usize) -> Match {
        self.find_within(prompt, guess, self.horizon)
    }

    /// Records a placement, and returns what was believed before it.
    pub fn insert(&mut self, prompt: &Prompt, guess: usize) -> Belief {
        let held = self.find(prompt, guess);
        let remembered = self.find_within(prompt, held.blocks, f64::INFINITY);
        // Reused blocks push back only those that were used after them.
        let reused = held.bytes * held.age / self.horizon;
        self.clock += prompt.bytes() as f64 - held.bytes + reused;

        let hashes = &prompt.blocks()[..prompt.blocks().len().min(self.max_blocks / 2)];
        if self.blocks.len() + hashes.len() > self.sweep_at {
            self.sweep();
        }
        let (clock, horizon, mut popular) = (self.clock, self.horizon, 0);
        for (at, &hash) in hashes.iter().enumerate() {
            // A prompt that ends here is likely to be continued. One that goes on may be left anywhere.
            let (end, last) = (covered(at + 1), at + 1 == prompt.blocks().len());
            let beyond = if last { prompt.bytes() - end } else { (covered(at + 2) - end) / 2 } as u32;
            let block = self.blocks.entry(hash).or_insert(Block { stamp: clock, uses: 0.0, beyond, last });
            // A conversation that grows within one block is still one user of it.
            let uses = match last && beyond > block.beyond {
                true => block.uses,
                false => block.uses * (1.0 - 2.0 * (clock - block.stamp) / horizon).max(0.0) as f32 + 1.0,
            };
            *block = Block { stamp: clock, uses, beyond, last };
            popular = if uses >= 3.0 { end } else { popular };
        }
        Belief { held, remembered, popular }
    }

    /// Takes back a placement that the replica never acted on.
    pub fn retract(&mut self, prompt: &Prompt, belief: &Belief) {
        for hash in prompt.blocks().iter().skip(belief.held.blocks) {
            self.blocks.remove(hash);
        }
    }

    /// Accounts for cache taken by something that no prompt is known to match, such as output.
    pub fn displace(&mut self, bytes: f64) {
        self.clock += bytes;
    }

    /// Moves the horizon towards the age at which the engine really evicts.
    pub fn correct(&mut self, belief: &Belief, cached_bytes: f64) {
        let Belief { held, remembered, .. } = belief;
        let towards = |age: f64| (age.max(1.0) / self.horizon).ln();
        let step = if held.bytes >= TELLING_BYTES && cached_bytes < held.bytes / 2.0 {
            (towards(held.age) / 3.0).clamp(-0.4, 0.0)
        } else if remembered.bytes >= held.bytes + TELLING_BYTES
            && cached_bytes > (held.bytes + remembered.bytes) / 2.0
        {
            (towards(remembered.age) / 2.0).clamp(0.05, 0.4)
        } else if held.bytes >= TELLING_BYTES && held.age > 0.7 * self.horizon {
            // Nothing is routed to a block beyond the horizon, so it has to be pushed from inside.
            0.02
        } else {
            return;
        };
        self.correction = (self.correction + step).clamp(-7.0, 3.0);
        self.set_capacity(self.capacity);
    }

    /// A block is never older than one that follows it, so the held blocks can be bisected.
    fn find_within(&self, prompt: &Prompt, guess: usize, horizon: f64) -> Match {
        let hashes = prompt.blocks();
        let (mut low, mut high, mut deepest) = (0, hashes.len(), None);
        let mut probe = guess.clamp(1, high.max(1));
        let mut first = true;
        while low < high {
            match self.blocks.get(&hashes[probe - 1]).filter(|block| self.clock - block.stamp <= horizon) {
                Some(block) => (low, deepest) = (probe, Some(block)),
                None => high = probe - 1,
            }
            probe = if first && deepest.is_some() { low + 1 } else { (low + high).div_ceil(2) };
            first = false;
        }
        deepest.map_or_else(Match::default, |block| Match {
            blocks: low,
            bytes: (covered(low) + u64::from(block.beyond)).min(prompt.bytes()) as f64,
            uses: f64::from(block.uses),
            forks: !block.last,
            age: self.clock - block.stamp,
        })
    }

    fn sweep(&mut self) {
        let oldest = self.clock - 2.0 * self.horizon;
        let mut kept: Vec<_> = self.blocks.drain().filter(|(_, block)| block.stamp >= oldest).collect();
        let room = self.max_blocks / 2;
        if kept.len() > room {
            let cut = kept.select_nth_unstable_by(room, |a, b| b.1.stamp.total_cmp(&a.1.stamp)).1.1.stamp;
            kept.retain(|(_, block)| block.stamp > cut);
        }
        self.sweep_at = (3 * kept.len()).max(1024).min(self.max_blocks);
        // Drained, not filtered in place, because a table with deleted entries may double before it is
        // full. Its memory is kept where the size still fits: faulting in a new table takes milliseconds.
        self.blocks.shrink_to(self.sweep_at);
        self.blocks.reserve(self.sweep_at);
        self.blocks.extend(kept);
    }
}
