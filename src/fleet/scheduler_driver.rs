//! One scheduler, on the real clock: turns its decisions into wake-ups.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};

use super::lock_times::LockTimes;
use super::outlier::{Observation, OutlierDetector, Standing, Subject};
use super::replica::InUse;
use super::{Replica, clock};
use crate::observe::{Alternative, CacheSpace, PlacementRecord};
use crate::schedule::{Decision, Estimate, Job, JobId, Limits, PeerEvent, Placement};
use crate::schedule::{Reason, Refusal, RefusalKind, ReplicaId, Scheduler, Shunned, Snapshot};

pub struct SchedulerDriver {
    state: Mutex<State>,
    rearm: Notify,
    /// Streams leave their progress here, for whoever has the lock next. One that finds it full says more next time.
    progress: SyncSender<Progress>,
    has_progress: AtomicBool,
    progressed: Notify,
}

/// A stream's events so far. The time since its last report teaches nothing if `was_held_up`.
pub(super) struct Progress {
    pub job: JobId,
    pub at: Duration,
    pub events: u32,
    pub was_held_up: bool,
}

pub(super) struct State {
    pub scheduler: Scheduler,
    pub replicas: FxHashMap<ReplicaId, Arc<Replica>>,
    /// One for each queued job, so bounded as the queue is.
    pub waiters: FxHashMap<JobId, (oneshot::Sender<Answer>, Subject)>,
    pub outliers: OutlierDetector,
    /// Of the replicas that their results have put in doubt.
    pub standings: FxHashMap<ReplicaId, Standing>,
    /// A replica has been ejected or let back since the pool last looked.
    pub has_new_ejections: bool,
    /// When the timer will next call.
    armed: Option<Duration>,
    /// What held jobs are told, and the time until which that is fresh enough.
    space: CacheSpace,
    space_until: Duration,
    progress: Receiver<Progress>,
    lock_times: LockTimes,
}

pub(super) enum Answer {
    Placed(InUse, PlacementRecord),
    Refused(Refusal),
    /// Another answer follows.
    Waiting(LongWait, oneshot::Receiver<Answer>),
}

/// What a job may wait minutes for.
#[derive(Clone, Copy)]
pub enum LongWait {
    Space(CacheSpace),
    Replica,
}

/// A snapshot looks at every replica, so the holds of this long share one.
const SPACE_LASTS: Duration = Duration::from_secs(1);

/// 160 KiB, and the reports of 40,000 streams within [`PROGRESS_DELAY`].
const MAX_PROGRESS: usize = 4096;
/// The longest that a report waits, which is about one step of an engine.
const PROGRESS_DELAY: Duration = Duration::from_millis(10);
/// The reports that are taken in under one hold of the lock.
const PROGRESS_BATCH: usize = 64;

/// For a job whose replica went away between the decision and its delivery.
pub(super) const VANISHED: Refusal = Refusal {
    kind: RefusalKind::NoReplica,
    predicted: None,
    retry_after: Duration::from_secs(1),
    hopeless: false,
};

impl SchedulerDriver {
    pub(super) fn new(limits: Limits) -> Self {
        let (sender, progress) = mpsc::sync_channel(MAX_PROGRESS);
        let state = State {
            progress,
            lock_times: LockTimes::default(),
            scheduler: Scheduler::new(limits),
            replicas: FxHashMap::default(),
            waiters: FxHashMap::default(),
            outliers: OutlierDetector::default(),
            standings: FxHashMap::default(),
            has_new_ejections: false,
            armed: None,
            space: CacheSpace::default(),
            space_until: Duration::ZERO,
        };
        Self {
            state: Mutex::new(state),
            rearm: Notify::new(),
            progress: sender,
            has_progress: AtomicBool::new(false),
            progressed: Notify::new(),
        }
    }

    /// Tells the scheduler something, then carries out what it decides.
    pub(super) fn with<T>(&self, tell: impl FnOnce(&mut State, Duration) -> T) -> T {
        // The clock is read under the lock, so that the scheduler never sees time go back.
        let (mut state, now) = loop {
            let (mut state, now) = (self.state.lock(), clock(Instant::now()));
            if state.take_progress() < PROGRESS_BATCH {
                break (state, now);
            }
            state.lock_times.add(clock(Instant::now()) - now);
        };
        let result = tell(&mut state, now);
        state.apply_standings(now);
        while let Some(decision) = state.scheduler.poll(now) {
            state.deliver(decision, now);
            state.apply_standings(now);
        }
        let sooner = state.scheduler.next_wake().filter(|wake| state.armed.is_none_or(|armed| *wake < armed));
        state.armed = sooner.or(state.armed);
        state.lock_times.add(clock(Instant::now()) - now);
        drop(state);
        if sooner.is_some() {
            self.rearm.notify_one();
        }
        result
    }

    /// Takes no lock. Says whether there was room for the report.
    pub(super) fn report(&self, progress: Progress) -> bool {
        let is_sent = self.progress.try_send(progress).is_ok();
        if !self.has_progress.load(Relaxed) && !self.has_progress.swap(true, Relaxed) {
            self.progressed.notify_one();
        }
        is_sent
    }

    /// Sees that streams' reports are taken in when nothing else happens.
    pub(super) async fn collect_progress(self: Arc<Self>) {
        loop {
            self.progressed.notified().await;
            tokio::time::sleep(PROGRESS_DELAY).await;
            self.has_progress.store(false, Relaxed);
            self.with(|_, _| ());
        }
    }

