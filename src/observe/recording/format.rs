//! The lines of a recorded trace: a header, then one line for each request, in order of their ends.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub format: String,
    pub version: u32,
    /// In RFC 3339.
    pub started: String,
    pub duration_ms: f64,
    /// The bytes of prompt text in one block of a prefix.
    pub block_bytes: u32,
    /// The lines that follow.
    pub requests: u64,
    /// `running`, `request`, `duration` or `size`.
    pub stopped_by: String,
}

impl Header {
    pub const FORMAT: &str = "hopwise-trace";
    pub const VERSION: u32 = 1;
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Line {
    /// When it arrived, in milliseconds from the start of the recording.
    pub timestamp: f64,
    /// In tokens. `None` if it was refused before its body was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_length: Option<u32>,
    /// `None` if it got no answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_length: Option<u32>,
    #[serde(default)]
    pub input_bytes: u64,
    /// Stretches of whole blocks, each as a keyed hash and a number of blocks. Two prompts that name the same
    /// hash are equal up to the end of the shorter stretch.
    #[serde(default)]
    pub prefix: Vec<(String, u32)>,
    /// Equal for the turns of one conversation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<u32>,
    /// From the end of the session's last request to this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub think_ms: Option<f64>,
    /// It repeats a request that was refused or failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retry: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_target_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpot_target_ms: Option<f64>,
    #[serde(default)]
    pub streamed: bool,
    /// `ok`, `cache_hit`, or the code of the error that ended it.
    #[serde(default)]
    pub outcome: String,
    /// What the engine said that it had cached.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tpot_ms: Option<f64>,
    #[serde(default)]
    pub total_ms: f64,
    #[serde(default)]
    pub status: u16,
}
