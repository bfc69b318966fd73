//! Feeds the [profiler](super::estimate::profiler), and makes a hardware profile of what a pool knows.

use super::estimate::pace::PaceSample;
use super::estimate::prefill::{Curve, Span};
use super::estimate::profiler::{Batch, Interruption, Profiler};
use super::tuning::FIRST_BYTES_PER_TOKEN;
use super::worker::Worker;
use super::{HardwareProfile, PrefillProfile, Scheduler};

/// With fewer lone prefills than this, placement's own curve is the better guess.
const FEW_PREFILLS: u64 = 8;
/// A batch of so many takes about as long when one of them ends.
const LARGE_BATCH: u32 = 16;
/// Hits this many times deeper than an engine's stated cache show a tier behind it.
const HOST_TIER: f64 = 1.5;

/// All that a hardware profile is made from. Fitting it takes milliseconds, so that is left to whoever asked.
pub struct ProfileSamples {
    profiler: Profiler,
    /// Placement's own curve, if that is calibrated.
    curve: Option<Curve>,
    sizes: HardwareProfile,
}

impl ProfileSamples {
    pub fn fit(&self) -> HardwareProfile {
        HardwareProfile { prefill: self.prefill(), decode: self.profiler.decode(), ..self.sizes }
    }

    fn prefill(&self) -> PrefillProfile {
        let fitted = self.profiler.prefill();
        let Some(curve) = self.curve.filter(|_| fitted.samples < FEW_PREFILLS) else { return fitted };
        let token_at = |position: f64| {
            curve.work(Span::new(position * FIRST_BYTES_PER_TOKEN, (position + 1.0) * FIRST_BYTES_PER_TOKEN))
        };
        PrefillProfile {
            step: curve.latency,
            token: token_at(0.0),
            position: (token_at(1.0) - token_at(0.0)).max(0.0),
            // The curve has the cost of later steps in its slope.
            chunk_tokens: 8192,
            // These samples are rough, and must not pass for a good fit.
            samples: FEW_PREFILLS,
            ..fitted
        }
    }
}

impl Scheduler {
    pub fn profile_samples(&self) -> ProfileSamples {
        let tokens = |bytes: f64| (bytes / self.averages.bytes_per_token) as u32;
        let stated =
            |worker: &Worker| worker.facts.cache_tokens.map(|tokens| tokens.min(u32::MAX.into()) as u32);
        let in_slots = |worker: &Worker| worker.facts.slots?.checked_mul(worker.facts.context_tokens?);
        let cache = |worker: &Worker| {
            let size = stated(worker).or(in_slots(worker)).or(worker.index.capacity().bound().map(tokens));
            size.filter(|tokens| *tokens > 0)
        };
        let host = |worker: &Worker| {
            let (stated, found) = (stated(worker)?, tokens(worker.index.capacity().bytes()));
            (f64::from(found) > HOST_TIER * f64::from(stated)).then(|| found - stated)
        };
        let cap =
            |worker: &Worker| worker.facts.slots.filter(|slots| *slots > 0).or(worker.sequence_cap.known());
        let sizes = HardwareProfile {
            replicas: self.workers.iter().filter(|worker| worker.rank == 0).count() as u32,
            ranks: self.median(|worker| Some(worker.facts.ranks.max(1))).unwrap_or(1),
            cache_tokens: self.median(cache),
            host_tokens: self.median(host),
            sequence_cap: self.median(cap),
            ..HardwareProfile::default()
        };
        let model = &self.averages.model;
        ProfileSamples {
            profiler: self.profiler.clone(),
            curve: model.calibrated().then_some(model.curve),
            sizes,
        }
    }

    /// Takes in a stretch of one stream, which has just ended, on the worker at `at`.
    pub(super) fn profile_stream(&mut self, now: f64, at: usize, sample: PaceSample) {
        let (batch, worker) = (self.batch(now, at), &mut self.workers[at]);
        let (since, tokens) = (now - sample.seconds, sample.events * sample.tokens_per_event);
        // Only whole answers show how many tokens an event has.
        if worker.answers == 0 || worker.stream_ended_at > since && worker.streams < LARGE_BATCH {
            return;
        }
        if sample.quiet {
            self.profiler.decoded(batch, sample.seconds, tokens);
        }
        let is_spanned = |prefill: &mut Interruption| (prefill.quiet_from..=prefill.sent_at).contains(&since);
        if let Some(prefill) = worker.interruption.take_if(is_spanned)
            && worker.backlog.quiet_since(prefill.ended_at, now, &worker.curve)
        {
            self.profiler.interrupted(prefill, batch, sample.seconds, tokens);
        }
    }

    /// What a worker is running, whoever sent it. Others' sequences are taken to be as long as this gateway's.
    pub(super) fn batch(&self, now: f64, at: usize) -> Batch {
        let worker = &self.workers[at];
        let prompts = worker.context_bytes as f64 / self.averages.bytes_per_token;
        let own_tokens = prompts + worker.streamed_events as f64 * self.averages.tokens_per_event;
        // A scrape is older than the gateway's own count, so alone it would add sequences that have ended.
        let sequences = f64::from(worker.sequences) + worker.peers.in_flight(now);
        Batch { sequences, context_tokens: own_tokens * sequences / f64::from(worker.sequences.max(1)) }
    }

    fn median(&self, value: impl Fn(&Worker) -> Option<u32>) -> Option<u32> {
        let mut known: Vec<_> = self.workers.iter().filter_map(value).collect();
        known.sort_unstable();
        known.get(known.len() / 2).copied()
    }
}
