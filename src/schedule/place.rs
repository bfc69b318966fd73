//! Where one job should go: of the replicas that can meet its deadline, the cheapest for the fleet.
//!
//! Every consideration is priced in seconds. Those that are not times by nature are priced as so
//! much prefill at the pool's usual speed, so the policy is the same on fast and slow hardware.

use std::cmp::Ordering;

use super::index::Match;
use super::prefill::{Curve, Span, UNIT_BYTES};
use super::queue::Crowd;
use super::replica::Replica;
use super::{Estimate, Job, Placement, Reason, Scheduler, Stage, duration};

/// One replica's prospects for one job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    /// The replica's position in the pool.
    pub at: usize,
    pub held: Match,
    /// Whether it would take the job now.
    pub open: bool,
    /// The engine's own queue.
    backlog: f64,
    /// Until the job's prefill would start, waiters with an earlier claim included.
    wait: f64,
    pub prefill: f64,
    /// The least that the prefill and the whole first token can be trusted to take.
    pub least_prefill: f64,
    pub least: f64,
    /// 0 if it should be on time, 1 if it may be, 2 if it cannot be.
    risk: u8,
    cost: f64,
}

/// Recomputing a prefix also delays everyone behind it and evicts other prefixes, so it is priced at
/// this many times its own time.
const RECOMPUTE: f64 = 8.0;
/// What is left of that price for a prefix that many prompts share.
const SECOND_COPY: f64 = 0.4;

/// A fork from a shared prefix is a conversation of its own, not just another question, if its own
/// text is this many bytes and this share of the prefix.
const OWN_HISTORY: (f64, f64) = (1024.0, 0.125);

/// The price of each job already on a replica, and of each unit of their prompts, in units of prefill.
const PER_JOB: f64 = 0.15;
const PER_CONTEXT: f64 = 0.005;
const TIE_BREAK: f64 = 0.02;
/// The price of new text on the replica that has had the most of it, which keeps all caches in use.
const SPREAD: f64 = 0.5;
/// A popular prefix may give a replica this many jobs, or this multiple of the mean, before it spreads.
const CROWD: (f64, f64) = (3.0, 1.5);
/// With no target stated, a pace this many times the mean counts as too slow.
const PACE_SPREAD: f64 = 2.0;
/// A prediction this much too short should still be on time.
const MARGIN: f64 = 1.1;
/// While its tenant has others waiting, a job must have time for this multiple of its prediction, and this many more
/// units of prefill: its last step is shared with whatever is sent after it.
const CAUTION: f64 = 1.05;
const SLACK: f64 = 3.0;
/// Seconds after which an idle replica is given the benefit of the doubt about its speed.
const DOUBT_AFTER: f64 = 30.0;

/// An overdue first token counts against a replica up to this many times a short job's time.
const STALL_PRICE: f64 = 16.0;

/// Alternatives shown beside a placement.
const OTHERS: usize = 4;

impl Offer {
    pub fn first_token(&self) -> f64 {
        self.wait + self.prefill
    }

    pub fn too_late(&self) -> bool {
        self.risk == 2
    }

    fn compare(&self, other: &Self) -> Ordering {
        self.risk.cmp(&other.risk).then(self.cost.total_cmp(&other.cost))
    }
}

impl Scheduler {
    /// Fills `self.offers` with every replica that may serve `job`, and returns the best. In its
    /// own tenant's crowd, a job that would only just make its deadline counts as too late.
    pub(super) fn choose(&mut self, now: f64, job: &Job, crowd: Crowd) -> Option<Offer> {
        let mut offers = std::mem::take(&mut self.offers);
        offers.clear();
        let tokens = self.estimate_tokens(&job.prompt).saturating_add(job.max_output.unwrap_or(0));
        let (mut fittest, mut guess) = ((true, u32::MAX), 0);
        for (at, replica) in self.replicas.iter().enumerate().filter(|(_, replica)| replica.serves(job)) {
            // If the prompt seems to fit nowhere, the largest context is the one to judge it.
            let overflow = replica.facts.context_tokens.map_or(0, |context| tokens.saturating_sub(context));
            let unfit = (job.avoid.contains(&replica.id), overflow);
            match (unfit.1, unfit.0).cmp(&(fittest.1, fittest.0)) {
                Ordering::Greater => continue,
                Ordering::Less => offers.clear(),
                Ordering::Equal => {}
            }
            fittest = unfit;
            let held = replica.index.find(&job.prompt, guess);
            guess = held.blocks;
            offers.push(self.offer(now, job, at, held, crowd.own));
        }
        self.price(now, job, &mut offers);
        self.offers = offers;

        let best = *self.offers.iter().min_by(|a, b| a.compare(b))?;
        let open = || self.offers.iter().filter(|offer| offer.open);
        if best.open && !crowd.others && now < self.rank(job, best.prefill) {
            let needed = self.reserve.needed(now, job, best.prefill, self.offers.len());
            if needed > 1.0 && needed > open().count() as f64 {
                return Some(Offer { open: false, ..best });
            }
        }
        // A full replica frees a slot at no known time, so it is never worth leaving another idle.
        let full = self.is_full(&self.replicas[best.at]);
        let free = full.then(|| open().filter(|offer| !offer.too_late()).min_by(|a, b| a.compare(b)));
        Some(free.flatten().copied().unwrap_or(best))
    }

