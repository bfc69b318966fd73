//! Where one job could go, and which of those workers is best for it and for the fleet.

use std::cmp::Ordering;

use super::estimate::prefill::{PrefillModel, Span};
use super::estimate::prefix_index::Match;
use super::queue::shares::Claimant;
use super::residency::Applicant;
use super::tuning::*;
use super::worker::Worker;
use super::{Estimate, Job, Mechanism, Placement, Reason, Scheduler, Stage, duration};

/// The workers that may serve one job. Never empty.
#[derive(Debug)]
pub(super) struct Candidates {
    pub all: Vec<Candidate>,
    pub best: Candidate,
    pub space: Space,
}

/// Which workers have cache space for a job. If any has, only those are on offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Space {
    Everywhere,
    Somewhere,
    Nowhere,
}

/// One worker's prospects for one job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    /// The worker's position in the pool.
    pub at: usize,
    pub held: Match,
    /// Whether it would take the job now.
    pub open: bool,
    /// The engine's own queue.
    backlog: f64,
    /// Until the job's prefill would start, waiters with an earlier claim included.
    wait: f64,
    /// The jobs that it is running.
    load: f64,
    /// Its prefill, and the part of that which others would wait for.
    pub prefill: f64,
    work: f64,
    /// The least that the prefill and the whole first token can be trusted to take.
    pub least_prefill: f64,
    pub least: f64,
    /// Candidates are compared by these three in turn.
    risk: Risk,
    pub last_resort: bool,
    pub cost: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    OnTime,
    MayBeLate,
    TooLate,
}

/// Only the workers that are least unfit for a job are candidates. The fields are compared in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Unfitness {
    /// The tokens by which the job exceeds its context.
    overflow: u32,
    is_avoided: bool,
    is_shunned: bool,
}

/// What is the same for all of one job's candidates.
struct Asking<'a> {
    job: &'a Job,
    claimant: Claimant,
    /// What its tenant's own first tokens have shown.
    own: Option<&'a PrefillModel>,
    cautious: bool,
}

/// Alternatives shown beside a placement.
const OTHERS: usize = 4;

/// Seconds by which two waits may differ and be told as equal.
const SAME_WAIT: f64 = 0.001;

impl Candidates {
    pub fn have_space(&self) -> bool {
        self.space != Space::Nowhere
    }

    pub fn least(&self, measure: impl Fn(&Candidate) -> f64) -> f64 {
        self.all.iter().map(measure).fold(f64::INFINITY, f64::min)
    }
}

impl Candidate {
    pub fn first_token(&self) -> f64 {
        self.wait + self.prefill
    }

    pub fn too_late(&self) -> bool {
        self.risk == Risk::TooLate
    }

    /// Waits that are all but equal are told apart by the jobs that are running.
    fn is_busier_than(&self, other: &Self) -> bool {
        if (self.wait - other.wait).abs() > SAME_WAIT {
            self.wait > other.wait
        } else {
            self.load > other.load
        }
    }

    fn compare(&self, other: &Self) -> Ordering {
        (self.risk, self.last_resort)
            .cmp(&(other.risk, other.last_resort))
            .then(self.cost.total_cmp(&other.cost))
    }
}

impl Scheduler {
    /// The job's candidates, with the best one as the others who wait allow it.
    pub(super) fn choose(&self, now: f64, job: &Job, applicant: &Applicant) -> Option<Candidates> {
        let crowd = self.queue.crowd(job);
        let mut candidates =
            self.candidates(now, job, applicant, crowd.own && self.uses(Mechanism::Caution))?;
        let Candidates { all, best, .. } = &mut candidates;
        let open = || all.iter().filter(|candidate| candidate.open);
        if best.open && !crowd.others && now < self.rank(job, best.prefill) && self.uses(Mechanism::Reserve) {
            let needed = self.reserve.needed(now, job, best.prefill, all.len());
            best.open = needed <= open().count() as f64;
        } else if self.workers[best.at].has_no_slot(&self.limits, self.claimant(job))
            && !self.is_next_turn(applicant)
            && self.uses(Mechanism::FreeSlot)
        {
            // A slot frees at no known time, so only a session's context is worth leaving another idle for.
            *best =
                *open().filter(|candidate| !candidate.too_late()).min_by(|a, b| a.compare(b)).unwrap_or(best);
        }
        Some(candidates)
    }

