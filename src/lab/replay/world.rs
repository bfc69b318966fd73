//! The event loop: clients, gateways and engines, with a little network between them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::autoscale::Autoscaler;
use super::router::{Router, Routing};
use super::score::RequestResult;
use super::traffic::{Agents, Traffic};
use super::{Setup, text};
use crate::lab::sim::HoldBack;
use crate::lab::sim::engine::{self, Engine, Role, Token};
use crate::lab::workload::Request;
use crate::lab::workload::sessions::User;
use crate::schedule::{Finish, Job, JobId, Outcome, Prompt, Stage};

/// Runs the traffic until every request has ended and the agents' time is up.
pub(super) fn play(setup: &Setup, traffic: &Traffic) -> Vec<RequestResult> {
    World::played(setup, traffic).flights.into_iter().map(|flight| flight.outcome).collect()
}

/// Runs requests on a fleet whose replicas `autoscaler` starts and stops.
pub(super) fn play_scaled(
    setup: &Setup,
    traffic: &Traffic,
    autoscaler: &mut Autoscaler,
) -> Vec<RequestResult> {
    let mut world = World::new(setup, traffic);
    autoscaler.announce(world.now, &mut world.routers);
    while world.unfinished > 0 && world.step() {
        autoscaler.advance(world.now, &mut world.routers, &mut world.engines);
    }
    world.flights.into_iter().map(|flight| flight.outcome).collect()
}

/// What the first gateway has learned of its engines once it has served the requests.
#[cfg(test)]
pub(super) fn learn_profile(setup: &Setup, traffic: &Traffic) -> crate::schedule::HardwareProfile {
    World::played(setup, traffic).routers[0].scheduler.profile_samples().fit()
}

// As often as the gateway does each of these.
const SCRAPE: Duration = Duration::from_secs(1);
const GOSSIP: Duration = Duration::from_millis(10);
const PROGRESS: Duration = Duration::from_millis(100);
/// An agent waits at least this long before it sends a refused turn again.
const RETRY: Duration = Duration::from_secs(1);
/// A parser that lets tokens go in runs holds back up to this many.
const LONGEST_RUN: u32 = 64;

struct World<'a> {
    setup: &'a Setup,
    agents: Option<&'a Agents>,
    users: Vec<User>,
    flights: Vec<Flight>,
    /// Leaving the agents' turns out.
    unfinished: usize,
    engines: Vec<Engine>,
    /// For each gateway in turn, one for each stage.
    routers: Vec<Router>,
    stages: usize,
    tries: usize,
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
    /// The gateway has this many of a request's events, and perhaps the last.
    Output {
        index: usize,
        events: u32,
        last: bool,
    },
    HangUp(usize),
    Scrape,
    Gossip,
}

/// A request on its way through one stage.
struct Flight {
    /// Its `arrival` is that of its latest try.
    request: Request,
    prompt: Prompt,
    router: usize,
    job: Option<JobId>,
    engine: Option<usize>,
    stream: Stream,
    ended: bool,
    outcome: RequestResult,
}

#[derive(Default)]
struct Stream {
    tokens: u32,
    events: u32,
    /// The tokens that complete the next event.
    event_at: u32,
    /// When the gateway last heard of it.
    heard: Duration,
}

impl<'a> World<'a> {
    fn new(setup: &'a Setup, traffic: &'a Traffic) -> Self {
        let (split, all) = (setup.prefill_engines, setup.engines.len());
        let stages = match split {
            0 => vec![(Stage::Mixed, 0..all)],
            _ => vec![(Stage::Prefill, 0..split), (Stage::Decode, split..all)],
        };
        let routers = (0..setup.gateways).flat_map(|_| {
            stages.iter().map(move |(stage, engines)| Router::new(setup, *stage, engines.clone()))
        });
        let agents = traffic.agents.as_ref();
        let mut world = Self {
            setup,
            agents,
            users: agents.map(|agents| agents.users(setup.seed)).unwrap_or_default(),
            flights: Vec::new(),
            unfinished: traffic.requests.len(),
            engines: setup.engines.iter().map(|spec| Engine::new(*spec)).collect(),
            routers: routers.collect(),
            stages: stages.len(),
            tries: 0,
            events: BTreeMap::new(),
            made: 0,
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(setup.seed),
        };
        for request in &traffic.requests {
            world.add(request.clone(), None);
        }
        for user in 0..world.users.len() {
            world.next_turn(user, world.users[user].joins_at());
        }
        if setup.reports {
            world.plan(SCRAPE, Event::Scrape);
        }
        if setup.gateways > 1 {
            world.plan(GOSSIP, Event::Gossip);
        }
        world
    }

