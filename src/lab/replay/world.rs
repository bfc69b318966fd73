//! The event loop: clients, gateways and engines, with a little network between them.

use std::collections::BTreeMap;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Setup;
use super::router::{Router, Verdict};
use super::score::Outcome;
use crate::lab::sim::engine::{self, Engine, Role, Token};
use crate::lab::workload::{BYTES_PER_TOKEN, Request};
use crate::schedule::{EngineLoad, Finish, Job, JobId, Prompt, PromptHasher, Stage};

/// Runs the requests, which are in order of arrival, until each has ended.
pub(super) fn play(setup: &Setup, requests: &[Request]) -> Vec<Outcome> {
    let mut world = World::new(setup, requests);
    while world.unfinished > 0 && world.step() {}
    world.flights.into_iter().map(|flight| flight.outcome).collect()
}

// As often as the gateway does each of these.
const SCRAPE: Duration = Duration::from_secs(1);
const GOSSIP: Duration = Duration::from_millis(10);
const PROGRESS: Duration = Duration::from_millis(100);

struct World<'a> {
    setup: &'a Setup,
    requests: &'a [Request],
    flights: Vec<Flight>,
    unfinished: usize,
    engines: Vec<Engine>,
    /// For each gateway in turn, one for each stage.
    routers: Vec<Router>,
    stages: usize,
    /// By time, then in the order that they were made.
    events: BTreeMap<(Duration, u64), Event>,
    made: u64,
    now: Duration,
    random: fastrand::Rng,
}

#[derive(Clone, Copy)]
enum Event {
    Arrive(usize),
    ReachEngine(usize),
    /// The gateway has this many of a request's tokens, and perhaps the last.
    Tokens(usize, u32, bool),
    HangUp(usize),
    Scrape,
    Gossip,
}

/// A request on its way through one stage.
#[derive(Clone, Default)]
struct Flight {
    prompt: Prompt,
    router: usize,
    job: Option<JobId>,
    engine: Option<usize>,
    tokens: u32,
    /// When the gateway last heard of it.
    heard: Duration,
    ended: bool,
    outcome: Outcome,
}

impl<'a> World<'a> {
    fn new(setup: &'a Setup, requests: &'a [Request]) -> Self {
        let (split, all) = (setup.prefill_replicas, setup.replicas.len());
        let stages = match split {
            0 => vec![(Stage::Mixed, 0..all)],
            _ => vec![(Stage::Prefill, 0..split), (Stage::Decode, split..all)],
        };
        let routers = (0..setup.gateways).flat_map(|gateway| {
            stages.iter().map(move |(stage, engines)| Router::new(setup, gateway, *stage, engines.clone()))
        });
        let mut world = Self {
            setup,
            requests,
            flights: vec![Flight::default(); requests.len()],
            unfinished: requests.len(),
            engines: setup.replicas.iter().map(|spec| Engine::new(*spec)).collect(),
            routers: routers.collect(),
            stages: stages.len(),
            events: BTreeMap::new(),
            made: 0,
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(setup.seed),
        };
        for (index, request) in requests.iter().enumerate() {
            world.plan(request.arrival, Event::Arrive(index));
        }
        if setup.reports {
            world.plan(SCRAPE, Event::Scrape);
        }
        if setup.gateways > 1 {
            world.plan(GOSSIP, Event::Gossip);
        }
        world
    }