    /// If `cautious`, a job that would only just make its deadline counts as too late.
    pub(super) fn candidates(
        &self,
        now: f64,
        job: &Job,
        applicant: &Applicant,
        cautious: bool,
    ) -> Option<Candidates> {
        let mut all = Vec::with_capacity(self.workers.len());
        let tokens = (job.prompt.tokens().ceil() as u32).saturating_add(job.max_output.unwrap_or(0));
        let (claimant, own) = (self.claimant(job), self.tenants.get(job).map(|estimate| &estimate.prefill));
        let mut fittest = Unfitness { overflow: u32::MAX, is_avoided: true, is_shunned: true };
        let mut guess = 0;
        for (at, worker) in self.workers.iter().enumerate().filter(|(_, worker)| worker.serves(job)) {
            // If the prompt seems to fit nowhere, the largest context is the one to judge it.
            let overflow = worker.facts.context_tokens.map_or(0, |context| tokens.saturating_sub(context));
            let unfit = Unfitness {
                overflow,
                is_avoided: job.avoid.contains(&worker.replica),
                is_shunned: worker.shunned.covers(job),
            };
            match unfit.cmp(&fittest) {
                Ordering::Greater => continue,
                Ordering::Less => all.clear(),
                Ordering::Equal => {}
            }
            fittest = unfit;
            let held = if job.prompt.skips_cache() {
                Match::default()
            } else {
                worker.index.find(&job.prompt, guess)
            };
            guess = held.blocks;
            all.push(self.candidate(now, &Asking { job, claimant, own, cautious }, at, held));
        }
        self.keep_those_that_stay(applicant, &mut all);
        let is_kept_from = |candidate: &Candidate| {
            let is_long = claimant.has_heavy_prompts && candidate.work > self.shares.tolerance;
            self.workers[candidate.at].kept.is_whole
                && (is_long || job.prompt.is_opaque(candidate.held.bytes))
        };
        if claimant.is_heavy && !all.iter().all(is_kept_from) {
            all.retain(|candidate| !is_kept_from(candidate));
        }
        let space = self.keep_those_with_space(now, applicant, &mut all);
        self.price(now, job, self.is_next_turn(applicant), &mut all);
        let best = *all.iter().min_by(|a, b| a.compare(b))?;
        Some(Candidates { all, best, space })
    }

    /// Explains a choice.
    pub(super) fn placement(&self, job: &Job, candidates: &Candidates) -> Placement {
        let chosen = &candidates.best;
        let mut others: Vec<&Candidate> = Vec::with_capacity(OTHERS + 1);
        for candidate in candidates.all.iter().filter(|candidate| candidate.at != chosen.at) {
            if others.get(OTHERS - 1).is_none_or(|last| candidate.compare(last).is_lt()) {
                others.insert(others.partition_point(|other| other.compare(candidate).is_le()), candidate);
                others.truncate(OTHERS);
            }
        }
        let estimate = |candidate: &Candidate| Estimate {
            replica: self.workers[candidate.at].replica,
            rank: self.workers[candidate.at].addressed_rank(),
            cached_tokens: job.prompt.tokens_to(candidate.held.bytes) as u32,
            backlog: duration(candidate.backlog),
            prefill: duration(candidate.prefill),
        };
        Placement {
            chosen: estimate(chosen),
            reason: reason(job, candidates),
            held: None,
            prompt_tokens: job.prompt.tokens().ceil() as u32,
            calibrated: self.workers[chosen.at].model.calibrated(),
            others: others.into_iter().map(estimate).collect(),
        }
    }

    pub(super) fn span(&self, job: &Job, held: &Match) -> Span {
        match self.limits.stage {
            Stage::Decode => Span::default(),
            _ => {
                let slow_bytes = if self.uses(Mechanism::SlowTier) { held.slow_bytes } else { 0.0 };
                job.prompt.span(held.bytes).with_reload(slow_bytes)
            }
        }
    }

    /// Whether a prompt is the one next turn of a live session, and not one of many about a document.
    fn is_next_turn(&self, applicant: &Applicant) -> bool {
        let session = applicant.session.and_then(|id| self.sessions.get(id));
        session.is_some_and(|session| session.turns == 0 && self.sessions.is_live(session))
    }

    fn keep_those_with_space(&self, now: f64, applicant: &Applicant, all: &mut Vec<Candidate>) -> Space {
        let is_crowded = all.iter().any(|candidate| self.workers[candidate.at].is_crowded());
        if !is_crowded || !self.uses(Mechanism::Hold) {
            return Space::Everywhere;
        }
        let mut shares = None;
        let has_space = |candidate: &&Candidate| {
            applicant.overdue
                || self
                    .victims(now, &self.workers[candidate.at], &candidate.held, applicant, &mut shares)
                    .is_some()
        };
        let roomy: Vec<_> = all.iter().filter(has_space).copied().collect();
        if roomy.len() == all.len() {
            return Space::Everywhere;
        }
        if roomy.is_empty() {
            return Space::Nowhere;
        }
        *all = roomy;
        Space::Somewhere
    }

