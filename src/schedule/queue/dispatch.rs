//! Late binding: waiters get a worker only when it has room for them.

use std::time::Duration;

use super::admit::{RefusalStreak, Waiter};
use super::fair::Ticket;
use super::shares::{Claimant, FlowId};
use crate::schedule::estimate::averages::charge;
use crate::schedule::estimate::backlog::FirstToken;
use crate::schedule::feedback::Running;
use crate::schedule::place::{Candidate, Candidates};
use crate::schedule::residency::MoveIn;
use crate::schedule::tuning::*;
use crate::schedule::worker::WorkerId;
use crate::schedule::{Decision, JobId, Mechanism, Scheduler, Stage, duration};

/// A waiter's choice to wait for a busy worker while others have room. It stands for a while, so
/// that each pass does not weigh every waiter against every worker again.
#[derive(Clone, Copy, Debug)]
pub(in crate::schedule) struct Preference {
    /// None if it wants a worker that has room, but must leave that to shorter prompts.
    worker: Option<WorkerId>,
    until: f64,
    /// The workers that had room then, as a set of bits, if any other would have done as well.
    passed_over: Option<u64>,
}

impl Preference {
    pub fn is_particular(&self) -> bool {
        self.passed_over.is_none()
    }
}

/// What one walk through the queue has found.
#[derive(Default)]
struct Pass {
    /// The first waiter that is to leave the queue.
    leaver: Option<(JobId, Candidates)>,
    /// Seconds until the next pass is needed.
    review_in: f64,
}

/// The most waiters weighed for one dispatch. Those that chose to wait are skipped next time, so a
/// pass that stops here is taken up again at once.
const MAX_WEIGHED: usize = 16;

/// A worker that is closed to this many of the first flows is taken to be closed to all.
const MAX_FLOWS_ASKED: usize = 16;

impl Scheduler {
    /// The next decision, if there is one. Very cheap when nothing has changed.
    pub fn poll(&mut self, now: Duration) -> Option<Decision> {
        if self.decisions.is_empty() {
            self.advance(now);
            self.catch_up();
        }
        self.decisions.pop_front()
    }

    /// When [`Scheduler::poll`] may next have a decision although nothing else has happened.
    pub fn next_wake(&self) -> Option<Duration> {
        let &(due, _) = self.timers.first()?;
        let due = due.min(self.expecting_until.unwrap_or(due));
        let for_time = if self.queue.len > 0 { self.review_at } else { due };
        let for_space = if self.held.queue.len > 0 { self.held.review_at } else { due };
        Some(due.min(for_time).min(for_space).max(self.now))
    }

    /// Makes every decision that is due.
    pub(in crate::schedule) fn catch_up(&mut self) {
        let now = self.now.as_secs_f64();
        self.expire(now);
        self.review_held(now);
        if self.review_at <= self.now {
            while self.queue.len > 0 && self.pass(now) {}
            // A job that has just been held again may have no time left.
            self.expire(now);
        }
    }

    /// Sends a job, which counts towards its tenant but is in no queue, to the best of `candidates`.
    pub(in crate::schedule) fn dispatch(&mut self, now: f64, waiter: Waiter, candidates: &Candidates) {
        let Waiter { job, ticket: Ticket { id, .. }, session, hold, .. } = waiter;
        let (candidate, stage) = (&candidates.best, self.limits.stage);
        let mut placement = self.placement(&job, candidates);
        placement.held = hold.map(|hold| duration(now - hold.began));
        let span = self.span(&job, &candidate.held);
        // A call with next to no output ends with its first token.
        let watched = job.streamed || stage == Stage::Prefill || job.max_output.is_some_and(|most| most <= 1);

        let fresh = job.prompt.bytes() as f64 - candidate.held.bytes;
        let fresh_tokens = job.prompt.tokens() - job.prompt.tokens_to(candidate.held.bytes);
        let charged = charge(stage, fresh_tokens, self.tenants.expected_output(&job));
        let is_opaque = job.prompt.is_opaque(candidate.held.bytes);
        self.note_sent(&job, self.workers[candidate.at].curve.work(span));
        self.shares.start(&job);
        self.queue.serve(&job, charged);
        self.averages.span =
            self.averages.span.times(1.0 - 1.0 / USUAL_MEMORY).plus(span.times(1.0 / USUAL_MEMORY));

        let worker = &self.workers[candidate.at];
        let mark = if watched { Default::default() } else { worker.backlog.mark(now, &worker.curve) };
        let mut moved = MoveIn::default();
        if stage != Stage::Decode {
            let applicant = self.applicant(now, &job, session, hold);
            moved = self.move_in(now, candidate.at, &candidate.held, &applicant);
            let first_token = match (watched, is_opaque) {
                (true, false) => FirstToken::Observed,
                (true, true) => FirstToken::Opaque,
                (false, _) => FirstToken::Inferred,
            };
            self.workers[candidate.at].send(now, id.0, span, first_token);
        }
        let worker = &mut self.workers[candidate.at];
        worker.write(now, fresh);
        worker.in_flight += 1;
        worker.sequences += job.sequences();
        let oversized_slots = worker.oversized_slots(&self.limits, job.sequences());
        worker.slots += oversized_slots.unwrap_or(job.sequences());
        worker.oversized = oversized_slots.map(|_| FlowId::of(&job)).or(worker.oversized);
        let tests_cap = worker.sequence_cap.sent(worker.sequences);
        worker.context_bytes += job.prompt.bytes();
        worker.pace.add_job(&job, self.shares.weight_share(FlowId::of(&job)));
        let worker = worker.id;
        self.count_replica_jobs(candidate.at);
        self.emit_placed(candidate.at, id, &job, watched && !is_opaque, hold.is_some());
        self.refusals = RefusalStreak { count: 0, since: now };
        let running = Running {
            id,
            job,
            worker,
            moved,
            span,
            fresh_tokens,
            is_opaque,
            oversized_slots,
            tests_cap,
            sent_at: now,
            predicted: candidate.first_token(),
            mark,
            watched,
            timed_hit: None,
            lone_prefill: None,
            charged,
            stream: None,
        };
        self.running.insert(id, running);
        self.decisions.push_back(Decision::Dispatch(id, placement));
    }

