//! What a recording's prompts share, and which of them are turns of one conversation.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use super::outline::Outline;

/// The recording's size limit bounds it, through [`Structure::memory`].
#[derive(Default)]
pub(super) struct Structure {
    /// Random, and never written out, so a trace's hashes cannot be matched with a guess or with another trace.
    key: RandomState,
    /// Trees, because a hash map would stall a request each time that it doubled.
    blocks: BTreeMap<u64, Block>,
    /// The turn of each prompt that has gone unanswered.
    unanswered: BTreeMap<u64, usize>,
    stretches: Vec<Stretch>,
    turns: Vec<Turn>,
    sessions: u32,
}

#[derive(Clone, Copy)]
struct Block {
    stretch: u32,
    /// The turn that brought it.
    turn: u32,
}

/// Blocks that follow each other. It grows for as long as prompts go on from its end.
struct Stretch {
    name: u64,
    parent: Option<usize>,
    /// Counted in blocks from the start of the prompt.
    start: usize,
    end: usize,
}

struct Turn {
    session: u32,
    times: Times,
    bytes: u64,
    /// A prompt with this many of its blocks is its next turn.
    telling_blocks: usize,
    is_first: bool,
    is_followed: bool,
}

/// In milliseconds.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub arrived: f64,
    pub ended: f64,
}

pub(super) struct Place {
    pub prefix: Vec<(String, u32)>,
    pub session: u32,
    pub think_ms: Option<f64>,
    pub is_retry: bool,
}

impl Structure {
    pub fn memory(&self) -> usize {
        32 * (self.blocks.len() + self.unanswered.len())
            + size_of::<Stretch>() * self.stretches.capacity()
            + size_of::<Turn>() * self.turns.capacity()
    }

    pub fn add(&mut self, prompt: &Outline, times: Times, is_answered: bool) -> Place {
        let shared = prompt.blocks.partition_point(|hash| self.blocks.contains_key(hash));
        let last = prompt.blocks[..shared].last().and_then(|hash| self.blocks.get(hash)).copied();
        let retried = self.unanswered.remove(&prompt.whole());
        let retried = retried.filter(|&turn| self.turns[turn].times.arrived < times.arrived);
        let followed = last.map(|block| block.turn as usize).filter(|&turn| {
            let turn = &self.turns[turn];
            let has_grown = !turn.is_first || prompt.bytes() > turn.bytes;
            !turn.is_followed
                && shared >= turn.telling_blocks
                && has_grown
                && turn.times.arrived < times.arrived
        });
        let before = retried.or(followed);
        let think_ms = before.map(|turn| (times.arrived - self.turns[turn].times.ended).max(0.0));
        let turn = match retried {
            Some(turn) => turn,
            None => self.begin_turn(prompt, times, shared, followed),
        };
        self.turns[turn].times = times;
        if !is_answered {
            self.unanswered.insert(prompt.whole(), turn);
        }
        let stretch = self.extend(prompt, shared, last.map(|block| block.stretch as usize), turn);
        Place {
            prefix: self.path(stretch, prompt.blocks.len()),
            session: self.turns[turn].session,
            think_ms,
            is_retry: retried.is_some(),
        }
    }

    fn begin_turn(
        &mut self,
        prompt: &Outline,
        times: Times,
        shared: usize,
        followed: Option<usize>,
    ) -> usize {
        let turn = self.turns.len();
        let session = followed.map_or(self.sessions, |before| self.turns[before].session);
        let mut telling_blocks = 0;
        if let Some(before) = followed {
            self.turns[before].is_followed = true;
            // A short turn may bring no block of its own to be known by.
            if shared == prompt.blocks.len()
                && let Some(last) = prompt.blocks.last().and_then(|hash| self.blocks.get_mut(hash))
            {
                last.turn = turn as u32;
            }
        } else {
            self.sessions += 1;
            // The start of a first turn may be a system prompt that nobody had sent before.
            telling_blocks = shared.midpoint(prompt.blocks.len()) + 1;
        }
        let is_first = followed.is_none();
        self.turns.push(Turn {
            session,
            times,
            bytes: prompt.bytes(),
            telling_blocks,
            is_first,
            is_followed: false,
        });
        turn
    }

