//! One scheduler, on the real clock: turns its decisions into wake-ups, and its jobs into guards.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};

use super::replica::InUse;
use super::{Pool, Replica, Role, clock};
use crate::observe::{Alternative, CacheSpace, PlacementRecord};
use crate::schedule::{Decision, Estimate, Finish, Job, JobId, Limits, Outcome, PeerEvent, Placement};
use crate::schedule::{Reason, Refusal, RefusalKind, ReplicaId, Scheduler, Shunned, Snapshot};

pub struct SchedulerDriver {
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
    /// What held jobs are told, and the time until which that is fresh enough.
    space: CacheSpace,
    space_until: Duration,
}

enum Answer {
    Placed(InUse, PlacementRecord),
    Refused(Refusal),
    /// Another answer follows.
    Held(CacheSpace, oneshot::Receiver<Answer>),
}

/// A snapshot looks at every replica, so the holds of this long share one.
const SPACE_LASTS: Duration = Duration::from_secs(1);

/// A job's place in the queue, then its load on a replica. Dropping it gives either back.
pub struct JobGuard {
    /// What the scheduler is told on drop. The default says that the client left.
    pub finish: Finish,
    /// The request did not go to the rank that the scheduler chose, so its answer must teach nothing of that rank.
    pub strayed: bool,
    pool: Arc<Pool>,
    role: Role,
    job: JobId,
    replica: Option<InUse>,
}

/// Leave to send a request to a replica.
pub struct Assignment {
    pub job: JobGuard,
    pub replica: Arc<Replica>,
    /// The address of the data-parallel rank to name, if any.
    pub rank: Option<u32>,
}

/// For a job whose replica went away between the decision and its delivery.
const VANISHED: Refusal = Refusal {
    kind: RefusalKind::NoReplica,
    predicted: None,
    retry_after: Duration::from_secs(1),
    hopeless: false,
};

impl SchedulerDriver {
    pub(super) fn new(limits: Limits) -> Self {
        let state = State {
            scheduler: Scheduler::new(limits),
            replicas: FxHashMap::default(),
            waiters: FxHashMap::default(),
            armed: None,
            space: CacheSpace::default(),
            space_until: Duration::ZERO,
        };
        Self { state: Mutex::new(state), rearm: Notify::new() }
    }

    /// Tells the scheduler something, then carries out what it decides.
    pub(super) fn with<T>(&self, tell: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        // Read under the lock, so that the scheduler never sees time go back.
        let now = clock(Instant::now());
        let result = tell(&mut state, now);
        while let Some(decision) = state.scheduler.poll(now) {
            state.deliver(decision, now);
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

    /// The working set of one of its snapshots, against the capacity of the replicas that may get work.
    pub fn cache_space(&self, snapshot: &Snapshot) -> CacheSpace {
        self.state.lock().cache_space(snapshot)
    }

    /// Tells the scheduler whether a replica may get work, and which jobs only as a last resort.
    pub(super) fn update_standing(&self, replica: &Replica) {
        self.with(|state, now| {
            let shunned = Shunned { all: replica.last_resort.load(Relaxed), kinds: Vec::new() };
            state.scheduler.set_shunned(now, replica.id, shunned);
            state.scheduler.set_available(now, replica.id, replica.is_available());
        });
    }

    pub(super) fn apply_peer_events(&self, gateway: u64, events: Vec<PeerEvent>) {
        self.with(|state, now| {
            for event in events {
                state.scheduler.apply_peer_event(now, gateway, event);
            }
        });
    }
}

impl State {
    fn deliver(&mut self, decision: Decision, now: Duration) {
        let (Decision::Dispatch(job, _) | Decision::Hold(job) | Decision::Refuse(job, _)) = decision;
        let Some(waiter) = self.waiters.remove(&job) else { return };
        let answer = match decision {
            Decision::Dispatch(_, placement) => self.explain(&placement).unwrap_or(Answer::Refused(VANISHED)),
            Decision::Refuse(_, refusal) => Answer::Refused(refusal),
            Decision::Hold(_) => {
                let (waiter, next) = oneshot::channel();
                self.waiters.insert(job, waiter);
                if now >= self.space_until {
                    self.space = self.cache_space(&self.scheduler.snapshot(now));
                    self.space_until = now + SPACE_LASTS;
                }
                Answer::Held(self.space, next)
            }
        };
        let _ = waiter.send(answer);
    }

    fn cache_space(&self, snapshot: &Snapshot) -> CacheSpace {
        let is_available = |id| self.replicas.get(&id).is_some_and(|replica| replica.is_available());
        let available = snapshot.replicas.iter().filter(|replica| is_available(replica.id));
        CacheSpace {
            working_set_tokens: snapshot.working_set_tokens,
            capacity_tokens: available
                .filter_map(|replica| replica.capacity_tokens)
                .reduce(u64::saturating_add),
        }
    }

    fn explain(&self, placement: &Placement) -> Option<Answer> {
        let named = |estimate: &Estimate| {
            let Estimate { replica, rank, cached_tokens, backlog, prefill } = *estimate;
            let replica = self.replicas.get(&replica)?;
            Some(Alternative {
                replica: replica.name.clone(),
                rank: rank.and_then(|place| replica.ranks.lock().address(place)),
                cached_tokens,
                backlog,
                prefill,
            })
        };
        let route = PlacementRecord {
            reason: match placement.reason {
                Reason::Prefix => "prefix",
                Reason::LeastQueue => "least-queue",
                Reason::Spill => "spill",
            },
            chosen: named(&placement.chosen)?,
            others: placement.others.iter().filter_map(named).collect(),
            prompt_tokens: placement.prompt_tokens,
            calibrated: placement.calibrated,
            held: placement.held,
        };
        Some(Answer::Placed(InUse::new(self.replicas.get(&placement.chosen.replica)?.clone()), route))
    }
}

impl Pool {
    /// Queues `job` until the scheduler places or refuses it. Dropping the future gives up its place.
    pub async fn place(
        self: &Arc<Self>,
        role: Role,
        job: Job,
        on_hold: impl Fn(CacheSpace),
    ) -> Result<(Assignment, PlacementRecord), Refusal> {
        let (waiter, mut answer) = oneshot::channel();
        let job = self.scheduler(role).with(|state, now| {
            let job = state.scheduler.submit(now, job)?;
            state.waiters.insert(job, waiter);
            Ok(job)
        })?;
        let mut job = JobGuard {
            finish: Finish::default(),
            strayed: false,
            pool: self.clone(),
            role,
            job,
            replica: None,
        };
        loop {
            match answer.await.unwrap_or(Answer::Refused(VANISHED)) {
                Answer::Placed(in_use, route) => {
                    let replica = in_use.0.clone();
                    job.replica = Some(in_use);
                    return Ok((Assignment { job, replica, rank: route.chosen.rank }, route));
                }
                Answer::Refused(refusal) => return Err(refusal),
                Answer::Held(space, next) => {
                    on_hold(space);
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

    pub fn first_token(&self) {
        self.pool.scheduler(self.role).with(|state, now| state.scheduler.first_token(now, self.job));
    }

    pub fn progress(&self, events: u32) {
        self.pool.scheduler(self.role).with(|state, now| state.scheduler.progress(now, self.job, events));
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
        self.pool.scheduler(self.role).with(|state, now| {
            state.waiters.remove(&self.job);
            state.scheduler.finish(now, self.job, self.finish);
        });
    }
}
