//! The finished requests that can still be looked up, and the recent past in figures.
//!
//! Keeping a record is a few stores under one lock. All sorting and summing waits until someone asks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::slowest::{SlowRequest, Slowest};
use super::{CacheResult, EndedBy, FairBuffer, Record};

/// With about 1.2 KB a record, these hold 9 MB at most. The tenant that holds the most makes room.
const RECENT: usize = 4096;
const TROUBLED: usize = 1024;
const MINUTES: u64 = 60;

/// Percentiles are kept for this many steps, at about 30 KB a step that had requests.
pub const STEP: Duration = Duration::from_secs(5);
pub const STEPS: u64 = 60;

/// Longer times count as this, in microseconds.
const LONGEST: u64 = 3_600_000_000;

pub struct History {
    began: Instant,
    kept: Mutex<Kept>,
}

struct Kept {
    recent: FairBuffer<Arc<Record>>,
    /// Those that were late or did not end well, so that a flood of good ones does not push them out.
    troubled: FairBuffer<Arc<Record>>,
    /// One in which nothing ended is left out.
    minutes: VecDeque<Period<Minute>>,
    steps: VecDeque<Period<Step>>,
}

struct Period<T> {
    /// Counted from `began`.
    number: u64,
    figures: T,
}

#[derive(Default)]
struct Minute {
    slowest: Slowest,
    /// One for each class, and those come from the config.
    scores: Vec<Score>,
    /// By [`Record::tenant_key`]. One for each tenant that sent anything, and those come from the config.
    tallies: FxHashMap<u64, Tally>,
}

/// How a tenant's requests ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub requests: u32,
    /// Refused by its own limits or budget. A replica's 429 is not that.
    pub limited: u32,
    pub failed: u32,
    /// Those that the response cache could have answered, and those that it did.
    pub cacheable: u32,
    pub cached: u32,
}

/// The requests of a class that had a target. Those with no class have an empty name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Score {
    pub class: String,
    pub judged: u64,
    pub late: u64,
}

/// The requests that ended in one [`STEP`].
#[derive(Clone, Default)]
pub struct Step {
    pub requests: u64,
    pub failed: u64,
    pub first_token: Times,
    pub token_gap: Times,
    /// The waits for answers that were not streamed. Those include decode, so they are kept apart.
    pub answer: Times,
}

/// Times, to two digits.
#[derive(Clone, Default)]
pub struct Times(Option<Histogram<u32>>);

impl Default for History {
    fn default() -> Self {
        let kept = Kept {
            recent: FairBuffer::new(RECENT),
            troubled: FairBuffer::new(TROUBLED),
            minutes: VecDeque::new(),
            steps: VecDeque::new(),
        };
        Self { began: Instant::now(), kept: Mutex::new(kept) }
    }
}

impl History {
    /// `on_time` is what it counts as for its class.
    pub(super) fn keep(&self, record: Arc<Record>, on_time: Option<bool>) {
        // Its own end tells the time, which spares reading the clock.
        let (ended, tenant) = (record.ended_at(), record.tenant_key());
        let is_troubled =
            !record.outcome.is_ok() || on_time == Some(false) || record.on_time() == Some(false);
        let (age, wait) = (ended.saturating_duration_since(self.began).as_secs(), record.wait());
        let mut kept = self.kept.lock();
        if let Some(step) = latest(&mut kept.steps, age / STEP.as_secs(), STEPS + 1) {
            step.requests += 1;
            step.failed += u64::from(record.outcome.is_failure());
            step.first_token.add(record.timeline.first_token.filter(|_| record.streamed));
            step.token_gap.add(record.tpot());
            step.answer
                .add(record.timeline.first_token.filter(|_| !record.streamed && record.outcome.is_ok()));
        }
        if let Some(minute) = latest(&mut kept.minutes, age / 60, MINUTES) {
            if let Some(on_time) = on_time {
                add_score(&mut minute.scores, record.class.as_deref().unwrap_or(""), 1, u64::from(!on_time));
            }
            minute.tallies.entry(tenant).or_default().add(Tally::of(&record));
            minute.slowest.offer(tenant, SlowRequest { wait, record: record.clone() });
        }
        let (mut old_troubled, mut old_recent) = (None, None);
        if is_troubled {
            // A tenant's failures are a holding of their own, so that a flood of its 429s leaves them.
            let holding = if record.outcome.is_failure() { !tenant } else { tenant };
            kept.troubled.push(holding, record.clone(), 1, |old| old_troubled = Some(old));
        }
        kept.recent.push(tenant, record, 1, |old| old_recent = Some(old));
        // Freeing them is the dearest part, and needs no lock.
        drop(kept);
        drop((old_troubled, old_recent));
    }

