//! A replica that is about to leave hands its conversations over a few at a time.
//!
//! Each must be computed again elsewhere. If all moved with their next turns, that work would land on the
//! other replicas within one think time. So each has a moment of its own, and stays until then.

use std::ops::Range;
use std::time::Duration;

use super::place::Candidate;
use super::residency::Applicant;
use super::tuning::WORTH_HANDING_OVER;
use super::{ReplicaId, Scheduler};

impl Scheduler {
    /// Over this period, the replica gets only its own conversations, and ever fewer of them. It still gets
    /// the jobs that no other replica serves. `None` ends that.
    pub fn set_handover(&mut self, now: Duration, id: ReplicaId, period: Option<Range<Duration>>) {
        self.advance(now);
        for worker in self.workers.iter_mut().filter(|worker| worker.replica == id) {
            worker.handover = period.clone();
        }
        for waiter in self.waiters.values_mut() {
            waiter.preference = None;
        }
        self.review_at = Duration::ZERO;
    }

    /// Takes the workers that are leaving off a job's offer, unless it is to stay with one for now.
    pub(super) fn keep_those_that_stay(&self, applicant: &Applicant, all: &mut Vec<Candidate>) {
        let period = |candidate: &Candidate| self.workers[candidate.at].handover.as_ref();
        if all.iter().all(|candidate| period(candidate).is_none()) {
            return;
        }
        let staying = all.iter().filter(|candidate| period(candidate).is_none());
        let Some(successor) = staying.max_by_key(|candidate| candidate.held.blocks).copied() else { return };
        all.retain(|candidate| {
            period(candidate).is_none_or(|period| {
                let length = period.end.saturating_sub(period.start);
                let place = self.place_in_handover(applicant, candidate, &successor);
                place.is_some_and(|place| self.now < period.start + length.mul_f64(place))
            })
        });
    }

    /// How far into the handover of `leaver` a conversation moves, from 0 to 1. `None` if it does not live there.
    fn place_in_handover(
        &self,
        applicant: &Applicant,
        leaver: &Candidate,
        successor: &Candidate,
    ) -> Option<f64> {
        let prompt = applicant.prompt;
        if leaver.held.bytes - successor.held.bytes <= WORTH_HANDING_OVER * prompt.bytes() as f64 {
            return None;
        }
        let home = Some(self.workers[leaver.at].id);
        let is_at_home = |id: &_| self.sessions.get(*id).is_some_and(|session| session.home == home);
        let bits = match applicant.session.filter(is_at_home) {
            Some(session) => session.spread(),
            // It only begins as others do.
            None if leaver.held.forks => return None,
            // One that is too short to be followed as a session is known by the first block that it would lose.
            None => *prompt.blocks().get(successor.held.blocks)?,
        };
        Some(bits as f64 / u64::MAX as f64)
    }
}
