//! Workloads against the real scheduler and simulated replicas, on a virtual clock.
//!
//! One setup and one workload always give one result, in far less than real time.

mod command;
mod router;
mod score;
#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

pub use command::{Args, run};

use super::sim::engine::Spec;
use super::workload::Yardstick;

/// Everything about a run except its requests.
#[derive(Clone, Debug)]
struct Setup {
    policy: Policy,
    replicas: Vec<Spec>,
    /// This many of the replicas only prefill, and the rest only decode. With none, all do both.
    prefill_replicas: usize,
    /// Requests go to each in turn.
    gateways: usize,
    yardstick: Yardstick,
    /// Whether requests state the yardstick's targets.
    deadlines: bool,
    streamed: bool,
    /// After the first, which has one.
    tokens_per_event: u32,
    /// Whether engines report their cache size, load and cached tokens.
    reports: bool,
    /// Every message takes a random time up to this, as on real sockets.
    jitter: Duration,
    seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Policy {
    Hopwise,
    LeastConnections,
    RoundRobin,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            policy: Policy::Hopwise,
            // Blocks four times the usual size cost a quarter as much to simulate.
            replicas: vec![Spec { block_tokens: 64, ..Spec::default() }; 8],
            prefill_replicas: 0,
            gateways: 1,
            yardstick: Yardstick::default(),
            deadlines: true,
            streamed: true,
            tokens_per_event: 1,
            reports: true,
            jitter: Duration::from_millis(4),
            seed: 1,
        }
    }
}

impl Setup {
    /// Makes the first `count` replicas take `factor` times as long over everything.
    fn slow_down(&mut self, count: usize, factor: f64) {
        for spec in self.replicas.iter_mut().take(count) {
            spec.cost = spec.cost.slowed(factor);
        }
    }
}
