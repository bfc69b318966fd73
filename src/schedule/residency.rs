//! Which sessions live in which cache, and whether a long prompt may displace them.
//!
//! An engine evicts whatever was used longest ago. Once sessions outgrow the cache, each returning turn
//! evicts the context that is needed next, and every turn is computed from the start. So a long prompt
//! goes to such a cache only if all that it would evict has been idle for long, or has a weaker claim.

use rustc_hash::FxHashMap;

use super::estimate::prefix_index::{Match, PredictedHit, Replaced};
use super::session::{Owner, Session, SessionId, Sessions};
use super::tuning::*;
use super::worker::Worker;
use super::{Mechanism, Prompt, Scheduler};

/// The sessions whose home is one worker, as of a recent change.
#[derive(Debug, Default)]
pub(super) struct Residents {
    /// Those whose context is still there. Each is a fair part of the cache, and there are at most
    /// [`MAX_RESIDENTS`]. A further one goes unprotected.
    sessions: Vec<SessionId>,
    /// Over those that keep coming back: their number, their own bytes, and the seconds that it would
    /// take to compute them all again.
    count: f64,
    pub bytes: f64,
    pub refill: f64,
    survey: Survey,
}

/// Those sums over the first so many `sessions`, until all have been looked at.
#[derive(Debug, Default)]
struct Survey {
    sessions: usize,
    count: f64,
    bytes: f64,
    refill: f64,
}

/// A prompt's claim on cache space.
pub(super) struct Applicant<'a> {
    pub prompt: &'a Prompt,
    pub owner: Owner,
    pub session: Option<SessionId>,
    /// From 1 for a newcomer down to 0 for one that has waited for long: how much of the usual idle
    /// time a session must have behind it to be displaced.
    pub courtesy: f64,
    /// It has waited for so long that it goes in whatever it displaces.
    pub overdue: bool,
}

/// What a turn changed as it moved in, so that one which never runs can be taken back.
#[derive(Debug, Default)]
pub(super) struct MoveIn {
    pub predicted_hit: PredictedHit,
    pub session: Option<SessionId>,
    session_before: Option<Session>,
    /// The sessions that had to give way, and those whose context it was taken to push out.
    victims: Vec<SessionId>,
    evicted: Vec<SessionId>,
    replaced: Replaced,
}

/// A session in one worker's cache, and how deep its end lies.
struct Resident<'a> {
    depth: f64,
    id: SessionId,
    session: &'a Session,
}

/// Each tenant's resident bytes, in one class.
pub(super) struct SpaceShares(FxHashMap<u64, f64>);

const MAX_RESIDENTS: usize = 512;
/// Many small sessions are summed up in parts, so that a request looks at no more than this many.
const SURVEYED: usize = 32;

impl Residents {
    /// Seconds to compute the usual session again.
    pub fn cold_prefill(&self) -> f64 {
        self.refill / self.count.max(1.0)
    }

    pub fn ids(&self) -> &[SessionId] {
        &self.sessions
    }

    fn add(&mut self, id: SessionId) {
        if !self.sessions.contains(&id) && self.sessions.len() < MAX_RESIDENTS {
            self.sessions.push(id);
        }
    }

    fn usual_bytes(&self) -> f64 {
        self.bytes / self.count.max(1.0)
    }
}

impl Worker {
    /// Whether misses have shown where its cache ends, and sessions are what fills it.
    pub fn is_crowded(&self) -> bool {
        let capacity = self.index.capacity();
        capacity.bound().is_some() && self.residents.bytes >= CROWDED * capacity.bytes()
    }

    /// Takes in the sessions that an earlier process had sent here.
    pub fn restore_residents(&mut self, restored: &[SessionId], sessions: &Sessions) {
        for &id in restored {
            self.residents.add(id);
        }
        self.residents.survey = Survey::default();
        for _ in 0..self.residents.sessions.len().div_ceil(SURVEYED) {
            self.survey(sessions);
        }
    }

    /// Drops those of the next few sessions that have left or been evicted, and sums up the rest. Returns the evicted ones.
    fn survey(&mut self, sessions: &Sessions) -> Vec<SessionId> {
        let (residents, mut evicted) = (&mut self.residents, Vec::new());
        let survey = &mut residents.survey;
        let horizon = self.index.capacity().horizon().min(f64::MAX);
        let part = survey.sessions..residents.sessions.len().min(survey.sessions + SURVEYED);
        let gone = residents.sessions.extract_if(part, |&mut id| {
            let Some(session) = sessions.get(id).filter(|session| session.home == Some(self.id)) else {
                return true;
            };
            let depth = self.index.depth(session.tail) - TOLERATED_LOSS * session.own_bytes();
            if session.turns == 0 && depth > horizon {
                evicted.push(id);
                return true;
            }
            survey.sessions += 1;
            if sessions.is_live(session) {
                survey.count += 1.0;
                survey.bytes += session.own_bytes();
                survey.refill += self.curve.latency + self.curve.work(session.span());
            }
            false
        });
        gone.for_each(drop);
        if survey.sessions == residents.sessions.len() {
            let Survey { count, bytes, refill, .. } = std::mem::take(survey);
            *residents = Residents { count, bytes, refill, ..std::mem::take(residents) };
        }
        evicted
    }
}

