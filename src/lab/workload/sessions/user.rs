//! One user, who plays sessions one after another.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::{Rules, Session};
use crate::lab::workload::{Request, Segment};

/// The scope of the blocks that all sessions share.
const COMMON: u64 = 0;

/// An endless source of turns. The same arguments always give the same turns.
#[derive(Clone, Debug)]
pub struct User {
    sessions: Arc<[Session]>,
    rules: Rules,
    random: fastrand::Rng,
    joins_at: Duration,
    playing: Option<Playing>,
}

/// What a user does next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// The wait after the last answer ended. It is zero for a user's first turn.
    pub pause: Duration,
    /// Its `arrival` is zero, since only the caller knows when the last answer ended.
    pub request: Request,
    /// Names one playing of a session. No two playings have the same.
    pub session: u64,
}

#[derive(Clone, Debug)]
struct Playing {
    id: u64,
    session: usize,
    turns_left: Range<usize>,
}

impl User {
    /// User `index` of `users`, counted from 0.
    pub fn new(sessions: Arc<[Session]>, index: usize, users: usize, seed: u64, rules: &Rules) -> Self {
        Self {
            sessions,
            rules: *rules,
            random: fastrand::Rng::with_seed(scoped(seed, index as u64)),
            joins_at: rules.ramp.mul_f64(index as f64 / users.max(1) as f64),
            playing: None,
        }
    }

    /// When the first turn is sent, counted from the start of the run.
    pub fn joins_at(&self) -> Duration {
        self.joins_at
    }

    /// The next turn. With sessions that fail [`Rules::check`], its pause outlasts the run.
    pub fn next_turn(&mut self) -> Turn {
        let joining = self.playing.is_none();
        let unfinished = self.playing.take().filter(|playing| !playing.turns_left.is_empty());
        let Some(mut playing) = unfinished.or_else(|| self.draw_session()) else {
            let request =
                Request { arrival: Duration::ZERO, prompt: Vec::new(), output_tokens: 1, tenant: 0 };
            return Turn { pause: self.rules.duration, request, session: 0 };
        };
        if joining {
            playing.turns_left.start = self.random.u64(..playing.turns_left.end as u64) as usize;
        }
        let recorded = &self.sessions[playing.session].turns[playing.turns_left.start];
        let output_tokens = recorded.output_tokens.min(self.rules.max_output_tokens);
        let turn = Turn {
            pause: if joining { Duration::ZERO } else { recorded.pause.min(self.rules.max_pause) },
            request: Request {
                arrival: Duration::ZERO,
                prompt: self.prompt(&playing),
                // Engines refuse to generate nothing.
                output_tokens: self.rules.scaled(output_tokens).max(1),
                tenant: 0,
            },
            session: playing.id,
        };
        playing.turns_left.start += 1;
        self.playing = Some(playing);
        turn
    }

    fn draw_session(&mut self) -> Option<Playing> {
        let playable = |index: &usize| self.rules.playable_turns(&self.sessions[*index]) > 0;
        let session = self.random.choice((0..self.sessions.len()).filter(playable).collect::<Vec<_>>())?;
        let turns_left = 0..self.rules.playable_turns(&self.sessions[session]);
        Some(Playing { id: self.random.u64(1..), session, turns_left })
    }

    fn prompt(&self, playing: &Playing) -> Vec<Segment> {
        let session = &self.sessions[playing.session];
        let number = playing.turns_left.start;
        let recorded = &session.turns[number];
        let mut prompt = Vec::new();
        let mut written = 0;
        // Scaling each end, and not each length, keeps rounding from adding up over the blocks.
        let mut extend_to = |end: u32, id: u64| {
            let end = self.rules.scaled(end.min(recorded.prompt_tokens));
            if end > written {
                prompt.push(Segment { id, tokens: end - written });
                written = end;
            }
        };
        // A later turn may have other tools than the first, and those are the session's own.
        let mut tools =
            session.turns[0].block_ids().take((session.tool_tokens / session.block_tokens) as usize);
        for (position, block) in (1..).zip(recorded.block_ids()) {
            let end = position * session.block_tokens;
            let id = if tools.next() == Some(block) {
                scoped(COMMON, end.into())
            } else {
                scoped(playing.id, block)
            };
            extend_to(end, id);
        }
        // What no block covers is this turn's alone.
        extend_to(recorded.prompt_tokens, scoped(!playing.id, number as u64));
        prompt
    }
}

