//! An engine's size and speed. The defaults are a roofline estimate for a 7B model on one H100.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spec {
    pub cost: Cost,
    /// Prompt tokens prefilled in one step.
    pub chunk_tokens: u32,
    pub max_sequences: usize,
    /// KV memory, shared by running sequences and the prefix cache.
    pub cache_tokens: u32,
    pub block_tokens: u32,
    /// Streams stand still during any prefill, as on SGLang.
    pub prefill_first: bool,
    /// Further memory, on the host, that keeps the blocks which the GPU evicts.
    pub host_tokens: u32,
    /// Generated tokens are cached like those of the prompt.
    pub cache_output: bool,
}

/// What work costs, in seconds. Every value must be finite and not negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// The base of a step that only decodes: it reads the weights once.
    pub step: f64,
    /// The base of a step that has any prefill, in place of `step`.
    pub prefill_step: f64,
    /// The least that a step with prefill takes if it has over 512 tokens. It is too large for a captured
    /// CUDA graph, so its kernels are launched one by one.
    pub large_step_floor: f64,
    /// Per doubling of the batch, in a step that only decodes. A larger batch wakes more of a
    /// mixture's experts, but ever fewer new ones.
    pub batch_doubling: f64,
    /// Per decoding sequence in a step.
    pub sequence: f64,
    /// Per token in the context of a decoding sequence.
    pub context_token: f64,
    /// Per prefilled token.
    pub prefill_token: f64,
    /// Per prefilled token, times its position.
    pub prefill_position: f64,
    /// Per token brought back from host memory. The step waits for it.
    pub host_token: f64,
    /// Setting up one KV transfer.
    pub transfer: f64,
    /// Per transferred token.
    pub transfer_token: f64,
}

/// The largest step that vLLM captures as a CUDA graph by default.
const GRAPH_TOKENS: u32 = 512;

impl Default for Spec {
    fn default() -> Self {
        Self {
            cost: Cost::default(),
            chunk_tokens: 2048,
            max_sequences: 256,
            cache_tokens: 1_000_000,
            block_tokens: 16,
            prefill_first: false,
            host_tokens: 0,
            cache_output: false,
        }
    }
}

impl Default for Cost {
    fn default() -> Self {
        Self {
            step: 6e-3,
            prefill_step: 6e-3,
            large_step_floor: 0.0,
            batch_doubling: 0.0,
            sequence: 28e-6,
            context_token: 21e-9,
            prefill_token: 28e-6,
            prefill_position: 0.9e-9,
            host_token: 2e-6,
            transfer: 2e-3,
            // About 57 KB of KV per token over a 400 Gbit/s link.
            transfer_token: 1.2e-6,
        }
    }
}

impl Spec {
    /// Time to the first token for an uncached prompt on an idle engine.
    pub fn cold_prefill(&self, tokens: u32) -> Duration {
        let chunk = self.chunk_tokens.max(1);
        let steps = (0..tokens).step_by(chunk as usize).map(|from| {
            let length = chunk.min(tokens - from);
            self.cost.whole_step(length, 0, self.cost.prefill(from, length))
        });
        Duration::from_secs_f64(steps.fold(0.0, |total, step| total + step))
    }
}

impl Cost {
    /// The same engine, taking `factor` times as long over everything.
    pub fn slowed(self, factor: f64) -> Self {
        Self {
            step: self.step * factor,
            prefill_step: self.prefill_step * factor,
            large_step_floor: self.large_step_floor * factor,
            batch_doubling: self.batch_doubling * factor,
            sequence: self.sequence * factor,
            context_token: self.context_token * factor,
            prefill_token: self.prefill_token * factor,
            prefill_position: self.prefill_position * factor,
            host_token: self.host_token * factor,
            transfer: self.transfer * factor,
            transfer_token: self.transfer_token * factor,
        }
    }

    /// The length of a step, given the sum of what its sequences add.
    pub fn whole_step(&self, prefilled_tokens: u32, decoding: u32, shares: f64) -> f64 {
        if prefilled_tokens == 0 {
            return self.step + self.batch_doubling * f64::from(decoding.max(1)).log2() + shares;
        }
        let large = prefilled_tokens.saturating_add(decoding) > GRAPH_TOKENS;
        (self.prefill_step + shares).max(if large { self.large_step_floor } else { 0.0 })
    }

    /// What prefilling `tokens` from position `from` adds to a step.
    pub fn prefill(&self, from: u32, tokens: u32) -> f64 {
        let (from, tokens) = (f64::from(from), f64::from(tokens));
        tokens * (self.prefill_token + self.prefill_position * (from + (tokens - 1.0) / 2.0))
    }

    /// What one decoding sequence adds to a step.
    pub fn decode(&self, context: u32) -> f64 {
        self.sequence + self.context_token * f64::from(context)
    }
}
