//! Health by results: each replica is judged against its siblings on like requests. No I/O and no clock.
//!
//! A replica that fails more than its siblings first sits out a few requests. Those go to the siblings,
//! which shows whether the fault is its own. If it is, the replica is ejected, for longer each time, and
//! between rests it gets one request as a trial.

mod suspect;
#[cfg(test)]
mod tests;

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::schedule::{ReplicaId, Shunned};
use suspect::Suspect;

#[derive(Default)]
pub struct OutlierDetector {
    /// By [`Job::kind`](crate::schedule::Job::kind). All are forgotten when they have `MAX_ENTRIES` in all.
    kinds: FxHashMap<u64, Peers>,
    entries: usize,
    /// For a replica that fails one model after another.
    all_models: Peers,
    /// Something may have changed that [`OutlierDetector::standings`] would show.
    is_stale: bool,
}

/// One request on one replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject {
    pub replica: ReplicaId,
    pub kind: u64,
    pub model: u64,
    /// Equal for repeats of one request.
    pub request: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Observation {
    Sent,
    /// The answer began, after this long.
    Began(Duration),
    /// It ended whole and valid.
    Completed,
    Failed {
        had_begun: bool,
    },
    /// The replica blamed the request, and was believed.
    Rejected,
    /// A failure that was reported is no longer held against it: the request failed wherever it went, or
    /// its answer came after all.
    Excused,
    /// It ended in a way that says nothing of the replica.
    Dropped,
}

/// What its results have earned a replica.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub shunned: Shunned,
    /// The models for which it is ejected.
    pub ejected_models: Vec<u64>,
    pub is_ejected_for_all: bool,
    /// It has answered nothing since it began to fail.
    pub answers_nothing: bool,
}

/// The replicas that serve one kind of request.
#[derive(Default)]
struct Peers {
    model: u64,
    /// The share of recent requests that failed.
    failure_rate: f64,
    /// About the longest that an answer has lately taken to begin.
    usual_wait: Duration,
    /// Who last began an answer, and when.
    last_answer: Option<(ReplicaId, Duration)>,
    answered_at: FxHashMap<ReplicaId, Duration>,
    suspects: Vec<Suspect>,
    rejecters: Vec<Rejecter>,
}

/// A replica whose latest results are all rejections.
struct Rejecter {
    replica: ReplicaId,
    /// Below zero after a sibling has agreed with it.
    count: i32,
    has_sibling_answered: bool,
    /// Until a sibling has had a result, so that there is something to compare with.
    is_shunned: bool,
    /// Of its first and its latest rejection.
    since: Duration,
    at: Duration,
}

/// About 50 bytes each.
const MAX_ENTRIES: usize = 65_536;

/// The results over which `failure_rate` is taken.
const RATE_MEMORY: f64 = 32.0;

/// What `usual_wait` keeps of itself at each quicker answer.
const WAIT_DECAY: f64 = 0.9;

/// After a sibling has agreed with a replica's rejection, this many more are believed.
const TRUSTED_REJECTIONS: i32 = 2;
const REJECTIONS_REMEMBERED: Duration = Duration::from_secs(300);

impl OutlierDetector {
    /// `replicas` is how many the pool has.
    pub fn observe(&mut self, now: Duration, subject: Subject, observation: Observation, replicas: usize) {
        if self.entries >= MAX_ENTRIES {
            *self = Self { is_stale: true, ..Self::default() };
        }
        let peers = self.kinds.entry(subject.kind).or_insert_with(|| {
            self.entries += 1;
            Peers { model: subject.model, ..Peers::default() }
        });
        self.is_stale |= peers.has_doubts() || self.all_models.has_doubts();
        if let Observation::Began(wait) = observation {
            peers.usual_wait = peers.usual_wait.mul_f64(WAIT_DECAY).max(wait);
            peers.last_answer = Some((subject.replica, now));
            self.entries += usize::from(peers.answered_at.insert(subject.replica, now).is_none());
        }
        peers.observe_rejections(now, subject.replica, observation);
        self.all_models.observe_rejections(now, subject.replica, observation);
        peers.observe(now, subject, observation, replicas);
        self.is_stale |= peers.has_doubts();

        // Only an unbroken run of failures, each of another model than the last, is held against all models.
        let suspect = self.all_models.suspect(subject.replica);
        match observation {
            Observation::Failed { .. }
                if suspect.is_some_and(|suspect| suspect.last_model == subject.model) =>
            {
                self.all_models.observe(now, subject, Observation::Dropped, replicas);
            }
            _ => self.all_models.observe(now, subject, observation, replicas),
        }
        if observation == Observation::Completed {
            self.all_models.suspects.retain(|suspect| suspect.replica != subject.replica);
        }
    }

    /// Whether a rejection by this replica should be checked with a sibling.
    pub fn doubts_rejection(&self, subject: Subject) -> bool {
        let keeps_rejecting = |peers: &Peers| {
            let mut rejecters = peers.rejecters.iter().filter(|rejecter| rejecter.replica == subject.replica);
            rejecters.any(|rejecter| rejecter.count > 0 && rejecter.has_sibling_answered)
        };
        keeps_rejecting(&self.all_models)
            || self.kinds.get(&subject.kind).is_some_and(|peers| {
                keeps_rejecting(peers) || peers.suspect(subject.replica).is_some_and(Suspect::is_failing)
            })
    }

