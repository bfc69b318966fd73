//! What may be wrong with a replica's GPUs, and its names in headers and sentences.

/// Why a GPU runs below its clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Throttle {
    Thermal,
    PowerBrake,
    /// The hardware slowed itself, and did not say whether for heat or power.
    Slowdown,
    /// Usual under load, so it is a cause only on a replica that is slower than its siblings.
    PowerCap,
    /// A guess from the temperature, where the exporter reports no throttling at all.
    Hot,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuTrouble {
    /// One bit for each [`Throttle`].
    throttles: u8,
    /// The code of a driver error that is recent, or that lasts.
    pub xid: Option<u16>,
}

impl Throttle {
    pub const ALL: [Self; 5] = [Self::Thermal, Self::PowerBrake, Self::Slowdown, Self::PowerCap, Self::Hot];

    pub fn name(self) -> &'static str {
        match self {
            Self::Thermal => "thermal",
            Self::PowerBrake => "power-brake",
            Self::Slowdown => "slowdown",
            Self::PowerCap => "power-cap",
            Self::Hot => "hot",
        }
    }

    fn clause(self) -> &'static str {
        match self {
            Self::Thermal => "was under thermal throttling",
            Self::PowerBrake => "was throttled by the power brake",
            Self::Slowdown => "was throttled by its hardware, for heat or power",
            Self::PowerCap => "was throttled at its power cap",
            Self::Hot => "was hot enough for thermal throttling",
        }
    }
}

impl GpuTrouble {
    pub fn add(&mut self, throttle: Throttle) {
        self.throttles |= 1 << throttle as u8;
    }

    pub fn has(self, throttle: Throttle) -> bool {
        self.throttles & (1 << throttle as u8) != 0
    }

    pub fn throttles(self) -> impl Iterator<Item = Throttle> {
        Throttle::ALL.into_iter().filter(move |throttle| self.has(*throttle))
    }

    pub fn union(self, other: Self) -> Self {
        Self { throttles: self.throttles | other.throttles, xid: self.xid.max(other.xid) }
    }

    /// Such as `thermal xid-79`. `None` if all is well.
    pub fn words(self) -> Option<String> {
        let throttles = self.throttles().map(|throttle| throttle.name().to_owned());
        let words: Vec<_> = throttles.chain(self.xid.map(|code| format!("xid-{code}"))).collect();
        (!words.is_empty()).then(|| words.join(" "))
    }

    /// Reads [`GpuTrouble::words`], and skips those that it does not know.
    pub(super) fn parse(words: &str) -> Self {
        let xid = words.split(' ').find_map(|word| word.strip_prefix("xid-")?.parse().ok());
        let mut trouble = Self { throttles: 0, xid };
        for throttle in Throttle::ALL {
            if words.split(' ').any(|word| word == throttle.name()) {
                trouble.add(throttle);
            }
        }
        trouble
    }

    pub(super) fn sentence(self) -> String {
        let throttles = self.throttles().map(|throttle| throttle.clause().to_owned());
        let clauses: Vec<_> =
            throttles.chain(self.xid.map(|code| format!("reported XID error {code}"))).collect();
        format!("The replica's GPU {}.", clauses.join(", and "))
    }
}
