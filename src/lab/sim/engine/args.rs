//! The flags that describe an engine, shared by every command that simulates one.

use super::{NameOrFile, Profile, Spec};

#[derive(clap::Args, Clone, Copy, Debug, Default)]
pub struct EngineArgs {
    /// The model and hardware to imitate, or a profile from `hopwise record`. The flags below override it
    #[arg(long, help_heading = "Engine", value_name = "NAME|FILE", value_parser = NameOrFile, default_value = "reference")]
    pub profile: Profile,
    /// Prompt tokens prefilled in one step [reference: 2048]
    #[arg(long, help_heading = "Engine", value_name = "N")]
    pub chunk_tokens: Option<u32>,
    /// KV memory on the GPU, shared by running sequences and the prefix cache [reference: 1000000]
    #[arg(long, help_heading = "Engine", value_name = "N")]
    pub cache_tokens: Option<u32>,
    /// Sequences in one batch [reference: 256]
    #[arg(long, help_heading = "Engine", value_name = "N")]
    pub max_sequences: Option<usize>,
    /// Streams stand still during any prefill, as on SGLang
    #[arg(long, help_heading = "Engine")]
    pub prefill_first: bool,
    /// Host memory that keeps blocks evicted from the GPU. Metrics do not show it
    #[arg(long, help_heading = "Engine", value_name = "N")]
    pub host_tokens: Option<u32>,
    /// Cache generated tokens as well as prompts
    #[arg(long, help_heading = "Engine")]
    pub cache_output: bool,
}

impl EngineArgs {
    pub fn spec(&self) -> Spec {
        let profile = self.profile.spec();
        Spec {
            chunk_tokens: self.chunk_tokens.unwrap_or(profile.chunk_tokens),
            cache_tokens: self.cache_tokens.unwrap_or(profile.cache_tokens),
            max_sequences: self.max_sequences.unwrap_or(profile.max_sequences),
            prefill_first: self.prefill_first || profile.prefill_first,
            host_tokens: self.host_tokens.unwrap_or(profile.host_tokens),
            cache_output: self.cache_output || profile.cache_output,
            ..profile
        }
    }
}
