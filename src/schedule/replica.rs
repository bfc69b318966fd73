//! Everything known about one replica, and whether it has room.

use super::backlog::{Backlog, Sight};
use super::index::Index;
use super::news::Peers;
use super::pace::Pace;
use super::prefill::{Curve, PrefillModel, Sample, Span};
use super::{EngineLoad, Job, Limits, ReplicaFacts, ReplicaId, ReplicaSnapshot, Stage, duration};

#[derive(Debug)]
pub(super) struct Replica {
    pub id: ReplicaId,
    pub facts: ReplicaFacts,
    pub available: bool,
    pub index: Index,
    pub model: PrefillModel,
    /// Its model's once that is calibrated. Until then the pool's if `presumed`, or else a guess.
    pub curve: Curve,
    presumed: bool,
    pub backlog: Backlog,
    pub pace: Pace,
    pub peers: Peers,
    pub in_flight: u32,
    /// Jobs whose tokens are arriving.
    pub streams: u32,
    /// The prompts of the jobs in flight, less what they share.
    pub context_bytes: u64,
    /// Mean seconds from dispatch to finish; zero until known.
    pub hold_time: f64,
    /// New text lately, as of `written_at`.
    written: f64,
    written_at: f64,
    /// Recent sums of reported cached tokens and prompt tokens.
    pub hits: (f64, f64),
    /// When it joined a fleet that was already working, and the jobs it has answered since.
    pub joined: Option<(f64, u32)>,
    /// Until when it is avoided for turning work away, and how long that lasts.
    pub full: (f64, f64),
    report: Report,
    rest_until: f64,
    /// Since when passes over the queue have found it with room.
    pub open_since: Option<f64>,
    /// Seconds of work that waiters are being held for, during one pass over the queue.
    pub claimed: f64,
}

/// What the last scrape showed that this gateway's own counts do not.
#[derive(Clone, Copy, Debug, Default)]
struct Report {
    valid_until: f64,
    waiting: f64,
    running: f64,
    /// None if the engine does not say.
    short_of_memory: Option<bool>,
    preemptions: Option<u64>,
}

/// Prefill kept ahead of an engine beyond its latency, in thousands of tokens, so that it never idles.
/// Anything more is better off in the gateway, where it can be reordered, moved or refused.
const WINDOW: f64 = 1.0;
/// In seconds: timers and sockets are no finer than this.
const MIN_WINDOW: f64 = 0.01;
/// While its speed is unknown, more than any engine takes in a step.
const UNKNOWN_WINDOWS: f64 = 64.0;
const PRESUMED_WINDOWS: f64 = 8.0;
/// Seconds for which a scrape is believed.
const REPORT_LIFE: f64 = 3.0;
/// The longest rest, as a share of the prefill before it and in thousands of tokens.
const REST: f64 = 0.5;
const REST_LIMIT: f64 = 100.0;

/// Seconds for which a full replica is avoided: at first, and after it has said so again and again.
const FULL_PAUSE: (f64, f64) = (0.1, 2.0);

const MEMORY_FULL: f64 = 0.9;
/// A new replica has its full share after this many seconds or this many answers.
const WARM_UP: (f64, f64) = (30.0, 64.0);
/// Seconds over which new text is spread evenly.
const WRITTEN_MEMORY: f64 = 60.0;
/// An engine that reports no capacity is first taken to have a large one.
const UNKNOWN_CACHE_TOKENS: u64 = 2_000_000;

impl Replica {
    pub fn new(id: ReplicaId, facts: ReplicaFacts) -> Self {
        Self {
            id,
            facts,
            available: false,
            index: Index::default(),
            model: PrefillModel::default(),
            curve: Curve::default(),
            presumed: false,
            backlog: Backlog::default(),
            pace: Pace::default(),
            peers: Peers::default(),
            in_flight: 0,
            streams: 0,
            context_bytes: 0,
            hold_time: 0.0,
            written: 0.0,
            written_at: 0.0,
            hits: (0.0, 0.0),
            joined: None,
            full: (0.0, 0.0),
            report: Report::default(),
            rest_until: 0.0,
            open_since: None,
            claimed: 0.0,
        }
    }

