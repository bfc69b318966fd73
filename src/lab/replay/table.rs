//! One run's result, as a line of a table or of JSON.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::Policy;
use super::score::{AgentScore, Score};

#[derive(Serialize)]
pub(super) struct Row {
    pub policy: String,
    pub users: Option<u16>,
    pub rate: Option<f64>,
    pub agents: Option<AgentScore>,
    pub requests: Option<Score>,
}

pub(super) fn name(policy: Policy) -> String {
    policy.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub(super) fn heading(agents: bool, requests: bool) -> String {
    let mut heading = format!("{:<17}", "policy");
    if agents {
        heading += "  users  on time/min  turns/min  hit rate    held  p50 wait  longest wait";
    }
    if requests {
        heading += "   rate  on time  by tokens  of served  refused  hit rate  p50 first  p50 gap  p50 error";
    }
    heading
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:<17}", self.policy)?;
        if let Some((users, score)) = self.users.zip(self.agents) {
            write!(
                out,
                " {users:>6} {:>12.1} {:>10.1} {:>9} {:>7} {:>7.1} s {:>11.0} s",
                score.on_time_per_minute,
                score.turns_per_minute,
                percent(score.hit_rate),
                percent(score.held),
                score.median_wait,
                score.longest_wait,
            )?;
        }
        if let Some((rate, score)) = self.rate.zip(self.requests) {
            // A trace's own rate has many digits.
            let rate = (rate * 1e3).round() / 1e3;
            write!(
                out,
                " {rate:>6} {:>8} {:>10} {:>10} {:>8} {:>9} {:>7.0} ms {:>5.0} ms {:>10}",
                percent(score.on_time),
                percent(score.tokens_on_time),
                percent(score.served_on_time),
                percent(score.refused),
                percent(score.hit_rate),
                1e3 * score.first_token,
                1e3 * score.token_gap,
                score.prediction_error.map_or("-".into(), percent),
            )?;
        }
        Ok(())
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
