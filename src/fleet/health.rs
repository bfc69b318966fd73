//! Whether a replica should get work, from its probes and from what the outlier detector says. No I/O.

use std::time::Instant;

#[derive(Debug, Default)]
pub struct Health {
    pub state: State,
    /// Probes in a row that disagreed with the state.
    streak: u8,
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
    /// It passes its probes and fails requests that its siblings answer.
    Ejected,
}

const FALL: u8 = 2;
const RISE: u8 = 3;

impl State {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unknown | Self::Starting(_) => "starting",
            Self::Up => "up",
            Self::Down(_) => "down",
            Self::Silent(_) => "silent",
            Self::Ejected => "ejected",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Starting(reason) | Self::Down(reason) => Some(reason),
            Self::Silent(_) => Some("it answers neither probes nor requests"),
            Self::Ejected => Some("it fails requests that its siblings answer"),
            Self::Unknown | Self::Up => None,
        }
    }

    /// Out on suspicion only. Such a replica is still used if no other serves its models.
    pub fn is_doubtful(&self) -> bool {
        matches!(self, Self::Silent(_) | Self::Ejected)
    }
}

impl Health {
    pub fn probe_passed(&mut self) {
        match self.state {
            State::Down(_) if self.streak + 1 < RISE => self.streak += 1,
            State::Ejected => self.streak = 0,
            _ => self.enter(State::Up),
        }
    }

    /// A hosted API took a connection. Its probes are rare, so one is enough.
    pub fn connected(&mut self) {
        self.streak = RISE;
        self.probe_passed();
    }

    pub fn probe_failed(&mut self, reason: String) {
        match self.state {
            State::Unknown | State::Starting(_) => self.enter(State::Starting(reason)),
            State::Up | State::Ejected if self.streak + 1 < FALL => self.streak += 1,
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

    pub fn set_ejected(&mut self, is_ejected: bool) {
        match (&self.state, is_ejected) {
            (State::Up, true) => self.enter(State::Ejected),
            (State::Ejected, false) => self.enter(State::Up),
            _ => (),
        }
    }

    fn enter(&mut self, state: State) {
        (self.state, self.streak) = (state, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn up() -> Health {
        let mut health = Health::default();
        health.probe_failed("loading".into());
        assert_eq!(health.state.name(), "starting");
        health.probe_passed();
        health
    }

    #[test]
    fn falling_takes_two_probes_and_rising_three() {
        let mut health = up();
        let mut states = Vec::new();
        for passed in [false, true, false, false, true, true, false, true, true, true] {
            if passed {
                health.probe_passed()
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
        let mut health = up();
        health.probe_overdue(true, now);
        assert_eq!(health.state, State::Up);
        health.probe_overdue(false, now);
        assert!(health.state.is_doubtful());
        health.probe_overdue(true, now);
        assert_eq!(health.state, State::Up);
    }

    #[test]
    fn passing_its_probes_does_not_end_an_ejection_and_failing_them_does() {
        let mut health = up();
        health.set_ejected(true);
        health.probe_passed();
        assert_eq!(health.state, State::Ejected);
        health.probe_failed("503".into());
        health.probe_failed("503".into());
        health.set_ejected(false);
        assert_eq!(health.state.name(), "down");
    }
}
