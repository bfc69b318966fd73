//! A prompt as a recording sees it: a chained hash of each block.
//!
//! The scheduler's blocks grow with the prompt, and would lose much of what a long conversation shares.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::api::{PromptSink, Scan};

/// About 64 tokens.
pub(super) const BLOCK_BYTES: usize = 256;
/// What an image or a sound counts as, as in the scheduler.
const MEDIA_BYTES: usize = 2048;

#[derive(Clone, Debug)]
pub struct Outline {
    /// A thirty-second of the prompt's size.
    pub(super) blocks: Vec<u64>,
    chain: u64,
    rest: Vec<u8>,
}

impl Outline {
    /// `scope` separates prefixes that must not match.
    pub(super) fn of(scan: &Scan, scope: u64) -> Self {
        let mut outline = Self::new(scope);
        scan.prompt(&mut outline);
        outline
    }

    pub(super) fn new(scope: u64) -> Self {
        Self { blocks: Vec::new(), chain: scope, rest: Vec::with_capacity(BLOCK_BYTES) }
    }

    pub(super) fn bytes(&self) -> u64 {
        (self.blocks.len() * BLOCK_BYTES + self.rest.len()) as u64
    }

    /// Equal only for equal prompts.
    pub(super) fn whole(&self) -> u64 {
        xxh3_64_with_seed(&self.rest, self.chain)
    }
}

impl PromptSink for Outline {
    fn text(&mut self, mut text: &[u8]) {
        while let Some((head, tail)) = text.split_at_checked(BLOCK_BYTES - self.rest.len()) {
            self.rest.extend_from_slice(head);
            self.chain = self.whole();
            self.blocks.push(self.chain);
            self.rest.clear();
            text = tail;
        }
        self.rest.extend_from_slice(text);
    }

    fn media(&mut self, data: &[u8]) {
        let mut stand_in = [0; MEDIA_BYTES];
        stand_in[..8].copy_from_slice(&xxh3_64_with_seed(data, self.chain).to_le_bytes());
        self.text(&stand_in);
    }
}
