//! Queueing, admission and placement. No I/O and no clock.
//!
//! [`Scheduler`] is a state machine: its driver reports events with the time, drains
//! [`Scheduler::poll`] and sets a timer from [`Scheduler::next_wake`]. `docs/scheduling.md` describes
//! the policy.
//!
//! Inside, times are seconds as `f64` and sizes are bytes of prompt text. Tokens appear only where
//! an engine or a user speaks of them, so that learning bytes per token disturbs nothing else.

mod estimate;
mod feedback;
mod handover;
mod hardware;
mod mechanism;
mod models;
mod peers;
mod place;
mod price;
mod profiling;
mod prompt;
mod queue;
mod residency;
mod saved;
mod scheduler;
mod session;
mod sharded;
mod snapshot;
#[cfg(test)]
mod tests;
mod tuning;
mod types;
mod wanted;
mod worker;

use std::hash::Hash;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use estimate::slowness::{TimedWork, slowness};
pub use hardware::{DecodeProfile, HardwareProfile, PrefillProfile, ProfileFile};
pub use mechanism::{Mechanism, Mechanisms};
pub use models::Models;
pub use peers::PeerEvent;
pub use profiling::ProfileSamples;
pub use prompt::{Prompt, PromptHasher};
pub use saved::{SavedPool, SavedWorker};
pub use scheduler::Scheduler;
pub use types::*;

/// Converts an estimate, however wild, without a panic.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, 1e9)).unwrap_or_default()
}

/// Moves a running mean towards `sample`, as one of the last `memory` samples.
fn blend(mean: &mut f64, sample: f64, memory: f64) {
    *mean += (sample - *mean) / memory;
}

/// Takes one from a count. A key whose count reaches zero leaves the map.
fn count_down<K: Eq + Hash>(counts: &mut FxHashMap<K, usize>, key: K) {
    match counts.get_mut(&key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(&key)),
    }
}