    fn played(setup: &'a Setup, traffic: &'a Traffic) -> Self {
        let mut world = Self::new(setup, traffic);
        let end = traffic.agents.as_ref().map_or(Duration::ZERO, Agents::end);
        while (world.unfinished > 0 || world.now < end) && world.step() {}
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
            while let Some((index, routing)) = self.routers[router].poll(now, &self.engines) {
                self.obey(index, routing);
            }
        }
        true
    }

    fn add(&mut self, request: Request, user: Option<usize>) {
        let outcome = RequestResult {
            arrival: request.arrival,
            tenant: request.tenant,
            user,
            prompt_tokens: request.prompt_tokens(),
            output_tokens: request.output_tokens,
            ..RequestResult::default()
        };
        self.plan(request.arrival, Event::Arrive(self.flights.len()));
        let (prompt, stream) = Default::default();
        self.flights.push(Flight {
            request,
            prompt,
            router: 0,
            job: None,
            engine: None,
            stream,
            ended: false,
            outcome,
        });
    }

    /// Plans a user's next turn, after a `delay` and its own pause.
    fn next_turn(&mut self, user: usize, delay: Duration) {
        let Some(agents) = self.agents else { return };
        let turn = self.users[user].next_turn();
        let arrival = self.now + agents.stretch(delay + turn.pause);
        if arrival < agents.end() {
            self.add(Request { arrival, ..turn.request }, Some(user));
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Arrive(index) => self.arrive(index),
            Event::ReachEngine(index) => self.reach_engine(index),
            Event::Output { index, events, last } => self.relay(index, events, last),
            Event::HangUp(index) if self.flights[index].outcome.first_token.is_none() => self.end(index),
            Event::HangUp(_) => {}
            Event::Scrape => {
                for router in &mut self.routers {
                    router.scrape(self.now, &self.engines);
                }
                self.plan(self.now + SCRAPE, Event::Scrape);
            }
            Event::Gossip => self.gossip(),
        }
    }

    fn arrive(&mut self, index: usize) {
        let flight = &mut self.flights[index];
        flight.request.arrival = self.now;
        flight.prompt = text::prompt(&flight.request, self.setup.varied_tokens);
        flight.router = self.tries % self.setup.gateways * self.stages;
        self.tries += 1;
        if flight.outcome.user.is_none() {
            let patience = self.setup.yardstick_of(index).hang_up(flight.outcome.prompt_tokens);
            self.plan(self.now + patience, Event::HangUp(index));
        }
        self.submit(index);
    }

    fn submit(&mut self, index: usize) {
        let (flight, yardstick) = (&self.flights[index], self.setup.yardstick_of(index));
        let request = &flight.request;
        let is_apart = self.setup.agents_apart;
        let has_deadline = self.setup.states_targets(index) || is_apart && flight.outcome.user.is_none();
        let stated = has_deadline.then(|| yardstick.first_token(flight.outcome.prompt_tokens));
        let job = Job {
            prompt: flight.prompt.clone(),
            tenant: u64::from(request.tenant) + u64::from(is_apart && flight.outcome.user.is_some()),
            arrived: request.arrival,
            first_token_by: stated.map(|ttft| request.arrival + ttft),
            tpot: stated.map(|_| yardstick.tpot),
            streamed: self.setup.streamed && self.role(index) != Role::Prefill,
            body_bytes: flight.prompt.bytes(),
            ..Job::default()
        };
        let routing = self.routers[flight.router].submit(self.now, index, request, job, &self.engines);
        self.obey(index, routing);
    }

    fn obey(&mut self, index: usize, routing: Routing) {
        let flight = &mut self.flights[index];
        match routing {
            Routing::Queued(job) => flight.job = Some(job),
            Routing::Held => flight.outcome.held = true,
            Routing::Send(engine, predicted) => {
                flight.engine = Some(engine);
                flight.outcome.sent = Some(self.now - flight.outcome.arrival);
                flight.outcome.predicted = predicted.filter(|_| self.stages == 1);
                let at = self.now + self.delay();
                self.plan(at, Event::ReachEngine(index));
            }
            Routing::Refused(retry_after) => match self.agents.filter(|_| flight.outcome.user.is_some()) {
                Some(agents) => {
                    self.leave_router(index, Finish::default());
                    self.plan(self.now + retry_after.max(agents.stretch(RETRY)), Event::Arrive(index));
                }
                None => {
                    flight.outcome.refused = true;
                    self.end(index);
                }
            },
        }
    }

    fn reach_engine(&mut self, index: usize) {
        let (flight, role) = (&self.flights[index], self.role(index));
        let Some(engine) = flight.engine.map(|at| &mut self.engines[at]) else { return };
        let work = engine::Request {
            id: index as u64,
            blocks: text::blocks(&flight.request, index as u64, engine.spec().block_tokens),
            prompt_tokens: flight.outcome.prompt_tokens,
            output_tokens: flight.outcome.output_tokens,
            role,
        };
        if engine.submit(self.now, work).is_err() {
            self.end(index);
        }
    }

    fn emit(&mut self, token: Token) {
        let index = token.id as usize;
        let (role, flight) = (self.role(index), &mut self.flights[index]);
        if let Some(first) = token.first.filter(|_| role != Role::Decode) {
            flight.outcome.cached_tokens = first.cached_tokens;
        }
        let stream = &mut flight.stream;
        stream.tokens += 1;
        if !token.last && (stream.tokens < stream.event_at || self.setup.hold_back == HoldBack::ToolCalls) {
            return;
        }
        let gathered = match self.setup.hold_back {
            HoldBack::Runs => self.random.u32(1..=LONGEST_RUN),
            HoldBack::Rest => u32::MAX,
            HoldBack::Nothing | HoldBack::ToolCalls => 1,
        };
        stream.event_at = stream.tokens.saturating_add(gathered.max(self.setup.tokens_per_event));
        stream.events += 1;
        if stream.events == 1 || token.last || token.at >= stream.heard + PROGRESS {
            stream.heard = stream.heard.max(token.at + self.setup.jitter.mul_f64(self.random.f64()));
            let (at, events) = (stream.heard, stream.events);
            self.plan(at, Event::Output { index, events, last: token.last });
        }
    }

    fn relay(&mut self, index: usize, events: u32, last: bool) {
        let (role, now) = (self.role(index), self.now);
        let flight = &mut self.flights[index];
        if flight.ended {
            return;
        }
        let router = &mut self.routers[flight.router];
        let streamed = self.setup.streamed && role != Role::Prefill;
        let job = flight.job.filter(|_| streamed);
        if events == 1 {
            router.first_token(now, index, job);
        } else if let Some(job) = job.filter(|_| !last) {
            router.scheduler.progress(now, job, events);
        }
        let outcome = &mut flight.outcome;
        if role != Role::Prefill {
            outcome.first_token.get_or_insert(now - outcome.arrival);
        }
        if !last {
            return;
        }
        let finish = Finish {
            outcome: Outcome::Completed,
            prompt_tokens: Some(outcome.prompt_tokens),
            cached_tokens: self.setup.cached_counts.report(outcome.cached_tokens, outcome.prompt_tokens),
            output_tokens: Some(flight.stream.tokens),
            events: if streamed { events } else { 0 },
        };
        self.leave_router(index, finish);
        let flight = &mut self.flights[index];
        if role == Role::Prefill {
            flight.router += 1;
            self.submit(index);
        } else {
            flight.outcome.last_token = Some(now - flight.outcome.arrival);
            self.end(index);
        }
    }

    fn end(&mut self, index: usize) {
        let flight = &mut self.flights[index];
        if std::mem::replace(&mut flight.ended, true) {
            return;
        }
        if let Some(engine) = flight.engine {
            self.engines[engine].abort(self.now, index as u64);
        }
        flight.request.prompt = Vec::new();
        let RequestResult { user, last_token, .. } = flight.outcome;
        self.leave_router(index, Finish::default());
        match user {
            Some(user) => self.next_turn(user, if last_token.is_some() { Duration::ZERO } else { RETRY }),
            None => self.unfinished -= 1,
        }
    }

    fn leave_router(&mut self, index: usize, finish: Finish) {
        let flight = &mut self.flights[index];
        flight.stream = Stream::default();
        self.routers[flight.router].finish(self.now, index, flight.job.take(), flight.engine.take(), finish);
    }

    fn gossip(&mut self) {
        for from in 0..self.routers.len() {
            for event in self.routers[from].scheduler.take_peer_events() {
                for to in
                    (from % self.stages..self.routers.len()).step_by(self.stages).filter(|&to| to != from)
                {
                    self.routers[to].scheduler.apply_peer_event(self.now, from as u64, event.clone());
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
