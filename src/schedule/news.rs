//! What gateways tell each other, so that they agree on where a prefix lives and see each other's load.
//!
//! Any item may be lost. Load travels as totals that the next item replaces, and a peer's prefill
//! is taken to end when predicted, so nothing stays wrong for long.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::admit::Waiter;
use super::backlog::Sight;
use super::prefill::Span;
use super::{Job, JobId, Prompt, Scheduler, Stage};

/// One item for other gateways. It holds keyed hashes and counts, never text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct News(Event);

/// A replica is named by its identity.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    Placed {
        replica: u64,
        job: u64,
        watched: bool,
        blocks: Arc<[u64]>,
        bytes: u64,
    },
    Started {
        replica: u64,
        job: u64,
    },
    Load {
        replica: u64,
        load: Load,
    },
    /// The next waiter, with its rank counted from now.
    Next(Option<Claim>),
}

/// A waiter's place in the order of service.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Claim {
    priority: i32,
    tenant: u64,
    rank: f64,
}

/// This gateway's side of the exchange.
#[derive(Debug, Default)]
pub(super) struct Exchange {
    /// Items beyond [`MAX_NEWS`] between two collections are dropped.
    unsent: Vec<News>,
    /// Gateway, time heard and its next waiter. At most [`MAX_PEERS`].
    claims: Vec<(u64, f64, Claim)>,
    told: (f64, Option<Claim>),
}

impl Exchange {
    /// Whether another gateway has a waiter that one queue would serve before `job`.
    pub fn outranked(&self, now: f64, job: &Job, rank: f64) -> bool {
        self.claims.iter().filter(|(_, heard, _)| now - heard < 2.0 * REPEAT).any(|(_, _, claim)| {
            claim.priority > job.priority
                || claim.priority == job.priority && claim.tenant == job.tenant && claim.rank < rank
        })
    }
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
/// At most 5 MiB.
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
        let (now, mut news) = (self.now.as_secs_f64(), std::mem::take(&mut self.exchange.unsent));
        if !self.limits.share {
            return news;
        }
        for replica in &mut self.replicas {
            let load = Load { in_flight: replica.in_flight, context_bytes: replica.context_bytes };
            let (told_at, told) = replica.peers.told;
            if load != told || load.in_flight > 0 && now - told_at >= REPEAT {
                replica.peers.told = (now, load);
                news.push(News(Event::Load { replica: replica.facts.identity, load }));
            }
        }
        // One that waits for a particular replica has no claim on the others.
        let waiters = self.queue.iter().take(MAX_PEERS).filter_map(|id| self.waiters.get(&id));
        let next = waiters.into_iter().find(|waiter| !waiter.hold.is_some_and(|hold| hold.is_particular()));
        let claim = next.map(|Waiter { job, ticket, .. }| Claim {
            priority: job.priority,
            tenant: job.tenant,
            rank: ticket.rank,
        });
        let (told_at, told) = self.exchange.told;
        if claim != told || claim.is_some() && now - told_at >= REPEAT {
            self.exchange.told = (now, claim);
            news.push(News(Event::Next(claim.map(|claim| Claim { rank: claim.rank - now, ..claim }))));
        }
        news
    }

    /// Takes in another gateway's news. A gateway that falls silent is forgotten.
    pub fn hear(&mut self, now: Duration, gateway: u64, news: News) {
        let now = self.advance(now);
        // The rest of the batch may take the room that this item seems to leave.
        self.review_at = self.review_at.min(self.now + Duration::from_millis(1));
        // The top bit keeps a peer's jobs apart from ours.
        let key = |job: u64| (gateway.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ job) | 1 << 63;
        let mut replicas = self.replicas.iter_mut();
        let mut named = |identity| replicas.find(|replica| replica.facts.identity == identity);
        match news.0 {
            Event::Placed { replica, job, watched, blocks, bytes } => {
                let Some((replica, prompt)) = named(replica).zip(Prompt::from_parts(blocks, bytes)) else {
                    return;
                };
                let held = replica.index.insert(&prompt, 0).held.bytes;
                replica.write(now, bytes as f64 - held);
                let sight = if watched { Sight::Hearsay } else { Sight::Unseen };
                replica.send(now, key(job), Span::new(held, bytes as f64), sight);
            }
            Event::Started { replica, job } => {
                let Some(replica) = named(replica) else { return };
                let (id, sample) = (replica.id, replica.backlog.first_token(now, key(job), &replica.curve));
                if let Some((at, sample)) = self.position(id).zip(sample) {
                    self.learn(now, at, sample);
                }
            }
            Event::Load { replica, load } => {
                if let Some(replica) = named(replica) {
                    replace(&mut replica.peers.loads, now, gateway, Some(load));
                }
            }
            Event::Next(claim) => {
                let claim = claim.map(|claim| Claim { rank: now + claim.rank, ..claim });
                replace(&mut self.exchange.claims, now, gateway, claim);
            }
        }
    }

    pub(super) fn tell_placed(&mut self, at: usize, job: JobId, prompt: &Prompt, watched: bool) {
        let (job, bytes) = (job.0, prompt.bytes());
        self.tell(at, |replica| Event::Placed {
            replica,
            job,
            watched,
            blocks: prompt.blocks().into(),
            bytes,
        });
    }

    pub(super) fn tell_started(&mut self, at: usize, job: JobId) {
        self.tell(at, |replica| Event::Started { replica, job: job.0 });
    }

    fn tell(&mut self, at: usize, event: impl FnOnce(u64) -> Event) {
        if self.limits.share && self.limits.stage != Stage::Decode && self.exchange.unsent.len() < MAX_NEWS {
            self.exchange.unsent.push(News(event(self.replicas[at].facts.identity)));
        }
    }
}

/// Replaces what `gateway` last said, and drops the gateways that have fallen silent.
fn replace<T>(said: &mut Vec<(u64, f64, T)>, now: f64, gateway: u64, latest: Option<T>) {
    said.retain(|&(other, heard, _)| other != gateway && now - heard < SILENCE);
    if said.len() < MAX_PEERS {
        said.extend(latest.map(|latest| (gateway, now, latest)));
    }
}
