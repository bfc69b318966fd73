//! Made-up sessions, shaped like the Claude Code sessions that kv-cache-tester publishes.

use std::time::Duration;

use super::{BlockRun, RecordedTurn, Session};

const SESSIONS: usize = 400;
const BLOCK_TOKENS: u32 = 64;
const TOOL_TOKENS: u32 = 12_000;
/// The tools and the system prompt, which no compaction touches.
const PREAMBLE_TOKENS: u32 = TOOL_TOKENS + 3000;

const TURNS: Spread = Spread { p10: 6.0, p50: 37.0, p90: 118.0 };
/// What the first prompt holds after the preamble. Many sessions resume earlier work.
const OPENING_TOKENS: Spread = Spread { p10: 4000.0, p50: 40_000.0, p90: 90_000.0 };
const NEW_TOKENS: Spread = Spread { p10: 230.0, p50: 710.0, p90: 4000.0 };
const OUTPUT_TOKENS: Spread = Spread { p10: 108.0, p50: 220.0, p90: 870.0 };
const PAUSE_SECONDS: Spread = Spread { p10: 4.0, p50: 10.0, p90: 165.0 };
const SUMMARY_TOKENS: Spread = Spread { p10: 8000.0, p50: 20_000.0, p90: 40_000.0 };

/// An agent replaces a context longer than this with a summary.
const COMPACT_AT_TOKENS: u32 = 170_000;
/// The share of turns that change something early in the context, so that all after it is new.
const REWRITES: f64 = 0.009;

/// Sessions for users who have no recordings. One seed always gives the same ones.
pub fn builtin(seed: u64) -> Vec<Session> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..SESSIONS).map(|_| session(&mut random)).collect()
}

fn session(random: &mut fastrand::Rng) -> Session {
    let preamble = BlockRun { first: 0, count: PREAMBLE_TOKENS / BLOCK_TOKENS };
    let mut prompt_tokens = (PREAMBLE_TOKENS + OPENING_TOKENS.count(random)).min(COMPACT_AT_TOKENS);
    let mut first_history_id = u64::from(preamble.count);
    let mut pause = Duration::ZERO;
    let mut turns = Vec::new();
    for _ in 0..TURNS.count(random) {
        let history =
            BlockRun { first: first_history_id, count: prompt_tokens / BLOCK_TOKENS - preamble.count };
        let output_tokens = OUTPUT_TOKENS.count(random);
        turns.push(RecordedTurn { pause, prompt_tokens, output_tokens, blocks: vec![preamble, history] });

        pause = Duration::from_secs_f64(PAUSE_SECONDS.draw(random));
        prompt_tokens += NEW_TOKENS.count(random);
        let compacts = prompt_tokens > COMPACT_AT_TOKENS;
        if compacts {
            prompt_tokens = PREAMBLE_TOKENS + SUMMARY_TOKENS.count(random);
        }
        if compacts || random.f64() < REWRITES {
            first_history_id += u64::from(history.count);
        }
    }
    Session { block_tokens: BLOCK_TOKENS, tool_tokens: TOOL_TOKENS, turns }
}

/// A distribution that is log-normal on each side of its median, with these percentiles.
struct Spread {
    p10: f64,
    p50: f64,
    p90: f64,
}

impl Spread {
    /// The 90th percentile of the standard normal distribution.
    const Z90: f64 = 1.2816;
    /// Draws are held to this many standard deviations.
    const WIDEST: f64 = 2.5;

    fn draw(&self, random: &mut fastrand::Rng) -> f64 {
        let normal = ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0).clamp(-Self::WIDEST, Self::WIDEST);
        let side = if normal < 0.0 { self.p10 } else { self.p90 };
        self.p50 * (side / self.p50).powf(normal.abs() / Self::Z90)
    }

    fn count(&self, random: &mut fastrand::Rng) -> u32 {
        self.draw(random).ceil() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_percentiles(values: impl Iterator<Item = u32>, expected: [f64; 3]) {
        let mut values: Vec<_> = values.collect();
        values.sort_unstable();
        let found = [1, 5, 9].map(|tenth| f64::from(values[values.len() * tenth / 10]));
        let near = found.iter().zip(expected).all(|(found, expected)| (found / expected - 1.0).abs() < 0.15);
        assert!(near, "{found:?} is not near {expected:?}");
    }

    #[test]
    fn the_sessions_have_the_shape_of_the_recorded_ones() {
        let sessions = builtin(1);
        let turns = || sessions.iter().flat_map(|session| &session.turns);
        assert_percentiles(turns().map(|turn| turn.prompt_tokens), [42e3, 97e3, 148e3]);
        assert_percentiles(turns().map(|turn| turn.output_tokens), [108.0, 220.0, 870.0]);
        assert_percentiles(turns().map(|turn| turn.pause.as_millis() as u32), [4e3, 10e3, 165e3]);
        let mean_turns = turns().count() / sessions.len();
        assert!((50..62).contains(&mean_turns), "{mean_turns}");

        let pairs = || sessions.iter().flat_map(|session| session.turns.windows(2));
        let continues = |pair: &&[RecordedTurn]| pair[0].blocks[1].first == pair[1].blocks[1].first;
        let growth = pairs().filter(continues).map(|pair| pair[1].prompt_tokens - pair[0].prompt_tokens);
        assert_percentiles(growth, [230.0, 710.0, 4000.0]);
        let rewritten = 1.0 - pairs().filter(continues).count() as f64 / pairs().count() as f64;
        assert!((0.012..0.019).contains(&rewritten), "{rewritten}");
    }

    #[test]
    fn the_seed_decides_the_sessions() {
        assert!(builtin(1) == builtin(1) && builtin(1) != builtin(2));
    }
}
