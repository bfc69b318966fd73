//! One replica's results since it began to fail, beside its siblings' over the same time.

use std::time::Duration;

use super::{Observation, Subject};
use crate::schedule::ReplicaId;

pub(super) struct Suspect {
    pub replica: ReplicaId,
    /// Of its latest failure.
    pub last_model: u64,
    own: Counts,
    siblings: Counts,
    /// The failure rate of them all until then.
    earlier_rate: f64,
    failed_at: Duration,
    answers_in_a_row: u32,
    /// The latest different requests that it failed, and whether a sibling has completed one of them.
    failed_requests: Vec<u64>,
    is_proven: bool,
    /// The siblings' requests that it must still sit out, and how often it has had to.
    sits_out: usize,
    turns_out: u32,
    rest_until: Option<Duration>,
    rests: u32,
    /// While it has one request, and gets no other.
    trial_until: Duration,
    trial: Option<u64>,
    pub has_failed_trial: bool,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    failures: f64,
    answers: f64,
}

/// Evidence is the log of the odds against its failures being chance. These are 1 in 20, and 1 in 10,000.
const EVIDENCE_TO_SIT_OUT: f64 = 3.0;
const EVIDENCE_TO_EJECT: f64 = 9.2;

/// Sitting out costs little, so for that siblings with no failures are taken to have this rate at once.
const LEAST_RATE: f64 = 0.05;

/// It sits out this many requests for each replica of the pool, which keeps it under its even share, and
/// twice as many each time up to the most.
const FIRST_TURNS: usize = 2;
const MOST_TURNS: usize = 8;

const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);

/// While it still sits out after a rest, it goes on being shown as ejected for this long.
const SHOWN_FOR: Duration = Duration::from_secs(5);

/// A trial that has neither ended nor failed by then no longer keeps other requests away.
const LONGEST_TRIAL: Duration = Duration::from_secs(10);

const ANSWERS_TO_CLEAR: u32 = 8;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

/// One bad request may be sent again and again, so it takes this many different ones, or one that a sibling completes.
const REQUESTS_TO_EJECT: usize = 4;

/// The siblings' results after which `earlier_rate` counts half.
const EARLIER_RESULTS: f64 = 32.0;

/// Counts are halved at this many, so that they follow a change.
const MOST_RESULTS: f64 = 128.0;

impl Suspect {
    pub fn new(replica: ReplicaId, earlier_rate: f64) -> Self {
        Self {
            replica,
            last_model: 0,
            own: Counts::default(),
            siblings: Counts::default(),
            earlier_rate,
            failed_at: Duration::ZERO,
            answers_in_a_row: 0,
            failed_requests: Vec::new(),
            is_proven: false,
            sits_out: 0,
            turns_out: 0,
            rest_until: None,
            rests: 0,
            trial_until: Duration::ZERO,
            trial: None,
            has_failed_trial: false,
        }
    }

    pub fn observe_own(
        &mut self,
        now: Duration,
        subject: Subject,
        observation: Observation,
        replicas: usize,
    ) {
        match observation {
            Observation::Sent if self.turns_out > 0 && self.is_failing() => {
                self.trial_until = now + LONGEST_TRIAL;
                self.trial = Some(subject.request);
            }
            Observation::Sent | Observation::Began(_) => (),
            Observation::Completed => {
                self.own.add(0.0, 1.0);
                self.answers_in_a_row += 1;
                self.has_failed_trial = false;
                self.trial_until = Duration::ZERO;
            }
            Observation::Failed { .. } => self.fail(now, subject, replicas),
            Observation::Excused => {
                self.own.add(-1.0, 0.0);
                self.failed_requests.retain(|request| *request != subject.request);
                if !self.stands_out() {
                    self.sits_out = 0;
                }
            }
            Observation::Rejected | Observation::Dropped => self.trial_until = Duration::ZERO,
        }
    }

