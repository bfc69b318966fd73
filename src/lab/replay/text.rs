//! A request's text as the scheduler and as an engine see it.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::lab::workload::{BYTES_PER_TOKEN, Request};
use crate::schedule::{Prompt, PromptHasher};

/// With varied tokens, the kind of text changes after about this many.
const PASSAGE_TOKENS: u32 = 8192;

/// The scheduler's view. Any bytes that the segments decide will do.
pub(super) fn prompt(request: &Request, varied_tokens: bool) -> Prompt {
    let mut hasher = PromptHasher::new(0);
    // Tenants write in different languages, and a prompt has passages of prose and of code.
    let language = [1.0, 0.6, 1.2][request.tenant as usize % 3];
    let (mut density, mut left) = (1.0, 0_u32);
    for segment in &request.prompt {
        if varied_tokens && left == 0 {
            density = language * (0.5 + fastrand::Rng::with_seed(segment.id).f64());
            left = PASSAGE_TOKENS;
        }
        left = left.saturating_sub(segment.tokens);
        let bytes = (f64::from(segment.tokens) * density) as usize * BYTES_PER_TOKEN;
        hasher.feed(&segment.id.to_le_bytes().repeat(bytes.div_ceil(8))[..bytes]);
    }
    hasher.finish()
}

/// An engine's view: a hash for each block, of everything up to its end. The answer is named by `answer`.
pub(super) fn blocks(request: &Request, answer: u64, block_tokens: u32) -> Vec<u64> {
    let (mut blocks, mut chain, mut end) = (Vec::new(), 0, 0);
    let segments = request.prompt.iter().map(|segment| (segment.id, segment.tokens));
    for (id, tokens) in segments.chain([(!answer, request.output_tokens)]) {
        chain = xxh3_64_with_seed(&id.to_le_bytes(), chain);
        end += u64::from(tokens);
        let whole = blocks.len() as u64..end / u64::from(block_tokens);
        blocks.extend(whole.map(|block| chain ^ block.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    }
    blocks
}
