//! Whether a replica should get work, from probes and from how its requests end. No I/O.

use std::time::{Duration, Instant};

#[derive(Debug, Default)]
pub struct Health {
    pub state: State,
    /// Probes in a row that disagreed with the state.
    streak: u8,
    /// Faults in a row on real requests.
    faults: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Not tried yet.
    #[default]
    Unknown,
    /// It has never been ready, for this reason.
    Starting(String),
    Up,
    /// It refuses connections, or says that it cannot serve.
    Down(String),
    /// It has answered nothing since then: frozen, cut off, or very busy.
    Silent(Instant),
    /// It passes its probes and fails its requests, and is rested until then.
    Ejected(Instant),
}

const FALL: u8 = 2;
const RISE: u8 = 3;
const FAULTS_TO_EJECT: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(30);

impl State {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unknown | Self::Starting(_) => "starting",
            Self::Up => "up",
            Self::Down(_) => "down",
            Self::Silent(_) => "silent",
            Self::Ejected(_) => "ejected",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Starting(reason) | Self::Down(reason) => Some(reason),
            Self::Silent(_) => Some("it answers neither probes nor requests"),
            Self::Ejected(_) => Some("it failed several requests in a row"),
            Self::Unknown | Self::Up => None,
        }
    }

    /// Out on suspicion only. Such a replica is still used if no other serves its models.
    pub fn is_doubtful(&self) -> bool {
        matches!(self, Self::Silent(_) | Self::Ejected(_))
    }
}

impl Health {
    pub fn probe_passed(&mut self, now: Instant) {
        match self.state {
            State::Down(_) if self.streak + 1 < RISE => self.streak += 1,
            State::Ejected(until) if now < until => self.streak = 0,
            _ => self.enter(State::Up),
        }
    }

    pub fn probe_failed(&mut self, reason: String) {
        match self.state {
            State::Unknown | State::Starting(_) => self.enter(State::Starting(reason)),
            State::Up | State::Ejected(_) if self.streak + 1 < FALL => self.streak += 1,
            _ => self.enter(State::Down(reason)),
        }
    }

    /// A probe is overdue. Bytes on any of its requests show that it is only busy.
    pub fn probe_overdue(&mut self, progressing: bool, now: Instant) {
        match (&self.state, progressing) {
            (State::Up, false) => self.enter(State::Silent(now)),
            (State::Silent(_), true) => self.enter(State::Up),
            _ => (),
        }
    }

    /// Nothing listens at its address, which needs no second opinion.
    pub fn refused(&mut self, reason: String) {
        if !matches!(self.state, State::Unknown | State::Starting(_)) {
            self.enter(State::Down(reason));
        }
    }

    /// A request failed through the replica's fault. Each further fault doubles its rest.
    pub fn fault(&mut self, now: Instant) {
        if self.state == State::Up {
            self.faults += 1;
            if let Some(doublings) = self.faults.checked_sub(FAULTS_TO_EJECT) {
                self.enter(State::Ejected(
                    now + Duration::from_secs(1 << doublings.min(5)).min(LONGEST_REST),
                ));
            }
        }
    }

    pub fn success(&mut self) {
        self.faults = 0;
    }

    fn enter(&mut self, state: State) {
        (self.state, self.streak) = (state, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn up(now: Instant) -> Health {
        let mut health = Health::default();
        health.probe_failed("loading".into());
        assert_eq!(health.state.name(), "starting");
        health.probe_passed(now);
        health
    }

    #[test]
    fn falling_takes_two_probes_and_rising_three() {
        let now = Instant::now();
        let mut health = up(now);
        let mut states = Vec::new();
        for passed in [false, true, false, false, true, true, false, true, true, true] {
            if passed {
                health.probe_passed(now)
            } else {
                health.probe_failed("503".into())
            }
            states.push(health.state == State::Up);
        }
        assert_eq!(states, [true, true, true, false, false, false, false, false, false, true]);
    }

    #[test]
    fn progress_counts_as_life() {
        let now = Instant::now();
        let mut health = up(now);
        health.probe_overdue(true, now);
        assert_eq!(health.state, State::Up);
        health.probe_overdue(false, now);
        assert!(health.state.is_doubtful());
        health.probe_overdue(true, now);
        assert_eq!(health.state, State::Up);
    }

    #[test]
    fn a_replica_that_keeps_failing_rests_longer_each_time() {
        let now = Instant::now();
        let mut health = up(now);
        (0..3).for_each(|_| health.fault(now));
        health.probe_passed(now);
        assert_eq!(health.state, State::Ejected(now + Duration::from_secs(1)));
        health.probe_passed(now + Duration::from_secs(1));
        health.fault(now);
        assert_eq!(health.state, State::Ejected(now + Duration::from_secs(2)));
        health.probe_passed(now + Duration::from_secs(2));
        health.success();
        health.fault(now);
        assert_eq!(health.state, State::Up);
    }
}
