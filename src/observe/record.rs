//! Everything that is known about one request.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::recording::RecordedPrompt;
use super::{Concurrency, Conditions, Hold, Phase, SpanDetails, Targets, Timeline, TraceContext};
use crate::api::{Endpoint, EngineTimes, Usage};
use crate::upstream::TcpStats;

#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The client's `x-request-id`, or one made here.
    pub id: String,
    pub trace: TraceContext,
    pub span: Option<Box<SpanDetails>>,
    /// Hashes of its prompt, only while traffic is being recorded.
    pub recorded_prompt: Option<Box<RecordedPrompt>>,
    pub timeline: Timeline,
    /// `None` for a request that is not inference.
    pub endpoint: Option<Endpoint>,
    pub streamed: bool,
    pub address: Option<IpAddr>,
    pub tenant: Option<Arc<str>>,
    /// The label of the key that it came with. Labels come from the config, so there are few.
    pub key: Option<Arc<str>>,
    pub class: Option<String>,
    /// The name that the client used, once it is known to be served.
    pub model: Option<Arc<str>>,
    pub pool: Option<Arc<str>>,
    pub ttft_target: Option<Duration>,
    pub tpot_target: Option<Duration>,
    pub timeout: Option<Duration>,
    /// Those of its class, which the three above may replace.
    pub class_targets: Targets,
    /// It was refused because even an idle fleet would have missed its deadline.
    pub is_hopeless: bool,
    pub concurrency: Concurrency,
    /// When the client or an earlier proxy says that it sent the request: microseconds on its own clock.
    pub client_start: Option<u64>,
    pub client_link: TcpStats,
    pub replica_link: TcpStats,
    pub conditions: Conditions,
    pub cache: Option<CacheResult>,
    /// The last placement.
    pub route: Option<PlacementRecord>,
    /// Its wait for cache space, if it had one.
    pub hold: Option<Hold>,
    /// The first token that a refused request was predicted to have, counted from the refusal.
    pub refused_prediction: Option<Duration>,
    /// It went to its model's fallback or its class's overflow.
    pub overflowed: bool,
    /// The model that it was booked under there.
    pub fallback_model: Option<Arc<str>>,
    /// At most one for each fallback, of which the config allows few.
    pub left: Vec<LeftPool>,
    /// At most one for each attempt, of which there are few.
    pub failed: Vec<FailedAttempt>,
    /// The prefill replica's part, in a disaggregated pool.
    pub prefill_hop: Option<Hop>,
    /// The replica's own `Server-Timing` and `x-hopwise-timestamps`, unchecked.
    pub upstream_timing: String,
    pub upstream_stamps: String,
    /// As the engine counted it.
    pub usage: Usage,
    /// The model that it is booked under. `None` unless it passed its tenant's limits.
    pub booked_as: Option<Arc<str>>,
    /// `None` if its tenant was charged no tokens.
    pub charge: Option<Charge>,
    /// At most one for each break in its stream, of which the retry loop allows few.
    pub resumes: Vec<Resume>,
    pub engine: EngineTimes,
    /// Events that carried output.
    pub events: u32,
    /// From the first output event to the last, less any long time in which the client held it up.
    pub decode: Option<Duration>,
    /// The longest wait for the replica between two output events.
    pub stall: Option<Duration>,
    /// Time in which the client was not taking what it was sent.
    pub blocked: Option<Duration>,
    pub outcome: Outcome,
    /// What the gateway told the client, where that names a limit or a deadline and cannot quote a prompt.
    pub error: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheResult {
    Hit {
        age: Duration,
    },
    /// It shared another request's call.
    Joined,
    Miss,
    /// The client asked for a fresh answer.
    Refreshed,
    /// It is not cacheable.
    Bypass,
}

impl CacheResult {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hit { .. } => "hit",
            Self::Joined => "joined",
            Self::Miss => "miss",
            Self::Refreshed => "refreshed",
            Self::Bypass => "bypass",
        }
    }
}

/// Where a request was placed, and why.
#[derive(Clone, Debug)]
pub struct PlacementRecord {
    pub reason: &'static str,
    pub chosen: Alternative,
    /// The next best replicas.
    pub others: Vec<Alternative>,
    /// The scheduler's estimate of the prompt's length.
    pub prompt_tokens: u32,
    /// Whether the predictions rest on enough samples to be trusted.
    pub calibrated: bool,
    /// How long the scheduler held it for cache space before this placement.
    pub held: Option<Duration>,
}

/// What a replica was predicted to cost. Its first token is due `backlog + prefill` after dispatch.
#[derive(Clone, Debug)]
pub struct Alternative {
    pub replica: Arc<str>,
    /// The data-parallel rank, as a request names it.
    pub rank: Option<u32>,
    pub cached_tokens: u32,
    pub backlog: Duration,
    pub prefill: Duration,
}

/// A pool that a request gave up for a fallback.
#[derive(Clone, Debug)]
pub struct LeftPool {
    pub pool: Arc<str>,
    pub reason: &'static str,
    /// How many attempts had failed by then, there or before.
    pub failed_attempts: usize,
}

#[derive(Clone, Debug)]
pub struct FailedAttempt {
    pub replica: Arc<str>,
    pub cause: &'static str,
    pub took: Duration,
}

