//! Keeping the last free replicas from long prompts while shorter ones are being refused.
//!
//! Serving cheap work first is not enough under overload. Whenever the queue happens to hold only a
//! very long prompt, that takes a replica for seconds, and many shorter ones that arrive meanwhile
//! are refused. So the longer a prompt is than those being refused, the more free replicas it needs.

use rustc_hash::FxHashMap;

use crate::schedule::Job;
use crate::schedule::tuning::*;

/// For each class and tenant, so that nobody yields to another's excess: when a job was last refused
/// for want of room, and the usual seconds of prefill in such jobs. Emptied at [`MAX_FLOWS`].
#[derive(Debug, Default)]
pub(in crate::schedule) struct Reserve(FxHashMap<(i32, u64), (f64, f64)>);

const MAX_FLOWS: usize = 1024;

impl Reserve {
    pub fn refused(&mut self, now: f64, job: &Job, prefill: f64) {
        if self.0.len() >= MAX_FLOWS {
            self.0.clear();
        }
        let prefill = prefill.max(1e-6);
        let (at, usual) = self.0.entry((job.priority, job.tenant)).or_insert((now, prefill));
        (*at, *usual) = (now, *usual * (prefill / *usual).powf(1.0 / RESERVE_MEMORY));
    }

    /// How many of its `replicas` must have room for the job to take one.
    pub fn needed(&self, now: f64, job: &Job, prefill: f64, replicas: usize) -> f64 {
        match self.0.get(&(job.priority, job.tenant)) {
            Some(&(at, usual)) if now - at < RESERVE_RECALL * prefill && prefill > usual => (RESERVE_BASE
                + RESERVE_PER_DOUBLING * (prefill / usual).log2())
            .min((RESERVE_MOST * replicas as f64).floor()),
            _ => 1.0,
        }
    }
}