    /// Explains the choice that [`Scheduler::choose`] has just made.
    pub(super) fn placement(&self, job: &Job, chosen: &Offer) -> Placement {
        let held = self.offers.iter().map(|offer| offer.held.bytes);
        let (coldest, warmest) =
            held.fold((f64::MAX, 0.0), |(low, high), bytes| (bytes.min(low), bytes.max(high)));
        let (own, notable) = (chosen.held.bytes, job.prompt.bytes() as f64 / 4.0);
        let reason = if warmest - own > notable {
            Reason::Spill
        } else if own > notable || own > coldest && own >= warmest {
            Reason::Prefix
        } else {
            Reason::LeastQueue
        };

        let mut others: Vec<&Offer> = Vec::with_capacity(OTHERS + 1);
        for offer in self.offers.iter().filter(|offer| offer.at != chosen.at) {
            if others.get(OTHERS - 1).is_none_or(|last| offer.compare(last).is_lt()) {
                others.insert(others.partition_point(|other| other.compare(offer).is_le()), offer);
                others.truncate(OTHERS);
            }
        }
        let estimate = |offer: &Offer| Estimate {
            replica: self.replicas[offer.at].id,
            rank: None,
            cached_tokens: (offer.held.bytes / self.usual.bytes_per_token) as u32,
            backlog: duration(offer.backlog),
            prefill: duration(offer.prefill),
        };
        Placement {
            chosen: estimate(chosen),
            reason,
            held: None,
            prompt_tokens: self.estimate_tokens(&job.prompt),
            calibrated: self.replicas[chosen.at].model.calibrated(),
            others: others.into_iter().map(estimate).collect(),
        }
    }

    pub(super) fn is_full(&self, replica: &Replica) -> bool {
        replica.cap(&self.limits).is_some_and(|cap| replica.in_flight >= cap)
    }

    fn offer(&self, now: f64, job: &Job, at: usize, held: Match, cautious: bool) -> Offer {
        let replica = &self.replicas[at];
        let span = self.span(job, &held);
        let curve = &replica.curve;
        let queued = replica.backlog.wait(now, curve);
        let blocked = replica.blocked(now, &self.limits, self.usual.bytes_per_token);

        let mut prefill = curve.latency + curve.work(span);
        if replica.in_flight == 0 && now - replica.model.sampled_at > DOUBT_AFTER {
            prefill = prefill.min(self.usual.model.curve.latency + self.usual.model.curve.work(span));
        }
        let trusted = replica.model.calibrated();
        let least_prefill = prefill * replica.model.support(span);

        let (caution, slack) = if cautious { (CAUTION, SLACK * curve.unit()) } else { (1.0, 0.0) };
        let least = if trusted { caution * (queued + least_prefill) + slack } else { 0.0 };

        let doubt = replica.backlog.overdue(now, curve).min(STALL_PRICE * (replica.window() + curve.latency));
        let backlog = queued + doubt + replica.unknown_waiting(now) * curve.work(self.usual.span);
        // Nothing says when a blocked replica will recover: the longer so far, the longer to go.
        let recovery =
            if blocked { (2.0 * replica.window()).max((now - replica.last_sent()) / 2.0) } else { 0.0 };
        let wait = backlog + recovery + replica.claimed;
        let left = job.first_token_by.map_or(f64::MAX, |by| by.as_secs_f64() - now);
        let risk = if least > left { 2 } else { u8::from(trusted && MARGIN * (wait + prefill) > left) };
        let open = !blocked && replica.opens_in(now) == 0.0;
        Offer { at, held, open, backlog, wait, prefill, least_prefill, least, risk, cost: 0.0 }
    }

    pub(super) fn span(&self, job: &Job, held: &Match) -> Span {
        match self.limits.stage {
            Stage::Decode => Span::default(),
            _ => Span::new(held.bytes, job.prompt.bytes() as f64),
        }
    }