impl Scheduler {
    /// Notes that a turn has gone to the worker at `at`, which has `held` of it, from this gateway or another.
    pub(super) fn move_in(&mut self, now: f64, at: usize, held: &Match, applicant: &Applicant) -> MoveIn {
        // Victims are chosen by the depths as they are before the turn is pinned.
        let victims = self.victims(now, &self.workers[at], held, applicant, &mut None).unwrap_or_default();
        self.set_displaced(&victims, true);
        let session_before = applicant.session.and_then(|id| self.sessions.get(id)).cloned();
        let (predicted_hit, replaced) = self.workers[at].index.pin(applicant.prompt, held.blocks);
        let session = self.begin_turn(now, at, applicant, &predicted_hit);
        let evicted = self.workers[at].survey(&self.sessions);
        MoveIn { predicted_hit, session, session_before, victims, evicted, replaced }
    }

    /// Takes back a turn that its worker never ran. That worker is at `at`, unless it has gone.
    pub(super) fn undo_move_in(&mut self, now: f64, at: Option<usize>, prompt: &Prompt, moved: MoveIn) {
        self.set_displaced(&moved.victims, false);
        if let Some(at) = at {
            self.workers[at].index.unpin(prompt, &moved.replaced);
            for id in moved.evicted {
                self.workers[at].residents.add(id);
            }
        }
        if let Some(id) = moved.session {
            self.sessions.cancel_turn(now, id, moved.session_before);
            if let Some(home) = self.sessions.get(id).and_then(|session| self.position(session.home?)) {
                self.workers[home].residents.add(id);
                self.workers[home].survey(&self.sessions);
            }
        }
        if let Some(at) = at {
            self.workers[at].survey(&self.sessions);
        }
    }

    fn set_displaced(&mut self, sessions: &[SessionId], displaced: bool) {
        for &id in sessions {
            if let Some(session) = self.sessions.get_mut(id) {
                session.displaced = displaced;
            }
        }
    }

    fn begin_turn(
        &mut self,
        now: f64,
        at: usize,
        applicant: &Applicant,
        predicted_hit: &PredictedHit,
    ) -> Option<SessionId> {
        let Applicant { prompt, owner, .. } = *applicant;
        let worker = &self.workers[at];
        let is_large = prompt.bytes() as f64 >= SMALLEST_SESSION * worker.index.capacity().bytes();
        let id = match applicant.session.filter(|&id| self.sessions.get(id).is_some()) {
            Some(id) => id,
            None if is_large => self.sessions.begin(now, prompt, owner)?,
            None => return None,
        };
        self.sessions.advance(id, prompt);
        let session = self.sessions.get_mut(id)?;
        let worker = &mut self.workers[at];
        let old_home = session.home.replace(worker.id);
        if old_home.is_none() {
            session.shared = predicted_hit.held.bytes;
        } else if session.turns == 0 && predicted_hit.trial.start > 0.0 {
            session.shared = predicted_hit.trial.start;
        }
        session.shared = session.shared.min(predicted_hit.held.bytes);
        session.waiting_since = None;
        session.owner = owner;
        session.displaced = false;
        session.turns += 1;
        session.begun += 1;
        worker.residents.add(id);
        if let Some(old) = old_home.and_then(|home| self.position(home)).filter(|&old| old != at) {
            self.workers[old].survey(&self.sessions);
        }
        Some(id)
    }

