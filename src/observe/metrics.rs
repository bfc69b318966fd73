//! Prometheus counters and histograms. Label values come from the config or from fixed lists,
//! never from a client. Gauges are read from their owners when `/metrics` is scraped.

use std::cell::RefCell;

use prometheus::proto::MetricFamily;
use prometheus::{
    CounterVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
};

use super::estimate::ENGINE_PHASES;
use super::series::{self, Labelled};
use super::{CacheResult, Phase, Record};
use crate::config::Config;

pub struct Metrics {
    pub registry: Registry,
    /// By `kind`: what was thrown away because its reader was too slow.
    pub dropped: IntCounterVec,
    /// By `result`.
    pub reloads: IntCounterVec,
    requests: IntCounterVec,
    on_time: IntCounterVec,
    tenant_on_time: IntCounterVec,
    failed_attempts: IntCounterVec,
    fallbacks: IntCounterVec,
    resumes: IntCounterVec,
    routes: IntCounterVec,
    holds: HistogramVec,
    cache: IntCounterVec,
    cache_age: HistogramVec,
    phases: Vec<Histogram>,
    /// For each of the engine's phases, as it reported it and as estimated.
    engine: [[Histogram; 2]; 3],
    stall: Histogram,
    blocked: Histogram,
    /// For each of `LINKS`.
    rtt: [Histogram; 2],
    retransmits: [IntCounter; 2],
    first_token: HistogramVec,
    token_gap: HistogramVec,
    total: HistogramVec,
    prediction_ratio: HistogramVec,
    predicted_seconds: CounterVec,
    predicted_tokens: IntCounterVec,
    /// Every family, so that none can be left out of a pruning.
    labelled: Vec<Box<dyn Labelled>>,
}

const SECONDS: &[f64] = &[
    0.0001, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0, 120.0,
    300.0,
];
const LINKS: [&str; 2] = ["client", "replica"];
const RATIOS: &[f64] = &[0.25, 0.5, 0.67, 0.8, 0.9, 1.0, 1.1, 1.2, 1.5, 2.0, 4.0];

