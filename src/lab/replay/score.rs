//! What happened to each request, and the figures that sum it up.

use std::time::Duration;

use serde::Serialize;

use super::traffic::Agents;
use crate::lab::workload::Yardstick;

/// Times count from `arrival`, which is a turn's first try.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct RequestResult {
    pub arrival: Duration,
    pub tenant: u32,
    /// The agent whose turn it is.
    pub user: Option<usize>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub refused: bool,
    pub held: bool,
    /// When it was sent to a replica, and how much longer the first token was predicted to take.
    pub sent: Option<Duration>,
    pub predicted: Option<Duration>,
    pub first_token: Option<Duration>,
    pub last_token: Option<Duration>,
    pub cached_tokens: u32,
}

/// Of the requests that arrive by themselves. Shares are from 0 to 1, and leave out the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Score {
    pub on_time: f64,
    pub tokens_on_time: f64,
    /// Of the requests that were not refused.
    pub served_on_time: f64,
    pub refused: f64,
    pub hit_rate: f64,
    /// Medians over the answered requests, in seconds.
    pub first_token: f64,
    pub token_gap: f64,
    /// The median relative error of the time from dispatch to first token.
    pub prediction_error: Option<f64>,
}

/// Of the agents' turns that ended after the warm-up. Times are those of the recordings, before any slowdown.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct AgentScore {
    pub on_time_per_minute: f64,
    pub turns_per_minute: f64,
    pub hit_rate: f64,
    /// The share that was held for cache space.
    pub held: f64,
    /// Seconds to a first token. The longest covers the whole run, and turns that are still waiting.
    pub median_wait: f64,
    pub longest_wait: f64,
}

impl RequestResult {
    pub fn is_on_time(&self, yardstick: &Yardstick) -> bool {
        let times = self.first_token.zip(self.token_gap());
        times.is_some_and(|(first, gap)| yardstick.on_time(self.prompt_tokens, first, gap))
    }

    fn token_gap(&self) -> Option<Duration> {
        Some(self.last_token?.saturating_sub(self.first_token?) / self.output_tokens.saturating_sub(1).max(1))
    }
}

impl Score {
    /// Scores one tenant's requests.
    pub fn new(yardstick: &Yardstick, outcomes: &[RequestResult], tenant: u32) -> Self {
        let mut counted: Vec<_> = outcomes.iter().filter(|outcome| outcome.user.is_none()).collect();
        counted.drain(..yardstick.warm_up_count(counted.len()));
        counted.retain(|outcome| outcome.tenant == tenant);
        let on_time: Vec<_> =
            counted.iter().copied().filter(|outcome| outcome.is_on_time(yardstick)).collect();
        let count = counted.len().max(1) as f64;
        let refused = counted.iter().filter(|outcome| outcome.refused).count() as f64;
        Self {
            on_time: on_time.len() as f64 / count,
            tokens_on_time: prompt_tokens(&on_time) / prompt_tokens(&counted).max(1.0),
            served_on_time: on_time.len() as f64 / (count - refused).max(1.0),
            refused: refused / count,
            hit_rate: hit_rate(&counted),
            first_token: median(&counted, |outcome| Some(outcome.first_token?.as_secs_f64())).unwrap_or(0.0),
            token_gap: median(&counted, |outcome| Some(outcome.token_gap()?.as_secs_f64())).unwrap_or(0.0),
            prediction_error: median(&counted, |outcome| {
                let actual = outcome.first_token?.saturating_sub(outcome.sent?).as_secs_f64();
                Some((outcome.predicted?.as_secs_f64() - actual).abs() / actual)
            }),
        }
    }
}

impl AgentScore {
    pub fn new(yardstick: &Yardstick, agents: &Agents, outcomes: &[RequestResult]) -> Self {
        let turns = || outcomes.iter().filter(|outcome| outcome.user.is_some());
        let window = agents.stretch(agents.rules.warm_up)..=agents.end();
        let counts = |turn: &&RequestResult| {
            turn.last_token.is_some_and(|last| window.contains(&(turn.arrival + last)))
        };
        let counted: Vec<_> = turns().filter(counts).collect();
        let minutes = agents.rules.counted().as_secs_f64() / 60.0;
        let wait = |turn: &RequestResult| {
            turn.first_token.unwrap_or(agents.end().saturating_sub(turn.arrival)).as_secs_f64()
                / agents.slowdown
        };
        Self {
            on_time_per_minute: counted.iter().filter(|turn| turn.is_on_time(yardstick)).count() as f64
                / minutes,
            turns_per_minute: counted.len() as f64 / minutes,
            hit_rate: hit_rate(&counted),
            held: counted.iter().filter(|turn| turn.held).count() as f64 / counted.len().max(1) as f64,
            median_wait: median(&counted, |turn| Some(wait(turn))).unwrap_or(0.0),
            longest_wait: turns().map(wait).fold(0.0, f64::max),
        }
    }
}

fn prompt_tokens(outcomes: &[&RequestResult]) -> f64 {
    outcomes.iter().map(|outcome| u64::from(outcome.prompt_tokens)).sum::<u64>() as f64
}

pub(super) fn hit_rate(outcomes: &[&RequestResult]) -> f64 {
    let answered: Vec<_> = outcomes.iter().copied().filter(|outcome| outcome.first_token.is_some()).collect();
    answered.iter().map(|outcome| u64::from(outcome.cached_tokens)).sum::<u64>() as f64
        / prompt_tokens(&answered).max(1.0)
}

fn median(outcomes: &[&RequestResult], value: impl Fn(&RequestResult) -> Option<f64>) -> Option<f64> {
    let mut values: Vec<f64> = outcomes.iter().filter_map(|outcome| value(outcome)).collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
