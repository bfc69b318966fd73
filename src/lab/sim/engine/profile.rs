//! Named models on named hardware.

use super::spec::{Cost, Spec};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    /// A 7B model on one H100, by a roofline estimate
    #[default]
    Reference,
    /// Qwen3-32B on two H100, from estimated steps
    Dense,
    /// DeepSeek-V3 on eight H200, from estimated steps
    Moe,
}

impl Profile {
    pub fn spec(self) -> Spec {
        match self {
            Self::Reference => Spec::default(),
            Self::Dense => dense(),
            Self::Moe => moe(),
        }
    }

    /// The longest prompt plus answer that a simulated server admits, unless it is told otherwise.
    pub fn context_tokens(self) -> u32 {
        if self == Self::Reference { 131_072 } else { 262_144 }
    }
}

fn dense() -> Spec {
    let cost = Cost {
        step: 13.5e-3,
        prefill_step: 13.5e-3,
        sequence: 25e-6,
        context_token: 43e-9,
        prefill_token: 45e-6,
        prefill_position: 1.7e-9,
        ..Cost::default()
    };
    Spec { cost, chunk_tokens: 8192, cache_tokens: 300_000, ..Spec::default() }
}

fn moe() -> Spec {
    let cost = Cost {
        step: 15.6e-3,
        prefill_step: 40e-3,
        sequence: 176e-6,
        context_token: 14e-9,
        prefill_token: 40e-6,
        prefill_position: 1.0e-9,
        ..Cost::default()
    };
    Spec { cost, chunk_tokens: 8192, cache_tokens: 700_000, ..Spec::default() }
}
