//! What goes into the scheduler and what comes out.

use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use super::{Mechanisms, Models, Prompt};

/// A replica of one scheduler. Never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ReplicaId(pub(super) u64);

/// One attempt at one request. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(pub(super) u64);

/// Which part of a request the pool's replicas run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Mixed,
    /// Placed by prefix and backlog. A job ends at its first token.
    Prefill,
    /// Placed by load. There is no prefill cost.
    Decode,
}

#[derive(Clone, Debug)]
pub struct Limits {
    /// Waiting jobs only: one that can be dispatched at once is never refused, even with 0.
    pub max_queue: usize,
    /// The sum of [`Job::body_bytes`] over waiting jobs.
    pub max_queue_bytes: u64,
    /// Sequences per replica, over all of its ranks. Only a job that has more by itself goes past it.
    pub max_in_flight: Option<u32>,
    /// Hard bound on the prefix index of the whole pool. The oldest prefixes make room.
    pub index_bytes: u64,
    /// Queue wait for a job with no first-token deadline. If unset it is [`Limits::WAIT`], or
    /// [`Limits::HOLD`] for a job that is held for cache space.
    pub max_wait: Option<Duration>,
    /// How long after its arrival a job that no replica serves may wait for one, if [`Job::waits_for_replica`].
    pub wait_for_replica: Duration,
    pub stage: Stage,
    /// How long a new replica takes to become ready.
    pub startup: Duration,
    /// Collect [`PeerEvent`](super::PeerEvent) for other gateways.
    pub share: bool,
    pub mechanisms: Mechanisms,
}

impl Limits {
    pub const WAIT: Duration = Duration::from_secs(60);
    pub const STARTUP: Duration = Duration::from_secs(300);
    pub const HOLD: Duration = Duration::from_secs(300);
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_queue: 1024,
            max_queue_bytes: 256 << 20,
            max_in_flight: None,
            index_bytes: 64 << 20,
            max_wait: None,
            wait_for_replica: Duration::ZERO,
            stage: Stage::Mixed,
            startup: Self::STARTUP,
            share: false,
            mechanisms: Mechanisms::default(),
        }
    }
}

/// What discovery found out about a replica.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplicaFacts {
    /// Equal across gateways.
    pub identity: u64,
    pub models: Models,
    /// A fixed number of requests at once, as in llama.cpp.
    pub slots: Option<u32>,
    pub context_tokens: Option<u32>,
    /// Of each rank.
    pub cache_tokens: Option<u64>,
    /// Data-parallel ranks, each with a cache and a queue of its own. Under 2, there are none to address.
    pub ranks: u32,
}

/// An engine's own account of one rank's load, scraped about once a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineLoad {
    pub waiting: Option<u32>,
    pub running: Option<u32>,
    /// From 0 to 1.
    pub kv_usage: Option<f32>,
    /// A counter.
    pub preemptions: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub prompt: Prompt,
    pub model: u64,
    /// Which of the engine's routes it takes. They differ in what they report.
    pub route: u8,
    pub tenant: u64,
    /// Fair-share weight; zero or less reads as 1.
    pub weight: f32,
    /// Strict, higher first.
    pub priority: i32,
    /// Kept across retries.
    pub arrived: Duration,
    /// Absolute. Without it, the job is never refused on a prediction.
    pub first_token_by: Option<Duration>,
    /// Absolute whole-request timeout: the job is never dispatched at or after it.
    pub give_up_at: Option<Duration>,
    /// How long its client says that it will wait. It is held for cache space for no longer.
    pub patience: Option<Duration>,
    /// When this retry, resumed answer or second step began to wait. Such a job keeps its rank from
    /// `arrived` and is exempt from the queue's bounds, and [`Limits::max_wait`] counts from this time.
    pub retry: Option<Duration>,
    /// Target for the mean time per later token.
    pub tpot: Option<Duration>,
    /// The target that the operator has set for its class. A tighter one is only the caller's own.
    pub class_tpot: Option<Duration>,
    /// How many sequences the engine generates for it; zero reads as 1.
    pub sequences: u32,
    /// If false, `first_token` and `progress` are never called.
    pub streamed: bool,
    /// `Some(0)` for embeddings and rerank.
    pub max_output: Option<u32>,
    pub body_bytes: u64,
    /// It has nowhere else to go, so [`Limits::wait_for_replica`] applies.
    pub waits_for_replica: bool,
    /// No replica that is started would serve its model, so it asks for none.
    pub is_model_unknown: bool,
    /// The one replica that will do.
    pub only: Option<ReplicaId>,
    /// Replicas that are used only if no other can serve the job.
    pub avoid: Vec<ReplicaId>,
}

/// No engine runs more at once, and sums of this many cannot overflow.
const MAX_SEQUENCES: u32 = 4096;

