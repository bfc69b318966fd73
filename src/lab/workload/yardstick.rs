//! What "on time" means.

use std::time::Duration;

use crate::lab::sim::engine::Spec;

/// A request is on time if its first token comes within `ttft` plus the time its prompt takes to prefill
/// cold, and its later tokens average `tpot` or less. Refused and failed requests are late.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yardstick {
    pub ttft: Duration,
    pub tpot: Duration,
    /// Seconds that a cold prefill takes for each token.
    pub prefill_per_token: f64,
    /// Seconds more for each token before that one in the prompt.
    pub prefill_per_position: f64,
    /// Seconds more for each step of the engine, which prefills at most `step_tokens`.
    pub prefill_per_step: f64,
    pub step_tokens: u32,
    /// A client with no token yet hangs up at this many times its first-token deadline.
    pub patience: f64,
    /// The share of a run's requests, from its start, that is sent but not counted.
    pub warm_up: f64,
}

impl Default for Yardstick {
    /// The prefill allowance is a roofline estimate for a 7B model on one H100: 28 µs a token, and 6 ms
    /// for each step of 2,048.
    fn default() -> Self {
        Self {
            ttft: Duration::from_secs(2),
            tpot: Duration::from_millis(100),
            prefill_per_token: 31e-6,
            prefill_per_position: 0.9e-9,
            // Spread over the tokens, above.
            prefill_per_step: 0.0,
            step_tokens: 2048,
            patience: 3.0,
            warm_up: 0.2,
        }
    }
}

impl Yardstick {
    /// The usual targets, with this engine's cold prefill as the allowance.
    pub fn for_engine(spec: Spec) -> Self {
        Self {
            prefill_per_token: spec.cost.prefill_token,
            prefill_per_position: spec.cost.prefill_position,
            prefill_per_step: spec.cost.prefill_step,
            step_tokens: spec.chunk_tokens,
            ..Self::default()
        }
    }

    /// The same yardstick for engines that take `factor` times as long over everything.
    pub fn slowed(self, factor: f64) -> Self {
        Self {
            ttft: seconds(self.ttft.as_secs_f64() * factor),
            tpot: seconds(self.tpot.as_secs_f64() * factor),
            prefill_per_token: self.prefill_per_token * factor,
            prefill_per_position: self.prefill_per_position * factor,
            prefill_per_step: self.prefill_per_step * factor,
            ..self
        }
    }

    /// The deadline for the first token, counted from arrival.
    pub fn first_token(&self, prompt_tokens: u32) -> Duration {
        let tokens = f64::from(prompt_tokens);
        let prefill = tokens * (self.prefill_per_token + self.prefill_per_position * tokens / 2.0);
        let steps = f64::from(prompt_tokens.div_ceil(self.step_tokens.max(1)));
        seconds(self.ttft.as_secs_f64() + prefill + steps * self.prefill_per_step)
    }

    /// How long a client waits for the first token.
    pub fn hang_up(&self, prompt_tokens: u32) -> Duration {
        seconds(self.first_token(prompt_tokens).as_secs_f64() * self.patience)
    }

    /// Judges a complete answer. `tpot` is the mean time per token after the first, or zero with no such token.
    pub fn on_time(&self, prompt_tokens: u32, ttft: Duration, tpot: Duration) -> bool {
        ttft <= self.first_token(prompt_tokens) && tpot <= self.tpot
    }

    /// How many of a run's first requests are warm-up.
    pub fn warm_up_count(&self, requests: usize) -> usize {
        (requests as f64 * self.warm_up) as usize
    }
}

/// Held to a year, so that adding it to an instant cannot overflow.
fn seconds(value: f64) -> Duration {
    Duration::try_from_secs_f64(value.min(3e7)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prompt_gets_its_cold_prefill_on_top() {
        let yardstick = Yardstick::default();
        assert_eq!(yardstick.first_token(0), Duration::from_secs(2));
        assert!((yardstick.first_token(100_000).as_secs_f64() - (2.0 + 3.1 + 4.5)).abs() < 1e-6);
        assert!((yardstick.slowed(5.0).hang_up(100_000).as_secs_f64() - 15.0 * 9.6).abs() < 1e-6);
    }

    #[test]
    fn both_targets_must_be_met() {
        let on_time = |ttft, tpot| {
            Yardstick::default().on_time(0, Duration::from_millis(ttft), Duration::from_millis(tpot))
        };
        assert!(on_time(2000, 100));
        assert!(!on_time(2001, 100));
        assert!(!on_time(2000, 101));
    }
}
