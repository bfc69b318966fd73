//! The parts of the policy that `hopwise replay` can switch off, to show what each is worth.

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mechanism {
    Ranks,
    Hold,
    LearnedCapacity,
    SlowTier,
    SequenceCap,
    TimedHits,
    CheapFirst,
    BurstCredit,
    QueueForecast,
    Probe,
    Caution,
    Reserve,
    FreeSlot,
    Claims,
    IdleDoubt,
    Overdue,
    Recovery,
    Margin,
    PopularDiscount,
    ShortDiscount,
    Recompute,
    Begins,
    Spread,
    PerJob,
    TieBreak,
    PerContext,
    SlowPace,
    SharedRebate,
    HotPrefix,
    WarmUp,
    Backoff,
    MemoryShun,
    Memory,
    Pace,
    Rest,
    LateBinding,
    ResumedBacklog,
    WholeResponses,
    PeerYield,
    Stall,
    Scale,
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
}
