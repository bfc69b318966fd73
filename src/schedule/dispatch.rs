//! Late binding: waiters get a replica only when it has room for them.

use std::time::Duration;

use super::backlog::Sight;
use super::feedback::Running;
use super::place::Offer;
use super::queue::Ticket;
use super::{Decision, Job, JobId, ReplicaId, Scheduler, Stage, duration};

/// A waiter's choice to wait for a busy replica while others have room. It stands for a while, so
/// that each pass does not weigh every waiter against every replica again.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    /// None if it wants a replica that has room, but must leave that to shorter prompts.
    replica: Option<ReplicaId>,
    until: f64,
    /// The replicas that had room then, as a set of bits, if any other would have done as well.
    passed_over: Option<u64>,
}

impl Hold {
    pub fn is_particular(&self) -> bool {
        self.passed_over.is_none()
    }
}

/// Seconds for which new room is left to another gateway's better waiter: time for its news to come.
const YIELD: f64 = 0.08;
/// The most waiters weighed for one dispatch. Those that chose to wait are skipped next time, so a
/// pass that stops here is taken up again at once.
const MAX_WEIGHED: usize = 16;
/// Seconds between passes while jobs wait, for changes that no event announces.
const REVIEW: (f64, f64) = (0.001, 0.25);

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
        self.timers.first().map(|&(due, _)| due.min(self.review_at).max(self.now))
    }

    /// Makes every decision that is due.
    pub(super) fn catch_up(&mut self) {
        let now = self.now.as_secs_f64();
        self.expire(now);
        if self.review_at > self.now {
            return;
        }
        while self.queue.len > 0 && self.pass(now) {}
    }

    /// Sends `job` to the replica that [`Scheduler::choose`] has just offered.
    pub(super) fn dispatch(&mut self, now: f64, id: JobId, job: Job, offer: &Offer) {
        let placement = self.placement(&job, offer);
        let (span, stage) = (self.span(&job, &offer.held), self.limits.stage);
        // A call with next to no output ends with its first token.
        let watched = job.streamed || stage == Stage::Prefill || job.max_output.is_some_and(|most| most <= 1);

        let fresh = job.prompt.bytes() as f64 - offer.held.bytes;
        let charged = self.usual.charge(stage, fresh, self.usual.expected_output(&job));
        self.queue.serve(&job, charged);
        self.usual.span = self.usual.span.times(31.0).plus(span).times(1.0 / 32.0);

        let replica = &mut self.replicas[offer.at];
        let belief = match stage {
            Stage::Decode => Default::default(),
            _ => replica.index.insert(&job.prompt, offer.held.blocks),
        };
        let context_bytes = job.prompt.bytes() - belief.popular;
        let mark = if watched { Default::default() } else { replica.backlog.mark(now, &replica.curve) };
        if stage != Stage::Decode {
            replica.send(now, id.0, span, if watched { Sight::Watched } else { Sight::Unseen });
        }
        replica.write(now, fresh);
        replica.in_flight += 1;
        replica.context_bytes += context_bytes;
        if let Some(target) = job.tpot {
            replica.pace.add_target(target);
        }
        let replica = replica.id;
        self.tell_placed(offer.at, id, &job.prompt, watched);
        self.drought = (0, now);
        self.running.insert(
            id,
            Running {
                id,
                job,
                replica,
                sent_at: now,
                predicted: offer.first_token(),
                mark,
                watched,
                belief,
                context_bytes,
                charged,
                stream: None,
            },
        );
        self.decisions.push_back(Decision::Dispatch(id, placement));
    }

    /// Goes through the waiters in order until one is dispatched or refused, and says if one was.
    fn pass(&mut self, now: f64) -> bool {
        let mut review = REVIEW.1;
        let mut open = Vec::new();
        for (at, replica) in self.replicas.iter_mut().enumerate() {
            let blocked =
                !replica.available || replica.blocked(now, &self.limits, self.usual.bytes_per_token);
            let opens_in = if blocked { REVIEW.1 } else { replica.opens_in(now) };
            if opens_in == 0.0 {
                replica.open_since.get_or_insert(now);
                open.extend(self.queue.wants(replica.id, &replica.facts.models).then_some(at));
            } else {
                replica.open_since = None;
                review = review.min(opens_in);
            }
        }
        let outcome = if open.is_empty() { None } else { self.weigh_waiters(now, &open, &mut review) };
        self.review_at = self.now + duration(review.max(REVIEW.0));
        let Some((id, job, offer)) = outcome else { return false };
        if offer.too_late() {
            let refusal = self.unreachable(now, &job, 0.0);
            self.refuse(id, refusal);
        } else {
            self.unqueue(id);
            self.dispatch(now, id, job, &offer);
        }
        true
    }

    /// Finds the first waiter that wants one of the `open` replicas, or that none can serve in time.
    fn weigh_waiters(&mut self, now: f64, open: &[usize], review: &mut f64) -> Option<(JobId, Job, Offer)> {
        let open_bits = open.iter().fold(0, |bits, at| bits | 1 << (at % 64));
        // Set aside, so that waiters can be weighed while it is walked.
        let queue = std::mem::take(&mut self.queue);
        let (mut weighed, mut outcome) = (0, None);
        for id in queue.iter() {
            let Some(waiter) = self.waiters.get(&id) else { continue };
            let Ticket { work, rank, .. } = waiter.ticket;
            let standing = waiter.hold.filter(|hold| {
                now < hold.until && hold.passed_over.is_none_or(|passed| open_bits & !passed == 0)
            });
            if let Some(hold) = standing {
                let wanted = hold.replica.and_then(|id| self.position(id));
                if wanted.is_none_or(|at| open.binary_search(&at).is_err()) {
                    wanted.inspect(|&at| self.replicas[at].claimed += work);
                    *review = review.min(hold.until - now);
                    continue;
                }
            }
            if !open.iter().any(|&at| self.replicas[at].serves(&waiter.job)) {
                continue;
            }
            if weighed == MAX_WEIGHED {
                *review = 0.0;
                break;
            }
            weighed += 1;
            let job = waiter.job.clone();
            let Some(best) = self.choose(now, &job, queue.crowd(&job)) else { continue };
            let turn = self.replicas[best.at].open_since.unwrap_or(now) + YIELD - now;
            if best.open && turn > 0.0 && !best.too_late() && self.exchange.outranked(now, &job, rank) {
                *review = review.min(turn);
                break;
            }
            if best.open || best.too_late() {
                outcome = Some((id, job, best));
                break;
            }
            let busy = open.binary_search(&best.at).is_err();
            let colder = |offer: &Offer| offer.at == best.at || offer.held.bytes < best.held.bytes;
            let passed_over = (!busy || !self.offers.iter().all(colder)).then_some(open_bits);
            let replica = &mut self.replicas[best.at];
            replica.claimed += if busy { work } else { 0.0 };
            let stands = (2.0 * replica.window()).min(REVIEW.1);
            *review = review.min(stands);
            let hold = Hold { replica: busy.then_some(replica.id), until: now + stands, passed_over };
            self.waiters.entry(id).and_modify(|waiter| waiter.hold = Some(hold));
        }
        self.queue = queue;
        for replica in &mut self.replicas {
            replica.claimed = 0.0;
        }
        outcome
    }
}
