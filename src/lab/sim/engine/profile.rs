//! Named models on named hardware.
//!
//! `scripts/fit_profiles.py` gives the measured profiles' costs, and docs/simulator.md their errors.
//! The steps were measured by ai-dynamo/aiconfigurator (Apache-2.0), which also made the estimates,
//! and the runs by casys-kaist/LLMServingSim (MIT). A run cannot tell what context and position cost,
//! so in a profile from a run those two are roofline estimates.

use super::spec::{Cost, Spec};
use crate::schedule::HardwareProfile;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Profile {
    /// A 7B model on one H100, by a roofline estimate
    #[default]
    Reference,
    /// Qwen3-32B on two H100, from estimated steps
    Dense,
    /// DeepSeek-V3 on eight H200, from estimated steps
    Moe,
    /// Llama-3.1-8B on one RTX 4090, from a measured run
    #[value(name = "llama-8b-rtx4090")]
    Llama8bRtx4090,
    /// Llama-3.1-8B on one RTX PRO 6000, from a measured run
    #[value(name = "llama-8b-rtx6000")]
    Llama8bRtx6000,
    /// Qwen3-32B on two RTX PRO 6000, from a measured run
    #[value(name = "qwen-32b-rtx6000")]
    Qwen32bRtx6000,
    /// One of two ranks of Qwen3-30B-A3B on RTX PRO 6000, from a measured run
    #[value(name = "qwen-30b-moe-rtx6000")]
    Qwen30bMoeRtx6000,
    /// Qwen3-32B on two B300, from measured steps
    #[value(name = "qwen-32b-b300")]
    Qwen32bB300,
    /// DeepSeek-V4-Flash on four B300, from measured steps
    #[value(name = "deepseek-v4-b300")]
    DeepseekV4B300,
    /// What a gateway has learned of its replicas
    #[value(skip)]
    Learned(HardwareProfile),
}

impl Profile {
    pub fn spec(self) -> Spec {
        match self {
            Self::Reference => Spec::default(),
            Self::Dense => dense(),
            Self::Moe => moe(),
            Self::Llama8bRtx4090 => llama_8b_rtx4090(),
            Self::Llama8bRtx6000 => llama_8b_rtx6000(),
            Self::Qwen32bRtx6000 => qwen_32b_rtx6000(),
            Self::Qwen30bMoeRtx6000 => qwen_30b_moe_rtx6000(),
            Self::Qwen32bB300 => qwen_32b_b300(),
            Self::DeepseekV4B300 => deepseek_v4_b300(),
            Self::Learned(profile) => super::learned::spec(&profile),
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

fn llama_8b_rtx4090() -> Spec {
    let cost = Cost {
        step: 18.5e-3,
        prefill_step: 18.5e-3,
        sequence: 28.9e-6,
        context_token: 145e-9,
        prefill_token: 83.9e-6,
        prefill_position: 3.5e-9,
        ..Cost::default()
    };
    Spec { cost, cache_tokens: 41_408, ..Spec::default() }
}

fn llama_8b_rtx6000() -> Spec {
    let cost = Cost {
        step: 14.1e-3,
        prefill_step: 14.1e-3,
        sequence: 21.4e-6,
        context_token: 82e-9,
        prefill_token: 37.2e-6,
        prefill_position: 2.1e-9,
        ..Cost::default()
    };
    Spec { cost, max_sequences: 128, cache_tokens: 500_000, ..Spec::default() }
}

fn qwen_32b_rtx6000() -> Spec {
    let cost = Cost {
        step: 45.6e-3,
        prefill_step: 45.6e-3,
        sequence: 38.5e-6,
        context_token: 82e-9,
        prefill_token: 152e-6,
        prefill_position: 4.2e-9,
        ..Cost::default()
    };
    Spec { cost, max_sequences: 128, cache_tokens: 380_000, ..Spec::default() }
}

fn qwen_30b_moe_rtx6000() -> Spec {
    let cost = Cost {
        step: 22.9e-3,
        prefill_step: 22.9e-3,
        batch_doubling: 1.51e-3,
        sequence: 42.9e-6,
        context_token: 61e-9,
        prefill_token: 52.9e-6,
        prefill_position: 3.1e-9,
        ..Cost::default()
    };
    Spec { cost, max_sequences: 128, cache_tokens: 500_000, ..Spec::default() }
}

fn qwen_32b_b300() -> Spec {
    let cost = Cost {
        step: 8.87e-3,
        prefill_step: 8.1e-3,
        sequence: 6.54e-6,
        context_token: 15.8e-9,
        prefill_token: 24.1e-6,
        prefill_position: 1.36e-9,
        ..Cost::default()
    };
    Spec { cost, chunk_tokens: 8192, cache_tokens: 1_700_000, ..Spec::default() }
}

fn deepseek_v4_b300() -> Spec {
    let cost = Cost {
        step: 7.69e-3,
        prefill_step: 24.7e-3,
        large_step_floor: 66.7e-3,
        batch_doubling: 0.409e-3,
        sequence: 38.5e-6,
        context_token: 20.8e-9,
        prefill_token: 16.4e-6,
        prefill_position: 0.188e-9,
        ..Cost::default()
    };
    Spec { cost, chunk_tokens: 8192, cache_tokens: 2_000_000, ..Spec::default() }
}
