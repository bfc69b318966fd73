//! Compares the two sides of a canary, so that no one tenant can make the candidate look bad or good.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::config::Canary;

/// How one request went.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub tenant: u64,
    pub conversation: u64,
    pub ended: Instant,
    pub failed: bool,
    /// First token, token gap and total.
    pub times: [Option<Duration>; 3],
}

/// The samples of both sides, oldest first.
pub(super) struct Evidence<'a> {
    pub baseline: Vec<&'a Sample>,
    pub candidate: Vec<&'a Sample>,
}

#[derive(Debug, Serialize)]
pub struct Score {
    pub samples: usize,
    pub error_rate: f64,
    pub ttft_ms: Option<Spread>,
    pub tpot_ms: Option<Spread>,
    pub total_ms: Option<Spread>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    pub samples: usize,
    pub p50: f64,
    pub p95: f64,
}

struct Breach {
    text: String,
    /// The place of the time in a sample, and the most milliseconds allowed. `None` for errors.
    slow: Option<(usize, f64)>,
}

/// A slowdown of less than this is noise, whatever its ratio.
const NOISE_MS: f64 = 5.0;

/// A tenant that has sent nothing for this long has no say against a breach.
pub(super) const RECENT: Duration = Duration::from_secs(300);

/// A tenant with this many times the samples of the only other one floods it.
const FLOOD: usize = 3;

impl Evidence<'_> {
    /// The reason to roll back, if there is one.
    pub fn verdict(&self, limits: &Canary, enough: usize, now: Instant) -> Option<String> {
        let confirmed = |evidence: &Self| {
            evidence.breach(limits, enough).filter(|breach| evidence.confirms(breach, limits, now))
        };
        if let Some(breach) = confirmed(self) {
            return Some(breach.text);
        }
        // One tenant may hide a breach by doing well on the candidate, or badly on the baseline.
        let slowest = |time: usize| self.baseline.iter().max_by_key(|sample| sample.times[time]);
        let mut suspects =
            vec![commonest(&self.candidate, |_| true), commonest(&self.baseline, |sample| sample.failed)];
        suspects.extend([0, 1, 2].map(|time| Some(slowest(time)?.tenant)));
        suspects.sort_unstable();
        suspects.dedup();
        suspects.into_iter().flatten().find_map(|suspect| {
            let rest = self.filter(|sample| sample.tenant != suspect);
            let breach = confirmed(&rest)?;
            // One tenant's word against another's counts only for requests that fail, and that the baseline serves.
            let is_drowned_out = breach.slow.is_none()
                && self.len() - rest.len() > FLOOD * rest.len()
                && rest.baseline.iter().filter(|sample| !sample.failed).count() >= enough;
            (is_drowned_out || rest.has_several_tenants(now)).then_some(breach.text)
        })
    }

    /// Whether the other tenants see a breach too, without the one that has most to do with it.
    fn confirms(&self, breach: &Breach, limits: &Canary, now: Instant) -> bool {
        let is_bad = |sample: &Sample| match breach.slow {
            None => sample.failed,
            Some((time, most)) => sample.times[time].is_some_and(|time| time.as_secs_f64() * 1e3 > most),
        };
        let is_seen_without = |tenant: u64| {
            let others = self.filter(|sample| sample.tenant != tenant && now < sample.ended + RECENT);
            others.len() == 0 || others.breach(limits, 1).is_some()
        };
        let Some(worst) = commonest(&self.candidate, is_bad) else { return false };
        if breach.slow.is_none() {
            return is_seen_without(worst) || self.has_stopped_answering(worst);
        }
        // Many quick requests to the baseline would make any candidate look slow.
        let busiest = commonest(&self.baseline, |_| true).unwrap_or(worst);
        let without_busiest = self.filter(|sample| sample.tenant != busiest);
        is_seen_without(worst) && (without_busiest.candidate.is_empty() || is_seen_without(busiest))
    }

    /// Whether the candidate's last answer was to this tenant, which the baseline has gone on serving.
    fn has_stopped_answering(&self, tenant: u64) -> bool {
        let Some(last) = self.candidate.iter().rfind(|sample| !sample.failed) else { return true };
        let had_answers = self.candidate.iter().any(|sample| sample.tenant == tenant && !sample.failed);
        let own = |sample: &&&Sample| sample.tenant == tenant;
        let first_failure = self.candidate.iter().filter(own).find(|sample| sample.failed);
        had_answers
            && first_failure.is_some_and(|failure| failure.ended >= last.ended)
            && self
                .baseline
                .iter()
                .rfind(own)
                .is_some_and(|sample| !sample.failed && sample.ended > last.ended)
    }

    fn breach(&self, limits: &Canary, enough: usize) -> Option<Breach> {
        if self.candidate.len() < enough {
            return None;
        }
        let (baseline, candidate) = (score(&self.baseline), score(&self.candidate));
        // What the baseline fails as well is the fleet's trouble, not the candidate's.
        let excess = candidate.error_rate - baseline.error_rate;
        if candidate.samples >= enough && limits.max_error_rate.is_some_and(|most| excess > most) {
            let [new, old] = [candidate.error_rate, baseline.error_rate].map(|rate| rate * 100.0);
            let text = format!("max_error_rate: {new:.1}% against the baseline's {old:.1}%");
            return Some(Breach { text, slow: None });
        }
        let ratios = [
            ("max_ttft_ratio", limits.max_ttft_ratio, baseline.ttft_ms, candidate.ttft_ms),
            ("max_tpot_ratio", limits.max_tpot_ratio, baseline.tpot_ms, candidate.tpot_ms),
            ("max_total_ratio", limits.max_total_ratio, baseline.total_ms, candidate.total_ms),
        ];
        ratios.into_iter().enumerate().find_map(|(time, (name, ratio, old, new))| {
            let (old, new) = (old?, new?);
            let most = (old.p95 * ratio?).max(old.p95 + NOISE_MS);
            (old.samples.min(new.samples) >= enough && new.p95 > most).then(|| Breach {
                text: format!("{name}: a p95 of {:.0} ms against the baseline's {:.0} ms", new.p95, old.p95),
                slow: Some((time, most)),
            })
        })
    }

    fn has_several_tenants(&self, now: Instant) -> bool {
        let recent = self.candidate.iter().filter(|sample| now < sample.ended + RECENT);
        let mut tenants = recent.map(|sample| sample.tenant);
        tenants.next().is_some_and(|first| tenants.any(|tenant| tenant != first))
    }

    fn len(&self) -> usize {
        self.baseline.len() + self.candidate.len()
    }

    fn filter(&self, keep: impl Fn(&Sample) -> bool) -> Self {
        let [baseline, candidate] = [&self.baseline, &self.candidate]
            .map(|side| side.iter().copied().filter(|sample| keep(sample)).collect());
        Self { baseline, candidate }
    }
}

