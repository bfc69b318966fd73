//! Taking a replica out of service: at once, or after it has handed its conversations over.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::{Pool, Replica, clock};

impl Pool {
    /// Gives a replica no new work, or takes that back. At the `deadline`, the work that it has moves if it can.
    pub fn set_draining(&self, replica: &Replica, draining: bool, deadline: Option<Instant>) {
        if draining {
            return self.drain(replica, None, deadline);
        }
        tracing::info!("replica {} of pool {} is no longer draining", replica.name, self.name);
        replica.draining.store(false, Relaxed);
        *replica.drain_deadline.lock() = None;
        self.set_handover(replica, None);
        self.refresh();
    }

    /// Its conversations move away over the time `handover`, or else the pool's, which ends by the `deadline`.
    /// Asking again can shorten a handover, but never extends it.
    pub fn drain(&self, replica: &Replica, handover: Option<Duration>, deadline: Option<Instant>) {
        tracing::info!("replica {} of pool {} is draining", replica.name, self.name);
        let now = Instant::now();
        let mut period = if replica.is_draining() {
            replica.handover.lock().clone().unwrap_or(now..now)
        } else {
            now..now + handover.unwrap_or(self.settings().config.handover.0)
        };
        period.end =
            handover.map(|time| now + time).into_iter().chain(deadline).fold(period.end, Instant::min);
        self.set_handover(replica, Some(period).filter(|period| now < period.end));
        replica.draining.store(true, Relaxed);
        *replica.drain_deadline.lock() = deadline;
        self.refresh();
    }

    fn set_handover(&self, replica: &Replica, period: Option<Range<Instant>>) {
        self.scheduler(replica.role).with(|state, now| {
            let on_clock = period.as_ref().map(|period| clock(period.start)..clock(period.end));
            state.scheduler.set_handover(now, replica.id, on_clock);
            *replica.handover.lock() = period;
        });
        self.handover_changed.notify_one();
    }
}

/// Takes each replica out when its handover ends. Runs until the pool is dropped.
pub(super) async fn end_handovers(pool: Weak<Pool>, changed: Arc<Notify>) {
    let mut next_end = None::<Instant>;
    loop {
        match next_end {
            Some(end) => drop(tokio::time::timeout_at(end.into(), changed.notified()).await),
            None => changed.notified().await,
        }
        let Some(pool) = pool.upgrade() else { return };
        let now = Instant::now();
        pool.refresh();
        let ends =
            pool.replicas().into_iter().filter_map(|replica| Some(replica.handover.lock().as_ref()?.end));
        next_end = ends.filter(|end| *end > now).min();
    }
}
