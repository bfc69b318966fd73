//! What gateways tell each other, so that they agree on where a prefix lives, on which sessions are
//! resident, and on each other's load.
//!
//! Any item may be lost. Load travels as totals that the next item replaces, and a peer's prefill
//! is taken to end when predicted, so nothing stays wrong for long. Gateways of different releases
//! share one store, so items gain optional fields and never new kinds.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::estimate::backlog::FirstToken;
use super::queue::admit::Waiter;
use super::residency::Applicant;
use super::session::{Owner, SessionId};
use super::{Job, JobId, Mechanism, Prompt, Scheduler, Stage};

/// One item for other gateways. It holds keyed hashes and counts, never text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerEvent(EventKind);

/// A worker is named by its identity.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum EventKind {
    Placed {
        replica: u64,
        job: u64,
        watched: bool,
        blocks: Arc<[u64]>,
        bytes: u64,
        #[serde(default)]
        owner: Owner,
        /// It had been held for cache space.
        #[serde(default)]
        held: bool,
        /// The estimate of its prompt's tokens.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tokens: Option<u32>,
    },
    Started {
        replica: u64,
        job: u64,
    },
    Load {
        replica: u64,
        load: Load,
        /// The jobs that have ended since the last such item.
        #[serde(default)]
        ended: Vec<u64>,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Load {
    in_flight: u32,
    context_bytes: u64,
}

/// This gateway's side of the exchange.
#[derive(Debug, Default)]
pub(super) struct PeerState {
    /// Items beyond [`MAX_UNSENT`] between two collections are dropped.
    unsent: Vec<PeerEvent>,
    /// Each gateway's next waiter.
    claims: Vec<PeerValue<Claim>>,
    emitted: Option<Claim>,
    emitted_at: f64,
}

/// Other gateways' jobs on one worker, and what they were last told of ours.
#[derive(Debug, Default)]
pub(super) struct PeerLoads {
    loads: Vec<PeerValue<Load>>,
    /// Oldest first. Beyond [`MAX_TURNS`], the oldest is taken to have ended.
    turns: VecDeque<PeerTurn>,
    emitted: Load,
    emitted_at: f64,
    /// Our jobs that have ended since, up to [`MAX_TURNS`].
    ended: Vec<u64>,
}

/// Another gateway's job, which is pinned in the index while it runs.
#[derive(Debug)]
pub(super) struct PeerTurn {
    gateway: u64,
    job: u64,
    tenant: u64,
    placed_at: f64,
    prompt: Prompt,
    session: Option<SessionId>,
}

/// The latest word from one gateway. A list has [`MAX_PEERS`] at most; further gateways are ignored.
#[derive(Debug)]
struct PeerValue<T> {
    gateway: u64,
    at: f64,
    value: T,
}

const MAX_PEERS: usize = 64;
const MAX_TURNS: usize = 1024;
/// At most 5 MiB.
const MAX_UNSENT: usize = 4096;
/// Seconds after which a load is told again, and after which one that was not is forgotten.
const REPEAT: f64 = 1.0;
const SILENCE: f64 = 5.0;

impl PeerLoads {
    pub fn in_flight(&self, now: f64) -> f64 {
        self.current(now).map(|peer| f64::from(peer.value.in_flight)).sum()
    }

    pub fn context_bytes(&self, now: f64) -> f64 {
        self.current(now).map(|peer| peer.value.context_bytes as f64).sum()
    }

    fn current(&self, now: f64) -> impl Iterator<Item = &PeerValue<Load>> {
        self.loads.iter().filter(move |peer| now - peer.at < SILENCE)
    }
}

impl Scheduler {
    /// Empty unless [`Limits::share`](super::Limits::share) is set.
    pub fn take_peer_events(&mut self) -> Vec<PeerEvent> {
        let (now, mut events) = (self.now.as_secs_f64(), std::mem::take(&mut self.peers.unsent));
        if !self.limits.share {
            return events;
        }
        for worker in &mut self.workers {
            let load = Load { in_flight: worker.sequences, context_bytes: worker.context_bytes };
            let (replica, peers) = (worker.identity(), &mut worker.peers);
            if load != peers.emitted
                || !peers.ended.is_empty()
                || load.in_flight > 0 && now - peers.emitted_at >= REPEAT
            {
                peers.emitted = load;
                peers.emitted_at = now;
                events.push(PeerEvent(EventKind::Load {
                    replica,
                    load,
                    ended: std::mem::take(&mut peers.ended),
                }));
            }
        }
        // One that waits for a particular worker has no claim on the others.
        let mut waiters = self.queue.iter().take(MAX_PEERS).filter_map(|id| self.waiters.get(&id));
        let next =
            waiters.find(|waiter| !waiter.preference.is_some_and(|preference| preference.is_particular()));
        let claim = next.map(|Waiter { job, ticket, .. }| Claim {
            priority: job.priority,
            tenant: job.tenant,
            rank: ticket.rank,
        });
        if claim != self.peers.emitted || claim.is_some() && now - self.peers.emitted_at >= REPEAT {
            self.peers.emitted = claim;
            self.peers.emitted_at = now;
            events.push(PeerEvent(EventKind::Next(
                claim.map(|claim| Claim { rank: claim.rank - now, ..claim }),
            )));
        }
        events
    }

    /// Takes in another gateway's event. A gateway that falls silent is forgotten.
    pub fn apply_peer_event(&mut self, now: Duration, gateway: u64, event: PeerEvent) {
        let now = self.advance(now);
        // The rest of the batch may take the room that this item seems to leave.
        self.review_at = self.review_at.min(self.now + Duration::from_millis(1));
        // The top bit keeps a peer's jobs apart from ours.
        let key = |job: u64| (gateway.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ job) | 1 << 63;
        let named = |identity| self.workers.iter().position(|worker| worker.identity() == identity);
        match event.0 {
            EventKind::Placed { replica, job, watched, blocks, bytes, owner, held, tokens } => {
                let Some((at, mut prompt)) = named(replica).zip(Prompt::from_parts(blocks, bytes)) else {
                    return;
                };
                let reported = tokens.map(|tokens| bytes.max(1) as f64 / f64::from(tokens.max(1)));
                prompt.set_tokens(reported.unwrap_or(self.averages.bytes_per_token), 0.0);
                let found = self.workers[at].index.find(&prompt, 0);
                let session = self.sessions.arrive(now, &prompt);
                let courtesy = if held { 0.0 } else { 1.0 };
                let applicant = Applicant { prompt: &prompt, owner, session, courtesy, overdue: false };
                let session = self.move_in(now, at, &found, &applicant).session;

                let worker = &mut self.workers[at];
                worker.write(now, bytes as f64 - found.bytes);
                let first_token = if watched { FirstToken::PeerReported } else { FirstToken::Inferred };
                worker.send(
                    now,
                    key(job),
                    prompt.span(found.bytes).with_reload(found.slow_bytes),
                    first_token,
                );
                worker.peers.turns.push_back(PeerTurn {
                    gateway,
                    job,
                    tenant: owner.tenant,
                    placed_at: now,
                    prompt,
                    session,
                });
                let excess = worker.peers.turns.len().saturating_sub(MAX_TURNS);
                self.end_oldest_peer_turns(at, excess, |_| true);
            }
            EventKind::Started { replica, job } => {
                let Some(at) = named(replica) else { return };
                let worker = &mut self.workers[at];
                if let Some(sample) = worker.backlog.first_token(now, key(job), &worker.curve) {
                    let turn =
                        worker.peers.turns.iter().rfind(|turn| turn.gateway == gateway && turn.job == job);
                    let tenant = turn.map_or(0, |turn| turn.tenant);
                    self.learn(now, at, tenant, sample);
                }
            }
            EventKind::Load { replica, load, ended } => {
                let Some(at) = named(replica) else { return };
                replace(&mut self.workers[at].peers.loads, now, gateway, Some(load));
                let ended = &ended[..ended.len().min(MAX_TURNS)];
                self.end_peer_turns(at, |turn| turn.gateway == gateway && ended.contains(&turn.job));
                // Word of some ends may have been lost.
                let known =
                    self.workers[at].peers.turns.iter().filter(|turn| turn.gateway == gateway).count();
                let excess = known.saturating_sub(load.in_flight as usize);
                self.end_oldest_peer_turns(at, excess, |turn| turn.gateway == gateway);
            }
            EventKind::Next(claim) => {
                let claim = claim.map(|claim| Claim { rank: now + claim.rank, ..claim });
                replace(&mut self.peers.claims, now, gateway, claim);
            }
        }
    }

    /// Whether another gateway has a waiter that one queue would serve before `job`.
    pub(super) fn outranked(&self, now: f64, job: &Job, rank: f64) -> bool {
        let mut claims = self.peers.claims.iter().filter(|peer| now - peer.at < 2.0 * REPEAT);
        self.uses(Mechanism::PeerYield)
            && claims.any(|PeerValue { value: claim, .. }| {
                claim.priority > job.priority
                    || claim.priority == job.priority && claim.tenant == job.tenant && claim.rank < rank
            })
    }

    pub(super) fn forget_silent_peers(&mut self, now: f64, at: usize) {
        let alive: Vec<_> = self.workers[at].peers.current(now).map(|peer| peer.gateway).collect();
        self.end_peer_turns(at, |turn| now - turn.placed_at >= SILENCE && !alive.contains(&turn.gateway));
    }

    pub(super) fn end_peer_turns(&mut self, at: usize, has_ended: impl Fn(&PeerTurn) -> bool) {
        self.end_oldest_peer_turns(at, usize::MAX, has_ended);
    }

    pub(super) fn emit_placed(&mut self, at: usize, id: JobId, job: &Job, watched: bool, held: bool) {
        self.emit(at, |replica| EventKind::Placed {
            replica,
            job: id.0,
            watched,
            blocks: job.prompt.blocks().into(),
            bytes: job.prompt.bytes(),
            owner: Owner::of(job),
            held,
            tokens: Some(job.prompt.tokens() as u32),
        });
    }

    pub(super) fn emit_started(&mut self, at: usize, job: JobId) {
        self.emit(at, |replica| EventKind::Started { replica, job: job.0 });
    }

    pub(super) fn emit_ended(&mut self, at: usize, job: JobId) {
        let ended = &mut self.workers[at].peers.ended;
        if self.limits.share && ended.len() < MAX_TURNS {
            ended.push(job.0);
        }
    }

    fn emit(&mut self, at: usize, event: impl FnOnce(u64) -> EventKind) {
        if self.limits.share && self.limits.stage != Stage::Decode && self.peers.unsent.len() < MAX_UNSENT {
            self.peers.unsent.push(PeerEvent(event(self.workers[at].identity())));
        }
    }

    fn end_oldest_peer_turns(&mut self, at: usize, most: usize, matches: impl Fn(&PeerTurn) -> bool) {
        let mut from = 0;
        for _ in 0..most {
            let worker = &mut self.workers[at];
            let Some(offset) = worker.peers.turns.iter().skip(from).position(&matches) else { return };
            from += offset;
            let Some(turn) = worker.peers.turns.remove(from) else { return };
            worker.index.release(&turn.prompt, self.averages.output_bytes());
            if let Some(session) = turn.session {
                self.sessions.end_turn(self.now.as_secs_f64(), session);
            }
        }
    }
}

/// Replaces what `gateway` last said, and drops the gateways that have fallen silent.
fn replace<T>(peers: &mut Vec<PeerValue<T>>, now: f64, gateway: u64, latest: Option<T>) {
    peers.retain(|other| other.gateway != gateway && now - other.at < SILENCE);
    if peers.len() < MAX_PEERS {
        peers.extend(latest.map(|value| PeerValue { gateway, at: now, value }));
    }
}
