//! How often a scheduler's lock is taken, and for how long.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct LockTimes {
    pub holds: u64,
    pub held: Duration,
    /// Those of over [`LockTimes::LONG`].
    pub long_holds: u64,
}

impl LockTimes {
    const LONG: Duration = Duration::from_micros(100);

    pub(super) fn add(&mut self, held: Duration) {
        self.holds += 1;
        self.held += held;
        self.long_holds += u64::from(held > Self::LONG);
    }
}
