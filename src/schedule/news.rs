//! What gateways tell each other, so that they agree on where a prefix lives and see each other's load.
//!
//! Any item may be lost. Load travels as totals that the next item replaces, and a peer's prefill
//! is taken to end when predicted, so nothing stays wrong for long.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backlog::Entry;
use super::prefill::Span;
use super::{JobId, Prompt, Scheduler, Stage};

/// One item for other gateways. It holds keyed hashes and counts, never text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct News {
    /// The replica's identity.
    replica: u64,
    event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    Placed { job: u64, blocks: Arc<[u64]>, bytes: u64 },
    Started { job: u64 },
    Load(Load),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Load {
    in_flight: u32,
    context_bytes: u64,
}

/// Other gateways' load on one replica, and what they were last told of ours.
#[derive(Debug, Default)]
pub(super) struct Peers {
    /// Gateway, time heard and load. At most [`MAX_PEERS`]; further gateways are ignored.
    loads: Vec<(u64, f64, Load)>,
    told: (f64, Load),
}

const MAX_PEERS: usize = 64;
/// Items beyond this many between two collections are dropped: at most 5 MiB.
const MAX_NEWS: usize = 4096;
/// Seconds after which a load is told again, and after which one that was not is forgotten.
const REPEAT: f64 = 1.0;
const SILENCE: f64 = 5.0;

impl Peers {
    pub fn in_flight(&self, now: f64) -> f64 {
        self.current(now).map(|load| f64::from(load.in_flight)).sum()
    }

    pub fn context_bytes(&self, now: f64) -> f64 {
        self.current(now).map(|load| load.context_bytes as f64).sum()
    }

    fn current(&self, now: f64) -> impl Iterator<Item = &Load> {
        self.loads.iter().filter(move |(_, heard, _)| now - heard < SILENCE).map(|(_, _, load)| load)
    }
}

impl Scheduler {
    /// Empty unless [`Limits::share`](super::Limits::share) is set.
    pub fn take_news(&mut self) -> Vec<News> {
        let now = self.now.as_secs_f64();
        for replica in self.replicas.iter_mut().filter(|_| self.limits.share) {
            let load = Load { in_flight: replica.in_flight, context_bytes: replica.context_bytes };
            let (told_at, told) = replica.peers.told;
            if load != told || load.in_flight > 0 && now - told_at >= REPEAT {
                replica.peers.told = (now, load);
                self.news.push(News { replica: replica.facts.identity, event: Event::Load(load) });
            }
        }
        std::mem::take(&mut self.news)
    }

    /// Takes in another gateway's news. A gateway that falls silent is forgotten.
    pub fn hear(&mut self, now: Duration, gateway: u64, news: News) {
        let now = self.advance(now);
        let Some(replica) = self.replicas.iter_mut().find(|replica| replica.facts.identity == news.replica)
        else {
            return;
        };
        // The top bit keeps a peer's jobs apart from ours.
        let entry = |job: u64, span| {
            let key = (gateway.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ job) | 1 << 63;
            Entry { key, sent_at: now, span, watched: false }
        };
        match news.event {
            Event::Placed { job, blocks, bytes } => {
                let Some(prompt) = Prompt::from_parts(blocks, bytes) else { return };
                let held = replica.index.insert(&prompt, 0).held.bytes;
                replica.write(now, bytes as f64 - held);
                replica.backlog.push(entry(job, Span::new(held, bytes as f64)), &replica.model.curve);
            }
            Event::Started { job } => {
                replica.backlog.first_token(now, entry(job, Span::default()), &replica.model.curve);
            }
            Event::Load(load) => {
                let loads = &mut replica.peers.loads;
                loads.retain(|&(other, heard, _)| other != gateway && now - heard < SILENCE);
                if loads.len() < MAX_PEERS {
                    loads.push((gateway, now, load));
                }
            }
        }
        self.review_at = Duration::ZERO;
    }

    pub(super) fn tell_placed(&mut self, at: usize, job: JobId, prompt: &Prompt) {
        self.tell(at, || Event::Placed { job: job.0, blocks: prompt.blocks().into(), bytes: prompt.bytes() });
    }

    pub(super) fn tell_started(&mut self, at: usize, job: u64) {
        self.tell(at, || Event::Started { job });
    }

    fn tell(&mut self, at: usize, event: impl FnOnce() -> Event) {
        if self.limits.share && self.limits.stage != Stage::Decode && self.news.len() < MAX_NEWS {
            self.news.push(News { replica: self.replicas[at].facts.identity, event: event() });
        }
    }
}
