//! The traffic to plan for, at any multiple of its present load.

use std::sync::Arc;
use std::time::Duration;

use super::crowd::Crowd;
use crate::lab::replay::{Agents, Traffic};
use crate::lab::workload::sessions::{Rules, Session};
use crate::lab::workload::{Arrivals, Request};

/// The most that one run holds. A request takes about 1 KB, and each thread has a run.
pub(super) const MAX_REQUESTS: f64 = 300_000.0;
const MAX_USERS: f64 = 10_000.0;

pub(super) enum Demand {
    /// Each request is sent at its time, whatever has become of the others.
    Requests { crowd: Crowd, rate: f64, growth: Growth },
    /// Each user waits for an answer before its next turn.
    Agents { sessions: Arc<[Session]>, users: f64, rules: Rules },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Growth {
    /// More conversations, each at its own pace
    Users,
    /// The same conversations, faster, as with `bench --rate`
    Pace,
}

impl Demand {
    /// The present load, in [`Demand::unit`].
    pub fn load(&self) -> f64 {
        match self {
            Self::Requests { rate, .. } => *rate,
            Self::Agents { users, .. } => *users,
        }
    }

    pub fn unit(&self) -> &'static str {
        match self {
            Self::Requests { .. } => "requests/s",
            Self::Agents { .. } => "users",
        }
    }

    /// The load of `traffic(factor, _)`.
    pub fn load_at(&self, factor: f64) -> f64 {
        match self {
            Self::Requests { rate, .. } => rate * factor,
            Self::Agents { users, .. } => (users * factor).round().max(1.0),
        }
    }

    /// The largest factor that fits in a run.
    pub fn most_growth(&self) -> f64 {
        match self {
            Self::Requests { growth: Growth::Pace, .. } => f64::MAX,
            Self::Requests { crowd, .. } => MAX_REQUESTS / crowd.count().max(1) as f64,
            Self::Agents { users, .. } => MAX_USERS / users,
        }
    }

    pub fn traffic(&self, factor: f64, seed: u64) -> Traffic {
        let mut traffic = Traffic::default();
        match self {
            Self::Requests { crowd, growth: Growth::Users, .. } => {
                (traffic.requests, traffic.targets) = crowd.grown(factor, seed)
            }
            Self::Requests { crowd, rate, growth: Growth::Pace } => {
                (traffic.requests, traffic.targets) = crowd.grown(1.0, seed);
                Arrivals::Recorded.apply(&mut traffic.requests, rate * factor, seed);
            }
            Self::Agents { sessions, rules, .. } => {
                let users = self.load_at(factor) as usize;
                traffic.agents =
                    Some(Agents { sessions: sessions.clone(), users, rules: *rules, slowdown: 1.0 });
            }
        }
        traffic
    }

    /// Typical requests, for checks that need no run.
    pub fn sample(&self) -> Traffic {
        let mut traffic = self.traffic(1.0_f64.min(self.most_growth()), 1);
        for mut user in traffic.agents.iter().flat_map(|agents| agents.users(1)).take(100) {
            traffic.requests.extend((0..20).map(|_| user.next_turn().request));
        }
        traffic
    }
}

/// The stretch of `length` with the most prompt and answer tokens, moved to start at zero. A fleet is sized
/// for the peak, which an average over a longer time would hide.
pub(super) fn busiest<T>(mut requests: Vec<(Request, T)>, length: Duration) -> Vec<(Request, T)> {
    let tokens = |request: &Request| u64::from(request.prompt_tokens()) + u64::from(request.output_tokens);
    let (mut best, mut most) = (0..0, 0);
    let (mut first, mut sum) = (0, 0);
    for (last, (request, _)) in requests.iter().enumerate() {
        sum += tokens(request);
        while request.arrival - requests[first].0.arrival > length {
            sum -= tokens(&requests[first].0);
            first += 1;
        }
        if sum > most {
            (best, most) = (first..last + 1, sum);
        }
    }
    let start = requests.get(best.start).map_or(Duration::ZERO, |(first, _)| first.arrival);
    let moved =
        |(request, rest): (Request, T)| (Request { arrival: request.arrival - start, ..request }, rest);
    requests.drain(best).map(moved).collect()
}