    /// The prefill that may be sent after a job and share its last step. No more can than there are slots for.
    fn shared_step(&self, worker: &Worker) -> f64 {
        let others = worker.cap(&self.limits).map(|cap| f64::from(cap.saturating_sub(1)));
        let most = others.map_or(f64::MAX, |others| others * worker.curve.work(self.averages.span));
        most.min(SLACK * worker.curve.unit())
    }

    fn candidate(&self, now: f64, asking: &Asking, at: usize, held: Match) -> Candidate {
        let Asking { job, claimant, own, cautious } = *asking;
        let worker = &self.workers[at];
        let span = self.span(job, &held);
        let curve = &worker.curve;
        let queued = worker.backlog.wait(now, curve);
        let blocked = worker.blocked(now, &self.limits, claimant);

        let work = curve.work(span);
        let mut prefill = curve.latency + work;
        if worker.in_flight == 0
            && now - worker.model.sampled_at > DOUBT_AFTER
            && self.uses(Mechanism::IdleDoubt)
        {
            prefill = prefill.min(self.averages.model.curve.latency + self.averages.model.curve.work(span));
        }
        let trusted = worker.model.calibrated();
        let mut least_prefill = prefill * worker.model.support(span);
        if worker.teachers.has_other(job.tenant) {
            // Other tenants' odd requests must not get this one refused.
            match own.filter(|own| own.calibrated()) {
                Some(own) => {
                    let seen = (own.curve.latency + own.curve.work(span)) * own.support(span);
                    least_prefill = least_prefill.min(OWN_EXPERIENCE * seen);
                }
                None if !worker.teachers.are_many() => least_prefill = 0.0,
                None => (),
            }
        }

        let (caution, slack) = if cautious { (CAUTION, self.shared_step(worker)) } else { (1.0, 0.0) };
        let least = if trusted { caution * (queued + least_prefill) + slack } else { 0.0 };

        let mut backlog = queued + worker.unknown_waiting(now) * curve.work(self.averages.span);
        if self.uses(Mechanism::Overdue) {
            backlog +=
                worker.backlog.overdue(now, curve).min(STALL_PRICE * (worker.window() + curve.latency));
        }
        let mut wait = backlog + worker.claimed;
        if blocked && self.uses(Mechanism::Recovery) {
            // Nothing says when a blocked worker will recover: the longer so far, the longer to go.
            wait += (PREFERENCE_WINDOWS * worker.window()).max(RECOVERY * (now - worker.last_sent()));
        }
        let left = job.first_token_by.map_or(f64::MAX, |by| by.as_secs_f64() - now);
        let risk = if least > left {
            Risk::TooLate
        } else if trusted && MARGIN * (wait + prefill) > left && self.uses(Mechanism::Margin) {
            Risk::MayBeLate
        } else {
            Risk::OnTime
        };
        let open = !blocked && worker.opens_in(now) == 0.0;
        Candidate {
            at,
            held,
            open,
            backlog,
            wait,
            load: worker.load(now),
            prefill,
            work,
            least_prefill,
            least,
            risk,
            last_resort: false,
            cost: 0.0,
        }
    }
}

/// What can truly be said of the best candidate against the others.
fn reason(job: &Job, candidates: &Candidates) -> Reason {
    let (chosen, all) = (&candidates.best, &candidates.all);
    let coldest = candidates.least(|candidate| candidate.held.bytes);
    let warmest = -candidates.least(|candidate| -candidate.held.bytes);
    let (own, notable) = (chosen.held.bytes, job.prompt.bytes() as f64 / 4.0);
    if warmest - own > notable {
        let mut warmer = all.iter().filter(|candidate| candidate.held.bytes - own > notable);
        if warmer.all(|candidate| !candidate.open || candidate.is_busier_than(chosen)) {
            return Reason::Spill;
        }
    } else if own > notable || own > coldest && own >= warmest {
        return Reason::Prefix;
    } else if !all.iter().any(|candidate| candidate.open && chosen.is_busier_than(candidate)) {
        return Reason::LeastQueue;
    }
    if chosen.first_token() <= candidates.least(Candidate::first_token) {
        Reason::Quickest
    } else {
        Reason::Balance
    }
}
