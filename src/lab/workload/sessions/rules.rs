//! How recorded sessions are played.

use std::time::Duration;

use anyhow::ensure;

use super::Session;

/// The rules of a closed-loop run. Times are model time, and lengths are as recorded, before `scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rules {
    /// Longer pauses are cut to this.
    pub max_pause: Duration,
    /// Longer answers are cut to this.
    pub max_output_tokens: u32,
    /// A session ends before its first prompt that is longer than this.
    pub max_prompt_tokens: u32,
    /// Prompts and answers are this many times their recorded length, and at least one token.
    pub scale: f64,
    /// Users join at even steps over this time.
    pub ramp: Duration,
    /// The length of the run.
    pub duration: Duration,
    /// The start of the run that does not count.
    pub warm_up: Duration,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            max_pause: Duration::from_secs(120),
            max_output_tokens: 4000,
            max_prompt_tokens: 200_000,
            scale: 1.0,
            ramp: Duration::from_secs(200),
            duration: Duration::from_secs(900),
            warm_up: Duration::from_secs(300),
        }
    }
}

impl Rules {
    /// The same rules for a run of another length, whose ramp and warm-up keep their shares of it.
    pub fn lasting(self, duration: Duration) -> Self {
        let share = |part: Duration| duration.mul_f64(part.div_duration_f64(self.duration).min(1.0));
        Self { ramp: share(self.ramp), warm_up: share(self.warm_up), duration, ..self }
    }

    /// The same rules with another warm-up, of which the ramp keeps its share.
    pub fn warming_up_for(self, warm_up: Duration) -> Self {
        let ramp = warm_up.mul_f64(self.ramp.div_duration_f64(self.warm_up).min(1.0));
        Self { ramp, warm_up, ..self }
    }

    /// The length of the part of the run that counts.
    pub fn counted(&self) -> Duration {
        self.duration.saturating_sub(self.warm_up)
    }

    /// Fails if these rules leave nothing of the sessions to play.
    pub fn check(&self, sessions: &[Session]) -> anyhow::Result<()> {
        ensure!(
            sessions.iter().any(|session| self.playable_turns(session) > 0),
            "every session starts with a prompt of more than {} tokens, which is the limit",
            self.scaled(self.max_prompt_tokens)
        );
        Ok(())
    }

    pub(super) fn playable_turns(&self, session: &Session) -> usize {
        session.turns.iter().take_while(|turn| turn.prompt_tokens <= self.max_prompt_tokens).count()
    }

    pub(super) fn scaled(&self, tokens: u32) -> u32 {
        // A product that should be whole may come out a hair above, and must not round up.
        (f64::from(tokens) * self.scale - 1e-6).ceil() as u32
    }
}