    /// Newest first, as are the troubled.
    pub fn recent(&self) -> Vec<Arc<Record>> {
        self.kept.lock().recent.items().into_iter().rev().cloned().collect()
    }

    pub fn troubled(&self) -> Vec<Arc<Record>> {
        self.kept.lock().troubled.items().into_iter().rev().cloned().collect()
    }

    /// Each minute's slowest over the last hour, slowest first.
    pub fn slowest(&self, now: Instant) -> Vec<Arc<Record>> {
        let mut all = Vec::new();
        self.each_minute(now, MINUTES, |minute| all.extend(minute.slowest.iter().cloned()));
        all.sort_by_key(|slow| std::cmp::Reverse(slow.wait));
        all.into_iter().map(|slow| slow.record).collect()
    }

    /// Each tenant's newest request with this id or trace id, in the order in which the tenants first used it.
    /// Clients choose ids, so one may copy another's.
    pub fn find(&self, id: &str, now: Instant) -> Vec<Arc<Record>> {
        let mut found: Vec<Arc<Record>> = Vec::new();
        for record in self.all_with_id(id, now) {
            match found.iter_mut().find(|earlier| earlier.tenant == record.tenant) {
                Some(earlier) => *earlier = record,
                None => found.push(record),
            }
        }
        found
    }

    /// Every request with this id or trace id, oldest first. One that is in several views comes several times.
    pub fn all_with_id(&self, id: &str, now: Instant) -> Vec<Arc<Record>> {
        let mut trace = [0; 16];
        let trace = hex::decode_to_slice(id, &mut trace).ok().map(|()| trace);
        let mut all = [self.recent(), self.troubled(), self.slowest(now)].concat();
        all.retain(|record| record.id == id || Some(record.trace.trace) == trace);
        all.sort_by_key(|record| record.timeline.start);
        all
    }

    /// The last hour's requests, by [`Record::tenant_key`].
    pub fn tallies(&self, now: Instant) -> FxHashMap<u64, Tally> {
        let current = now.saturating_duration_since(self.began).as_secs() / 60;
        let mut sums = FxHashMap::<u64, Tally>::default();
        // A minute at a time, so that no request waits for the whole sum.
        for number in current.saturating_sub(MINUTES - 1)..=current {
            let kept = self.kept.lock();
            let minute = kept.minutes.iter().find(|minute| minute.number == number);
            for (tenant, tally) in minute.iter().flat_map(|minute| &minute.figures.tallies) {
                sums.entry(*tenant).or_default().add(*tally);
            }
        }
        sums
    }

    /// Each class's score over the current minute and those before it, `minutes` in all.
    pub fn scores(&self, now: Instant, minutes: u64) -> Vec<Score> {
        let mut sums = Vec::new();
        self.each_minute(now, minutes, |minute| {
            for score in &minute.scores {
                add_score(&mut sums, &score.class, score.judged, score.late);
            }
        });
        sums
    }

    /// The last [`STEPS`] steps, or as many as there have been, oldest first. The last is still
    /// running, and has lasted for the time that is also returned.
    pub fn steps(&self, now: Instant) -> (Vec<Step>, Duration) {
        let age = now.saturating_duration_since(self.began);
        let current = age.as_secs() / STEP.as_secs();
        // One at a time, so that no request waits for all of them to be copied.
        let step = |number| {
            let kept = self.kept.lock();
            let step = kept.steps.iter().find(|step| step.number == number);
            step.map(|step| step.figures.clone()).unwrap_or_default()
        };
        let steps = (current.saturating_sub(STEPS - 1)..=current).map(step).collect();
        (steps, age - Duration::from_secs(current * STEP.as_secs()))
    }

