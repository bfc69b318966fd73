//! One run of a fleet of like replicas behind one gateway, for callers that search over many.

use std::time::Duration;

use serde::Serialize;

use super::score::{RequestResult, hit_rate};
use super::traffic::{Targets, Traffic};
use super::{BLOCK_TOKENS, Setup, world};
use crate::lab::sim::engine::Spec;
use crate::lab::workload::Yardstick;

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub spec: Spec,
    pub replicas: u32,
    pub ranks: u32,
    /// This many of the replicas only prefill. With none, all do both.
    pub prefill: u32,
    pub yardstick: Yardstick,
    /// Every target is this many times as loose, but for the allowance for prefill.
    pub slack: u32,
    /// Whether the gateway is told the yardstick's targets.
    pub deadlines: bool,
    pub seed: u64,
}

/// Counted as `bench` counts, after the warm-up. Shares are from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct TrialScore {
    pub on_time: f64,
    pub on_time_per_second: f64,
    pub hit_rate: f64,
}

impl Trial {
    pub fn play(&self, traffic: &Traffic) -> TrialScore {
        let (ranks, usual) = (self.ranks as usize, self.yardstick);
        let loose = |time: Duration| time * self.slack;
        let own =
            |targets: &Targets| Targets { ttft: targets.ttft.map(loose), tpot: targets.tpot.map(loose) };
        let setup = Setup {
            engines: vec![Spec { block_tokens: BLOCK_TOKENS, ..self.spec }; self.replicas as usize * ranks],
            ranks,
            prefill_engines: self.prefill as usize * ranks,
            yardstick: Yardstick { ttft: loose(usual.ttft), tpot: loose(usual.tpot), ..usual },
            targets: traffic.targets.iter().map(own).collect(),
            deadlines: self.deadlines,
            seed: self.seed,
            ..Setup::default()
        };
        let outcomes = world::play(&setup, traffic);
        let numbered = outcomes.iter().enumerate();
        let (counted, span): (Vec<_>, _) = match &traffic.agents {
            Some(agents) => {
                let (start, end) = (agents.stretch(agents.rules.warm_up), agents.end());
                (
                    numbered.filter(|(_, turn)| turn_counts(turn, &setup.yardstick, start, end)).collect(),
                    end - start,
                )
            }
            None => {
                let counted: Vec<_> = numbered.skip(usual.warm_up_count(outcomes.len())).collect();
                let ends = counted.first().zip(counted.last());
                let span = ends.map(|((_, first), (_, last))| last.arrival.saturating_sub(first.arrival));
                (counted, span.unwrap_or_default())
            }
        };
        let on_time =
            counted.iter().filter(|(index, outcome)| outcome.is_on_time(&setup.yardstick_of(*index)));
        let on_time = on_time.count() as f64;
        let counted: Vec<_> = counted.into_iter().map(|(_, outcome)| outcome).collect();
        TrialScore {
            on_time: on_time / counted.len().max(1) as f64,
            on_time_per_second: on_time / span.as_secs_f64().max(1e-3),
            hit_rate: hit_rate(&counted),
        }
    }
}

/// A turn that is unfinished at the end counts once it is late, or a stalled fleet would look well.
fn turn_counts(turn: &RequestResult, yardstick: &Yardstick, start: Duration, end: Duration) -> bool {
    match turn.last_token {
        Some(last) => turn.arrival + last >= start,
        None => {
            let wait = turn.first_token.unwrap_or(end.saturating_sub(turn.arrival));
            wait > yardstick.first_token(turn.prompt_tokens)
        }
    }
}