    /// Goes through the waiters in order until one leaves the queue, and says if one did.
    fn pass(&mut self, now: f64) -> bool {
        let mut pass = Pass { leaver: None, review_in: LATEST_REVIEW };
        self.review_shares(now);
        let flows = self.queue.flows().take(MAX_FLOWS_ASKED);
        let claimants: Vec<_> = flows.map(|(flow, _)| self.shares.claimant(flow, 1)).collect();
        let mut open = Vec::new();
        for (at, worker) in self.workers.iter_mut().enumerate() {
            worker.awaited_by = None;
            let blocked = !worker.available
                || claimants.iter().all(|claimant| worker.blocked(now, &self.limits, *claimant));
            let opens_in = if blocked { LATEST_REVIEW } else { worker.opens_in(now) };
            if opens_in == 0.0 {
                worker.open_since.get_or_insert(now);
                open.extend(self.queue.wants(worker.replica, &worker.facts.models).then_some(at));
            } else {
                worker.open_since = None;
                pass.review_in = pass.review_in.min(opens_in);
            }
        }
        if !open.is_empty() {
            self.weigh_waiters(now, &open, &mut pass);
        }
        self.review_at = self.now + duration(pass.review_in.max(SOONEST_REVIEW));
        let Some((id, candidates)) = pass.leaver else { return false };
        let Some(job) = self.waiters.get(&id).map(|waiter| &waiter.job) else { return false };
        if !candidates.have_space() {
            if let Some(waiter) = self.dequeue(id) {
                self.hold(now, waiter, &candidates);
            }
        } else if candidates.best.too_late() {
            let refusal = self.unreachable(now, &job.clone(), 0.0, &candidates);
            self.refuse(id, refusal);
        } else {
            // Counted twice for a moment, so that its tenant's place in the order is not lost.
            self.queue.enter(job);
            if let Some(waiter) = self.dequeue(id) {
                self.dispatch(now, waiter, &candidates);
            }
        }
        true
    }

    /// Finds the first waiter that wants one of the `open` workers, or that none can serve.
    fn weigh_waiters(&mut self, now: f64, open: &[usize], pass: &mut Pass) {
        let mut weighed = 0;
        'flows: for (flow, waiters) in self.queue.flows() {
            let claimant = self.shares.claimant(flow, 1);
            let is_open = |at: &usize| !self.workers[*at].blocked(now, &self.limits, claimant);
            let open: Vec<_> = open.iter().copied().filter(is_open).collect();
            let open_bits = open.iter().fold(0, |bits, at| bits | 1 << (at % 64));
            for id in waiters.take_while(|_| !open.is_empty()) {
                let Some(waiter) = self.waiters.get(&id) else { continue };
                let Ticket { work, rank, .. } = waiter.ticket;
                let work = if self.uses(Mechanism::Claims) { work } else { 0.0 };
                let standing = waiter.preference.filter(|preference| {
                    now < preference.until
                        && preference.passed_over.is_none_or(|passed| open_bits & !passed == 0)
                });
                if let Some(preference) = standing {
                    let wanted = preference.worker.and_then(|id| self.position(id));
                    if wanted.is_none_or(|at| open.binary_search(&at).is_err()) {
                        if let Some(at) = wanted {
                            self.workers[at].claimed += work;
                        }
                        pass.review_in = pass.review_in.min(preference.until - now);
                        continue;
                    }
                }
                let job = &waiter.job;
                if !open.iter().any(|&at| self.workers[at].serves(job)) {
                    continue;
                }
                if weighed == MAX_WEIGHED {
                    pass.review_in = 0.0;
                    break 'flows;
                }
                weighed += 1;
                let applicant = self.applicant(now, job, waiter.session, waiter.hold);
                let Some(candidates) = self.choose(now, job, &applicant) else { continue };
                let best = candidates.best;
                let turn = self.workers[best.at].open_since.unwrap_or(now) + PEER_YIELD - now;
                if best.open && turn > 0.0 && !best.too_late() && self.outranked(now, job, rank) {
                    pass.review_in = pass.review_in.min(turn);
                    break 'flows;
                }
                if best.open || best.too_late() || !candidates.have_space() {
                    pass.leaver = Some((id, candidates));
                    break 'flows;
                }
                let busy = open.binary_search(&best.at).is_err();
                let colder =
                    |candidate: &Candidate| candidate.at == best.at || candidate.held.bytes < best.held.bytes;
                let passed_over = (!busy || !candidates.all.iter().all(colder)).then_some(open_bits);
                let (worker, claimant) =
                    (&mut self.workers[best.at], Claimant { sequences: job.sequences(), ..claimant });
                if claimant.sequences > 1 && worker.is_full(&self.limits, claimant) {
                    worker.awaited_by.get_or_insert(claimant);
                    continue;
                }
                worker.claimed += if busy { work } else { 0.0 };
                let stands = (PREFERENCE_WINDOWS * worker.window()).min(LATEST_REVIEW);
                pass.review_in = pass.review_in.min(stands);
                let preference =
                    Preference { worker: busy.then_some(worker.id), until: now + stands, passed_over };
                self.waiters.entry(id).and_modify(|waiter| waiter.preference = Some(preference));
            }
        }
        for worker in &mut self.workers {
            worker.claimed = 0.0;
        }
    }
}
