//! Who sends what in one run.

use std::sync::Arc;
use std::time::Duration;

use crate::lab::workload::sessions::{Rules, Session, User};
use crate::lab::workload::{Request, Yardstick};

#[derive(Default)]
pub struct Traffic {
    /// In order of arrival. Each is sent at its time, whatever has become of the others.
    pub requests: Vec<Request>,
    /// For each of the requests, or for none.
    pub targets: Vec<Targets>,
    pub agents: Option<Agents>,
}

/// A request's own targets, which it states to the gateway. What it lacks, the run's yardstick gives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Targets {
    /// With no allowance for prefill on top.
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
}

impl Targets {
    pub fn over(self, usual: Yardstick) -> Yardstick {
        let tpot = self.tpot.unwrap_or(usual.tpot);
        match self.ttft {
            Some(ttft) => Yardstick { ttft, tpot, ..usual.slowed(0.0) },
            None => Yardstick { tpot, ..usual },
        }
    }
}

/// Users who each wait for an answer, and send a refused turn again.
pub struct Agents {
    pub sessions: Arc<[Session]>,
    pub users: usize,
    pub rules: Rules,
    /// How many times as long as the rules and the recordings say everything takes.
    pub slowdown: f64,
}

impl Agents {
    pub fn users(&self, seed: u64) -> Vec<User> {
        let user = |index| User::new(self.sessions.clone(), index, self.users, seed, &self.rules);
        (0..self.users).map(user).collect()
    }

    /// How long a time of the rules or the recordings takes on the run's clock.
    pub fn stretch(&self, time: Duration) -> Duration {
        time.mul_f64(self.slowdown)
    }

    pub fn end(&self) -> Duration {
        self.stretch(self.rules.duration)
    }
}
