//! A sum over sessions that never looks at many of them at once.

use std::cell::Cell;

use super::{SHARDS, Session, Sessions};

/// Each reading brings the stalest shards up to date. With few sessions that is all of them, and with the most, an eighth.
#[derive(Debug)]
pub(in crate::schedule) struct RollingSum {
    by_shard: [Cell<f64>; SHARDS],
    next: Cell<usize>,
}

const SESSIONS_IN_READING: usize = 1024;

impl Default for RollingSum {
    fn default() -> Self {
        Self { by_shard: std::array::from_fn(|_| Cell::default()), next: Cell::default() }
    }
}

impl RollingSum {
    /// The own bytes of the sessions that count.
    pub fn own_bytes(&self, sessions: &Sessions, counts: impl Fn(&Session) -> bool) -> f64 {
        let mut seen = 0;
        for _ in 0..SHARDS {
            let number = self.next.replace((self.next.get() + 1) % SHARDS);
            let shard = sessions.by_id.shard(number);
            self.by_shard[number]
                .set(shard.values().filter(|session| counts(session)).map(Session::own_bytes).sum());
            seen += shard.len();
            if seen > SESSIONS_IN_READING {
                break;
            }
        }
        self.by_shard.iter().map(Cell::get).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::PromptHasher;
    use crate::schedule::session::Owner;

    #[test]
    fn a_few_active_sessions_among_thousands_are_counted_exactly_within_eight_readings() {
        let (mut sessions, sum) = (Sessions::default(), RollingSum::default());
        for scope in 0..8000 {
            let (began, bytes) = if scope % 1000 == 0 { (100.0, 40_000) } else { (0.0, 512) };
            let mut hasher = PromptHasher::new(scope);
            hasher.feed(&vec![0; bytes]);
            sessions.begin(began, &hasher.finish(), Owner::default()).unwrap();
        }
        let readings = [(); 8].map(|()| sum.own_bytes(&sessions, |session| session.idle(100.0) < 60.0));
        assert_eq!(readings[7], 8.0 * 40_000.0);
    }
}
