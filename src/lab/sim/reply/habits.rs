//! Ways in which real servers tell a client less than their engine knows.

use std::str::FromStr;

use super::Answer;

/// What a server's output parser keeps from a stream for a while.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum HoldBack {
    /// Tokens leave as they are generated
    #[default]
    Nothing,
    /// After the first token, tokens leave in uneven runs of up to 64
    Runs,
    /// After the first token, nothing leaves until the answer is whole
    Rest,
    /// No part of a tool call leaves until it is whole, as on Ollama
    ToolCalls,
}

/// What `usage` says about cached tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CachedCounts {
    #[default]
    Exact,
    Absent,
    OmitZero,
    /// This many whatever was cached, but no more than the prompt has.
    Constant(u32),
}

const LONGEST_RUN: u32 = 64;

impl HoldBack {
    /// How many tokens the next event waits for once `sent` have left, unless the answer ends first.
    pub fn gathers(self, answer: &Answer, sent: u32, tokens_per_event: u32) -> u32 {
        match self {
            Self::ToolCalls if answer.tool.is_some() => u32::MAX,
            _ if sent == 0 => 1,
            Self::Rest => u32::MAX,
            Self::Runs => {
                let run = fastrand::Rng::with_seed(answer.words.seed ^ u64::from(sent)).u32(1..=LONGEST_RUN);
                run.max(tokens_per_event)
            }
            Self::Nothing | Self::ToolCalls => tokens_per_event,
        }
    }
}

impl CachedCounts {
    pub fn report(self, cached: u32, prompt_tokens: u32) -> Option<u32> {
        match self {
            Self::Exact => Some(cached),
            Self::Absent => None,
            Self::OmitZero => (cached > 0).then_some(cached),
            Self::Constant(count) => Some(count.min(prompt_tokens)),
        }
    }
}

impl FromStr for CachedCounts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "exact" => Ok(Self::Exact),
            "absent" => Ok(Self::Absent),
            "omit-zero" => Ok(Self::OmitZero),
            _ => text.parse().map(Self::Constant).or(Err("expected exact, absent, omit-zero or a number")),
        }
    }
}
