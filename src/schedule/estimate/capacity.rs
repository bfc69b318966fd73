//! How much one worker's cache really holds, learned from hits and misses.
//!
//! A hit proves that the cache is at least as deep as the prefix lay. A miss may only mean that the
//! request skipped the cache, or that the count is wrong. So a cache is taken to end only at a depth
//! below which misses far outnumber hits, and are more than the stray misses above it would explain.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::schedule::tuning::*;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct Capacity {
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
pub(in crate::schedule) struct Trial {
    pub start: f64,
    pub end: f64,
    /// Of its end, which is evicted first.
    pub depth: f64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Lookup {
    depth: f64,
    hit: bool,
    tenant: u64,
}

/// Whether one of a worker's routes gives counts of cached tokens that mean anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(in crate::schedule) enum Counts {
    #[default]
    Unproven,
    /// It has claimed a miss that nothing explains.
    Doubted,
    /// This count agreed with the index. A constant would do that once too.
    AgreedOnce(u32),
    Trusted,
}

impl Counts {
    /// Notes a count that stands for `bytes`, and says whether to believe it.
    pub fn check(&mut self, count: u32, bytes: f64, trial: Trial, reported: Option<f64>) -> bool {
        if trial.end < TELLING_BYTES || *self == Self::Trusted {
            return *self == Self::Trusted;
        }
        if (bytes - trial.end).abs() <= TELLING_SHARE * trial.end {
            *self = match *self {
                Self::AgreedOnce(before) if before != count => Self::Trusted,
                _ => Self::AgreedOnce(count),
            };
            return *self == Self::Trusted;
        }
        // A cache that thrashes never hits, so a miss is also believed where the engine's own size explains it.
        if reported.is_none_or(|reported| trial.depth < EDGE * reported) && *self == Self::Unproven {
            *self = Self::Doubted;
        }
        *self == Self::Unproven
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

    /// Takes what an earlier process had learned. What the engine reports is this one's to say.
    pub fn restore(&mut self, mut saved: Self) {
        saved.results.drain(..saved.results.len().saturating_sub(EVIDENCE));
        *self = Self { reported: self.reported, guess: self.guess, ..saved };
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
        let is_plausible = self.reported.is_some_and(|reported| self.bytes() >= PLAUSIBLE_DEPTH * reported);
        (self.bounded && (self.has_hit || is_plausible)).then(|| self.bytes())
    }

    /// Takes a like worker's bound, unless this one has had deeper hits.
    pub fn presume(&mut self, bound: f64) {
        let is_near = self.results.iter().all(|lookup| !lookup.hit || EDGE * lookup.depth <= bound);
        if !self.bounded && is_near {
            self.learned = Some(bound);
            self.bounded = true;
        }
    }

    /// The depth down to which a prefix is taken to be held: any, until there is evidence of loss.
    pub fn horizon(&self) -> f64 {
        if self.bounded { self.bytes() } else { f64::INFINITY }
    }

    /// Learns from the engine having found `cached` bytes of a prompt.
    pub fn observe(&mut self, trial: Trial, cached: f64, tenant: u64) {
        let length = trial.end - trial.start;
        let telling = TELLING_BYTES.max(TELLING_SHARE * length);
        let found = (cached - trial.start).clamp(0.0, length.max(0.0));
        let edge = trial.depth - (length - found);
        self.has_hit |= cached.min(trial.end) >= TELLING_BYTES;
        if found >= telling {
            self.record(Lookup { depth: edge, hit: true, tenant });
            // Little is sent to a prefix that is believed lost, so the edge is pushed from inside.
            if self.bounded && length - found < telling && edge > EDGE * self.bytes() {
                self.learned = Some(self.bytes() * EDGE_PUSH);
            }
        }
        if length - found >= telling && self.believes_miss(tenant, edge) {
            // With next to nothing sent since, it cannot have been evicted.
            let evictable = trial.depth - length >= TELLING_SHARE * length;
            self.record(Lookup { depth: if evictable { edge } else { 0.0 }, hit: false, tenant });
        }
        if length - found >= telling || edge > self.bytes() && found >= telling {
            self.weigh();
        }
    }

    /// A tenant that never hits where others do may be skipping the cache in some way that is not known here.
    fn believes_miss(&self, tenant: u64, depth: f64) -> bool {
        let hits = || self.results.iter().filter(|lookup| lookup.hit);
        depth >= PLAUSIBLE_DEPTH * self.bytes()
            || hits().next().is_none()
            || hits().any(|hit| hit.tenant == tenant)
    }

    /// A tenant that has half of the evidence makes room from its own.
    fn record(&mut self, lookup: Lookup) {
        if self.results.len() == EVIDENCE {
            let is_own = |other: &Lookup| other.tenant == lookup.tenant;
            let has_half = 2 * self.results.iter().filter(|other| is_own(other)).count() >= EVIDENCE;
            let oldest = self.results.iter().position(|other| !has_half || is_own(other));
            self.results.remove(oldest.unwrap_or(0));
        }
        self.results.push_back(lookup);
    }

    fn weigh(&mut self) {
        // Near the believed end, a hit is set a little higher, so that one beside a miss does not cancel it.
        let before = self.bytes();
        let is_near = |lookup: &Lookup| lookup.depth >= PLAUSIBLE_DEPTH * before;
        let height =
            |lookup: &Lookup| if lookup.hit && is_near(lookup) { EDGE * lookup.depth } else { lookup.depth };
        let mut results: Vec<_> = self.results.iter().copied().collect();
        results.sort_unstable_by(|a, b| height(b).total_cmp(&height(a)).then(b.hit.cmp(&a.hit)));

        // From the deepest up, to where the misses are furthest ahead of the hits.
        let (mut lead, mut best_lead, mut end) = (0.0, 0.0, 0);
        for (at, lookup) in results.iter().enumerate().filter(|(_, lookup)| lookup.depth > 0.0) {
            lead += if lookup.hit { -HIT_WEIGHT } else { 1.0 };
            if lead > best_lead {
                best_lead = lead;
                end = at + 1;
            }
        }
        let (below, above) = results.split_at(end);
        let stray = above.iter().filter(|lookup| !lookup.hit).count() as f64;
        let noise = (stray + STRAY_MISSES) / (above.len() as f64 + 1.0);
        let needed = (CHANCE.ln() / noise.ln()).ceil().max(2.0);

        // One result may be luck, such as a hit from a twin request that did not pass through the gateway.
        let sure_hit =
            |lookups: &[Lookup]| lookups.iter().filter(|lookup| lookup.hit).nth(1).map(|hit| hit.depth);
        let sure_miss = below.iter().filter(|lookup| !lookup.hit).nth_back(1).map(|miss| miss.depth);
        if let Some(miss) = sure_miss.filter(|_| best_lead >= needed) {
            let hit = sure_hit(above).unwrap_or(0.0);
            self.bounded = true;
            self.learned = Some(before.max(hit).min(miss).max(TELLING_BYTES));
        } else if let Some(hit) = sure_hit(&results).filter(|&hit| hit > before) {
            self.bounded &= EDGE * hit < before;
            self.learned = Some(hit);
        }
    }
}
