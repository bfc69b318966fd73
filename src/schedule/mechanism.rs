//! The parts of the policy that `hopwise replay` can switch off, to show what each is worth.
//!
//! One stays only if switching it off costs a point on some workload, or if it guards a behaviour that
//! `docs/scheduling.md` states and a test asserts.

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mechanism {
    /// Treat each data-parallel rank as a cache and a queue of its own
    Ranks,
    /// Hold a long prompt that would evict an active session
    Hold,
    /// Hold it for longer where its prefill would stall many streams
    StalledStreams,
    /// Learn from hits and misses where a cache ends
    LearnedCapacity,
    /// Tell a hit from a miss by the time to the first token
    TimedHits,
    /// Learn what it costs to bring a prefix back from a slower tier
    SlowTier,
    /// Learn an engine's own cap on sequences
    SequenceCap,
    /// Follow a change in a replica's speed within a few requests
    RecentSpeed,
    /// Learn speeds from responses that are not streamed
    WholeResponses,
    /// Correct the backlog of such responses from scrapes
    ScrapedBacklog,

    /// Keep work in the gateway until a replica is about to need it
    LateBinding,
    /// Send no prefill to a replica whose streams are behind their target
    Pace,
    /// Rest a replica whose prefill has nearly stopped streams that have no target
    Rest,
    /// Send nothing to a replica that is short of KV memory
    Memory,

    /// Serve cheap work first
    CheapFirst,
    /// Let a tenant that is under its share save up for a burst
    BurstCredit,
    /// Keep the last free replicas from long prompts while short ones are refused
    Reserve,
    /// Keep slots and replicas free for the tenants that are inside their share
    Headroom,
    /// Leave new room to another gateway's better waiter
    PeerYield,

    /// Refuse on arrival what the queue ahead would make late
    QueueForecast,
    /// Refuse what would only just make its deadline while others wait
    Caution,
    /// Now and then send a request that would be refused, in case the prediction is wrong
    Probe,

    /// Price a second copy of a prefix at several times its prefill
    Recompute,
    /// Lower that price for a prefix that is a small part of its prompt
    ShortPrefix,
    /// Raise that price for a session's own context
    Home,
    /// Let a new conversation begin on an idle replica that lacks its system prompt
    NewConversations,
    /// Spread a prefix that brings one replica too much load
    HotPrefix,
    /// Spread new text evenly over the caches
    Spread,
    /// Begin a session where the load is low, even if another replica would start it sooner
    Balance,
    /// Price each request that a replica is running
    PerJob,
    /// Price the contexts that it is decoding
    PerContext,
    /// Price a slow token pace
    SlowPace,
    /// Count the waiters that already want a replica
    Claims,
    /// Count the time that a blocked replica may take to recover
    Recovery,
    /// Prefer a replica that meets the deadline with time to spare
    Margin,
    /// Use a free slot rather than wait for a full replica
    FreeSlot,
    /// Count an overdue first token against its replica
    Overdue,
    /// Avoid a replica that turns work away
    Backoff,
    /// Try an idle replica again that was slow
    IdleDoubt,
    /// Bring a new replica up to its share gradually
    WarmUp,
}

/// A set of mechanisms. The default has them all, and a gateway uses no other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mechanisms {
    off: u64,
}

impl Mechanisms {
    pub fn without(self, mechanism: Mechanism) -> Self {
        Self { off: self.off | 1 << mechanism as u32 }
    }

    pub fn has(self, mechanism: Mechanism) -> bool {
        self.off & 1 << mechanism as u32 == 0
    }

    /// A number of the policy, or zero if its mechanism is off.
    pub(super) fn weigh(self, mechanism: Mechanism, number: f64) -> f64 {
        if self.has(mechanism) { number } else { 0.0 }
    }
}
