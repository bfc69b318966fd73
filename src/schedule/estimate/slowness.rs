//! Whether a replica is slower than its siblings, from measured times for like work.
//!
//! A fitted curve will not do for this: its slope over short prompts is mostly noise.

use std::collections::VecDeque;

use super::prefill::PrefillSample;

/// The time that one first token or whole response took, with what it depended on.
#[derive(Clone, Copy, Debug)]
pub struct TimedWork {
    at: f64,
    seconds: f64,
    /// The uncached text, its depth in the prompt and the output. Time grows no faster than any of them.
    sizes: [f64; 3],
    /// Grows with the other jobs on the worker.
    crowd: f64,
    from_dispatch: bool,
}

/// A worker's latest [`KEPT`] times, newest first.
#[derive(Debug, Default)]
pub(in crate::schedule) struct RecentWork(VecDeque<TimedWork>);

const KEPT: usize = 32;
const LIFE_SECONDS: f64 = 900.0;

/// A replica is judged on its latest times that have a match, and not on fewer than `LEAST_JUDGED`.
/// That is low because the scheduler soon sends a slow replica very little.
const JUDGED: usize = 12;
const LEAST_JUDGED: usize = 5;
/// The siblings' times that one time is compared with.
const LEAST_MATCHES: usize = 3;
const MOST_MATCHES: usize = 7;
/// Work is alike if no size differs by more than this factor.
const ALIKE: f64 = 2.0;
/// Added to both times, so that the jitter between very quick replicas makes no ratio.
const JITTER_SECONDS: f64 = 0.003;
/// A ratio above this counts only if five times in six are above it too.
const CLEARLY_SLOWER: f64 = 1.3;

impl RecentWork {
    pub fn add(&mut self, now: f64, sample: &PrefillSample, in_flight: u32) {
        let Some([length, depth]) = sample.span.sizes() else { return };
        self.0.truncate(KEPT - 1);
        self.0.push_front(TimedWork {
            at: now,
            seconds: sample.seconds + JITTER_SECONDS,
            sizes: [length, depth, sample.output + 1.0],
            crowd: f64::from(in_flight) + 2.0,
            from_dispatch: sample.from_dispatch,
        });
    }

    /// The latest times of a replica's workers, newest first.
    pub fn merge<'a>(workers: impl Iterator<Item = &'a Self>, now: f64) -> Vec<TimedWork> {
        let all = workers.flat_map(|recent| &recent.0).filter(|work| now - work.at < LIFE_SECONDS);
        let mut all: Vec<_> = all.copied().collect();
        all.sort_by(|a, b| b.at.total_cmp(&a.at));
        all.truncate(KEPT);
        all
    }
}

impl TimedWork {
    /// The largest factor by which the two differ in a size or in their crowd.
    fn distance(&self, other: &Self) -> f64 {
        let pairs = self.sizes.into_iter().zip(other.sizes).chain([(self.crowd, other.crowd)]);
        pairs.map(|(own, other)| own.max(other) / own.min(other)).fold(1.0, f64::max)
    }

    /// How long the most similar of `others` say that this work should take, with any doubt in its favour.
    fn expected_from(&self, others: &[Self]) -> Option<f64> {
        let others = others.iter().filter(|other| other.from_dispatch == self.from_dispatch);
        let mut alike: Vec<_> = others.map(|other| (self.distance(other), other)).collect();
        alike.retain(|(distance, _)| *distance <= ALIKE);
        alike.sort_by(|a, b| a.0.total_cmp(&b.0));
        let scaled = |(_, other): &(f64, &Self)| {
            let growth = self.sizes.into_iter().zip(other.sizes).map(|(own, other)| own / other);
            other.seconds * growth.fold(1.0, f64::max)
        };
        let mut times: Vec<_> = alike.iter().take(MOST_MATCHES).map(scaled).collect();
        times.sort_by(f64::total_cmp);
        (times.len() >= LEAST_MATCHES).then(|| times[times.len() / 2])
    }
}

/// How many times as long as its `siblings` a replica takes. `None` if the evidence is too thin or too mixed.
pub fn slowness(own: &[TimedWork], siblings: &[TimedWork]) -> Option<f64> {
    let ratio = |work: &TimedWork| Some(work.seconds / work.expected_from(siblings)?);
    let mut ratios: Vec<_> = own.iter().filter_map(ratio).take(JUDGED).collect();
    if ratios.len() < LEAST_JUDGED {
        return None;
    }
    ratios.sort_by(f64::total_cmp);
    let (low, median) = (ratios[ratios.len() / 6], ratios[(ratios.len() - 1) / 2]);
    (median <= CLEARLY_SLOWER || low > CLEARLY_SLOWER).then_some(median)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::super::prefill::Span;
    use super::*;

    /// An engine with 8 ms of latency, up to 6 ms of jitter, and a stall on one request in twenty.
    fn times(seed: u64, count: usize, bytes: Range<u32>, factor: f64) -> Vec<TimedWork> {
        let (mut random, mut recent) = (fastrand::Rng::with_seed(seed), RecentWork::default());
        for at in 0..count {
            let bytes = f64::from(random.u32(bytes.clone()));
            let stall = if random.u8(..20) == 0 { 0.2 } else { 0.0 };
            let sample = PrefillSample {
                span: Span::new(0.0, bytes),
                seconds: factor * (0.008 + bytes * 1e-5) + 0.006 * random.f64() + stall,
                from_dispatch: true,
                alone: true,
                output: 0.0,
                is_opaque: false,
            };
            recent.add(at as f64, &sample, 1);
        }
        RecentWork::merge([&recent].into_iter(), count as f64)
    }

    #[test]
    fn with_short_prompts_an_equal_replica_is_not_slow_and_a_slower_one_is() {
        for seed in 0..200 {
            let siblings =
                [times(seed + 1000, 40, 40..240, 1.0), times(seed + 2000, 40, 40..240, 1.0)].concat();
            let equal = slowness(&times(seed, 8, 40..240, 1.0), &siblings);
            assert!(equal.is_none_or(|ratio| ratio < 1.5), "{seed}: {equal:?}");
            let slower = slowness(&times(seed, 8, 40..240, 3.0), &siblings);
            assert!(slower.is_some_and(|ratio| ratio >= 1.5), "{seed}: {slower:?}");
        }
    }

    #[test]
    fn few_times_and_unlike_work_give_no_ratio() {
        let siblings = times(1, 40, 40..240, 1.0);
        assert_eq!(slowness(&times(2, LEAST_JUDGED - 1, 40..240, 3.0), &siblings), None);
        assert_eq!(slowness(&times(2, 40, 20_000..40_000, 1.0), &siblings), None);
    }
}
