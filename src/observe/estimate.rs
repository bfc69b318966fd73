//! The engine's queue, prefill and decode times: its own where it reports them, or else estimates.

use std::time::Duration;

use super::{Phase, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EngineTime {
    pub time: Duration,
    pub estimate: bool,
}

/// The names of what [`Record::engine_times`] returns.
pub(super) const ENGINE_PHASES: [&str; 3] = ["engine-queue", "engine-prefill", "engine-decode"];

/// Less time than this in the engine is not worth dividing, or the bytes that it adds to a header.
const WORTH_DIVIDING: Duration = Duration::from_millis(2);

impl Record {
    /// Queue, prefill and decode. Estimates divide what was measured, so they never exceed it.
    pub fn engine_times(&self) -> [Option<EngineTime>; 3] {
        let reported = [self.engine.queue, self.engine.prefill, self.engine.decode];
        let estimated = self.estimates().unwrap_or_default();
        std::array::from_fn(|at| {
            let time = reported[at].or(estimated[at])?;
            Some(EngineTime { time, estimate: reported[at].is_none() })
        })
    }

    fn estimates(&self) -> Option<[Option<Duration>; 3]> {
        // A gateway behind this one knows better, and a disaggregated call has two engines.
        let is_direct = self.upstream_stamps.is_empty() && self.prefill_hop.is_none();
        let route = self.route.as_ref().filter(|_| is_direct && self.timeline.first_token.is_some())?;
        let rtt = self.replica_link.rtt.unwrap_or_default();
        let inside =
            self.timeline.spent(Phase::Replica)?.checked_sub(rtt).filter(|time| *time >= WORTH_DIVIDING)?;
        let generates = self.endpoint.is_some_and(|endpoint| endpoint.generates());
        let decode = if self.streamed || !generates { Some(Duration::ZERO) } else { self.engine.decode };
        // The scheduler learns from times that have the round trip in them.
        let predicted = route.calibrated.then(|| route.chosen.prefill.saturating_sub(rtt));
        let Some(decode) = decode else {
            let prefill = self.engine.prefill.or(predicted)?.min(inside);
            let queue = self.engine.queue.unwrap_or(route.chosen.backlog).min(inside - prefill);
            return Some([Some(queue), Some(prefill), Some(inside - prefill - queue)]);
        };
        let before = inside.saturating_sub(decode);
        let after_queue = self.engine.queue.map(|queue| before.saturating_sub(queue));
        let prefill = self.engine.prefill.or(after_queue).or(predicted)?.min(before);
        Some([Some(before - prefill), Some(prefill), None])
    }
}
