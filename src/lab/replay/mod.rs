//! Workloads against the real scheduler and simulated replicas, on a virtual clock.
//!
//! One setup and one workload always give one result, in far less than real time.

mod args;
mod autoscale;
mod baseline;
mod command;
mod day;
#[cfg(test)]
mod fidelity;
mod router;
mod score;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod traffic;
mod trial;
mod world;

use std::time::Duration;

pub use args::Args;
pub(super) use args::time;
pub use command::run;
pub use traffic::{Agents, Targets, Traffic};
pub use trial::{Trial, TrialScore};

use super::sim::engine::Spec;
use super::sim::{CachedCounts, HoldBack};
use super::workload::Yardstick;
use crate::schedule::{Limits, Mechanisms};

/// Everything about a run except its traffic.
#[derive(Clone, Debug)]
struct Setup {
    policy: Policy,
    mechanisms: Mechanisms,
    /// One for each rank of each replica.
    engines: Vec<Spec>,
    /// Engines behind one port.
    ranks: usize,
    /// This many of the engines only prefill, and the rest only decode. With none, all do both.
    prefill_engines: usize,
    /// Requests go to each in turn.
    gateways: usize,
    max_wait: Option<Duration>,
    /// How long a new replica takes to become ready.
    startup: Duration,
    yardstick: Yardstick,
    /// By the place of a request in the traffic.
    targets: Vec<Targets>,
    /// Whether requests state the yardstick's targets.
    deadlines: bool,
    streamed: bool,
    /// The agents are a tenant of their own.
    agents_apart: bool,
    /// After the first, which has one.
    tokens_per_event: u32,
    hold_back: HoldBack,
    /// Whether engines report their cache size and load.
    reports: bool,
    cached_counts: CachedCounts,
    /// Bytes per token differ by tenant and by text.
    varied_tokens: bool,
    /// Every message takes a random time up to this, as on real sockets.
    jitter: Duration,
    seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Policy {
    Hopwise,
    LeastConnections,
    RoundRobin,
    /// A conversation stays where it began, and begins on the replica with the fewest connections
    Sticky,
    /// The least uncached prefill times running requests, knowing what each replica really holds
    Lmetric,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            policy: Policy::Hopwise,
            mechanisms: Mechanisms::default(),
            engines: vec![Spec { block_tokens: BLOCK_TOKENS, ..Spec::default() }; 8],
            ranks: 1,
            prefill_engines: 0,
            gateways: 1,
            max_wait: None,
            startup: Limits::STARTUP,
            yardstick: Yardstick::default(),
            targets: Vec::new(),
            deadlines: true,
            streamed: true,
            agents_apart: false,
            tokens_per_event: 1,
            hold_back: HoldBack::Nothing,
            reports: true,
            cached_counts: CachedCounts::Exact,
            varied_tokens: false,
            jitter: Duration::from_millis(4),
            seed: 1,
        }
    }
}

/// Blocks four times the usual size cost a quarter as much to simulate.
const BLOCK_TOKENS: u32 = 64;

impl Setup {
    fn yardstick_of(&self, index: usize) -> Yardstick {
        self.targets.get(index).map_or(self.yardstick, |targets| targets.over(self.yardstick))
    }

    fn states_targets(&self, index: usize) -> bool {
        self.deadlines || self.targets.get(index).is_some_and(|targets| targets.ttft.is_some())
    }

    /// Makes the first `count` engines take `factor` times as long over everything.
    fn slow_down(&mut self, count: usize, factor: f64) {
        for spec in self.engines.iter_mut().take(count) {
            spec.cost = spec.cost.slowed(factor);
        }
    }
}