    pub fn lock_times(&self) -> LockTimes {
        self.state.lock().lock_times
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

    pub fn replicas_wanted(&self) -> u32 {
        self.with(|state, now| state.scheduler.replicas_wanted(now))
    }

    pub fn hardware_profile(&self) -> crate::schedule::HardwareProfile {
        self.with(|state, _| state.scheduler.profile_samples()).fit()
    }

    /// The working set of one of its snapshots, against the capacity of the replicas that may get work.
    pub fn cache_space(&self, snapshot: &Snapshot) -> CacheSpace {
        self.state.lock().cache_space(snapshot)
    }

    /// Tells the scheduler whether a replica may get work, and which jobs only as a last resort.
    pub(super) fn update_standing(&self, replica: &Replica) {
        self.with(|state, now| {
            state.shun(now, replica.id);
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
    pub fn submit(
        &mut self,
        now: Duration,
        job: Job,
        subject: Subject,
    ) -> Result<(JobId, oneshot::Receiver<Answer>), Refusal> {
        let id = self.scheduler.submit(now, job)?;
        let (waiter, answer) = oneshot::channel();
        self.waiters.insert(id, (waiter, subject));
        Ok((id, answer))
    }

    pub fn observe(&mut self, now: Duration, subject: Subject, observation: Observation) {
        // A replica that has left would never be forgotten.
        if self.replicas.contains_key(&subject.replica) {
            self.outliers.observe(now, subject, observation, self.replicas.len());
        }
    }

    pub fn apply_standings(&mut self, now: Duration) {
        let Some(standings) = self.outliers.standings(now) else { return };
        let before = std::mem::replace(&mut self.standings, standings);
        let all = before.keys().chain(self.standings.keys());
        let changed: Vec<_> = all.filter(|id| before.get(id) != self.standings.get(id)).copied().collect();
        for id in changed {
            let is_ejected =
                |standing: &Standing| standing.is_ejected_for_all || !standing.ejected_models.is_empty();
            self.has_new_ejections |=
                before.get(&id).into_iter().chain(self.standings.get(&id)).any(is_ejected);
            self.shun(now, id);
        }
    }

    /// Tells the scheduler of up to [`PROGRESS_BATCH`] reports, each at its own time, and returns how many.
    fn take_progress(&mut self) -> usize {
        let mut taken = 0;
        for Progress { job, at, events, was_held_up } in self.progress.try_iter().take(PROGRESS_BATCH) {
            if was_held_up {
                self.scheduler.skip_progress(at, job, events);
            } else {
                self.scheduler.progress(at, job, events);
            }
            taken += 1;
        }
        taken
    }

    fn shun(&mut self, now: Duration, id: ReplicaId) {
        let mut shunned =
            self.standings.get(&id).map_or_else(Shunned::default, |standing| standing.shunned.clone());
        shunned.all |= self.replicas.get(&id).is_some_and(|replica| replica.last_resort.load(Relaxed));
        self.scheduler.set_shunned(now, id, shunned);
    }

    fn deliver(&mut self, decision: Decision, now: Duration) {
        let (Decision::Dispatch(job, _)
        | Decision::Hold(job)
        | Decision::AwaitReplica(job)
        | Decision::Refuse(job, _)) = decision;
        let Some((waiter, subject)) = self.waiters.remove(&job) else { return };
        let answer = match decision {
            Decision::Dispatch(_, placement) => {
                self.observe(
                    now,
                    Subject { replica: placement.chosen.replica, ..subject },
                    Observation::Sent,
                );
                self.explain(&placement).unwrap_or(Answer::Refused(VANISHED))
            }
            Decision::Refuse(_, refusal) => Answer::Refused(refusal),
            Decision::Hold(_) => {
                let (waiter, next) = oneshot::channel();
                self.waiters.insert(job, (waiter, subject));
                if now >= self.space_until {
                    self.space = self.cache_space(&self.scheduler.snapshot(now));
                    self.space_until = now + SPACE_LASTS;
                }
                Answer::Waiting(LongWait::Space(self.space), next)
            }
            Decision::AwaitReplica(_) => {
                let (waiter, next) = oneshot::channel();
                self.waiters.insert(job, (waiter, subject));
                Answer::Waiting(LongWait::Replica, next)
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
                Reason::Quickest => "quickest",
                Reason::Balance => "balance",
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn streams_report_while_the_lock_is_held_and_are_heard_in_batches() {
        let driver = Arc::new(SchedulerDriver::new(Limits::default()));
        tokio::spawn(driver.clone().collect_progress());
        driver.with(|state, at| {
            state.scheduler.expect_replicas(at, Some(at + Duration::from_secs(60)));
            let job = state.scheduler.submit(at, Job { arrived: at, ..Job::default() }).unwrap();
            for events in 0..2 * MAX_PROGRESS as u32 {
                let is_sent = driver.report(Progress { job, at, events, was_held_up: false });
                assert_eq!(is_sent, events < MAX_PROGRESS as u32);
            }
        });
        tokio::time::sleep(2 * PROGRESS_DELAY).await;
        assert_eq!(driver.lock_times().holds as usize, 2 + MAX_PROGRESS / PROGRESS_BATCH);
        assert_eq!(driver.state.lock().take_progress(), 0);
    }
}