impl Job {
    /// A hash of the model, the route, whether it is streamed and whether it has media. Jobs of one kind are like requests.
    pub fn kind(&self) -> u64 {
        FxBuildHasher.hash_one((self.model, self.route, self.streamed, self.prompt.media() > 0))
    }

    pub(super) fn sequences(&self) -> u32 {
        self.sequences.clamp(1, MAX_SEQUENCES)
    }
}

/// The jobs that a replica gets only if no other available replica serves them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Shunned {
    pub all: bool,
    /// Each is a [`Job::kind`].
    pub kinds: Vec<u64>,
}

impl Shunned {
    pub fn covers(&self, job: &Job) -> bool {
        self.all || !self.kinds.is_empty() && self.kinds.contains(&job.kind())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// The client left, while the job was queued or running, or the answer broke after some output.
    #[default]
    Interrupted,
    /// The replica answered in full.
    Completed,
    /// It failed or was refused before any output, or was never sent. Its placement is taken back, and it teaches nothing.
    Rejected,
    /// As `Rejected`, and the replica said that it is full, so it is avoided for a moment.
    Overloaded,
}

impl Outcome {
    /// Whether the replica is taken to have worked on the prompt.
    pub(super) fn was_accepted(self) -> bool {
        matches!(self, Self::Interrupted | Self::Completed)
    }
}

/// How a job ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Finish {
    pub outcome: Outcome,
    /// The three counts come from the replica's `usage`, and may be garbage.
    pub prompt_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    /// Output events seen.
    pub events: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    QueueFull,
    /// The first token is predicted to miss its deadline.
    DeadlineUnreachable,
    /// A deadline, or [`Limits::max_wait`], has passed.
    Expired,
    /// No available replica serves the model.
    NoReplica,
}

#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub kind: RefusalKind,
    /// From now to the first token.
    pub predicted: Option<Duration>,
    pub retry_after: Duration,
    /// Even an idle fleet would miss the deadline.
    pub hopeless: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Prefix,
    /// No other replica had less work ahead.
    LeastQueue,
    /// A warmer replica was passed over because it was busier.
    Spill,
    /// Another was warmer or had less work ahead, and its first token was predicted to come later.
    Quickest,
    /// Another would have been quicker, and this choice was better for the pool's load and caches.
    Balance,
}

/// The first token is expected `backlog + prefill` after dispatch.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub replica: ReplicaId,
    /// `None` if the replica has no ranks.
    pub rank: Option<u32>,
    pub cached_tokens: u32,
    /// The engine's queue ahead of the job.
    pub backlog: Duration,
    pub prefill: Duration,
}

#[derive(Clone, Debug)]
pub struct Placement {
    pub chosen: Estimate,
    pub reason: Reason,
    /// How long it was held for cache space, if it was.
    pub held: Option<Duration>,
    /// An estimate.
    pub prompt_tokens: u32,
    /// There are enough samples to trust the prediction.
    pub calibrated: bool,
    /// The next best, at most 4.
    pub others: Vec<Estimate>,
}

#[derive(Clone, Debug)]
pub enum Decision {
    Dispatch(JobId, Placement),
    /// The job waits for cache space, perhaps for minutes. It is said once, and another decision follows.
    Hold(JobId),
    /// The job waits for a replica to be started, perhaps for minutes. Another decision follows.
    AwaitReplica(JobId),
    /// The job is gone. It may have been pushed out of a full queue by a job with a better claim.
    Refuse(JobId, Refusal),
}

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// These three include the jobs that are held.
    pub queued: usize,
    pub queued_bytes: u64,
    pub oldest_wait: Duration,
    /// Jobs that are held for cache space.
    pub held: usize,
    /// The contexts of the conversations that are under way, held or resident, with shared prefixes once.
    pub working_set_tokens: u64,
    pub index_bytes: u64,
    pub replicas: Vec<ReplicaSnapshot>,
}

/// A replica's ranks, taken together.
#[derive(Clone, Debug)]
pub struct ReplicaSnapshot {
    pub id: ReplicaId,
    pub in_flight: u32,
    pub prefilling: u32,
    pub backlog: Duration,
    pub prefill_tokens_per_second: Option<f64>,
    pub token_gap: Option<Duration>,
    pub hit_rate: Option<f64>,
    pub indexed_tokens: u64,
    /// The contexts of the conversations that live on it.
    pub resident_tokens: u64,
    /// What its caches are believed to hold, over all tiers. `None` until reported or learned.
    pub capacity_tokens: Option<u64>,
    /// The most sequences that one rank has been seen to run at once, if it has such a cap.
    pub sequence_cap: Option<u32>,
    pub samples: u64,
    pub warming: bool,
}