/// What the tenant's account was charged. `prompt` includes `cached`.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    pub prompt: u32,
    pub cached: u32,
    pub output: u32,
    pub cost: f64,
}

/// A break in a stream whose pool resumes them.
#[derive(Clone, Debug)]
pub struct Resume {
    pub from: Arc<str>,
    pub cause: &'static str,
    pub result: ResumeResult,
}

#[derive(Clone, Debug)]
pub enum ResumeResult {
    /// `gap` is from the last output before the break to the first after it.
    Resumed { to: Arc<str>, gap: Duration },
    /// Only its last events were missing, and the gateway wrote them.
    Finished,
    /// No replica took it on.
    Failed,
    /// It was more than plain text.
    Unsound,
}

impl ResumeResult {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Resumed { .. } => "resumed",
            Self::Finished => "finished",
            Self::Failed => "failed",
            Self::Unsound => "unsound",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Hop {
    pub replica: Arc<str>,
    pub took: Duration,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The status that the client got; 499 if it left before one.
    pub status: u16,
    /// `ok`, an error's code, `replica_rejected`, `client_left`, `client_stalled` or `internal_error`.
    pub code: &'static str,
    pub by: EndedBy,
}

impl Default for Outcome {
    fn default() -> Self {
        Self { status: 499, code: "client_left", by: EndedBy::Client }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndedBy {
    Client,
    Gateway,
    Replica,
}

impl EndedBy {
    pub fn name(self) -> &'static str {
        ["client", "gateway", "replica"][self as usize]
    }
}

impl Outcome {
    /// The gateway's own task panicked or was cancelled.
    pub const INTERNAL_ERROR: Self = Self { status: 500, code: "internal_error", by: EndedBy::Gateway };

    pub fn is_ok(self) -> bool {
        self.code == "ok"
    }

    /// A refusal or failure that was not the client's doing.
    pub fn is_failure(self) -> bool {
        !self.is_ok() && self.by != EndedBy::Client && !(300..500).contains(&self.status)
    }
}

impl Record {
    /// Equal for the requests of one tenant. Those with no valid key count as one more tenant.
    pub fn tenant_key(&self) -> u64 {
        self.tenant.as_deref().map_or(0, super::tenant_key)
    }

    pub fn ended_at(&self) -> Instant {
        self.timeline.start + self.timeline.total.unwrap_or_default()
    }

    /// The phase in which it ended: one of the timeline's, or `stream` after the first token.
    pub fn ended_in(&self) -> &'static str {
        if self.streamed && self.timeline.first_token.is_some() {
            "stream"
        } else {
            self.timeline.phase().name()
        }
    }

    /// The time in which it was not getting tokens: before the first, in its longest stall, and blocked
    /// on its client. Unlike the total, it does not make a long answer look slow.
    pub fn wait(&self) -> Duration {
        let decode = if self.streamed { None } else { self.engine_times()[2] };
        let first = self.timeline.first_token.or(self.timeline.total).unwrap_or_default();
        let later: Duration = self.stall.into_iter().chain(self.blocked).sum();
        first.saturating_sub(decode.map_or(Duration::ZERO, |decode| decode.time)) + later
    }

    /// The mean time per token after the first. One event may carry several tokens.
    pub fn tpot(&self) -> Option<Duration> {
        let later = self.usage.output.unwrap_or(self.events).checked_sub(1).filter(|_| self.events > 1)?;
        self.decode?.checked_div(later)
    }

    /// The time from dispatch to first token, as predicted and as it turned out. Only a stream shows it.
    pub fn prediction(&self) -> Option<(Duration, Duration)> {
        let chosen = &self.route.as_ref().filter(|_| self.streamed && self.prefill_hop.is_none())?.chosen;
        let actual = self.timeline.first_token?.checked_sub(self.timeline.dispatched?)?;
        Some((chosen.backlog + chosen.prefill, actual))
    }

    /// Whether it met its targets. `None` if it had none, or if the client's own doing decided it.
    pub fn on_time(&self) -> Option<bool> {
        self.meets(self.ttft_target, self.tpot_target)
    }

    pub(super) fn meets(&self, ttft: Option<Duration>, tpot: Option<Duration>) -> Option<bool> {
        ttft.or(tpot)?;
        let within = |time: Duration, target: Option<Duration>| target.is_none_or(|target| time <= target);
        if self.outcome.is_failure() {
            return Some(false);
        }
        if self.outcome.by != EndedBy::Client && !self.outcome.is_ok() {
            return None;
        }
        let Some(first_token) = self.judged_first_token() else {
            // A client that hangs up on a stream whose first token is overdue was let down.
            return (self.streamed && !within(self.timeline.total?, ttft)).then_some(false);
        };
        Some(within(first_token, ttft) && self.tpot().is_none_or(|gap| within(gap, tpot)))
    }

    /// The time that is held against a `ttft` target. For a whole answer it leaves out the estimated decode.
    pub fn judged_first_token(&self) -> Option<Duration> {
        let mut first_token = self.timeline.first_token?;
        if let (false, Some(route), Some(replica)) =
            (self.streamed, &self.route, self.timeline.spent(Phase::Replica))
        {
            let queue = self.engine.queue.unwrap_or(route.chosen.backlog);
            first_token -=
                replica.saturating_sub(queue + self.engine.prefill.unwrap_or(route.chosen.prefill));
        }
        Some(first_token)
    }
}
