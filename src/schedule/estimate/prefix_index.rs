//! Which prefixes one worker is believed to hold: a model of its least-recently-used cache.
//!
//! As in an engine, a job's blocks are pinned while it runs and are then released tail first. Blocks
//! are remembered well past the capacity, so that a hit on one can show the capacity to be larger.

mod saved;

use super::capacity::{Capacity, Trial};
use super::recency::{PINNED, Recency};
use crate::schedule::prompt::{Prompt, covered};
use crate::schedule::sharded::Sharded;
use crate::schedule::tuning::*;
pub(in crate::schedule) use saved::SavedIndex;

#[derive(Debug, Default)]
pub(in crate::schedule) struct PrefixIndex {
    /// At most `max_blocks`. The shards are swept in turn, and each then keeps its part of the newer half of that.
    blocks: Sharded<u64, Block, SHARDS>,
    max_blocks: usize,
    next_sweep: usize,
    /// Blocks that have been pinned and not yet made up for by sweeping.
    unswept: usize,
    recency: Recency,
    capacity: Capacity,
    /// The oldest stamps that are believed to be held at all, and in the fastest tier.
    held_from: u64,
    fast_from: u64,
}

/// The part of a prompt that a worker holds.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::schedule) struct Match {
    pub blocks: usize,
    pub bytes: f64,
    /// Those of the bytes that lie past the capacity that the engine reports, and so in a slower tier.
    pub slow_bytes: f64,
    /// How many recent prompts shared all of it: about 1 for a conversation, many for a system prompt.
    pub uses: f64,
    /// The last prompt through here went on another way, so this one is not its next turn.
    pub forks: bool,
}

/// What the index believed at dispatch, to be checked against what the engine does.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::schedule) struct PredictedHit {
    pub held: Match,
    pub trial: Trial,
}

#[derive(Clone, Copy, Debug)]
struct Block {
    stamp: u64,
    /// The running jobs that hold it.
    pins: u32,
    uses: f32,
    /// How far past this block the next prompt is expected to agree with the last one.
    beyond: u32,
    /// The bytes that it stands for: its own and, if a prompt ended here, the rest of that and its answer.
    bytes: u32,
    /// The last prompt ended here.
    last: bool,
    /// The engine is believed to hold it, whatever becomes of the jobs that pin it.
    is_cached: bool,
    /// No other job has pinned it since the first of them did.
    is_alone: bool,
}

/// The blocks of a prompt as they were before it was pinned, as far as the index had them.
#[derive(Debug, Default)]
pub(in crate::schedule) struct Replaced(Vec<ReplacedBlock>);

#[derive(Clone, Copy, Debug)]
struct ReplacedBlock {
    block: Block,
    /// The bytes that left its place in the cache.
    moved: u32,
}

/// A table entry, its control byte and the table's spare room just after it has doubled.
const BLOCK_BYTES: u64 = 80;
const MAX_BLOCKS: usize = 1 << 16;
/// Of up to 512 blocks, which take about 10 µs to sweep or to move to a larger table.
pub(in crate::schedule) const SHARDS: usize = 128;
/// All shards are swept once in at least this many pinned blocks, if the budget has room for them.
const SHORTEST_ROUND: usize = 8192;

impl PrefixIndex {
    pub fn set_budget(&mut self, bytes: u64) {
        self.max_blocks = ((bytes / BLOCK_BYTES) as usize).min(MAX_BLOCKS);
        while self.blocks.len() > self.max_blocks {
            self.sweep();
        }
    }

    pub fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    pub fn change_capacity(&mut self, change: impl FnOnce(&mut Capacity)) {
        let before = (self.capacity.horizon(), self.capacity.reported());
        change(&mut self.capacity);
        if before != (self.capacity.horizon(), self.capacity.reported()) {
            self.settle();
        }
    }

    pub fn clear(&mut self) {
        self.blocks = Sharded::default();
        self.recency.clear();
        self.settle();
    }

    pub fn memory(&self) -> u64 {
        self.blocks.len() as u64 * BLOCK_BYTES
    }

    pub fn held_bytes(&self) -> f64 {
        self.recency.total().min(self.capacity.bytes())
    }

    /// The bytes that running jobs hold, with shared prefixes once.
    pub fn pinned_bytes(&self) -> f64 {
        self.recency.depth(PINNED)
    }

    /// How deep in the cache the block with this hash lies. Infinite if it is forgotten.
    pub fn depth(&self, hash: u64) -> f64 {
        self.blocks.get(&hash).map_or(f64::INFINITY, |block| self.recency.depth(block.stamp))
    }