    pub fn serves(&self, job: &Job) -> bool {
        self.available
            && match job.only {
                Some(only) => only == self.id,
                None => self.facts.models.is_empty() || self.facts.models.contains(&job.model),
            }
    }

    /// Takes the pool's curve, unless it has a trusted one of its own.
    pub fn presume(&mut self, pool: &PrefillModel) {
        if !self.model.calibrated() {
            self.presumed = pool.calibrated();
            self.curve = if self.presumed { pool.curve } else { Curve::default() };
            self.backlog.reprice(&self.curve);
        }
    }

    pub fn send(&mut self, now: f64, key: u64, span: Span, sight: Sight) {
        self.backlog.push(now, key, span, sight, &self.curve);
        self.open_since = self.open_since.filter(|_| self.opens_in(now) == 0.0);
        let work = self.curve.work(span);
        let limit = now + self.backlog.left(now, &self.curve) + REST_LIMIT * self.curve.unit();
        self.rest_until = (self.rest_until.max(now) + (1.0 + REST) * work).min(limit);
    }

    pub fn learn(&mut self, now: f64, sample: Sample) {
        self.model.learn(now, sample);
        if self.model.calibrated() {
            self.curve = self.model.curve;
            self.backlog.reprice(&self.curve);
        }
    }

    /// Whether more prefill would slow its streams too much. With no target to go by, it gets a
    /// rest that is bounded by the prefill it has done, so that the guard costs little throughput.
    pub fn strained(&self, now: f64) -> bool {
        self.pace.behind(now)
            && (self.pace.has_target() || now < self.rest_until && self.facts.slots.is_none())
    }

    /// A replica that turns work away, or drops it, looks idle and would get more and more of it.
    pub fn turned_away(&mut self, now: f64) {
        if now >= self.full.0 {
            let pause = (2.0 * self.full.1).clamp(FULL_PAUSE.0, FULL_PAUSE.1);
            self.full = (now + pause, pause);
        }
    }

    pub fn size_index(&mut self, bytes_per_token: f64) {
        let ReplicaFacts { cache_tokens, slots, context_tokens, .. } = self.facts;
        let in_slots = slots.zip(context_tokens).map(|(slots, each)| u64::from(slots) * u64::from(each));
        let tokens = cache_tokens.or(in_slots).filter(|&tokens| tokens > 0).unwrap_or(UNKNOWN_CACHE_TOKENS);
        self.index.set_capacity(tokens as f64 * bytes_per_token);
    }

    /// The most jobs it may have at once.
    pub fn cap(&self, limits: &Limits) -> Option<u32> {
        let slots = self.facts.slots.filter(|&slots| slots > 0);
        slots.into_iter().chain(limits.max_in_flight).min()
    }

    /// Jobs from every source: this gateway, its peers, and whoever else the engine reports.
    pub fn load(&self, now: f64) -> f64 {
        let unknown = self.report(now).map_or(0.0, |report| report.running + report.waiting);
        f64::from(self.in_flight) + self.peers.in_flight(now) + unknown
    }

    /// Jobs queued in the engine that no gateway accounts for.
    pub fn unknown_waiting(&self, now: f64) -> f64 {
        self.report(now).map_or(0.0, |report| report.waiting)
    }

    pub fn window(&self) -> f64 {
        (WINDOW * self.curve.unit()).max(MIN_WINDOW)
    }

    /// Whether it can take no job until one of its own ends or speeds up, whatever its backlog.
    pub fn blocked(&self, now: f64, limits: &Limits, bytes_per_token: f64) -> bool {
        if self.cap(limits).is_some_and(|cap| self.in_flight >= cap) {
            return true;
        }
        // With nothing of ours to wait for, holding back would only yield to other people's traffic.
        self.in_flight > 0
            && (limits.stage == Stage::Mixed && self.strained(now)
                || self.short_of_memory(now, bytes_per_token))
    }