    fn each_minute(&self, now: Instant, count: u64, mut visit: impl FnMut(&Minute)) {
        let current = now.saturating_duration_since(self.began).as_secs() / 60;
        let kept = self.kept.lock();
        for minute in kept.minutes.iter().filter(|minute| minute.number + count > current) {
            visit(&minute.figures);
        }
    }
}

impl Tally {
    fn of(record: &Record) -> Self {
        let outcome = record.outcome;
        Self {
            requests: 1,
            limited: (outcome.status == 429 && outcome.by == EndedBy::Gateway).into(),
            failed: outcome.is_failure().into(),
            cacheable: record.cache.is_some_and(|result| result != CacheResult::Bypass).into(),
            cached: matches!(record.cache, Some(CacheResult::Hit { .. } | CacheResult::Joined)).into(),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.limited = self.limited.saturating_add(other.limited);
        self.failed = self.failed.saturating_add(other.failed);
        self.cacheable = self.cacheable.saturating_add(other.cacheable);
        self.cached = self.cached.saturating_add(other.cached);
    }
}

impl Step {
    pub fn merge(&mut self, other: &Self) {
        self.requests += other.requests;
        self.failed += other.failed;
        for (mine, theirs) in [
            (&mut self.first_token, &other.first_token),
            (&mut self.token_gap, &other.token_gap),
            (&mut self.answer, &other.answer),
        ] {
            match (&mut mine.0, &theirs.0) {
                // Both have the same bounds, so this cannot fail.
                (Some(mine), Some(theirs)) => drop(mine.add(theirs)),
                (mine @ None, theirs) => mine.clone_from(theirs),
                (Some(_), None) => (),
            }
        }
    }
}

impl Times {
    fn add(&mut self, time: Option<Duration>) {
        let Some(time) = time else { return };
        self.0 = self.0.take().or_else(|| Histogram::new_with_max(LONGEST, 2).ok());
        if let Some(times) = &mut self.0 {
            times.saturating_record(time.as_micros() as u64);
        }
    }