    /// How long like requests take to begin, unless the replica has begun one since `sent`.
    pub fn silence(&self, subject: Subject, sent: Duration) -> Option<Silence> {
        let peers = self.kinds.get(&subject.kind)?;
        if peers.answered_at.get(&subject.replica).is_some_and(|at| *at > sent) {
            return None;
        }
        Some(Silence {
            usual_wait: peers.usual_wait,
            has_sibling_answered: peers.last_answer.is_some_and(|(_, at)| at > sent),
            has_baseline: peers.last_answer.is_some(),
            stands_out: peers.suspect(subject.replica).is_some_and(Suspect::stands_out),
            has_failed_trial: peers.suspect(subject.replica).is_some_and(|suspect| suspect.has_failed_trial),
        })
    }

    /// For a replica that has restarted or left.
    pub fn forget(&mut self, replica: ReplicaId) {
        for peers in self.kinds.values_mut().chain([&mut self.all_models]) {
            self.entries -= usize::from(peers.answered_at.remove(&replica).is_some());
            peers.suspects.retain(|suspect| suspect.replica != replica);
            peers.rejecters.retain(|rejecter| rejecter.replica != replica);
        }
        self.is_stale = true;
    }

    /// Ends what has lasted long enough. Call it a few times a second.
    pub fn tick(&mut self, now: Duration) {
        for peers in self.kinds.values_mut().chain([&mut self.all_models]) {
            self.is_stale |= peers.has_doubts();
            peers.suspects.retain(|suspect| !suspect.is_forgotten(now));
            peers.rejecters.retain(|rejecter| now < rejecter.at + REJECTIONS_REMEMBERED);
        }
    }

    /// Every replica that is not in good standing, if that may have changed since the last call.
    pub fn standings(&mut self, now: Duration) -> Option<FxHashMap<ReplicaId, Standing>> {
        if !std::mem::take(&mut self.is_stale) {
            return None;
        }
        let mut standings = FxHashMap::<_, Standing>::default();
        for (kind, peers) in &self.kinds {
            for rejecter in peers.rejecters.iter().filter(|rejecter| rejecter.is_shunned) {
                standings.entry(rejecter.replica).or_default().shunned.kinds.push(*kind);
            }
            for suspect in peers.suspects.iter().filter(|suspect| suspect.is_shunned(now)) {
                let standing = standings.entry(suspect.replica).or_default();
                standing.shunned.kinds.push(*kind);
                standing.ejected_models.extend(suspect.is_ejected(now).then_some(peers.model));
                standing.answers_nothing = self.all_models.suspect(suspect.replica).is_some();
            }
        }
        for suspect in self.all_models.suspects.iter().filter(|suspect| suspect.is_shunned(now)) {
            let standing = standings.entry(suspect.replica).or_default();
            standing.shunned.all = true;
            standing.is_ejected_for_all = suspect.is_ejected(now);
        }
        Some(standings)
    }
}

/// What is known of a replica that has begun no like request since one was sent.
#[derive(Clone, Copy, Debug)]
pub struct Silence {
    pub usual_wait: Duration,
    pub has_sibling_answered: bool,
    /// Some like request has been answered, so `usual_wait` means something.
    pub has_baseline: bool,
    /// Other requests have fared no better on it, and so has one that was sent after that was found.
    pub stands_out: bool,
    pub has_failed_trial: bool,
}

impl Peers {
    fn has_doubts(&self) -> bool {
        !self.suspects.is_empty() || !self.rejecters.is_empty()
    }

    fn suspect(&self, replica: ReplicaId) -> Option<&Suspect> {
        self.suspects.iter().find(|suspect| suspect.replica == replica)
    }

    fn observe(&mut self, now: Duration, subject: Subject, observation: Observation, replicas: usize) {
        match observation {
            Observation::Began(_) => self.failure_rate -= self.failure_rate / RATE_MEMORY,
            Observation::Failed { .. } => {
                if self.suspect(subject.replica).is_none() {
                    self.suspects.push(Suspect::new(subject.replica, self.failure_rate));
                }
                self.failure_rate += (1.0 - self.failure_rate) / RATE_MEMORY;
            }
            _ => (),
        }
        self.suspects.retain_mut(|suspect| {
            if suspect.replica == subject.replica {
                suspect.observe_own(now, subject, observation, replicas);
            } else {
                suspect.observe_sibling(subject, observation);
            }
            !suspect.is_cleared()
        });
    }

    fn observe_rejections(&mut self, now: Duration, replica: ReplicaId, observation: Observation) {
        if observation == Observation::Rejected && self.rejecters.iter().all(|known| known.replica != replica)
        {
            self.rejecters.push(Rejecter {
                replica,
                count: 0,
                has_sibling_answered: false,
                is_shunned: false,
                since: now,
                at: now,
            });
        }
        self.rejecters.retain_mut(|rejecter| {
            match (rejecter.replica == replica, observation) {
                // An answer to an earlier request says nothing of how it treats new ones.
                (true, Observation::Began(wait)) if now >= rejecter.since + wait => return false,
                (true, Observation::Rejected) => {
                    rejecter.count = rejecter.count.saturating_add(1);
                    rejecter.is_shunned = rejecter.count > 1 && !rejecter.has_sibling_answered;
                    rejecter.at = now;
                }
                (true, Observation::Excused) => rejecter.count = 1 - TRUSTED_REJECTIONS,
                (true, _) | (false, Observation::Sent) => (),
                (false, result) => {
                    rejecter.is_shunned = false;
                    rejecter.has_sibling_answered |= matches!(result, Observation::Began(_));
                }
            }
            true
        });
    }
}
