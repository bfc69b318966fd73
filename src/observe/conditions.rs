//! The state of a request's replica while it served that request.

use std::time::Instant;

use super::GpuTrouble;

/// What only the fleet knows. It tells apart causes that a timeline cannot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    /// Requests in the engine's own queue, and its KV cache use from 0 to 1, as last scraped.
    pub waiting: Option<u32>,
    pub kv_usage: Option<f32>,
    /// The last scrape at which its count of preemptions had risen.
    pub preempted_at: Option<Instant>,
    /// When it was seen to start, restart or join. `None` for one that was up when the gateway began.
    pub started_at: Option<Instant>,
    /// How many times as long as its siblings it takes for like work, if the evidence says.
    pub slowness: Option<f32>,
    /// What DCGM exporters say of its GPUs.
    pub gpu: GpuTrouble,
}

impl Conditions {
    /// Takes in a later reading, keeping the worst of each gauge.
    pub fn absorb(&mut self, later: Self) {
        *self = Self {
            waiting: self.waiting.max(later.waiting),
            kv_usage: self.kv_usage.into_iter().chain(later.kv_usage).reduce(f32::max),
            preempted_at: self.preempted_at.max(later.preempted_at),
            started_at: self.started_at.or(later.started_at),
            slowness: later.slowness.or(self.slowness),
            gpu: self.gpu.union(later.gpu),
        };
    }
}
