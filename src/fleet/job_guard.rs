//! A request's job in a pool. What happens to it is told to the scheduler and to the outlier detector together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::outlier::{Observation, Subject};
use super::replica::InUse;
use super::scheduler_driver::{Answer, LongWait, Progress, State, VANISHED};
use super::{Pool, Replica, Role, clock};
use crate::observe::PlacementRecord;
use crate::schedule::{Finish, Job, JobId, Outcome, Refusal};

/// Leave to send a request to a replica.
pub struct Assignment {
    pub job: JobGuard,
    pub replica: Arc<Replica>,
    /// The address of the data-parallel rank to name, if any.
    pub rank: Option<u32>,
}

/// A job's place in the queue, then its load on a replica. Dropping it gives either back.
pub struct JobGuard {
    /// What the scheduler is told on drop. The default says that the client left.
    pub finish: Finish,
    pub result: JobResult,
    /// The request did not go to the rank that the scheduler chose, so its answer must teach nothing of that rank.
    pub strayed: bool,
    pub subject: Subject,
    pool: Arc<Pool>,
    role: Role,
    job: JobId,
    replica: Option<InUse>,
    streamed: bool,
    sent: Duration,
    /// From then to its first token, or to the latest end of an answer that is not streamed.
    predicted: Duration,
    has_begun: bool,
    /// Its silence has been counted as a failure.
    is_overdue: AtomicBool,
}

/// What a job's end says of its replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobResult {
    Nothing,
    Completed,
    Failed,
    /// The replica blamed the request.
    Rejected,
    /// Its client gave up, which is a failure if an answer was long overdue.
    Abandoned,
}

/// A wait is a failure at this many times what was predicted and what like requests take, and some slack.
const OVERDUE: u32 = 3;
const OVERDUE_SLACK: Duration = Duration::from_millis(100);

/// At this many times, and more slack, a request stops waiting.
const HOPELESS: u32 = 10;
const HOPELESS_SLACK: Duration = Duration::from_secs(8);

/// So few add nothing to a wait that the slack does not cover.
const FEW_TOKENS: u32 = 16;

impl Pool {
    /// Queues `job` until the scheduler places or refuses it. Dropping the future gives up its place.
    /// `request` is equal for repeats of one request.
    pub async fn place(
        self: &Arc<Self>,
        role: Role,
        job: Job,
        request: u64,
        mut on_wait: impl FnMut(LongWait),
    ) -> Result<(Assignment, PlacementRecord), Refusal> {
        let subject = Subject { kind: job.kind(), model: job.model, request, ..Subject::default() };
        let streamed = job.streamed;
        let unstreamed_tokens = job.max_output.filter(|tokens| !streamed && *tokens > FEW_TOKENS);
        let (job, mut answer) = self.scheduler(role).with(|state, now| state.submit(now, job, subject))?;
        let mut job = JobGuard {
            finish: Finish::default(),
            result: JobResult::Nothing,
            strayed: false,
            subject,
            pool: self.clone(),
            role,
            job,
            replica: None,
            streamed,
            sent: Duration::ZERO,
            predicted: Duration::ZERO,
            has_begun: false,
            is_overdue: AtomicBool::new(false),
        };
        loop {
            match answer.await.unwrap_or(Answer::Refused(VANISHED)) {
                Answer::Placed(in_use, placement) => {
                    let replica = in_use.0.clone();
                    job.subject.replica = replica.id;
                    job.predicted = placement.chosen.backlog + placement.chosen.prefill;
                    if let Some(tokens) = unstreamed_tokens {
                        job.predicted +=
                            self.scheduler(role).with(|state, _| state.scheduler.decode_time(tokens));
                    }
                    job.replica = Some(in_use);
                    return Ok((Assignment { job, replica, rank: placement.chosen.rank }, placement));
                }
                Answer::Refused(refusal) => return Err(refusal),
                Answer::Waiting(wait, next) => {
                    on_wait(wait);
                    answer = next;
                }
            }
        }
    }
}

impl JobGuard {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn mark_sent(&mut self, now: Instant) {
        self.sent = clock(now);
    }

