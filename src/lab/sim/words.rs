//! The text of answers: filler words that depend only on the prompt and on their position.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The words that follow one prompt.
#[derive(Clone, Copy)]
pub struct Words {
    pub seed: u64,
    /// How many words of the answer the prompt already holds.
    pub written: u32,
}

/// Four bytes each, so that an answer sent back in a prompt has as many tokens as it had.
const WORDS: [&str; 16] = [
    " the", " fox", " ran", " far", " and", " saw", " one", " old", " owl", " who", " sat", " all", " day",
    " out", " now", " too",
];

impl Words {
    /// The words after `text`, in the context that `seed` stands for. Filler words at the end of
    /// `text` count as the answer's beginning, so adding part of an answer gives the rest of it.
    pub fn after(seed: u64, text: &str) -> Self {
        let mut stem = text;
        let mut written = 0;
        while let Some(shorter) = WORDS.iter().find_map(|word| stem.strip_suffix(word)) {
            stem = shorter;
            written += 1;
        }
        Self { seed: xxh3_64_with_seed(stem.as_bytes(), seed), written }
    }

    pub fn of_choice(self, choice: usize, tokens: Range<u32>) -> impl Iterator<Item = &'static str> {
        let first = self.seed.wrapping_add((choice as u64) << 32).wrapping_add(self.written.into());
        tokens.map(move |token| {
            let random = fastrand::Rng::with_seed(first.wrapping_add(token.into())).u8(..);
            WORDS[usize::from(random) % WORDS.len()]
        })
    }
}
