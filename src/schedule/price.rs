//! What sending a job to each worker would cost: its own time to a first token, and what it does to everyone else.
//!
//! Every consideration is priced in seconds. Those that are not times by nature are priced as so
//! much prefill at the pool's usual speed, so the policy is the same on fast and slow hardware.

use super::estimate::prefill::UNIT_BYTES;
use super::estimate::prefix_index::Match;
use super::place::Candidate;
use super::tuning::*;
use super::worker::Worker;
use super::{Job, Mechanism, Scheduler, Stage};

impl Scheduler {
    /// `is_next_turn` says that the job goes on with a live session.
    pub(super) fn price(&self, now: f64, job: &Job, is_next_turn: bool, candidates: &mut [Candidate]) {
        let (mechanisms, usual) = (self.limits.mechanisms, &self.averages.model.curve);
        let stats = CandidateStats::new(now, candidates, &self.workers);
        let (warmest, bytes) = (stats.warmest, (job.prompt.bytes() as f64).max(1.0));
        // On an engine whose time is all latency, prefixes and load still have to count.
        let unit = usual.unit().max(usual.latency).max(FIRST_UNIT);
        let fresh =
            if self.limits.stage == Stage::Decode { 0.0 } else { (bytes - warmest.bytes) / UNIT_BYTES };

        let part = (warmest.bytes / bytes / MAIN_PREFIX).min(1.0);
        let has_home = is_next_turn && part == 1.0 && self.uses(Mechanism::Home);
        let weight = if self.uses(Mechanism::ShortPrefix) { part.powi(2) } else { 1.0 };
        let recompute = RECOMPUTE * weight * if has_home { HOME } else { 1.0 } + SECOND_COPY;
        let recompute = mechanisms.weigh(Mechanism::Recompute, recompute);
        // Conversations stay where they begin, so those with one system prompt must not all begin
        // together. An idle worker can take its copy of that prompt at no cost to anyone else.
        let begins = !has_home
            && warmest.forks
            && stats.uses > SHARED_USES
            && fresh * UNIT_BYTES >= TELLING_BYTES.max(OWN_HISTORY * warmest.bytes)
            && self.uses(Mechanism::NewConversations);
        let is_popular = !has_home && warmest.uses >= POPULAR_USES && self.uses(Mechanism::HotPrefix);
        let balance =
            if self.sessions.would_go_on(job) { mechanisms.weigh(Mechanism::Balance, BALANCE) } else { 0.0 };
        let written_range = (stats.most_written - stats.least_written).max(fresh * UNIT_BYTES).max(1.0);
        let target = job.tpot.map_or(PACE_SPREAD * stats.gap, |tpot| tpot.as_secs_f64());

        let has_kept = candidates.iter().any(|candidate| self.workers[candidate.at].kept.is_whole);
        let seeks_kept = has_kept && !self.claimant(job).is_heavy;

        for candidate in candidates {
            let worker = &self.workers[candidate.at];
            let (load, is_exposed) = (worker.load(now), seeks_kept && !worker.kept.is_whole);
            let context = (worker.context_bytes as f64 + worker.peers.context_bytes(now)) / UNIT_BYTES;
            let written = (worker.written(now) - stats.least_written) / written_range;
            let mut units = mechanisms.weigh(Mechanism::Spread, SPREAD) * fresh * written
                + mechanisms.weigh(Mechanism::PerJob, PER_JOB) * load
                + mechanisms.weigh(Mechanism::PerContext, PER_CONTEXT) * context;
            let mut time = candidate.first_token()
                + balance * candidate.prefill * (load - stats.load) / stats.load.max(1.0);
            if begins && load == 0.0 {
                time -= worker.curve.work(job.prompt.span(candidate.held.bytes))
                    - worker.curve.work(job.prompt.span(warmest.bytes));
            } else {
                units += recompute * (warmest.bytes - candidate.held.bytes) / UNIT_BYTES;
            }
            if worker.pace.too_slow_for(now, target) {
                units += mechanisms.weigh(Mechanism::SlowPace, 1.0 + fresh);
            }
            candidate.cost =
                time + unit * units + if is_exposed { HEAVY_STALL * self.shares.heavy_work } else { 0.0 };

            let warmth = worker.warmth(now);
            candidate.last_resort = is_popular && load + 1.0 > CROWD_JOBS.max(CROWD_RATIO * stats.load)
                || warmth < 1.0 && load > warmth * stats.load && self.uses(Mechanism::WarmUp)
                || !has_home && worker.facts.slots.is_some_and(|slots| load >= f64::from(slots))
                // A heavy flow may have sent it more than it can run, or work of any length.
                || is_exposed && (worker.sequences > worker.sequence_cap.peak().saturating_add(1) || worker.backlog.has_opaque())
                || worker.is_avoided(now) && self.uses(Mechanism::Backoff)
                // With jobs of ours it is blocked instead, which a warm prefix may be worth waiting out.
                || worker.in_flight == 0 && worker.short_of_memory(now, MEMORY_FULL);
        }
    }
}

/// The workers on offer, taken together.
#[derive(Default)]
struct CandidateStats {
    warmest: Match,
    /// How many recent prompts shared that much, on all the workers that hold it.
    uses: f64,
    /// The mean load once this job has joined it, and the mean token gap.
    load: f64,
    gap: f64,
    /// Of the new text that each has had lately.
    least_written: f64,
    most_written: f64,
}

impl CandidateStats {
    fn new(now: f64, candidates: &[Candidate], workers: &[Worker]) -> Self {
        let mut stats = Self { load: 1.0, least_written: f64::MAX, ..Self::default() };
        let mut gaps = 0_u32;
        for candidate in candidates {
            let worker = &workers[candidate.at];
            if candidate.held.bytes > stats.warmest.bytes {
                stats.warmest = candidate.held;
                stats.uses = candidate.held.uses;
            } else if candidate.held.blocks == stats.warmest.blocks {
                stats.uses += candidate.held.uses;
            }
            stats.load += worker.load(now);
            stats.least_written = stats.least_written.min(worker.written(now));
            stats.most_written = stats.most_written.max(worker.written(now));
            if let Some(gap) = worker.pace.gap(now) {
                stats.gap += gap;
                gaps += 1;
            }
        }
        stats.load /= candidates.len().max(1) as f64;
        stats.gap /= f64::from(gaps.max(1));
        stats
    }
}
