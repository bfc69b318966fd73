//! Some engines leave their load gauges as they stood when the last request ended. Such a reading
//! is this gateway's own past work, and must not count as someone else's load.

use std::time::Instant;

use super::scrape::Scrape;

#[derive(Default)]
pub(super) struct StaleLoad {
    /// The running and waiting requests of each rank, at the last scrape.
    reading: Vec<[Option<u32>; 2]>,
    scraped_at: Option<Instant>,
    /// The last scrape that showed anything else.
    differed_at: Option<Instant>,
}

impl StaleLoad {
    /// Blanks a reading that has not changed since this gateway's requests ended.
    /// `idle_since` is when they did, and `None` if some are running or none ever has.
    pub fn discount(&mut self, scrape: &mut Scrape, idle_since: Option<Instant>, now: Instant) {
        if scrape.loads.is_empty() {
            return;
        }
        let reading: Vec<_> = scrape.loads.values().map(|load| [load.running, load.waiting]).collect();
        let scraped_before = self.scraped_at.replace(now);
        if reading != self.reading {
            self.reading = reading;
            self.differed_at = scraped_before.or(Some(now));
            return;
        }
        let is_busy = reading.iter().flatten().any(|count| count.is_some_and(|count| count > 0));
        if is_busy && idle_since >= self.differed_at {
            for load in scrape.loads.values_mut() {
                load.running = None;
                load.waiting = None;
                load.kv_usage = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::schedule::EngineLoad;

    #[test]
    fn a_reading_that_outlives_our_requests_is_dropped_and_one_that_moves_without_them_is_kept() {
        let (start, mut stale) = (Instant::now(), StaleLoad::default());
        let at = |second| start + Duration::from_secs(second);
        for (second, running, idle_since, believed) in [
            (0, 2, None, true),
            (1, 2, None, true),
            (2, 5, None, true),
            (4, 5, Some(3), false),
            (5, 5, Some(3), false),
            (6, 4, Some(3), true),
            (7, 4, Some(3), true),
        ] {
            let load = EngineLoad { running: Some(running), ..EngineLoad::default() };
            let mut scrape = Scrape { loads: [(0, load)].into(), ..Scrape::default() };
            stale.discount(&mut scrape, idle_since.map(at), at(second));
            assert_eq!(scrape.loads[&0].running, believed.then_some(running), "at {second}");
        }
    }
}
