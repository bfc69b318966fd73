//! What a plan varies: one resource at a time to find the limit, and what an owner could really change.

use serde::Serialize;

use crate::lab::replay::Trial;

/// A host tier of this many times the GPU's cache is usual for a server with eight GPUs.
const HOST_TIER: u32 = 4;
/// As much as `replay` allows.
const MAX_CACHE_TOKENS: u32 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Resource {
    Prefill,
    Decode,
    CacheSpace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Change {
    None,
    MoreCache,
    HostTier,
    LooserTargets,
    Split,
}

impl Resource {
    pub const ALL: [Self; 3] = [Self::Prefill, Self::Decode, Self::CacheSpace];

    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::CacheSpace => "cache space",
        }
    }

    /// The same fleet with twice as much of this. The targets stay as they were.
    pub fn doubled(self, mut trial: Trial) -> Trial {
        let spec = &mut trial.spec;
        let cost = &mut spec.cost;
        match self {
            Self::Prefill => {
                // Up to `step`, a step's base is the reading of the weights, which decoding pays anyway.
                cost.prefill_step -= (cost.prefill_step - cost.step).max(0.0) / 2.0;
                cost.large_step_floor /= 2.0;
                cost.prefill_token /= 2.0;
                cost.prefill_position /= 2.0;
            }
            Self::Decode => {
                cost.prefill_step -= cost.prefill_step.min(cost.step) / 2.0;
                cost.step /= 2.0;
                cost.batch_doubling /= 2.0;
                cost.sequence /= 2.0;
                cost.context_token /= 2.0;
            }
            Self::CacheSpace => spec.cache_tokens = spec.cache_tokens.saturating_mul(2).min(MAX_CACHE_TOKENS),
        }
        trial
    }
}

impl Change {
    pub const ALL: [Self; 4] = [Self::Split, Self::MoreCache, Self::HostTier, Self::LooserTargets];

    pub fn label(self) -> &'static str {
        match self {
            Self::None => "As it is",
            Self::MoreCache => "Twice the cache",
            Self::HostTier => "A host tier of 4 times the cache",
            Self::LooserTargets => "Targets twice as loose",
            Self::Split => "Prefill and decode split",
        }
    }

    /// A split is searched for, and so is not applied here.
    pub fn applied(self, mut trial: Trial) -> Trial {
        match self {
            Self::None | Self::Split => {}
            Self::MoreCache => return Resource::CacheSpace.doubled(trial),
            Self::HostTier => {
                let tier = trial.spec.cache_tokens.saturating_mul(HOST_TIER).min(MAX_CACHE_TOKENS);
                trial.spec.host_tokens = trial.spec.host_tokens.max(tier);
            }
            Self::LooserTargets => trial.slack *= 2,
        }
        trial
    }
}
