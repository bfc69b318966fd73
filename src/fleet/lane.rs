//! One scheduler, on the real clock: turns its decisions into wake-ups, and its jobs into guards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};

use super::{Pool, Replica, Role, clock};
use crate::observe::{Alternative, Route};
use crate::schedule::{Decision, Estimate, Finish, Job, JobId, Limits, News, Placement};
use crate::schedule::{Reason, Refusal, RefusalKind, ReplicaId, Scheduler, Snapshot};

pub struct Lane {
    state: Mutex<State>,
    rearm: Notify,
}

pub(super) struct State {
    pub scheduler: Scheduler,
    pub replicas: FxHashMap<ReplicaId, Arc<Replica>>,
    /// One for each queued job, so bounded as the queue is.
    waiters: FxHashMap<JobId, oneshot::Sender<Answer>>,
    /// When the timer will next call.
    armed: Option<Duration>,
}

type Answer = Result<(Arc<Replica>, Route), Refusal>;

/// A job's place in the queue, then its load on a replica. Dropping it gives either back.
pub struct Lease {
    /// What the scheduler is told on drop. The default says that the client left.
    pub finish: Finish,
    pool: Arc<Pool>,
    role: Role,
    job: JobId,
}

/// Leave to send a request to a replica.
pub struct Grant {
    pub lease: Lease,
    pub replica: Arc<Replica>,
}

/// For a job whose replica went away between the decision and its delivery.
const VANISHED: Refusal = Refusal {
    kind: RefusalKind::NoReplica,
    predicted: None,
    retry_after: Duration::from_secs(1),
    hopeless: false,
};

impl Lane {
    pub(super) fn new(limits: Limits) -> Self {
        let (replicas, waiters) = Default::default();
        Self {
            state: Mutex::new(State { scheduler: Scheduler::new(limits), replicas, waiters, armed: None }),
            rearm: Notify::new(),
        }
    }

    /// Tells the scheduler something, then carries out what it decides.
    pub(super) fn with<T>(&self, tell: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        // Read under the lock, so that the scheduler never sees time go back.
        let now = clock(Instant::now());
        let result = tell(&mut state, now);
        while let Some(decision) = state.scheduler.poll(now) {
            let (job, answer) = match decision {
                Decision::Dispatch(job, placement) => (job, state.explain(&placement).ok_or(VANISHED)),
                Decision::Hold(_) => continue,
                Decision::Refuse(job, refusal) => (job, Err(refusal)),
            };
            if let Some(waiter) = state.waiters.remove(&job) {
                let _ = waiter.send(answer);
            }
        }
        if let Some(wake) =
            state.scheduler.next_wake().filter(|wake| state.armed.is_none_or(|armed| *wake < armed))
        {
            state.armed = Some(wake);
            self.rearm.notify_one();
        }
        result
    }

    /// Calls on the scheduler whenever it asked to be.
    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            let armed = self.state.lock().armed;
            let wait = armed.map_or(Duration::from_secs(3600), |at| at.saturating_sub(clock(Instant::now())));
            if tokio::time::timeout(wait.max(Duration::from_micros(1)), self.rearm.notified()).await.is_err()
            {
                self.with(|state, _| state.armed = None);
            }
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        self.with(|state, now| state.scheduler.snapshot(now))
    }

    pub(super) fn hear(&self, gateway: u64, news: Vec<News>) {
        self.with(|state, now| news.into_iter().for_each(|news| state.scheduler.hear(now, gateway, news)));
    }
}

impl State {
    fn explain(&self, placement: &Placement) -> Option<(Arc<Replica>, Route)> {
        let named = |estimate: &Estimate| {
            let Estimate { replica, cached_tokens, backlog, prefill, .. } = *estimate;
            Some(Alternative {
                replica: self.replicas.get(&replica)?.name.clone(),
                cached_tokens,
                backlog,
                prefill,
            })
        };
        let route = Route {
            reason: match placement.reason {
                Reason::Prefix => "prefix",
                Reason::LeastQueue => "least-queue",
                Reason::Spill => "spill",
            },
            chosen: named(&placement.chosen)?,
            others: placement.others.iter().filter_map(named).collect(),
            prompt_tokens: placement.prompt_tokens,
            calibrated: placement.calibrated,
        };
        Some((self.replicas.get(&placement.chosen.replica)?.clone(), route))
    }
}

impl Pool {
    /// Queues `job` until the scheduler places or refuses it. Dropping the future gives up its place.
    pub async fn place(self: &Arc<Self>, role: Role, job: Job) -> Result<(Grant, Route), Refusal> {
        let (waiter, answer) = oneshot::channel();
        let job = self.lane(role).with(|state, now| {
            state.scheduler.submit(now, job).inspect(|job| drop(state.waiters.insert(*job, waiter)))
        })?;
        let lease = Lease { finish: Finish::default(), pool: self.clone(), role, job };
        let (replica, route) = answer.await.unwrap_or(Err(VANISHED))?;
        Ok((Grant { lease, replica }, route))
    }
}

impl Lease {
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn first_token(&self) {
        self.pool.lane(self.role).with(|state, now| state.scheduler.first_token(now, self.job));
    }

    pub fn progress(&self, events: u32) {
        self.pool.lane(self.role).with(|state, now| state.scheduler.progress(now, self.job, events));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.lane(self.role).with(|state, now| {
            state.waiters.remove(&self.job);
            state.scheduler.finish(now, self.job, self.finish);
        });
    }
}