    /// The replica has finished its prefill, although it may have nothing to show yet.
    pub fn first_token(&self) {
        self.tell(|state, now| state.scheduler.first_token(now, self.job));
    }

    /// The answer has begun, and the rest is still to come.
    pub fn begin(&mut self) {
        self.tell(|state, now| {
            if self.streamed {
                state.scheduler.first_token(now, self.job);
            }
            self.observe_beginning(state, now);
        });
        self.has_begun = true;
    }

    /// Reports a stream's events so far. The time since the last report teaches nothing if `was_held_up`.
    /// Says whether the report was taken.
    pub fn progress(&self, now: Instant, events: u32, was_held_up: bool) -> bool {
        let progress = Progress { job: self.job, at: clock(now), events, was_held_up };
        self.pool.scheduler(self.role).report(progress)
    }

    /// Whether its replica's word that the request is bad should be checked with another.
    pub fn doubts_rejection(&self) -> bool {
        self.tell(|state, _| state.outliers.doubts_rejection(self.subject))
    }

    /// Counts a long silence against the replica, and says whether the request would be better off elsewhere.
    pub fn check_silence(&self) -> bool {
        if self.is_replica_busy() {
            return false;
        }
        self.tell(|state, now| {
            let Some(silence) = state.outliers.silence(self.subject, self.sent) else { return false };
            let (waited, expected) = (now - self.sent, silence.usual_wait + self.predicted);
            let is_overdue = silence.has_sibling_answered && waited > OVERDUE * expected + OVERDUE_SLACK;
            if is_overdue && !self.is_overdue.swap(true, Relaxed) {
                state.observe(now, self.subject, Observation::Failed { had_begun: false });
            }
            let is_hopeless = silence.has_baseline && waited > HOPELESS * expected + HOPELESS_SLACK;
            if self.streamed {
                is_hopeless || (is_overdue && silence.stands_out)
            } else {
                // A whole answer may simply be long, and so may those that were sent with it.
                is_hopeless && silence.has_failed_trial
            }
        })
    }

    fn is_replica_busy(&self) -> bool {
        self.replica.as_ref().is_some_and(|replica| replica.0.is_busy())
    }

    fn observe_beginning(&self, state: &mut State, now: Duration) {
        if self.is_overdue.swap(false, Relaxed) {
            state.observe(now, self.subject, Observation::Excused);
        }
        state.observe(now, self.subject, Observation::Began(now - self.sent));
    }

    fn observe_end(&self, state: &mut State, now: Duration) {
        if self.result == JobResult::Completed && !self.has_begun {
            self.observe_beginning(state, now);
        }
        let was_let_down = || {
            let silence = state.outliers.silence(self.subject, self.sent);
            silence.is_some_and(|silence| {
                now - self.sent > OVERDUE * (silence.usual_wait + self.predicted) + OVERDUE_SLACK
            })
        };
        let observation = match self.result {
            JobResult::Completed => Observation::Completed,
            JobResult::Rejected => Observation::Rejected,
            _ if self.is_overdue.load(Relaxed) => Observation::Dropped,
            JobResult::Failed => Observation::Failed { had_begun: self.has_begun },
            JobResult::Abandoned if !self.has_begun && was_let_down() && !self.is_replica_busy() => {
                Observation::Failed { had_begun: false }
            }
            JobResult::Abandoned | JobResult::Nothing => Observation::Dropped,
        };
        state.observe(now, self.subject, observation);
    }

    fn tell<T>(&self, tell: impl FnOnce(&mut State, Duration) -> T) -> T {
        self.pool.judge(self.role, tell)
    }
}

impl Drop for JobGuard {
    fn drop(&mut self) {
        if self.strayed {
            let outcome = match self.finish.outcome {
                Outcome::Completed => Outcome::Interrupted,
                other => other,
            };
            self.finish = Finish { outcome, events: self.finish.events, ..Finish::default() };
        }
        self.tell(|state, now| {
            state.waiters.remove(&self.job);
            if self.replica.is_some() {
                self.observe_end(state, now);
            }
            state.scheduler.finish(now, self.job, self.finish);
        });
    }
}