impl Metrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let registry = Registry::new_custom(Some("hopwise".into()), None)?;
        let labelled = RefCell::new(Vec::<Box<dyn Labelled>>::new());
        let counter = |name: &str, labels: &[&str], help: &str| {
            let counter = IntCounterVec::new(Opts::new(name, help), labels)?;
            labelled.borrow_mut().push(Box::new(counter.clone()));
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let histogram = |name: &str, labels: &[&str], buckets: &[f64], help: &str| {
            let histogram =
                HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), labels)?;
            labelled.borrow_mut().push(Box::new(histogram.clone()));
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        let help = "Time from dispatch to first token, predicted and actual, over the same streams.";
        let predicted_seconds =
            CounterVec::new(Opts::new("prediction_first_token_seconds_total", help), &["pool", "kind"])?;
        labelled.borrow_mut().push(Box::new(predicted_seconds.clone()));
        registry.register(Box::new(predicted_seconds.clone()))?;
        let phases =
            histogram("phase_seconds", &["phase"], SECONDS, "Time in each phase before the first token.")?;
        let help = "Time in each of the engine's phases, as it reports it or as estimated.";
        let engine = histogram("engine_seconds", &["phase", "source"], SECONDS, help)?;
        let rtt = histogram("round_trip_seconds", &["link"], SECONDS, "The kernel's round-trip time.")?;
        let retransmits =
            counter("retransmits_total", &["link"], "TCP segments that the gateway sent again.")?;
        let plain =
            |name, help| histogram(name, &[], SECONDS, help).map(|all| all.with_label_values::<&str>(&[]));
        let by_class = &["pool", "class"];
        Ok(Self {
            engine: ENGINE_PHASES.map(|phase| {
                let phase = phase.trim_start_matches("engine-");
                ["engine", "estimate"].map(|source| engine.with_label_values(&[phase, source]))
            }),
            stall: plain("stall_seconds", "Each stream's longest wait for the replica between two tokens.")?,
            blocked: plain(
                "blocked_seconds",
                "Each answer's wait for a client that was not reading, if any.",
            )?,
            rtt: LINKS.map(|link| rtt.with_label_values(&[link])),
            retransmits: LINKS.map(|link| retransmits.with_label_values(&[link])),
            dropped: counter(
                "dropped_total",
                &["kind"],
                "Records thrown away because their reader was too slow.",
            )?,
            reloads: counter("reloads_total", &["result"], "Reloads of the config.")?,
            requests: counter(
                "requests_total",
                &["pool", "class", "endpoint", "status", "code"],
                "Requests by ending.",
            )?,
            on_time: counter(
                "target_requests_total",
                &["class", "on_time"],
                "Requests with a target, by whether they met it.",
            )?,
            tenant_on_time: counter(
                "tenant_target_requests_total",
                &["tenant", "class", "on_time"],
                "A tenant's requests with a target, by whether they met it.",
            )?,
            failed_attempts: counter(
                "failed_attempts_total",
                &["pool", "cause"],
                "Attempts that gave no first token.",
            )?,
            fallbacks: counter(
                "fallbacks_total",
                &["pool", "reason"],
                "Requests that left a pool for a fallback.",
            )?,
            resumes: counter(
                "resumes_total",
                &["pool", "result"],
                "Breaks in streams that may be resumed, by what came of each.",
            )?,
            routes: counter("routes_total", &["pool", "reason"], "Placements by reason.")?,
            holds: histogram(
                "held_seconds",
                &["pool"],
                SECONDS,
                "Time held for cache space, for the requests that were.",
            )?,
            cache: counter("cache_requests_total", &["result"], "Requests by what the response cache did.")?,
            cache_age: histogram(
                "cache_hit_age_seconds",
                &[],
                SECONDS,
                "Age of the answers served from the cache.",
            )?,
            phases: Phase::ALL.iter().map(|phase| phases.with_label_values(&[phase.name()])).collect(),
            first_token: histogram(
                "first_token_seconds",
                by_class,
                SECONDS,
                "From arrival to the first token of a stream.",
            )?,
            token_gap: histogram(
                "token_gap_seconds",
                by_class,
                SECONDS,
                "Each stream's mean time per later token.",
            )?,
            total: histogram(
                "request_seconds",
                by_class,
                SECONDS,
                "From arrival to the end of a whole answer.",
            )?,
            prediction_ratio: histogram(
                "prediction_ratio",
                &["pool"],
                RATIOS,
                "Predicted over actual first-token time.",
            )?,
            predicted_tokens: counter(
                "prediction_cached_tokens_total",
                &["pool", "kind"],
                "Cached prompt tokens, predicted and actual, where the engine reports them.",
            )?,
            predicted_seconds,
            labelled: labelled.take(),
            registry,
        })
    }

    /// Every series of what `config` has. A request that outlives a reload may have made others again.
    pub fn gather(&self, config: &Config) -> Vec<MetricFamily> {
        self.expect(config.classes.keys());
        let mut families = self.registry.gather();
        for family in &mut families {
            family.mut_metric().retain(|series| series::is_current(series, config));
        }
        families.retain(|family| !family.get_metric().is_empty());
        families
    }

    pub(super) fn prune(&self, config: &Config) {
        for family in &self.labelled {
            family.prune(config);
        }
    }

    pub(super) fn observe_tenant(&self, record: &Record, on_time: bool) {
        let [tenant, class] =
            [record.tenant.as_deref(), record.class.as_deref()].map(Option::unwrap_or_default);
        self.tenant_on_time.with_label_values(&[tenant, class, if on_time { "true" } else { "false" }]).inc();
    }

    /// Makes the series that alerts watch exist from zero, since `rate` cannot see the step that creates one.
    fn expect<'a>(&self, classes: impl Iterator<Item = &'a String>) {
        for class in classes {
            for met in ["true", "false"] {
                self.on_time.with_label_values(&[class, met]).inc_by(0);
            }
        }
        for kind in ["access_log", "trace"] {
            self.dropped.with_label_values(&[kind]).inc_by(0);
        }
    }

    pub(super) fn observe(&self, record: &Record, on_time: Option<bool>) {
        let (pool, class) = (record.pool.as_deref().unwrap_or(""), record.class.as_deref().unwrap_or(""));
        let endpoint = record.endpoint.map_or("other", |endpoint| endpoint.name());
        let mut status = itoa::Buffer::new();
        let ending = [pool, class, endpoint, status.format(record.outcome.status), record.outcome.code];
        self.requests.with_label_values(&ending).inc();
        if record.endpoint.is_none() {
            return;
        }
        for (phase, histogram) in Phase::ALL.into_iter().zip(&self.phases) {
            if let Some(spent) = record.timeline.spent(phase) {
                histogram.observe(spent.as_secs_f64());
            }
        }
        for (histogram, time) in [
            (&self.first_token, record.timeline.first_token.filter(|_| record.streamed)),
            (&self.token_gap, record.tpot()),
            (&self.total, record.timeline.total.filter(|_| record.outcome.is_ok())),
        ] {
            if let Some(time) = time {
                histogram.with_label_values(&[pool, class]).observe(time.as_secs_f64());
            }
        }
        if let Some(on_time) = on_time {
            self.on_time.with_label_values(&[class, if on_time { "true" } else { "false" }]).inc();
        }
        if let Some(held) = record.held() {
            self.holds.with_label_values(&[pool]).observe(held.as_secs_f64());
        }
        for left in &record.left {
            self.fallbacks.with_label_values(&[&*left.pool, left.reason]).inc();
        }
        for (place, attempt) in record.failed.iter().enumerate() {
            let left = record.left.iter().find(|left| place < left.failed_attempts);
            let pool = left.map_or(pool, |left| &*left.pool);
            self.failed_attempts.with_label_values(&[pool, attempt.cause]).inc();
        }
        for resume in &record.resumes {
            self.resumes.with_label_values(&[pool, resume.result.name()]).inc();
        }
        if let Some(result) = record.cache {
            self.cache.with_label_values(&[result.name()]).inc();
            if let CacheResult::Hit { age } = result {
                self.cache_age.with_label_values::<&str>(&[]).observe(age.as_secs_f64());
            }
        }
        self.observe_hops(record);
        self.observe_route(record, pool);
    }

    fn observe_hops(&self, record: &Record) {
        for (time, by_source) in record.engine_times().into_iter().zip(&self.engine) {
            if let Some(time) = time {
                by_source[usize::from(time.estimate)].observe(time.time.as_secs_f64());
            }
        }
        for (histogram, time) in [
            (&self.stall, record.stall),
            (&self.blocked, record.blocked.filter(|blocked| !blocked.is_zero())),
            (&self.rtt[0], record.client_link.rtt),
            (&self.rtt[1], record.replica_link.rtt),
        ] {
            if let Some(time) = time {
                histogram.observe(time.as_secs_f64());
            }
        }
        for (link, counter) in [record.client_link, record.replica_link].into_iter().zip(&self.retransmits) {
            if link.retransmits > 0 {
                counter.inc_by(link.retransmits.into());
            }
        }
    }

    fn observe_route(&self, record: &Record, pool: &str) {
        let Some(route) = &record.route else { return };
        self.routes.with_label_values(&[pool, route.reason]).inc();
        if let Some((predicted, actual)) = record.prediction().filter(|(_, actual)| !actual.is_zero()) {
            self.prediction_ratio.with_label_values(&[pool]).observe(predicted.div_duration_f64(actual));
            self.predicted_seconds.with_label_values(&[pool, "predicted"]).inc_by(predicted.as_secs_f64());
            self.predicted_seconds.with_label_values(&[pool, "actual"]).inc_by(actual.as_secs_f64());
        }
        if let Some(actual) = record.usage.cached {
            self.predicted_tokens
                .with_label_values(&[pool, "predicted"])
                .inc_by(route.chosen.cached_tokens.into());
            self.predicted_tokens.with_label_values(&[pool, "actual"]).inc_by(actual.into());
        }
    }
}
