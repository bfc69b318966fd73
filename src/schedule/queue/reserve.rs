//! Keeping the last free replicas from long prompts while shorter ones are being refused.
//!
//! Serving cheap work first is not enough under overload. Whenever the queue happens to hold only a
//! very long prompt, that takes a replica for seconds, and many shorter ones that arrive meanwhile
//! are refused. So the longer a prompt is than those being refused, the more free replicas it needs.

use rustc_hash::FxHashMap;

use crate::schedule::Job;
use crate::schedule::tuning::*;

#[derive(Debug, Default)]
pub(in crate::schedule) struct Reserve {
    /// By class priority and tenant, so that nobody yields to another's excess. Emptied at [`MAX_FLOWS`].
    flows: FxHashMap<(i32, u64), Refusals>,
}

/// The jobs of one flow that were refused for want of room.
#[derive(Clone, Copy, Debug)]
struct Refusals {
    last_at: f64,
    /// In seconds.
    usual_prefill: f64,
}

const MAX_FLOWS: usize = 1024;

impl Reserve {
    pub fn refused(&mut self, now: f64, job: &Job, prefill: f64) {
        if self.flows.len() >= MAX_FLOWS {
            self.flows.clear();
        }
        let prefill = prefill.max(1e-6);
        let first = Refusals { last_at: now, usual_prefill: prefill };
        let refusals = self.flows.entry((job.priority, job.tenant)).or_insert(first);
        refusals.last_at = now;
        refusals.usual_prefill *= (prefill / refusals.usual_prefill).powf(1.0 / RESERVE_MEMORY);
    }

    /// How many of its `replicas` must have room for the job to take one.
    pub fn needed(&self, now: f64, job: &Job, prefill: f64, replicas: usize) -> f64 {
        let Some(&Refusals { last_at, usual_prefill }) = self.flows.get(&(job.priority, job.tenant)) else {
            return 1.0;
        };
        if now - last_at < RESERVE_RECALL * prefill && prefill > usual_prefill {
            let needed = RESERVE_BASE + RESERVE_PER_DOUBLING * (prefill / usual_prefill).log2();
            needed.min((RESERVE_MOST * replicas as f64).floor())
        } else {
            1.0
        }
    }
}