    pub fn short_of_memory(&self, now: f64, bytes_per_token: f64) -> bool {
        let used = || self.context_bytes as f64 + self.peers.context_bytes(now);
        let full = |tokens: u64| tokens > 0 && used() > MEMORY_FULL * tokens as f64 * bytes_per_token;
        let reported = self.report(now).and_then(|report| report.short_of_memory);
        // Slots have their memory set aside.
        self.facts.slots.is_none() && reported.unwrap_or_else(|| self.facts.cache_tokens.is_some_and(full))
    }

    /// Seconds until its backlog is short enough for another job. A replica of unknown speed is fed
    /// as fast as any could go, first tokens or not.
    pub fn opens_in(&self, now: f64) -> f64 {
        if self.model.calibrated() {
            (self.backlog.wait(now, &self.curve) - self.window()).max(0.0)
        } else {
            let windows = if self.presumed { PRESUMED_WINDOWS } else { UNKNOWN_WINDOWS };
            (self.backlog.left(now, &self.curve) - windows * self.window()).max(0.0)
        }
    }

    /// The share of a normal load that it should have, from 0 as it joins to 1.
    pub fn warmth(&self, now: f64) -> f64 {
        self.joined.map_or(1.0, |(at, answers)| {
            ((now - at) / WARM_UP.0).max(f64::from(answers) / WARM_UP.1).min(1.0)
        })
    }

    pub fn written(&self, now: f64) -> f64 {
        self.written / (1.0 + (now - self.written_at) / WRITTEN_MEMORY)
    }

    pub fn last_sent(&self) -> f64 {
        self.written_at
    }

    pub fn write(&mut self, now: f64, bytes: f64) {
        (self.written, self.written_at) = (self.written(now) + bytes, now);
    }

    /// A scrape is stale, so it only ever adds to the gateway's own exact counts.
    pub fn take_report(&mut self, now: f64, load: EngineLoad, usual: Span) {
        self.backlog.settle(now, &self.curve);
        let count = |count: Option<u32>| f64::from(count.unwrap_or(0).min(100_000));
        let known = f64::from(self.in_flight) + self.peers.in_flight(now);
        let unknown = (count(load.running) + count(load.waiting) - known).max(0.0);
        let waiting = (count(load.waiting) - self.backlog.len() as f64).max(0.0);
        // Calls that are not streamed look finished with prefill when they are not, and only this shows it.
        let own = (waiting - unknown)
            .min(f64::from(self.in_flight - self.streams) - self.backlog.len() as f64)
            .max(0.0);
        if own > 0.0 {
            self.backlog.resume(now, usual.times(own), &self.curve);
        }
        let waiting = waiting - own;
        let preempted =
            load.preemptions.zip(self.report.preemptions).is_some_and(|(now, before)| now > before);
        let full = load
            .kv_usage
            .filter(|usage| (0.0..=1.0).contains(usage))
            .map(|usage| f64::from(usage) >= MEMORY_FULL);
        self.report = Report {
            valid_until: now + REPORT_LIFE,
            waiting,
            running: (unknown - waiting).max(0.0),
            short_of_memory: preempted.then_some(true).or(full),
            preemptions: load.preemptions,
        };
    }

    pub fn snapshot(&self, now: f64, bytes_per_token: f64) -> ReplicaSnapshot {
        let unit_tokens = super::prefill::UNIT_BYTES / bytes_per_token;
        ReplicaSnapshot {
            id: self.id,
            in_flight: self.in_flight,
            prefilling: (self.in_flight - self.streams).min(self.backlog.len() as u32),
            backlog: duration(self.backlog.wait(now, &self.curve)),
            prefill_tokens_per_second: self.model.calibrated().then(|| unit_tokens / self.curve.unit()),
            token_gap: self.pace.last_gap().map(duration),
            hit_rate: (self.hits.1 > 0.0).then(|| self.hits.0 / self.hits.1),
            indexed_tokens: (self.index.held_bytes() / bytes_per_token) as u64,
            resident_tokens: 0,
            capacity_tokens: self.facts.cache_tokens,
            sequence_cap: None,
            samples: self.model.samples,
            warming: self.warmth(now) < 1.0,
        }
    }

    fn report(&self, now: f64) -> Option<&Report> {
        (now < self.report.valid_until).then_some(&self.report)
    }
}
