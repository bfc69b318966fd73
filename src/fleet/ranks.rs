//! A replica's data-parallel ranks, as its scrapes and its rejections have shown them.
//!
//! The scheduler knows a rank by its place in this list, and a request names it by its address.

use std::time::{Duration, Instant};

use super::scrape::Scrape;
use crate::engine::Addressing;
use crate::schedule::EngineLoad;

#[derive(Clone, Debug, Default)]
pub struct Ranks {
    /// By rising label, and bounded as a scrape is. A replica with no ranks has one entry, or none.
    known: Vec<Rank>,
    /// Of one rank.
    pub cache_tokens: Option<u64>,
    /// How many scrapes in a row have shown fewer ranks than are known.
    short_scrapes: u8,
    ceiling: Option<Ceiling>,
}

#[derive(Clone, Copy, Debug)]
pub struct Rank {
    label: u32,
    pub address: u32,
    pub load: EngineLoad,
}

/// What a rejection has shown, which wins over the metrics.
#[derive(Clone, Copy, Debug)]
struct Ceiling {
    /// The least address that is gone.
    address: u32,
    until: Instant,
}

/// Fewer ranks are believed after this many scrapes, so that one partial answer costs no rank its prefixes.
const SCRAPES_TO_SHRINK: u8 = 3;

/// An engine that has scaled down may go on publishing the gauges of the ranks that it has lost.
const REJECTION_LASTS: Duration = Duration::from_secs(60);

impl Ranks {
    /// Those that can be addressed, or else the replica as one.
    pub fn usable(&self) -> &[Rank] {
        let ceiling = self.ceiling.map_or(u32::MAX, |ceiling| ceiling.address);
        let below = self.known.partition_point(|rank| rank.address < ceiling);
        &self.known[..below.max(1).min(self.known.len())]
    }

    /// A replica whose ranks are unknown counts as one.
    pub fn count(&self) -> u32 {
        self.usable().len().max(1) as u32
    }

    /// `None` if the ranks have changed since the scheduler chose `place`.
    pub fn address(&self, place: u32) -> Option<u32> {
        self.usable().get(place as usize).filter(|_| self.count() > 1).map(|rank| rank.address)
    }

    /// The load of the whole replica.
    pub fn load(&self) -> EngineLoad {
        total(self.usable().iter().map(|rank| &rank.load))
    }

    /// One for each usable rank, in order.
    pub(super) fn loads(&self) -> Vec<EngineLoad> {
        let mut loads: Vec<_> = self.usable().iter().map(|rank| rank.load).collect();
        loads.resize(self.count() as usize, EngineLoad::default());
        loads
    }

    pub(super) fn absorb(&mut self, scrape: &Scrape, addressing: Option<&Addressing>, now: Instant) {
        self.ceiling.take_if(|ceiling| ceiling.until <= now);
        let is_whole = scrape.loads.len() >= self.known.len();
        if !is_whole && !scrape.loads.is_empty() {
            self.short_scrapes += 1;
        }
        if is_whole || self.short_scrapes >= SCRAPES_TO_SHRINK {
            self.short_scrapes = 0;
            self.cache_tokens = scrape.cache_tokens.or(self.cache_tokens);
            if !scrape.loads.keys().eq(self.known.iter().map(|rank| &rank.label)) {
                let by_label = addressing.is_some_and(|addressing| addressing.by_label);
                let rank = |(&label, place)| Rank {
                    label,
                    address: if by_label { label } else { place },
                    load: EngineLoad::default(),
                };
                self.known = scrape.loads.keys().zip(0..).map(rank).collect();
            }
        }
        for rank in &mut self.known {
            // A gauge that is missing is unknown, but a counter stands where it stood.
            let load = scrape.loads.get(&rank.label).copied().unwrap_or_default();
            rank.load = EngineLoad { preemptions: load.preemptions.or(rank.load.preemptions), ..load };
        }
    }

    /// The engine has said that it has no rank at `address` or above.
    pub(super) fn cut_at(&mut self, address: u32, now: Instant) {
        let address = self.ceiling.map_or(address, |ceiling| ceiling.address.min(address));
        self.ceiling = Some(Ceiling { address, until: now + REJECTION_LASTS });
    }

    /// An engine that has started anew may have any number of ranks, so the next scrape is believed.
    pub(super) fn doubt(&mut self) {
        self.short_scrapes = SCRAPES_TO_SHRINK - 1;
        self.ceiling = None;
    }
}

/// Counts add up, and the fullest cache stands for all.
pub(super) fn total<'a>(loads: impl Iterator<Item = &'a EngineLoad> + Clone) -> EngineLoad {
    EngineLoad {
        waiting: loads.clone().filter_map(|load| load.waiting).reduce(u32::saturating_add),
        running: loads.clone().filter_map(|load| load.running).reduce(u32::saturating_add),
        kv_usage: loads.clone().filter_map(|load| load.kv_usage).reduce(f32::max),
        preemptions: loads.filter_map(|load| load.preemptions).reduce(u64::saturating_add),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrape(labels: &[u32]) -> Scrape {
        let load = EngineLoad { running: Some(1), preemptions: Some(5), ..EngineLoad::default() };
        Scrape {
            loads: labels.iter().map(|label| (*label, load)).collect(),
            cache_tokens: 1200u64.checked_div(labels.len() as u64),
            ..Scrape::default()
        }
    }

    fn four(now: Instant) -> Ranks {
        let mut ranks = Ranks::default();
        ranks.absorb(&scrape(&[0, 1, 2, 3]), None, now);
        ranks
    }

    #[test]
    fn failed_and_partial_scrapes_keep_the_ranks_their_capacity_and_their_counters() {
        let now = Instant::now();
        let mut ranks = four(now);
        for labels in [&[][..], &[], &[], &[], &[0, 2], &[0], &[0, 1, 2, 3], &[1], &[1, 3]] {
            ranks.absorb(&scrape(labels), None, now);
            assert_eq!(
                (ranks.count(), ranks.cache_tokens, ranks.load().preemptions),
                (4, Some(300), Some(20))
            );
        }
        let running: Vec<_> = ranks.loads().iter().map(|load| load.running).collect();
        assert_eq!(running, [None, Some(1), None, Some(1)]);
    }

    #[test]
    fn fewer_ranks_are_believed_at_the_third_scrape_or_after_a_restart() {
        let now = Instant::now();
        let mut ranks = four(now);
        let counts = [(); 3].map(|()| {
            ranks.absorb(&scrape(&[0, 1]), None, now);
            ranks.count()
        });
        assert_eq!((counts, ranks.cache_tokens), ([4, 4, 2], Some(600)));
        ranks.doubt();
        ranks.absorb(&scrape(&[0]), None, now);
        assert_eq!((ranks.count(), ranks.address(0)), (1, None));
    }

    #[test]
    fn a_rejection_wins_over_stale_gauges_for_a_minute() {
        let now = Instant::now();
        let mut ranks = four(now);
        ranks.cut_at(2, now);
        ranks.cut_at(3, now);
        ranks.absorb(&scrape(&[0, 1, 2, 3]), None, now + REJECTION_LASTS / 2);
        assert_eq!((ranks.loads().len(), ranks.address(1), ranks.address(2)), (2, Some(1), None));
        ranks.absorb(&scrape(&[0, 1, 2, 3]), None, now + REJECTION_LASTS);
        assert_eq!(ranks.count(), 4);
    }
}
