//! A prompt as the scheduler sees it: its length, and a chained hash at each block boundary.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Chained, keyed hashes of a prompt's text. Cheap to clone. The default is empty and matches nothing.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    blocks: Arc<[u64]>,
    bytes: u64,
    opaque: bool,
}

impl Prompt {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn blocks(&self) -> &[u64] {
        &self.blocks
    }

    /// Whether it is all text, so that its length says something about its tokens.
    pub(super) fn is_text(&self) -> bool {
        !self.opaque
    }

    /// Rebuilds a prompt from another gateway's account of it, unless that contradicts itself.
    pub(super) fn from_parts(blocks: Arc<[u64]>, bytes: u64) -> Option<Self> {
        let whole = ENDS[1..].partition_point(|&end| end <= bytes);
        (blocks.len() == whole && whole < MAX_BLOCKS).then_some(Self { blocks, bytes, opaque: false })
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
    opaque: bool,
}

impl PromptHasher {
    /// `scope` is a keyed hash of whatever separates caches: tenant, salt and model.
    pub fn new(scope: u64) -> Self {
        Self { chain: scope, hashed: 0, blocks: Vec::new(), partial: [0; PIECE], filled: 0, opaque: false }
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
        self.opaque = true;
    }

    pub fn finish(self) -> Prompt {
        Prompt { blocks: self.blocks.into(), bytes: self.hashed + self.filled as u64, opaque: self.opaque }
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