    pub fn quantile(&self, quantile: f64) -> Option<Duration> {
        self.0.as_ref().map(|times| Duration::from_micros(times.value_at_quantile(quantile)))
    }
}

/// The slot for `number`, which is begun if it is new. A record that is overtaken by a later one joins that one's.
fn latest<T: Default>(slots: &mut VecDeque<Period<T>>, number: u64, keep: u64) -> Option<&mut T> {
    if slots.back().is_none_or(|last| last.number < number) {
        slots.retain(|slot| slot.number + keep > number);
        slots.push_back(Period { number, figures: T::default() });
    }
    slots.back_mut().map(|slot| &mut slot.figures)
}

fn add_score(scores: &mut Vec<Score>, class: &str, judged: u64, late: u64) {
    match scores.iter_mut().find(|score| score.class == class) {
        Some(score) => {
            score.judged += judged;
            score.late += late;
        }
        None => scores.push(Score { class: class.to_owned(), judged, late }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::slowest::SLOWEST_A_MINUTE;
    use crate::observe::tests::{ms, served};

    /// Keeps a request that ends `seconds` after the history began.
    fn keep(history: &History, id: &str, seconds: u64, wait: u64, on_time: Option<bool>) {
        let mut record = Record { id: id.into(), class: Some("c".into()), ..served() };
        record.timeline.start = history.began + Duration::from_secs(seconds);
        record.timeline.first_token = Some(ms(wait));
        record.timeline.total = Some(Duration::ZERO);
        history.keep(Arc::new(record), on_time);
    }

    #[test]
    fn a_flood_pushes_out_neither_the_slowest_nor_the_late_and_stays_bounded() {
        let history = History::default();
        keep(&history, "slow", 0, 900, None);
        for _ in 0..SLOWEST_A_MINUTE {
            keep(&history, "middling", 0, 50, None);
        }
        keep(&history, "late", 0, 5, Some(false));
        keep(&history, "plain", 0, 5, None);
        for _ in 0..RECENT {
            keep(&history, "flood", 1, 10, Some(true));
        }
        let found = ["slow", "late", "plain"].map(|id| !history.find(id, history.began).is_empty());
        assert_eq!(found, [true, true, false]);
        let slowest = history.slowest(history.began);
        assert_eq!(
            (history.recent().len(), slowest.len(), &*slowest[0].id),
            (RECENT, SLOWEST_A_MINUTE, "slow")
        );
    }

    #[test]
    fn a_tenants_flood_of_any_kind_leaves_anothers_records_in_every_view() {
        let history = History::default();
        let keep = |tenant: &str, wait, on_time| {
            let mut record = Record { tenant: Some(tenant.into()), ..served() };
            record.timeline.first_token = Some(ms(wait));
            history.keep(Arc::new(record), Some(on_time));
        };
        keep("quiet", 5, false);
        for _ in 0..2 * RECENT {
            keep("flood", 900, false);
        }
        let views = [history.recent(), history.troubled(), history.slowest(history.began)];
        assert_eq!(views.each_ref().map(Vec::len), [RECENT, TROUBLED, SLOWEST_A_MINUTE]);
        assert!(views.iter().all(|view| view.last().unwrap().tenant.as_deref() == Some("quiet")));
        let found = history.find("id", history.began);
        assert_eq!(
            found.iter().flat_map(|record| record.tenant.as_deref()).collect::<Vec<_>>(),
            ["quiet", "flood"]
        );
    }

    #[test]
    fn a_tenants_refusals_leave_its_failure_and_only_the_gateways_own_count_as_limited() {
        let history = History::default();
        let keep = |status, code, by| {
            let outcome = crate::observe::Outcome { status, code, by };
            history.keep(Arc::new(Record { tenant: Some("t".into()), outcome, ..served() }), None);
        };
        keep(502, "replica_failed", EndedBy::Replica);
        keep(429, "replica_rejected", EndedBy::Replica);
        for _ in 0..5000 {
            keep(429, "rate_limit_exceeded", EndedBy::Gateway);
        }
        assert_eq!(history.troubled().last().unwrap().outcome.status, 502);
        let tally =
            history.tallies(history.began + Duration::from_secs(60))[&crate::observe::tenant_key("t")];
        assert_eq!((tally.requests, tally.limited, tally.failed), (5002, 5000, 1));
        assert!(history.tallies(history.began + Duration::from_secs(4000)).is_empty());
    }

    #[test]
    fn figures_age_out_even_if_nothing_more_comes() {
        let history = History::default();
        keep(&history, "a", 0, 100, Some(false));
        keep(&history, "b", 600, 200, Some(true));
        let at = |seconds| history.began + Duration::from_secs(seconds);
        let score = |judged, late| vec![Score { class: "c".into(), judged, late }];
        assert_eq!((history.scores(at(601), 5), history.scores(at(601), 60)), (score(1, 0), score(2, 1)));
        let (steps, running) = history.steps(at(606));
        let median = steps[steps.len() - 2].first_token.quantile(0.5).unwrap();
        assert!(median.abs_diff(ms(200)) < ms(2) && running == Duration::from_secs(1));
        assert_eq!((steps.len() as u64, steps.iter().map(|step| step.requests).sum()), (STEPS, 1u64));
        assert!(history.slowest(at(4300)).is_empty() && history.scores(at(4300), 60).is_empty());
        for step in 0..2000 {
            keep(&history, "c", 601 + 5 * step, 1, None);
        }
        let kept = history.kept.lock();
        assert_eq!((kept.minutes.len() as u64, kept.steps.len() as u64), (MINUTES, STEPS + 1));
    }
}
