//! How fast one replica's streams are moving, against what they asked for.

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Debug, Default)]
pub(super) struct Pace {
    seconds: f64,
    tokens: f64,
    sampled_at: f64,
    /// The shortest gap lately: what holding work back could achieve at best.
    best: Option<f64>,
    /// The running streams' targets, with the number of streams for each.
    targets: BTreeMap<Duration, u32>,
    /// The tightest target that the replica can meet at all.
    target: Option<f64>,
}

/// The gap is a mean over about this many tokens of each stream.
const MEMORY_TOKENS: f64 = 12.0;
/// New work is held back above this share of the target, because what was sent still has to run.
const GUARD: f64 = 0.75;

/// At this many times its best gap, an engine's fixed cost per step is already a small share of its
/// time, so slowing its streams any further buys next to no throughput.
const CRAWL: f64 = 8.0;

impl Pace {
    /// One of `streams` streams took `seconds` for `tokens` more tokens.
    pub fn observe(&mut self, now: f64, seconds: f64, tokens: f64, streams: u32) {
        let memory = MEMORY_TOKENS * f64::from(streams.max(1));
        let keep = if self.gap(now).is_some() { memory / (memory + tokens) } else { 0.0 };
        self.seconds = self.seconds * keep + seconds;
        self.tokens = self.tokens * keep + tokens;
        self.sampled_at = now;
        let gap = self.seconds / self.tokens;
        // It creeps up, faster under light load, so that a replica that has become slower for good
        // is not idled for ever.
        let creep = 1.0 + (tokens / memory).min(1.0) / (20.0 * f64::from(streams.max(1)));
        self.best = Some(self.best.map_or(gap, |best| gap.min(best.max(1e-4) * creep)));
        self.choose_target();
    }

    /// Seconds per token, unless no stream has reported lately.
    pub fn gap(&self, now: f64) -> Option<f64> {
        self.last_gap().filter(|gap| now - self.sampled_at < (20.0 * gap).max(1.0))
    }

    pub fn last_gap(&self) -> Option<f64> {
        (self.tokens > 0.0).then(|| self.seconds / self.tokens)
    }

    /// Whether more work would put the running streams' targets at risk.
    pub fn strained(&self, now: f64) -> bool {
        self.target.is_some_and(|target| self.too_slow_for(now, target))
    }

    /// Whether streams that state no target have all but stopped for the sake of prefill.
    pub fn crawling(&self, now: f64) -> bool {
        self.target.is_none()
            && self.best.zip(self.gap(now)).is_some_and(|(best, gap)| gap > CRAWL * best.max(1e-3))
    }

    pub fn too_slow_for(&self, now: f64, target: f64) -> bool {
        self.gap(now).is_some_and(|gap| gap > GUARD * target)
    }

    pub fn add_target(&mut self, target: Duration) {
        *self.targets.entry(target).or_default() += 1;
        self.choose_target();
    }

    pub fn remove_target(&mut self, target: Duration) {
        match self.targets.get_mut(&target) {
            Some(streams) if *streams > 1 => *streams -= 1,
            _ => drop(self.targets.remove(&target)),
        }
        self.choose_target();
    }

    fn choose_target(&mut self) {
        let reachable = super::duration(self.best.unwrap_or(0.0) * 1.2 / GUARD);
        self.target = self.targets.range(reachable..).next().map(|(target, _)| target.as_secs_f64());
    }
}
