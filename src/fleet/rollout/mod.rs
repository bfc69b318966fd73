//! A canary: a share of one model's conversations on a candidate, scored against the baseline.
//! It can roll itself back. Only a person can raise its weight.

mod verdict;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use crate::api::Code;
use crate::config::Canary;
use crate::observe::{FairBuffer, Phase, Record, SHORTEST_DEADLINE, Targets};
use verdict::{Evidence, RECENT, Sample, Score, Spread, score};

pub struct Rollout {
    pub model: String,
    pub(super) config: Canary,
    state: Mutex<State>,
}

struct State {
    weight: f64,
    rolled_back: Option<String>,
    baseline: Window,
    candidate: Window,
    unjudged: usize,
}

/// The latest [`WINDOW`] requests of one side. A tenant's flood does not push another's recent ones out.
struct Window {
    samples: FairBuffer<(usize, Sample)>,
    pushed: usize,
}

const WINDOW: usize = 1000;
const DEFAULT_MIN_SAMPLES: usize = 100;

/// Until the baseline has shown what it can do, a caller's shorter deadline is not held against anyone.
const LIKELY_DEADLINE: Duration = Duration::from_secs(1);

/// The baseline's latest answers that a caller's deadline is compared with.
const COMPARED: usize = 64;

/// One side of a rollout, for one conversation.
#[derive(Clone)]
pub struct Side {
    rollout: Arc<Rollout>,
    candidate: bool,
    conversation: u64,
}

#[derive(Debug, Serialize)]
pub struct Scorecard {
    pub model: String,
    pub weight: f64,
    /// The breach that set the weight to zero.
    pub rolled_back: Option<String>,
    pub baseline: Score,
    pub candidate: Score,
}

impl Rollout {
    pub(super) fn new(model: &str, config: Canary) -> Self {
        let state = State {
            weight: config.weight,
            rolled_back: None,
            baseline: Window::new(),
            candidate: Window::new(),
            unjudged: 0,
        };
        Self { model: model.into(), config, state: Mutex::new(state) }
    }

    /// Whether a conversation goes to the candidate. Raising the weight moves none back.
    pub(super) fn takes(&self, conversation: u64) -> bool {
        ((conversation >> 32) as f64) < self.state.lock().weight * 2f64.powi(32)
    }

    pub(super) fn side(self: &Arc<Self>, candidate: bool, conversation: u64) -> Side {
        Side { rollout: self.clone(), candidate, conversation }
    }

    /// A person's decision. After a rollback the candidate starts with a clean score.
    pub fn set_weight(&self, weight: f64) {
        let mut state = self.state.lock();
        state.weight = weight;
        if state.rolled_back.take().is_some() {
            state.candidate = Window::new();
        }
    }

    pub fn scorecard(&self) -> Scorecard {
        let (state, now) = (self.state.lock(), Instant::now());
        Scorecard {
            model: self.model.clone(),
            weight: state.weight,
            rolled_back: state.rolled_back.clone(),
            baseline: score(&state.baseline.current(now)),
            candidate: score(&state.candidate.current(now)),
        }
    }

    fn add(&self, is_candidate: bool, sample: Sample) {
        let state = &mut *self.state.lock();
        let window = if is_candidate { &mut state.candidate } else { &mut state.baseline };
        window.pushed += 1;
        window.samples.push(sample.tenant, (window.pushed, sample), 1, drop);
        state.unjudged += 1;
        // Judging goes through the windows, so it is done less often as they fill.
        let held = state.baseline.samples.used() + state.candidate.samples.used();
        if state.weight == 0.0 || state.unjudged <= held / 32 {
            return;
        }
        state.unjudged = 0;
        let now = sample.ended;
        let enough = self.config.min_samples.map_or(DEFAULT_MIN_SAMPLES, |least| least.get() as usize);
        let evidence =
            Evidence { baseline: state.baseline.current(now), candidate: state.candidate.current(now) };
        if let Some(breach) = evidence.verdict(&self.config, enough.min(WINDOW), now) {
            tracing::warn!("the canary of {} is rolled back: {breach}", self.model);
            state.weight = 0.0;
            state.rolled_back = Some(breach);
        }
    }

    /// Whether the baseline would have met a caller's own deadlines with ease.
    fn could_meet(&self, own: Targets) -> bool {
        if own.ttft.or(own.timeout).is_some_and(|time| time < SHORTEST_DEADLINE) {
            return false;
        }
        let usual = {
            let state = self.state.lock();
            let samples = state.baseline.current(Instant::now());
            score(&samples[samples.len().saturating_sub(COMPARED)..])
        };
        let allows = |deadline: Option<Duration>, usual: Option<Spread>| {
            let needed = usual.map_or(LIKELY_DEADLINE.as_secs_f64(), |usual| 2.0 * usual.p95 / 1e3);
            deadline.is_none_or(|deadline| deadline.as_secs_f64() >= needed)
        };
        allows(own.ttft, usual.ttft_ms.or(usual.total_ms))
            && allows(own.tpot, usual.tpot_ms)
            && allows(own.timeout, usual.total_ms)
    }
}

impl Window {
    fn new() -> Self {
        Self { samples: FairBuffer::new(WINDOW), pushed: 0 }
    }

    /// Leaves out what an idle tenant has kept from long ago.
    fn current(&self, now: Instant) -> Vec<&Sample> {
        let is_current = |(number, sample): &&(usize, Sample)| {
            number + WINDOW > self.pushed || now < sample.ended + RECENT
        };
        self.samples.items().into_iter().filter(is_current).map(|(_, sample)| sample).collect()
    }
}

impl Side {
    pub(super) fn is_candidate(&self) -> bool {
        self.candidate
    }

    /// Counts a finished request, unless its caller or the cache decided how it went.
    pub fn score(&self, record: &Record) {
        let failed = record.outcome.is_failure() || record.overflowed;
        let is_evidence = if failed {
            let own = record.own_deadline();
            let has_own_deadline = own.ttft.or(own.tpot).or(own.timeout).is_some();
            !record.is_hopeless
                && !record.is(Code::NotCached)
                && (!has_own_deadline || self.rollout.could_meet(own))
        } else {
            record.outcome.is_ok() && record.route.is_some()
        };
        if !is_evidence {
            return;
        }
        let upload = record.timeline.spent(Phase::Upload).unwrap_or_default();
        let ttft = record.timeline.first_token.filter(|_| record.streamed);
        let callers_time = upload + record.blocked.unwrap_or_default();
        let times = [
            ttft.map(|ttft| ttft.saturating_sub(upload)),
            record.tpot(),
            record.timeline.total.map(|total| total.saturating_sub(callers_time)),
        ];
        let (tenant, ended) = (record.tenant_key(), record.ended_at());
        self.rollout
            .add(self.candidate, Sample { tenant, conversation: self.conversation, ended, failed, times });
    }
}

#[cfg(test)]
mod tests;