    /// Sets each offer's cost: the job's own time to a first token, and what it does to everyone else.
    fn price(&mut self, now: f64, job: &Job, offers: &mut [Offer]) {
        let field = Field::new(now, offers, &self.replicas);
        let (usual, warmest) = (&self.usual.model.curve, field.warmest);
        let bytes = (job.prompt.bytes() as f64).max(1.0);
        // On an engine whose time is all latency, prefixes and load still have to count.
        let unit = usual.unit().max(usual.latency).max(Curve::default().unit());
        let fresh =
            if self.limits.stage == Stage::Decode { 0.0 } else { (bytes - warmest.bytes) / UNIT_BYTES };
        // A second copy is no waste if many prompts will share it, or if it is a small part of this one.
        let own_share = 1.0 / (1.0 + (warmest.uses - 1.0).max(0.0).powi(2) / 4.0);
        let recompute = RECOMPUTE * (2.0 * warmest.bytes / bytes).min(1.0).powi(2) * own_share + SECOND_COPY;
        // Conversations stay where they begin, so those with one system prompt must not all begin
        // together. An idle replica can take its copy of that prompt at no cost to anyone else.
        let begins = warmest.forks
            && field.uses > 1.5
            && fresh * UNIT_BYTES >= OWN_HISTORY.0.max(OWN_HISTORY.1 * warmest.bytes);
        let written_range = (field.written.1 - field.written.0).max(fresh * UNIT_BYTES).max(1.0);
        // Enough to outweigh any prefix, but not a missed deadline.
        let last_resort =
            2.0 * RECOMPUTE * (unit + unit * bytes / UNIT_BYTES + usual.work(Span::new(0.0, bytes)));
        let target = job.tpot.map_or(PACE_SPREAD * field.gap, |tpot| tpot.as_secs_f64());

        for offer in offers {
            let replica = &self.replicas[offer.at];
            let load = replica.load(now);
            let context = (replica.context_bytes as f64 + replica.peers.context_bytes(now)) / UNIT_BYTES;
            let (recompute, own_share) =
                if begins && load == 0.0 { (0.0, 0.0) } else { (recompute, own_share) };
            let mut units = recompute * (warmest.bytes - offer.held.bytes) / UNIT_BYTES
                + SPREAD * fresh * (replica.written(now) - field.written.0) / written_range
                + PER_JOB * load
                + TIE_BREAK * self.random.f64()
                + PER_CONTEXT * context;
            if replica.pace.too_slow_for(now, target) {
                units += 1.0 + fresh;
            }
            let shared = (1.0 - own_share) * replica.curve.work(Span::new(offer.held.bytes, warmest.bytes));
            let warmth = replica.warmth(now);
            let shunned = warmest.uses >= CROWD.0 && load + 1.0 > CROWD.0.max(CROWD.1 * field.load)
                || warmth < 1.0 && load > warmth * field.load
                || replica.facts.slots.is_some_and(|slots| load >= f64::from(slots))
                || now < replica.full.0
                || replica.short_of_memory(now, self.usual.bytes_per_token);
            offer.cost =
                offer.first_token() - shared + unit * units + if shunned { last_resort } else { 0.0 };
        }
    }
}

/// The replicas on offer, taken together.
struct Field {
    warmest: Match,
    /// How many recent prompts shared that much, on all the replicas that hold it.
    uses: f64,
    /// The mean load once this job has joined it, and the mean token gap.
    load: f64,
    gap: f64,
    /// The least and the most new text that any has had lately.
    written: (f64, f64),
}

impl Field {
    fn new(now: f64, offers: &[Offer], replicas: &[Replica]) -> Self {
        let mut field =
            Self { warmest: Match::default(), uses: 0.0, load: 1.0, gap: 0.0, written: (f64::MAX, 0.0) };
        let mut gaps = 0_u32;
        for offer in offers {
            let replica = &replicas[offer.at];
            if offer.held.bytes > field.warmest.bytes {
                (field.warmest, field.uses) = (offer.held, offer.held.uses);
            } else if offer.held.blocks == field.warmest.blocks {
                field.uses += offer.held.uses;
            }
            field.load += replica.load(now);
            let written = replica.written(now);
            field.written = (field.written.0.min(written), field.written.1.max(written));
            if let Some(gap) = replica.pace.gap(now) {
                field.gap += gap;
                gaps += 1;
            }
        }
        Self {
            load: field.load / offers.len().max(1) as f64,
            gap: field.gap / f64::from(gaps.max(1)),
            ..field
        }
    }
}