    /// `guess` is the likely number of matching blocks. Most workers hold the same amount of a
    /// prompt, so passing on the last answer usually settles this in two look-ups.
    pub fn find(&self, prompt: &Prompt, guess: usize) -> Match {
        let Some((blocks, block)) = self.deepest(prompt, guess, self.held_from) else {
            return Match::default();
        };
        let bytes = extent(prompt, blocks, block);
        let mut slow_bytes = 0.0;
        if block.stamp < self.fast_from {
            let fast = self.deepest(prompt, blocks, self.fast_from).map_or(0, |(blocks, _)| blocks);
            slow_bytes = bytes - covered(fast) as f64;
        }
        Match { blocks, bytes, slow_bytes, uses: f64::from(block.uses), forks: !block.last }
    }

    /// Records a placement until [`PrefixIndex::release`] or [`PrefixIndex::unpin`], and returns what was believed before it.
    pub fn pin(&mut self, prompt: &Prompt, guess: usize) -> (PredictedHit, Replaced) {
        let hashes = &prompt.blocks()[..prompt.blocks().len().min(self.max_blocks / 2)];
        self.make_room(hashes.len());
        let mut predicted_hit = PredictedHit { held: self.find(prompt, guess), ..PredictedHit::default() };
        let continues = self.deepest(prompt, predicted_hit.held.blocks, 0).is_some_and(|(blocks, block)| {
            block.last && prompt.bytes() > covered(blocks) + u64::from(block.beyond)
        });
        let capacity = self.capacity.bytes();
        let mut replaced = Vec::with_capacity(predicted_hit.held.blocks);
        let mut stamp_before = PINNED;
        // All at once, so that the waits for memory overlap.
        let olds: Vec<_> = hashes.iter().map(|hash| self.blocks.get(hash).copied()).collect();
        for (at, (&hash, old)) in hashes.iter().zip(&olds).enumerate() {
            // A prompt that ends here is likely to be continued. One that goes on may be left anywhere.
            let (start, end, last) = (covered(at), covered(at + 1), at + 1 == prompt.blocks().len());
            let rest = (prompt.bytes() - end).min(u64::from(u32::MAX / 4)) as u32;
            let beyond = if last { rest } else { ((covered(at + 2) - end) / 2) as u32 };
            let own = (end - start) as u32;
            let bytes = if last { own + rest } else { own };
            let mut block = Block {
                stamp: PINNED,
                pins: 1,
                uses: 1.0,
                beyond,
                bytes,
                last,
                is_cached: false,
                is_alone: true,
            };

            if let Some(old) = old {
                let depth = self.recency.depth(old.stamp);
                let grows = old.last && (!last || beyond > old.beyond);
                block.pins = old.pins.saturating_add(1);
                block.is_cached = old.is_cached && old.stamp >= self.held_from;
                block.is_alone = old.pins == 0;
                // A conversation is one user of its blocks, however many turns it has.
                if continues {
                    block.uses = old.uses;
                } else {
                    let idle = depth - self.recency.depth(PINNED);
                    block.uses += old.uses * (1.0 - idle / (USES_DEPTH * capacity)).max(0.0) as f32;
                }
                // Unless this prompt goes on from it, the tail of the last one stays where it is.
                let moved = if grows || old.stamp == PINNED { old.bytes } else { own };
                self.recency.remove(old.stamp, f64::from(moved));
                if replaced.len() == at {
                    replaced.push(ReplacedBlock { block: *old, moved });
                }
                if depth.is_finite() {
                    predicted_hit.trial.end = extent(prompt, at + 1, old);
                    predicted_hit.trial.depth = depth;
                    // Blocks that were released together have stamps that count down.
                    if old.stamp == PINNED {
                        predicted_hit.trial.start = predicted_hit.trial.end;
                    } else if old.stamp + 1 != stamp_before {
                        predicted_hit.trial.start = start as f64;
                    }
                }
                stamp_before = old.stamp;
            }
            self.recency.pin(f64::from(block.bytes));
            self.blocks.insert(hash, block);
        }
        self.settle();
        (predicted_hit, Replaced(replaced))
    }

    /// Ends a placement. The engine has kept the prompt, and `output` bytes after it.
    pub fn release(&mut self, prompt: &Prompt, mut output: f64) {
        let capacity = self.capacity.bytes();
        for hash in prompt.blocks().iter().rev() {
            let Some(block) = self.blocks.get_mut(hash).filter(|block| block.pins > 0) else { continue };
            block.pins -= 1;
            block.is_cached = true;
            if block.pins > 0 {
                continue;
            }
            self.recency.remove(PINNED, f64::from(block.bytes));
            if block.last {
                block.bytes = block.bytes.saturating_add(std::mem::take(&mut output) as u32);
            }
            block.stamp = self.recency.push(f64::from(block.bytes), capacity);
        }
        if output > 0.0 {
            self.recency.push(output, capacity);
        }
        self.settle();
    }

