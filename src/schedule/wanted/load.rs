//! The workers that the present traffic needs, by whichever of prefill, decode and space runs out first.

use std::collections::VecDeque;

use crate::schedule::Scheduler;
use crate::schedule::tuning::*;

/// One interval. The first five fields count events, and the rest are readings at its end.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sample {
    /// The size of the jobs that arrived, and of those that went to a worker.
    pub offered: f64,
    pub sent: f64,
    /// Seconds of prefill that this gateway sent, and the same with each job weighed by the share of
    /// its time to spare that one like it would take up.
    pub own_prefill: f64,
    pub blocking: f64,
    /// The workers that the prefill of all gateways keeps busy.
    prefill: f64,
    /// The workers on which streams would just keep their pace.
    decode: f64,
    /// The workers whose slots and memory the running jobs would fill, and those that sessions would.
    room: f64,
    cache: f64,
    running: f64,
    /// Jobs that have waited for long, and not for cache space.
    waiting: f64,
}

impl Sample {
    pub fn without_events(self) -> Self {
        Self { offered: 0.0, sent: 0.0, own_prefill: 0.0, blocking: 0.0, prefill: 0.0, ..self }
    }
}

pub(super) fn workers_needed(samples: &VecDeque<Sample>) -> f64 {
    // A first few samples are not taken for the rule: one long prompt would ask for a whole fleet.
    let mean = |value: fn(&Sample) -> f64| samples.iter().map(value).sum::<f64>() / LOAD_SAMPLES as f64;
    let share = |part: f64, whole: f64| if part > 0.0 { part / whole.max(1e-9) } else { 0.0 };

    // The square-root rule of staffing: bursts grow with the root of the load, and matter as far as
    // one prompt can make another late.
    let busy = mean(|sample| sample.prefill);
    let blocking = share(mean(|sample| sample.blocking), mean(|sample| sample.own_prefill));
    let prefill = busy / PREFILL_FILL + SPARE_WORKERS * (busy * blocking).sqrt();
    let decode = mean(|sample| sample.decode) / DECODE_FILL;
    let served = prefill.max(decode).max(mean(|sample| sample.room));

    // What was refused, given up or left waiting would have cost as much as what was served.
    let turned_away = share(mean(|sample| sample.offered), mean(|sample| sample.sent));
    let kept_waiting = 1.0 + share(mean(|sample| sample.waiting), mean(|sample| sample.running));
    let unserved = turned_away.max(kept_waiting).min(MOST_UNSERVED);
    (served * unserved).max(mean(|sample| sample.cache))
}

impl Scheduler {
    /// Closes the open sample, which has lasted for `interval`.
    pub(super) fn read_load(&mut self, now: f64, interval: f64) -> Sample {
        let mut sample = std::mem::take(&mut self.wanted.open);
        if !self.waiters.is_empty() || !self.running.is_empty() {
            self.wanted.active_at = Some(now);
        }
        for worker in &mut self.workers {
            sample.prefill += std::mem::take(&mut worker.prefill_sent).max(0.0) / interval;
            let (busy, most) = worker.pace.busy_share(now, worker.curve.unit()).unwrap_or((0.0, 1.0));
            sample.decode += busy / most;
            // On fewer workers the same jobs would run more slowly, and so hold their room for longer.
            sample.room += busy + (1.0 - busy) * worker.occupancy(now, &self.limits) / ROOM_FILL;
        }
        let long_ago = now - LONG_WAIT;
        let waiters = self.waiters.values().filter(|waiter| !waiter.is_held());
        sample.waiting = waiters.filter(|waiter| waiter.job.arrived.as_secs_f64() < long_ago).count() as f64;
        sample.running = self.running.len() as f64;
        sample.cache = self.caches_needed(now);
        // Snapshots may be too rare to keep this sum fresh.
        self.working_set(now);
        sample
    }

    /// The workers whose caches would hold the sessions that keep coming back, and the turns that are held.
    fn caches_needed(&self, now: f64) -> f64 {
        let available = || self.workers.iter().filter(|worker| worker.is_staying());
        let known = || available().map(|worker| worker.index.capacity()).filter(|size| size.is_known());
        let size = known().map(|size| size.bytes()).sum::<f64>() / known().count().max(1) as f64;
        if size <= 0.0 {
            return 0.0;
        }
        let held = self.waiters.values().filter(|waiter| waiter.is_held());
        let held: f64 = held.map(|waiter| waiter.job.prompt.bytes() as f64).sum();
        let live = self.wanted.live_bytes.own_bytes(&self.sessions, |session| {
            session.idle(now) < SESSION_PAUSE && self.sessions.is_live(session)
        });
        // A hold shows that the caches are full, whatever the sessions add up to.
        let full = if held > 0.0 { available().count() as f64 + held / size } else { 0.0 };
        full.max(live / size / CACHE_FILL)
    }
}
