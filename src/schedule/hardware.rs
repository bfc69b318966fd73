//! What a pool has learned of its replicas, in terms that describe an engine and not a gateway.

use serde::{Deserialize, Serialize};

/// One worker of a pool: a replica, or one of its data-parallel ranks. Times are in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HardwareProfile {
    /// How many replicas it was learned from, and the ranks that each has.
    pub replicas: u32,
    pub ranks: u32,
    pub prefill: PrefillProfile,
    pub decode: DecodeProfile,
    /// `None` if the engines do not state it and were never seen to evict.
    pub cache_tokens: Option<u32>,
    /// What hits have shown of a tier behind that cache.
    pub host_tokens: Option<u32>,
    /// `None` if the engines do not state it and never reached it.
    pub sequence_cap: Option<u32>,
}

/// A step that prefills takes `step`, and for each token `token` plus `position` times its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PrefillProfile {
    pub step: f64,
    pub token: f64,
    pub position: f64,
    /// The tokens in one such step.
    pub chunk_tokens: u32,
    pub samples: u64,
    pub longest_prompt_tokens: u32,
}

/// A step that only decodes takes `step`, `sequence` for each sequence, `context_token` for each token of
/// their contexts, and `batch_doubling` for each doubling of their number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DecodeProfile {
    pub step: f64,
    pub sequence: f64,
    pub context_token: f64,
    #[serde(default)]
    pub batch_doubling: f64,
    pub samples: u64,
    pub largest_batch: u32,
    pub largest_context_tokens: u64,
}

/// A profile as it is served and stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileFile {
    pub format: String,
    pub version: u32,
    #[serde(default)]
    pub pool: String,
    #[serde(flatten)]
    pub profile: HardwareProfile,
}

impl ProfileFile {
    pub const FORMAT: &str = "hopwise-profile";
    pub const VERSION: u32 = 1;

    pub fn new(pool: &str, profile: HardwareProfile) -> Self {
        Self { format: Self::FORMAT.into(), version: Self::VERSION, pool: pool.into(), profile }
    }
}