    /// Moves to the next moment at which anything happens, if there is one.
    fn step(&mut self) -> bool {
        let engines = self.engines.iter().filter_map(Engine::next_event);
        let wakes = self.routers.iter().filter_map(|router| router.scheduler.next_wake());
        let planned = self.events.first_key_value().map(|(&(at, _), _)| at);
        let Some(now) = engines.chain(wakes).chain(planned).min() else { return false };
        self.now = now;

        let mut tokens = Vec::new();
        for engine in &mut self.engines {
            engine.advance(now, |token| tokens.push(token));
        }
        for token in tokens {
            self.emit(token);
        }
        if let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= now) {
            let event = next.remove();
            self.handle(event);
        }
        for router in 0..self.routers.len() {
            while let Some((index, verdict)) = self.routers[router].poll(now) {
                self.obey(index, verdict);
            }
        }
        true
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrive(index) => {
                let request = &self.requests[index];
                self.flights[index].prompt = prompt(request);
                self.flights[index].router = index % self.setup.gateways * self.stages;
                self.plan(
                    self.now + self.setup.yardstick.hang_up(request.prompt_tokens()),
                    Event::HangUp(index),
                );
                self.submit(index);
            }
            Event::ReachEngine(index) => self.reach_engine(index),
            Event::Tokens(index, tokens, last) => self.relay(index, tokens, last),
            Event::HangUp(index) if self.flights[index].outcome.first_token.is_none() => self.end(index),
            Event::HangUp(_) => {}
            Event::Scrape => self.scrape(),
            Event::Gossip => self.gossip(),
        }
    }

    fn submit(&mut self, index: usize) {
        let (request, yardstick) = (&self.requests[index], &self.setup.yardstick);
        let stated = self.setup.deadlines.then(|| yardstick.first_token(request.prompt_tokens()));
        let job = Job {
            prompt: self.flights[index].prompt.clone(),
            tenant: request.tenant.into(),
            arrived: request.arrival,
            first_token_by: stated.map(|ttft| request.arrival + ttft),
            tpot: stated.map(|_| yardstick.tpot),
            streamed: self.setup.streamed && self.role(index) != Role::Prefill,
            body_bytes: self.flights[index].prompt.bytes(),
            ..Job::default()
        };
        let verdict = self.routers[self.flights[index].router].submit(self.now, index, job);
        self.obey(index, verdict);
    }

    fn obey(&mut self, index: usize, verdict: Verdict) {
        let flight = &mut self.flights[index];
        match verdict {
            Verdict::Queued(job) => flight.job = Some(job),
            Verdict::Send(engine, predicted) => {
                flight.engine = Some(engine);
                flight.outcome.sent = Some(self.now - self.requests[index].arrival);
                flight.outcome.predicted = predicted.filter(|_| self.stages == 1);
                let at = self.now + self.delay();
                self.plan(at, Event::ReachEngine(index));
            }
            Verdict::Refused => {
                flight.outcome.refused = true;
                self.end(index);
            }
        }
    }

    fn reach_engine(&mut self, index: usize) {
        let (request, role) = (&self.requests[index], self.role(index));
        let Some(engine) = self.flights[index].engine.map(|at| &mut self.engines[at]) else { return };
        let work = engine::Request {
            id: index as u64,
            blocks: blocks(request, engine.spec().block_tokens),
            prompt_tokens: request.prompt_tokens(),
            output_tokens: request.output_tokens,
            role,
        };
        if engine.submit(self.now, work).is_err() {
            self.end(index);
        }
    }

    fn emit(&mut self, token: Token) {
        let index = token.id as usize;
        let (role, flight) = (self.role(index), &mut self.flights[index]);
        flight.tokens += 1;
        if let Some(first) = token.first.filter(|_| role != Role::Decode) {
            flight.outcome.cached_tokens = first.cached_tokens;
        }
        let ends_event = (flight.tokens - 1).is_multiple_of(self.setup.tokens_per_event);
        if token.first.is_some() || token.last || ends_event && token.at >= flight.heard + PROGRESS {
            let (tokens, heard) = (flight.tokens, flight.heard);
            let at = heard.max(token.at + self.delay());
            self.flights[index].heard = at;
            self.plan(at, Event::Tokens(index, tokens, token.last));
        }
    }

    fn relay(&mut self, index: usize, tokens: u32, last: bool) {
        let (request, role, now) = (&self.requests[index], self.role(index), self.now);
        let flight = &mut self.flights[index];
        if flight.ended {
            return;
        }
        let router = &mut self.routers[flight.router];
        let streamed = self.setup.streamed && role != Role::Prefill;
        let events = 1 + (tokens - 1).div_ceil(self.setup.tokens_per_event);
        match flight.job.filter(|_| streamed) {
            Some(job) if tokens == 1 => router.scheduler.first_token(now, job),
            Some(job) if !last => router.scheduler.progress(now, job, events),
            _ => {}
        }
        if role != Role::Prefill {
            flight.outcome.first_token.get_or_insert(now - request.arrival);
        }
        if !last {
            return;
        }
        let finish = Finish {
            completed: true,
            prompt_tokens: Some(request.prompt_tokens()),
            cached_tokens: self.setup.reports.then_some(flight.outcome.cached_tokens),
            output_tokens: Some(tokens),
            events: if streamed { events } else { 0 },
            rejected: false,
            overloaded: false,
        };
        router.finish(now, flight.job.take(), flight.engine.take(), finish);
        if role == Role::Prefill {
            (flight.router, flight.tokens) = (flight.router + 1, 0);
            self.submit(index);
        } else {
            flight.outcome.last_token = Some(now - request.arrival);
            self.end(index);
        }
    }

    fn end(&mut self, index: usize) {
        let flight = &mut self.flights[index];
        if !std::mem::replace(&mut flight.ended, true) {
            if let Some(engine) = flight.engine {
                self.engines[engine].abort(self.now, index as u64);
            }
            self.routers[flight.router].finish(
                self.now,
                flight.job.take(),
                flight.engine.take(),
                Finish::default(),
            );
            self.unfinished -= 1;
        }
    }

    fn scrape(&mut self) {
        for router in &mut self.routers {
            for (engine, &id) in self.engines[router.engines.clone()].iter().zip(&router.ids) {
                let load = engine.load();
                let report = EngineLoad {
                    waiting: Some(load.waiting as u32),
                    running: Some(load.running as u32),
                    kv_usage: Some(load.kv_usage as f32),
                    preemptions: Some(engine.totals().preemptions),
                };
                router.scheduler.report_load(self.now, id, &[report]);
            }
        }
        self.plan(self.now + SCRAPE, Event::Scrape);
    }

    fn gossip(&mut self) {
        for from in 0..self.routers.len() {
            for news in self.routers[from].scheduler.take_news() {
                for to in
                    (from % self.stages..self.routers.len()).step_by(self.stages).filter(|&to| to != from)
                {
                    self.routers[to].scheduler.hear(self.now, from as u64, news.clone());
                }
            }
        }
        self.plan(self.now + GOSSIP, Event::Gossip);
    }

    fn role(&self, index: usize) -> Role {
        match (self.stages, self.flights[index].router % 2) {
            (1, _) => Role::Whole,
            (_, 0) => Role::Prefill,
            _ => Role::Decode,
        }
    }

    fn plan(&mut self, at: Duration, event: Event) {
        self.made += 1;
        self.events.insert((at, self.made), event);
    }

    fn delay(&mut self) -> Duration {
        self.setup.jitter.mul_f64(self.random.f64())
    }
}

/// The scheduler's view of a request's text. Any bytes that the segments decide will do.
fn prompt(request: &Request) -> Prompt {
    let mut hasher = PromptHasher::new(0);
    for segment in &request.prompt {
        let bytes = segment.tokens as usize * BYTES_PER_TOKEN;
        hasher.feed(&segment.id.to_le_bytes().repeat(bytes.div_ceil(8))[..bytes]);
    }
    hasher.finish()
}

/// An engine's view: a hash for each block, of everything up to its end.
fn blocks(request: &Request, block_tokens: u32) -> Vec<u64> {
    let (mut blocks, mut chain, mut end) = (Vec::new(), 0, 0);
    for segment in &request.prompt {
        chain = xxh3_64_with_seed(&segment.id.to_le_bytes(), chain);
        end += u64::from(segment.tokens);
        let whole = blocks.len() as u64..end / u64::from(block_tokens);
        blocks.extend(whole.map(|block| chain ^ block.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    }
    blocks
}
