//! How fast one replica's streams are moving, against what they asked for.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::schedule::tuning::*;

#[derive(Debug, Default)]
pub(in crate::schedule) struct Pace {
    seconds: f64,
    tokens: f64,
    sampled_at: f64,
    /// The shortest mean gap lately, and the shortest with no prefill under way, which is all that
    /// holding work back could achieve. In seconds per event: tokens per event may not be known yet.
    best: Option<f64>,
    rested: Option<f64>,
    tokens_per_event: f64,
    /// The running streams' targets, with the number of streams for each.
    targets: BTreeMap<Duration, u32>,
    /// The tightest of them that the replica can meet at all.
    target: Option<f64>,
    /// Seconds by which the mean stream has fallen behind the guarded pace; negative if it is ahead.
    /// Holding work back until this is made up keeps the mean gap right, however long a step is.
    debt: f64,
}

/// One stream's recent progress.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct PaceSample {
    pub seconds: f64,
    pub events: f64,
    pub tokens_per_event: f64,
    /// The replica did no prefill meanwhile.
    pub quiet: bool,
}

impl Pace {
    /// Takes in the progress of one of `streams` streams. A thousand tokens of prefill take `unit`.
    pub fn observe(&mut self, now: f64, sample: PaceSample, streams: u32, unit: f64) {
        let PaceSample { seconds, events, tokens_per_event, quiet } = sample;
        let (tokens, streams) = (events * tokens_per_event, f64::from(streams.max(1)));
        if self.gap(now).is_none() {
            self.seconds = 0.0;
            self.tokens = 0.0;
            self.debt = f64::MIN;
        }
        let share = tokens / (PACE_MEMORY * streams + tokens);
        self.seconds = self.seconds * (1.0 - share) + seconds;
        self.tokens = self.tokens * (1.0 - share) + tokens;
        self.sampled_at = now;
        self.tokens_per_event = tokens_per_event;
        // Both creep up, faster under light load, to follow a replica that has become slower for good.
        let creep = if quiet { 1.0 + share / streams.powi(2) } else { 1.0 };
        let lower =
            |least: Option<f64>, gap: f64| Some(least.map_or(gap, |least| gap.min(least.max(1e-4) * creep)));
        self.best = lower(self.best, tokens_per_event * self.seconds / self.tokens);
        if quiet {
            self.rested = lower(self.rested, seconds / events);
        }
        self.choose_target();
        let crawl = (CRAWL * self.per_token(self.best)).max(CRAWL_UNITS * unit);
        let guarded = self.target.map_or(crawl, |target| GUARD * target);
        let (least, most) = (-PACE_CREDIT * guarded, PACE_DEBT * guarded.max(1e-3));
        self.debt = (self.debt.max(least) + (seconds - guarded * tokens) / streams).clamp(least, most);
        // Slow with no prefill to blame, and with few streams or for long: the engine or its readers
        // are just that slow, and holding other work back will not help.
        if quiet && seconds > guarded * tokens && (streams <= FEW_STREAMS || self.debt == most) {
            self.best = Some(seconds / events);
            self.rested = self.best;
            self.debt = least;
            self.choose_target();
        }
    }

    /// Seconds per token, unless no stream has reported lately.
    pub fn gap(&self, now: f64) -> Option<f64> {
        self.last_gap().filter(|gap| now - self.sampled_at < (PACE_LIFE * gap).max(1.0))
    }

    pub fn last_gap(&self) -> Option<f64> {
        (self.tokens > 0.0).then(|| self.seconds / self.tokens)
    }

    /// Whether its streams have fallen behind the guarded pace.
    pub fn behind(&self, now: f64) -> bool {
        self.debt > 0.0 && self.gap(now).is_some()
    }

    pub fn has_target(&self) -> bool {
        self.target.is_some()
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

    /// Zero until known. Gaps under a millisecond are beyond measuring.
    fn per_token(&self, per_event: Option<f64>) -> f64 {
        per_event.map_or(0.0, |gap| (gap / self.tokens_per_event).max(1e-3))
    }

    fn choose_target(&mut self) {
        let reachable = crate::schedule::duration(self.per_token(self.rested) * REACHABLE);
        self.target = self.targets.range(reachable..).next().map(|(target, _)| target.as_secs_f64());
    }
}