pub(super) fn score(samples: &[&Sample]) -> Score {
    let answers: Vec<_> = samples.iter().filter(|sample| !sample.failed).collect();
    let [ttft_ms, tpot_ms, total_ms] = [0, 1, 2].map(|kind| {
        let mut times: Vec<_> = answers.iter().filter_map(|sample| sample.times[kind]).collect();
        let last = times.len().checked_sub(1)?;
        let [p50, p95] =
            [50, 95].map(|percent| times.select_nth_unstable(last * percent / 100).1.as_secs_f64() * 1e3);
        Some(Spread { samples: times.len(), p50, p95 })
    });
    let failed = count_failures(samples, answers.len());
    let samples = answers.len() + failed;
    Score { samples, error_rate: failed as f64 / samples.max(1) as f64, ttft_ms, tpot_ms, total_ms }
}

/// A conversation that always fails, on a side that answers others, may be bad everywhere. It is only ever
/// sent to one side, so it counts once however often it is tried.
fn count_failures(samples: &[&Sample], answers: usize) -> usize {
    if answers == 0 || answers == samples.len() {
        return samples.len() - answers;
    }
    let answered: FxHashSet<_> =
        samples.iter().filter(|sample| !sample.failed).map(|sample| sample.conversation).collect();
    let mut seen = FxHashSet::default();
    let failures = samples.iter().filter(|sample| sample.failed).map(|sample| sample.conversation);
    failures.filter(|conversation| answered.contains(conversation) || seen.insert(*conversation)).count()
}

/// The tenant with the most samples that match.
fn commonest(samples: &[&Sample], matches: impl Fn(&Sample) -> bool) -> Option<u64> {
    let mut counts = FxHashMap::<u64, usize>::default();
    for sample in samples.iter().filter(|sample| matches(sample)) {
        *counts.entry(sample.tenant).or_default() += 1;
    }
    counts.into_iter().max_by_key(|(tenant, count)| (*count, *tenant)).map(|(tenant, _)| tenant)
}