    /// Takes back a placement that the engine never worked on.
    pub fn unpin(&mut self, prompt: &Prompt, replaced: &Replaced) {
        let capacity = self.capacity.bytes();
        for (at, hash) in prompt.blocks().iter().enumerate().rev() {
            let Some(block) = self.blocks.get_mut(hash).filter(|block| block.pins > 0) else { continue };
            block.pins -= 1;
            if block.pins > 0 {
                continue;
            }
            self.recency.remove(PINNED, f64::from(block.bytes));
            if let Some(old) = replaced.0.get(at).filter(|old| block.is_alone && old.block.pins == 0) {
                *block = old.block;
                self.recency.put_back(block.stamp, f64::from(old.moved));
            } else if block.is_cached {
                block.stamp = self.recency.push(f64::from(block.bytes), capacity);
            } else {
                self.blocks.remove(hash);
            }
        }
        self.settle();
    }

    fn settle(&mut self) {
        self.recency.settle(self.capacity.bytes(), REMEMBERED_CAPACITIES * self.capacity.bytes());
        self.held_from = self.recency.oldest_within(self.capacity.horizon());
        self.fast_from = self.capacity.reported().map_or(0, |bytes| self.recency.oldest_within(bytes));
    }

    /// The last block with a stamp from `oldest` on, and how many lead up to it. A block is never
    /// older than one that follows it, so they can be bisected. Sweeps leave gaps in the oldest prompts, which
    /// then match for less than they might.
    fn deepest(&self, prompt: &Prompt, guess: usize, oldest: u64) -> Option<(usize, &Block)> {
        let hashes = prompt.blocks();
        let (mut low, mut high, mut deepest) = (0, hashes.len(), None);
        let mut probe = guess.clamp(1, high.max(1));
        let mut first = true;
        while low < high {
            match self.blocks.get(&hashes[probe - 1]).filter(|block| block.stamp >= oldest) {
                Some(block) => {
                    low = probe;
                    deepest = Some(block);
                }
                None => high = probe - 1,
            }
            probe = if first && deepest.is_some() { low + 1 } else { (low + high).div_ceil(2) };
            first = false;
        }
        Some((low, deepest?))
    }

    /// Sweeps in proportion to the `blocks` that are about to be pinned, so that no job pays for much of it.
    fn make_room(&mut self, blocks: usize) {
        let round = (2 * self.blocks.len()).max(SHORTEST_ROUND).min(self.max_blocks / 2);
        let step = (round * self.shards_in_sweep() / SHARDS).max(1);
        self.unswept += blocks;
        while self.unswept >= step || self.blocks.len() + blocks > self.max_blocks {
            self.unswept = self.unswept.saturating_sub(step);
            self.sweep();
        }
    }

    /// Under a small budget, one shard has too few blocks to show which of them are old.
    fn shards_in_sweep(&self) -> usize {
        (MAX_BLOCKS / self.max_blocks.max(1)).next_power_of_two().min(SHARDS)
    }

    fn sweep(&mut self) {
        let shards = self.next_sweep..self.next_sweep + self.shards_in_sweep();
        self.next_sweep = shards.end % SHARDS;
        let room = self.max_blocks / 2 * shards.len() / SHARDS;
        // Pinned blocks have one stamp, and their hashes tell them apart.
        let mut oldest = (self.recency.oldest_within(f64::INFINITY), 0);
        let blocks = shards.clone().flat_map(|shard| self.blocks.shard(shard));
        if shards.clone().map(|shard| self.blocks.shard(shard).len()).sum::<usize>() > room {
            let mut ages: Vec<_> = blocks.map(|(hash, block)| (block.stamp, *hash)).collect();
            let (_, &mut (stamp, hash), _) = ages.select_nth_unstable_by(room, |one, other| other.cmp(one));
            oldest = oldest.max((stamp, u128::from(hash) + 1));
        }
        for shard in shards {
            self.blocks.retain_in(shard, |hash, block| {
                let is_kept = (block.stamp, u128::from(*hash)) >= oldest;
                if !is_kept && block.stamp == PINNED {
                    self.recency.remove(PINNED, f64::from(block.bytes));
                }
                is_kept
            });
        }
    }
}

/// How much of a prompt is held if `block` is the last of its `blocks` matching ones.
fn extent(prompt: &Prompt, blocks: usize, block: &Block) -> f64 {
    (covered(blocks) + u64::from(block.beyond)).min(prompt.bytes()) as f64
}
