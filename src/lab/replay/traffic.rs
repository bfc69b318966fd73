//! Who sends what in one run.

use std::sync::Arc;
use std::time::Duration;

use crate::lab::workload::Request;
use crate::lab::workload::sessions::{Rules, Session, User};

#[derive(Default)]
pub(super) struct Traffic {
    /// In order of arrival. Each is sent at its time, whatever has become of the others.
    pub requests: Vec<Request>,
    pub agents: Option<Agents>,
}

/// Users who each wait for an answer, and send a refused turn again.
pub(super) struct Agents {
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