fn scoped(scope: u64, id: u64) -> u64 {
    xxh3_64([scope.to_le_bytes(), id.to_le_bytes()].as_flattened())
}

#[cfg(test)]
mod tests {
    use super::super::parse;
    use super::*;

    const SESSIONS: &str = r#"
        {"tool_tokens": 130, "requests": [
            {"in": 330, "out": 0, "hash_runs": [[1, 5]]},
            {"in": 650, "out": 5000, "think_time": 500, "hash_runs": [[1, 4], [6, 6]]},
            {"in": 200001, "out": 1, "hash_runs": []},
            {"in": 7, "out": 1, "hash_runs": []}]}
        {"requests": [{"in": 300000, "out": 1, "hash_runs": []}]}"#;

    fn user(index: usize, seed: u64, rules: &Rules) -> User {
        User::new(parse::sessions(SESSIONS).unwrap().into(), index, 8, seed, rules)
    }

    /// The two turns of a user's second session, which starts from the beginning.
    fn whole_session(mut user: User) -> [Turn; 2] {
        while user.next_turn().request.output_tokens == 1 {}
        [user.next_turn(), user.next_turn()]
    }

    fn shared_tokens(a: &Turn, b: &Turn) -> u32 {
        let pairs = a.request.prompt.iter().zip(&b.request.prompt);
        pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.tokens).sum()
    }

    #[test]
    fn pauses_answers_and_sessions_are_cut() {
        let [first, second] = whole_session(user(0, 1, &Rules::default()));
        assert_eq!((first.request.prompt_tokens(), first.request.output_tokens), (330, 1));
        assert_eq!((second.request.prompt_tokens(), second.request.output_tokens), (650, 4000));
        assert_eq!((first.pause.as_secs(), second.pause.as_secs()), (0, 120));
    }

    #[test]
    fn turns_share_their_blocks_and_playings_share_only_tools() {
        let [first, second] = whole_session(user(0, 1, &Rules::default()));
        let [other, _] = whole_session(user(1, 1, &Rules::default()));
        assert_eq!(shared_tokens(&first, &second), 256);
        assert_eq!(shared_tokens(&first, &other), 128);
        assert!(first.session == second.session && first.session != other.session);
    }

    #[test]
    fn users_join_one_by_one_and_part_way_through() {
        let mut lengths = Vec::new();
        for index in 0..8 {
            let mut user = user(index, 1, &Rules::default());
            assert_eq!(user.joins_at().as_secs(), 25 * index as u64);
            let turn = user.next_turn();
            assert_eq!(turn.pause, Duration::ZERO);
            lengths.push(turn.request.prompt_tokens());
        }
        assert!(lengths.contains(&330) && lengths.contains(&650));
    }

    #[test]
    fn the_seed_decides_the_turns() {
        let turn = |seed| user(3, seed, &Rules::default()).next_turn();
        assert!(turn(1) == turn(1) && turn(1) != turn(2));
    }

    #[test]
    fn a_scale_shortens_prompts_and_answers_and_keeps_what_they_share() {
        let [first, second] = whole_session(user(0, 1, &Rules { scale: 0.01, ..Rules::default() }));
        assert_eq!((first.request.prompt_tokens(), second.request.prompt_tokens()), (4, 7));
        assert_eq!((shared_tokens(&first, &second), second.request.output_tokens), (3, 40));
    }

    #[test]
    fn rules_that_leave_nothing_to_play_fail_their_check() {
        let rules = Rules { max_prompt_tokens: 329, ..Rules::default() };
        assert!(rules.check(&parse::sessions(SESSIONS).unwrap()).is_err());
        assert_eq!(user(0, 1, &rules).next_turn().pause, rules.duration);
    }
}