    /// A sibling's answer counts from its beginning, since its end may be minutes away.
    pub fn observe_sibling(&mut self, subject: Subject, observation: Observation) {
        match observation {
            Observation::Began(_) => self.siblings.add(0.0, 1.0),
            Observation::Failed { had_begun } => self.siblings.add(1.0, if had_begun { -1.0 } else { 0.0 }),
            Observation::Completed => self.is_proven |= self.failed_requests.contains(&subject.request),
            Observation::Sent => self.sits_out = self.sits_out.saturating_sub(1),
            _ => (),
        }
    }

    /// Whether its latest result was a failure.
    pub fn is_failing(&self) -> bool {
        self.answers_in_a_row == 0
    }

    pub fn stands_out(&self) -> bool {
        let rate = self.siblings.failures / self.siblings.total().max(1.0);
        self.own.failures >= 2.0 && self.evidence(rate.max(LEAST_RATE)) >= EVIDENCE_TO_SIT_OUT
    }

    pub fn is_shunned(&self, now: Duration) -> bool {
        self.sits_out > 0 || self.is_resting(now) || now < self.trial_until
    }

    pub fn is_ejected(&self, now: Duration) -> bool {
        self.rest_until.is_some_and(|until| now < until || (self.sits_out > 0 && now < until + SHOWN_FOR))
    }

    pub fn is_cleared(&self) -> bool {
        self.own.failures < 0.5 || self.answers_in_a_row >= ANSWERS_TO_CLEAR
    }

    pub fn is_forgotten(&self, now: Duration) -> bool {
        now >= self.failed_at + FORGOTTEN_AFTER
    }

    fn is_resting(&self, now: Duration) -> bool {
        self.rest_until.is_some_and(|until| now < until)
    }

    fn fail(&mut self, now: Duration, subject: Subject, replicas: usize) {
        self.own.add(1.0, 0.0);
        self.failed_at = now;
        self.has_failed_trial |= self.trial == Some(subject.request);
        self.last_model = subject.model;
        self.answers_in_a_row = 0;
        self.trial_until = Duration::ZERO;
        self.failed_requests.retain(|request| *request != subject.request);
        self.failed_requests.insert(0, subject.request);
        self.failed_requests.truncate(REQUESTS_TO_EJECT);
        // Requests that it already had when it was stopped make neither any longer.
        if self.sits_out == 0 && self.stands_out() {
            self.sits_out = replicas * (FIRST_TURNS << self.turns_out.min(8)).min(MOST_TURNS);
            self.turns_out += 1;
        }
        if !self.is_resting(now) && self.is_outlier() {
            self.rest_until = Some(now + (FIRST_REST * (1 << self.rests.min(8))).min(LONGEST_REST));
            self.rests += 1;
        }
    }

    /// The siblings must have shown, since it began to fail, that they do better.
    fn is_outlier(&self) -> bool {
        let rate = (self.siblings.failures + 1.0) / (self.siblings.total() + 2.0);
        (self.is_proven || self.failed_requests.len() == REQUESTS_TO_EJECT)
            && self.siblings.answers > self.siblings.failures
            && self.evidence(rate) >= EVIDENCE_TO_EJECT
    }

    /// Chernoff's bound on failing this often by chance, if its true rate were that of its siblings.
    fn evidence(&self, sibling_rate: f64) -> f64 {
        let earlier = self.earlier_rate * EARLIER_RESULTS / (EARLIER_RESULTS + self.siblings.total());
        let (expected, Counts { failures, answers }) = (sibling_rate.max(earlier), self.own);
        let rate = failures / self.own.total().max(1.0);
        if rate <= expected {
            return 0.0;
        }
        let for_answers = if answers > 0.0 { answers * ((1.0 - rate) / (1.0 - expected)).ln() } else { 0.0 };
        failures * (rate / expected).ln() + for_answers
    }
}

impl Counts {
    fn total(self) -> f64 {
        self.failures + self.answers
    }

    fn add(&mut self, failures: f64, answers: f64) {
        let keep = if self.total() >= MOST_RESULTS { 0.5 } else { 1.0 };
        self.failures = (self.failures * keep + failures).max(0.0);
        self.answers = (self.answers * keep + answers).max(0.0);
    }
}
