//! A request's prompt, as the scheduler and the tenant's limits each need it.

use crate::api::{PromptSink, Scan};
use crate::schedule::{Prompt, PromptHasher};
use crate::tenant::PromptSize;

struct Sink {
    hasher: PromptHasher,
    reasoning_bytes: u64,
}

/// `scope` separates prefixes that must not match.
pub fn read(scan: &Scan, scope: u64) -> (Prompt, PromptSize) {
    let mut sink = Sink { hasher: PromptHasher::new(scope), reasoning_bytes: 0 };
    scan.prompt(&mut sink);
    let mut prompt = sink.hasher.finish();
    if scan.skips_cache() {
        prompt.skip_cache();
    }
    let size = PromptSize {
        text_bytes: prompt.text_bytes(),
        reasoning_bytes: sink.reasoning_bytes,
        media: prompt.media(),
    };
    (prompt, size)
}

impl PromptSink for Sink {
    fn text(&mut self, text: &[u8]) {
        self.hasher.feed(text);
    }

    fn media(&mut self, data: &[u8]) {
        self.hasher.feed_opaque(data);
    }

    fn reasoning(&mut self, text: &[u8]) {
        self.reasoning_bytes += text.len() as u64;
        self.hasher.feed(text);
    }
}
