//! How much one worker's cache really holds, learned from hits and misses.
//!
//! A hit proves that the cache is at least as deep as the prefix lay. A miss may only mean that the
//! request skipped the cache, or that the count is wrong. So misses count only where they lie deeper
//! than the hits, and only when there are more of them than the misses among the hits would explain.

use std::collections::VecDeque;

use super::tuning::*;

#[derive(Debug)]
pub(super) struct Capacity {
    /// What the engine's metrics say, in bytes of text.
    reported: Option<f64>,
    /// Where hits and misses have moved the estimate to, if they have.
    learned: Option<f64>,
    /// Misses have shown that the cache ends at the estimate.
    bounded: bool,
    /// The engine has been seen to reuse a prefix, so it has a cache at all.
    has_hit: bool,
    guess: f64,
    /// The latest [`EVIDENCE`] results.
    results: VecDeque<Lookup>,
}

/// The stretch of a prompt that was last used as one and lay deepest. It is what a first token tests.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trial {
    pub start: f64,
    pub end: f64,
    /// Of its end, which is evicted first.
    pub depth: f64,
}

#[derive(Clone, Copy, Debug)]
struct Lookup {
    depth: f64,
    hit: bool,
}

/// Whether one of a worker's routes gives counts of cached tokens that mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Counts {
    #[default]
    Unproven,
    /// This count agreed with the index. A constant would do that once too.
    AgreedOnce(u32),
    Trusted,
}

impl Counts {
    /// Notes a count that stands for `bytes`, where the index expected `expected`.
    pub fn check(&mut self, count: u32, bytes: f64, expected: f64) {
        if expected >= TELLING_BYTES && (bytes - expected).abs() <= TELLING_SHARE * expected {
            *self = match *self {
                Self::Unproven => Self::AgreedOnce(count),
                Self::AgreedOnce(before) if before == count => *self,
                _ => Self::Trusted,
            };
        }
    }
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            reported: None,
            learned: None,
            bounded: false,
            has_hit: false,
            guess: TELLING_BYTES,
            results: VecDeque::new(),
        }
    }
}

impl Capacity {
    /// `guess` stands in while the engine reports nothing.
    pub fn report(&mut self, reported: Option<f64>, guess: f64) {
        self.reported = reported.map(|bytes| bytes.max(TELLING_BYTES));
        self.guess = guess;
    }

    pub fn reported(&self) -> Option<f64> {
        self.reported
    }

    pub fn bytes(&self) -> f64 {
        self.learned.or(self.reported).unwrap_or(self.guess)
    }

    pub fn is_known(&self) -> bool {
        self.bounded || self.reported.is_some()
    }

    /// Where misses have shown the cache to end, if it works at all.
    pub fn bound(&self) -> Option<f64> {
        (self.bounded && self.has_hit).then(|| self.bytes())
    }

    /// Takes a like worker's bound, unless that is far from what is known of this one.
    pub fn presume(&mut self, bound: f64) {
        let is_near = self.learned.or(self.reported).is_none_or(|known| EDGE * known <= bound);
        if !self.bounded && is_near {
            self.learned = Some(self.learned.unwrap_or(0.0).max(bound));
            self.bounded = true;
        }
    }

    /// The depth down to which a prefix is taken to be held: any, until there is evidence of loss.
    pub fn horizon(&self) -> f64 {
        if self.bounded { self.bytes() } else { f64::INFINITY }
    }

    /// Learns from the engine having found `cached` bytes of a prompt.
    pub fn observe(&mut self, trial: Trial, cached: f64) {
        let length = trial.end - trial.start;
        let telling = TELLING_BYTES.max(TELLING_SHARE * length);
        let found = (cached - trial.start).clamp(0.0, length.max(0.0));
        let edge = trial.depth - (length - found);
        self.has_hit |= cached.min(trial.end) >= TELLING_BYTES;
        if found >= telling {
            self.record(Lookup { depth: edge, hit: true });
            // Little is sent to a prefix that is believed lost, so the edge is pushed from inside.
            if self.bounded && length - found < telling && edge > EDGE * self.bytes() {
                self.learned = Some(self.bytes() * EDGE_PUSH);
            }
        }
        if length - found >= telling {
            // With next to nothing sent since, it cannot have been evicted.
            let evictable = trial.depth - length >= TELLING_SHARE * length;
            self.record(Lookup { depth: if evictable { edge } else { 0.0 }, hit: false });
        }
        if length - found >= telling || edge > self.bytes() && found >= telling {
            self.weigh();
        }
    }

    fn record(&mut self, lookup: Lookup) {
        if self.results.len() == EVIDENCE {
            self.results.pop_front();
        }
        self.results.push_back(lookup);
    }

    fn weigh(&mut self) {
        let mut results: Vec<_> = self.results.iter().copied().collect();
        results.sort_unstable_by(|a, b| b.depth.total_cmp(&a.depth));
        // One hit may be luck, such as a twin request that did not pass through the gateway.
        let mut hits = results.iter().filter(|lookup| lookup.hit).map(|lookup| lookup.depth);
        let deepest_hit = hits.next().unwrap_or(0.0);
        let proven = hits.next().unwrap_or(0.0);

        let beyond = |lookup: &&Lookup| !lookup.hit && lookup.depth > EDGE * proven;
        let misses: Vec<f64> = results.iter().filter(beyond).map(|lookup| lookup.depth).collect();
        let others = results.len() - misses.len();
        let stray = results.iter().filter(|lookup| !lookup.hit).count() - misses.len();
        let noise = (stray as f64 + STRAY_MISSES) / (others as f64 + 1.0);
        let needed = (CHANCE.ln() / noise.ln()).ceil().max(2.0) as usize;

        let before = self.bytes();
        if let Some(bound) = misses.len().checked_sub(needed).map(|at| misses[at]) {
            self.bounded = true;
            self.learned = Some(before.min(bound).max(proven).max(TELLING_BYTES));
        } else if deepest_hit > before {
            self.bounded &= EDGE * deepest_hit < before;
            self.learned = Some(deepest_hit);
        }
    }
}
