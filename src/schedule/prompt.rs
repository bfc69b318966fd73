//! A prompt as the scheduler sees it: its length, and a chained hash at each block boundary.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::estimate::prefill::Span;
use super::tuning::FIRST_BYTES_PER_TOKEN;

/// Chained, keyed hashes of a prompt's text. Cheap to clone. The default is empty and matches nothing.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    blocks: Arc<[u64]>,
    bytes: u64,
    /// Its parts that are not text, each of which counts as `OPAQUE_BYTES`, and where the last of them ends.
    media: u32,
    media_end: u64,
    skips_cache: bool,
    /// The scheduler's estimates: tokens for each byte, and the tokens that its media have beyond that.
    density: f64,
    hidden_tokens: f64,
}

impl Prompt {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn text_bytes(&self) -> u64 {
        self.bytes.saturating_sub(u64::from(self.media) * OPAQUE_BYTES as u64)
    }

    pub fn media(&self) -> u32 {
        self.media
    }

    /// Says that the engine will compute all of it, whatever it has cached.
    pub fn skip_cache(&mut self) {
        self.skips_cache = true;
    }

    pub(super) fn skips_cache(&self) -> bool {
        self.skips_cache
    }

    pub(super) fn blocks(&self) -> &[u64] {
        &self.blocks
    }

    pub(super) fn set_tokens(&mut self, bytes_per_token: f64, tokens_per_part: f64) {
        self.density = 1.0 / bytes_per_token;
        self.hidden_tokens = f64::from(self.media) * (tokens_per_part - OPAQUE_BYTES as f64 * self.density);
    }

    pub(super) fn tokens(&self) -> f64 {
        self.tokens_to(self.bytes as f64)
    }

    /// The tokens in its first `bytes`.
    pub(super) fn tokens_to(&self, bytes: f64) -> f64 {
        bytes * self.density + self.hidden_tokens * (bytes / self.media_end.max(1) as f64).min(1.0)
    }

    /// The prefill of all but its first `cached` bytes. Work follows tokens, so it is measured in the bytes of usual text.
    pub(super) fn span(&self, cached: f64) -> Span {
        Span::new(FIRST_BYTES_PER_TOKEN * self.tokens_to(cached), FIRST_BYTES_PER_TOKEN * self.tokens())
    }

    /// Whether that prefill has a cost which its length does not show.
    pub(super) fn is_opaque(&self, cached: f64) -> bool {
        self.skips_cache || cached < self.media_end as f64
    }

    /// Rebuilds a prompt from another gateway's account of it, unless that contradicts itself.
    pub(super) fn from_parts(blocks: Arc<[u64]>, bytes: u64) -> Option<Self> {
        let whole = ENDS[1..].partition_point(|&end| end <= bytes);
        (blocks.len() == whole && whole < MAX_BLOCKS).then_some(Self { blocks, bytes, ..Self::default() })
    }
}

/// Builds a [`Prompt`]. The result does not depend on how the text is cut into feeds.
#[derive(Clone, Debug)]
pub struct PromptHasher {
    chain: u64,
    hashed: u64,
    blocks: Vec<u64>,
    partial: [u8; PIECE],
    filled: usize,
    media: u32,
    media_end: u64,
}

impl PromptHasher {
    /// `scope` is a keyed hash of whatever separates caches: tenant, salt and model.
    pub fn new(scope: u64) -> Self {
        Self {
            chain: scope,
            hashed: 0,
            blocks: Vec::new(),
            partial: [0; PIECE],
            filled: 0,
            media: 0,
            media_end: 0,
        }
    }

    /// Takes decoded text. A token id counts as 4 bytes.
    #[inline]
    pub fn feed(&mut self, text: &[u8]) {
        if text.len() < PIECE - self.filled {
            self.partial[self.filled..self.filled + text.len()].copy_from_slice(text);
            self.filled += text.len();
        } else {
            self.feed_pieces(text);
        }
    }

    /// Takes an image or audio part, whose encoded length says little about its cost.
    pub fn feed_opaque(&mut self, data: &[u8]) {
        let mut stand_in = [0; OPAQUE_BYTES];
        stand_in[..8].copy_from_slice(&xxh3_64_with_seed(data, self.chain).to_le_bytes());
        self.feed(&stand_in);
        self.media = self.media.saturating_add(1);
        self.media_end = self.hashed + self.filled as u64;
    }

    pub fn finish(self) -> Prompt {
        let Self { blocks, hashed, filled, media, media_end, .. } = self;
        Prompt { blocks: blocks.into(), bytes: hashed + filled as u64, media, media_end, ..Prompt::default() }
    }

    fn feed_pieces(&mut self, text: &[u8]) {
        let (head, rest) = text.split_at(PIECE - self.filled);
        let mut first = self.partial;
        first[self.filled..].copy_from_slice(head);
        self.absorb(&first);
        let (pieces, tail) = rest.as_chunks::<PIECE>();
        for piece in pieces {
            self.absorb(piece);
        }
        self.partial[..tail.len()].copy_from_slice(tail);
        self.filled = tail.len();
    }

    fn absorb(&mut self, piece: &[u8; PIECE]) {
        self.chain = xxh3_64_with_seed(piece, self.chain);
        self.hashed += PIECE as u64;
        if ENDS.get(self.blocks.len() + 1) == Some(&self.hashed) {
            self.blocks.push(self.chain);
        }
    }
}

/// How many bytes the first `blocks` blocks cover.
pub(super) fn covered(blocks: usize) -> u64 {
    ENDS[blocks.min(MAX_BLOCKS)]
}

const PIECE: usize = 128;
const OPAQUE_BYTES: usize = 2048;

/// Enough for 256 MiB of text, in just over 1 KiB. Text beyond that is counted but never matched.
const MAX_BLOCKS: usize = 146;

/// Blocks start small, so that a short chat has several, and grow to at most an eighth of their
/// offset, so that a long prompt costs the index little more than a short one.
static ENDS: [u64; MAX_BLOCKS + 1] = {
    let mut ends = [0u64; MAX_BLOCKS + 1];
    let mut block = 0;
    while block < MAX_BLOCKS {
        let start = ends[block];
        let size = match start {
            0..512 => 128,
            512..4096 => 256,
            _ => 1 << (start.ilog2() - 3),
        };
        block += 1;
        ends[block] = start + size;
    }
    ends
};