    /// Files the blocks that are new, and returns the stretch in which the prompt ends.
    fn extend(&mut self, prompt: &Outline, shared: usize, left: Option<usize>, turn: usize) -> Option<usize> {
        let Some(first) = prompt.blocks.get(shared) else { return left };
        let stretch = left.filter(|&left| self.stretches[left].end == shared).unwrap_or_else(|| {
            let name = self.key.hash_one(first);
            self.stretches.push(Stretch { name, parent: left, start: shared, end: shared });
            self.stretches.len() - 1
        });
        self.stretches[stretch].end = prompt.blocks.len();
        let block = Block { stretch: stretch as u32, turn: turn as u32 };
        self.blocks.extend(prompt.blocks[shared..].iter().map(|hash| (*hash, block)));
        Some(stretch)
    }

    fn path(&self, mut stretch: Option<usize>, mut end: usize) -> Vec<(String, u32)> {
        let mut path = Vec::new();
        while let Some(Stretch { name, parent, start, .. }) = stretch.map(|at| &self.stretches[at]) {
            path.push((format!("{name:016x}"), end.saturating_sub(*start) as u32));
            (stretch, end) = (*parent, *start);
        }
        path.reverse();
        path
    }
}

#[cfg(test)]
mod tests {
    use super::super::outline::BLOCK_BYTES;
    use super::*;
    use crate::api::PromptSink;

    /// Each capital letter is a block, and each small one a byte. Every request takes 100 ms, and one comes each second.
    fn places(prompts: &[(&str, bool)]) -> Vec<Place> {
        let mut structure = Structure::default();
        let add = |(second, (letters, is_answered)): (u32, &(&str, bool))| {
            let mut prompt = Outline::new(0);
            for letter in letters.bytes() {
                prompt.text(&vec![letter; if letter.is_ascii_uppercase() { BLOCK_BYTES } else { 1 }]);
            }
            let arrived = f64::from(second) * 1e3;
            structure.add(&prompt, Times { arrived, ended: arrived + 100.0 }, *is_answered)
        };
        (0..).zip(prompts).map(add).collect()
    }

    fn sessions(prompts: &[&str]) -> Vec<u32> {
        let answered: Vec<_> = prompts.iter().map(|prompt| (*prompt, true)).collect();
        places(&answered).iter().map(|place| place.session).collect()
    }

    #[test]
    fn conversations_under_one_system_prompt_are_told_apart() {
        assert_eq!(sessions(&["SSAA", "SSBB", "SSAACC", "SSBBDD", "SSAACE", "SSFF"]), [0, 1, 0, 1, 0, 2]);
        assert_eq!(sessions(&["SSAx", "SSAxy", "SSAxyz"]), [0, 0, 0]);
        assert_eq!(sessions(&["SSx", "SSy", "SSz", "SSz"]), [0, 1, 2, 3]);
    }

    #[test]
    fn a_conversation_is_one_stretch_and_a_branch_is_another() {
        let places = places(&[("SA", true), ("SAB", true), ("SCD", true)]);
        let name = &places[0].prefix[0].0;
        assert_eq!(places[1].prefix, [(name.clone(), 3)]);
        assert_eq!((&places[2].prefix[0], places[2].prefix[1].1), (&(name.clone(), 1), 2));
        assert_eq!(places[1].think_ms, Some(900.0));
    }

    #[test]
    fn a_repeat_of_an_unanswered_prompt_is_a_retry() {
        let places = places(&[("AB", false), ("AB", false), ("AB", true), ("ABC", true), ("AB", true)]);
        let seen: Vec<_> = places.iter().map(|place| (place.session, place.is_retry)).collect();
        assert_eq!(seen, [(0, false), (0, true), (0, true), (0, false), (1, false)]);
    }

    #[test]
    fn two_recordings_name_one_prompt_differently() {
        assert_ne!(places(&[("A", true)])[0].prefix, places(&[("A", true)])[0].prefix);
    }
}