    /// The active sessions that would have to give way, or `None` if there is no space even then.
    pub(super) fn victims(
        &self,
        now: f64,
        worker: &Worker,
        held: &Match,
        applicant: &Applicant,
        shares: &mut Option<SpaceShares>,
    ) -> Option<Vec<SessionId>> {
        let mut victims = Vec::new();
        let Some(needed) = self.needed(worker, held, applicant) else { return Some(victims) };
        let owner = applicant.owner;
        let shares = shares.get_or_insert_with(|| self.space_shares(now, owner.priority));
        let wanted = (shares.of(owner.tenant) + needed) / owner.weight();
        let stalled =
            self.limits.mechanisms.weigh(Mechanism::StalledStreams, STALLED_STREAM) * worker.load(now);
        let long_idle = LONG_IDLE * worker.residents.refill + stalled * worker.residents.cold_prefill();

        // From the deepest up: each must be idle, give way, or survive the prompt.
        let residents = worker.residents.sessions.iter().filter(|&&id| Some(id) != applicant.session);
        let mut residents: Vec<_> = residents
            .filter_map(|&id| self.sessions.get(id).map(|session| (id, session)))
            .map(|(id, session)| Resident { depth: worker.index.depth(session.tail), id, session })
            .collect();
        residents.sort_by(|a, b| b.depth.total_cmp(&a.depth));
        let is_idle = |session: &Session| {
            let other = session.owner;
            let has_better_claim = other.priority > owner.priority
                || other.priority == owner.priority
                    && other.tenant != owner.tenant
                    && shares.of(other.tenant) / other.weight() < wanted;
            let courtesy = if has_better_claim { 1.0 } else { applicant.courtesy };
            session.displaced || !self.sessions.is_live(session) || session.idle(now) > courtesy * long_idle
        };
        let Some(first) = residents.iter().position(|Resident { session, .. }| !is_idle(session)) else {
            return Some(victims);
        };
        let residents = &residents[first..];
        let leaving = residents.iter().filter(|Resident { session, .. }| session.displaced);
        let leaving: f64 = leaving.map(|Resident { session, .. }| session.own_bytes()).sum();
        let mut excess = residents[0].depth - leaving + needed - worker.index.capacity().bytes();

        let mut candidates: Vec<_> =
            residents.iter().filter(|Resident { session, .. }| !is_idle(session)).collect();
        candidates.sort_by_key(|Resident { session, .. }| session.owner.priority);
        let mut taken = SpaceShares(FxHashMap::default());
        for &&Resident { id, session, .. } in &candidates {
            if excess <= 0.0 {
                break;
            }
            let other = session.owner;
            let left = shares.of(other.tenant) - taken.of(other.tenant) - session.own_bytes();
            let gives_way = other.priority < owner.priority
                || other.priority == owner.priority
                    && other.tenant != owner.tenant
                    && left / other.weight() >= wanted;
            if gives_way {
                *taken.0.entry(other.tenant).or_default() += session.own_bytes();
                excess -= session.own_bytes();
                victims.push(id);
            }
        }
        (excess <= 0.0).then_some(victims)
    }

    /// The bytes that a prompt must find space for, or `None` if it need not ask.
    fn needed(&self, worker: &Worker, held: &Match, applicant: &Applicant) -> Option<f64> {
        if !worker.is_crowded() {
            return None;
        }
        let bytes = applicant.prompt.bytes() as f64;
        let mut needed = bytes - held.bytes;
        let session = applicant.session.and_then(|id| self.sessions.get(id));
        if let Some(session) = session.filter(|session| session.home == Some(worker.id)) {
            let own = session.own_bytes();
            let lost = session.bytes.min(bytes) - held.bytes;
            // A resident's turn goes home, unless it brings more than the resident has.
            if !session.displaced && lost <= TOLERATED_LOSS * own && needed <= own {
                return None;
            }
            // What is left of its context is about to be evicted, so it needs space for that too.
            needed = bytes - held.bytes.min(session.shared);
        }
        (needed > LONG_PROMPT * worker.residents.usual_bytes()).then_some(needed)
    }

    fn space_shares(&self, now: f64, priority: i32) -> SpaceShares {
        let mut shares = FxHashMap::default();
        for worker in &self.workers {
            for session in worker.residents.sessions.iter().filter_map(|&id| self.sessions.get(id)) {
                let is_active = session.idle(now) < worker.residents.refill;
                if session.owner.priority == priority
                    && self.sessions.is_live(session)
                    && !session.displaced
                    && is_active
                {
                    *shares.entry(session.owner.tenant).or_default() += session.own_bytes();
                }
            }
        }
        SpaceShares(shares)
    }

    /// The own bytes of the sessions that are held, or have been active lately.
    pub(super) fn working_set(&self, now: f64) -> f64 {
        let slowest = self.workers.iter().map(|worker| worker.residents.refill).fold(0.0, f64::max);
        let lately = slowest.max(super::Limits::WAIT.as_secs_f64());
        let held = self.waiters.values().filter(|waiter| waiter.is_held());
        let held: f64 = held
            .filter_map(|waiter| self.sessions.get(waiter.session?))
            .filter(|session| session.idle(now) >= lately)
            .map(Session::own_bytes)
            .sum();
        held + self.active_bytes.own_bytes(&self.sessions, |session| session.idle(now) < lately)
    }
}

impl SpaceShares {
    fn of(&self, tenant: u64) -> f64 {
        self.0.get(&tenant).copied().unwrap_or(0.0)
    }
}
