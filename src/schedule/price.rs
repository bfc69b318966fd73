//! What sending a job to each worker would cost: its own time to a first token, and what it does to everyone else.
//!
//! Every consideration is priced in seconds. Those that are not times by nature are priced as so
//! much prefill at the pool's usual speed, so the policy is the same on fast and slow hardware.

use super::index::Match;
use super::place::Offer;
use super::prefill::{Curve, Span, UNIT_BYTES};
use super::tuning::*;
use super::worker::{Worker, WorkerId};
use super::{Job, Mechanism, Scheduler, Stage};

impl Scheduler {
    pub(super) fn price(&self, now: f64, job: &Job, home: Option<WorkerId>, offers: &mut [Offer]) {
        let on = |mechanism| f64::from(u8::from(self.uses(mechanism)));
        let is_next_turn = home.is_some();
        let field = Field::new(now, offers, &self.workers);
        let (usual, mut warmest) = (&self.usual.model.curve, field.warmest);
        if is_next_turn && warmest.bytes > job.prompt.bytes() as f64 / 2.0 {
            warmest = Match { uses: 1.0, forks: false, ..warmest };
        }
        let bytes = (job.prompt.bytes() as f64).max(1.0);
        // On an engine whose time is all latency, prefixes and load still have to count.
        let unit = usual.unit().max(usual.latency).max(Curve::default().unit());
        let fresh =
            if self.limits.stage == Stage::Decode { 0.0 } else { (bytes - warmest.bytes) / UNIT_BYTES };
        // A second copy is no waste if many prompts will share it, or if it is a small part of this one.
        let own_share =
            1.0 / (1.0 + on(Mechanism::PopularDiscount) * (warmest.uses - 1.0).max(0.0).powi(2) / 4.0);
        let part = if self.uses(Mechanism::ShortDiscount) {
            (2.0 * warmest.bytes / bytes).min(1.0).powi(2)
        } else {
            1.0
        };
        let recompute = if is_next_turn { HOME } else { 1.0 }
            * on(Mechanism::Recompute)
            * (RECOMPUTE * part * own_share + SECOND_COPY);
        // Conversations stay where they begin, so those with one system prompt must not all begin
        // together. An idle worker can take its copy of that prompt at no cost to anyone else.
        let begins = warmest.forks
            && self.uses(Mechanism::Begins)
            && field.uses > 1.5
            && fresh * UNIT_BYTES >= TELLING_BYTES.max(OWN_HISTORY * warmest.bytes);
        let written_range = (field.most_written - field.least_written).max(fresh * UNIT_BYTES).max(1.0);
        let target = job.tpot.map_or(PACE_SPREAD * field.gap, |tpot| tpot.as_secs_f64());
        let mut random =
            fastrand::Rng::with_seed(self.limits.seed ^ self.last_id.rotate_left(32) ^ now.to_bits());

        for offer in offers {
            let worker = &self.workers[offer.at];
            let load = worker.load(now);
            let context = (worker.context_bytes as f64 + worker.peers.context_bytes(now)) / UNIT_BYTES;
            let (recompute, own_share) =
                if begins && load == 0.0 { (0.0, 0.0) } else { (recompute, own_share) };
            let mut units = recompute * (warmest.bytes - offer.held.bytes) / UNIT_BYTES
                + on(Mechanism::Spread) * SPREAD * fresh * (worker.written(now) - field.least_written)
                    / written_range
                + on(Mechanism::PerJob) * PER_JOB * load
                + on(Mechanism::TieBreak) * TIE_BREAK * random.f64()
                + RES * fresh * worker.residents.bytes / worker.index.capacity().bytes()
                + on(Mechanism::PerContext) * PER_CONTEXT * context;
            if home.is_some_and(|home| home != worker.id) {
                units += AWAY * fresh;
            }
            if worker.pace.too_slow_for(now, target) && self.uses(Mechanism::SlowPace) {
                units += 1.0 + fresh;
            }
            let shared = on(Mechanism::SharedRebate)
                * (1.0 - own_share)
                * worker.curve.work(Span::new(offer.held.bytes, warmest.bytes));
            let warmth = worker.warmth(now);
            offer.last_resort = warmest.uses >= POPULAR_USES
                && load + 1.0 > CROWD_JOBS.max(CROWD_RATIO * field.load)
                && self.uses(Mechanism::HotPrefix)
                || warmth < 1.0 && load > warmth * field.load && self.uses(Mechanism::WarmUp)
                || !is_next_turn && worker.facts.slots.is_some_and(|slots| load >= f64::from(slots))
                || worker.is_avoided(now) && self.uses(Mechanism::Backoff)
                || worker.in_flight == 0 && worker.short_of_memory(now) && self.uses(Mechanism::MemoryShun);
            offer.cost = offer.first_token() - shared + unit * units;
        }
    }
}

/// The workers on offer, taken together.
#[derive(Default)]
struct Field {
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

impl Field {
    fn new(now: f64, offers: &[Offer], workers: &[Worker]) -> Self {
        let mut field = Self { load: 1.0, least_written: f64::MAX, ..Self::default() };
        let mut gaps = 0_u32;
        for offer in offers {
            let worker = &workers[offer.at];
            if offer.held.bytes > field.warmest.bytes {
                field.warmest = offer.held;
                field.uses = offer.held.uses;
            } else if offer.held.blocks == field.warmest.blocks {
                field.uses += offer.held.uses;
            }
            field.load += worker.load(now);
            field.least_written = field.least_written.min(worker.written(now));
            field.most_written = field.most_written.max(worker.written(now));
            if let Some(gap) = worker.pace.gap(now) {
                field.gap += gap;
                gaps += 1;
            }
        }
        field.load /= offers.len().max(1) as f64;
        field.gap /= f64::from(gaps.max(1));
        field
    }
}
