//! An autoscaler that starts and stops a replay's replicas, and what they cost.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::Setup;
use super::router::Router;
use crate::lab::sim::engine::Engine;

/// What decides the number of replicas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rule {
    /// `hopwise_replicas_wanted`.
    Wanted,
    Fixed(usize),
    /// One replica for so many waiting requests, and the highest such count over a time.
    Queue(f64, Duration),
}

/// Kubernetes' defaults: how often its autoscaler acts, and how long it looks back before it scales down.
const PERIOD: Duration = Duration::from_secs(15);
const STABILISATION: Duration = Duration::from_secs(300);
/// The queue's length is a mean of readings this far apart.
const READING: Duration = Duration::from_secs(1);

pub(super) struct Autoscaler {
    rule: Rule,
    startup: Duration,
    ranks: usize,
    replicas: Vec<State>,
    read_at: Duration,
    acted_at: Duration,
    /// Since it last acted.
    queue_lengths: Vec<usize>,
    /// What the queue has asked for lately, and when.
    advice: VecDeque<(Duration, usize)>,
    pub bill: Bill,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub(super) struct Bill {
    /// Replicas are paid for while they start and while they drain.
    pub replica_hours: f64,
    pub most_replicas: usize,
    pub starts: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Off,
    Draining,
    Ready,
    /// Until this time.
    Starting(Duration),
}

impl Autoscaler {
    /// A fleet that is scaled begins with a quarter of its replicas, which is about a night's load.
    pub fn new(rule: Rule, setup: &Setup) -> Self {
        let most = setup.engines.len() / setup.ranks;
        let first = if let Rule::Fixed(count) = rule { count } else { most.div_ceil(4) };
        Self {
            rule,
            startup: setup.startup,
            ranks: setup.ranks,
            replicas: (0..most).map(|at| if at < first { State::Ready } else { State::Off }).collect(),
            read_at: Duration::ZERO,
            acted_at: Duration::ZERO,
            queue_lengths: Vec::new(),
            advice: VecDeque::new(),
            bill: Bill::default(),
        }
    }

    /// Tells the gateways which replicas are ready.
    pub fn announce(&self, now: Duration, routers: &mut [Router]) {
        for router in routers {
            for (at, state) in self.replicas.iter().enumerate() {
                router.set_available(now, at, *state == State::Ready);
            }
        }
    }

    /// Does whatever is due.
    pub fn advance(&mut self, now: Duration, routers: &mut [Router], engines: &mut [Engine]) {
        if now < self.read_at + READING {
            return;
        }
        let paid = self.replicas.iter().filter(|state| **state != State::Off).count();
        self.bill.replica_hours += paid as f64 * (now - self.read_at).as_secs_f64() / 3600.0;
        self.bill.most_replicas = self.bill.most_replicas.max(paid);
        self.read_at = now;
        self.finish_changes(now, routers, engines);
        let in_gateways: usize = routers.iter().map(|router| router.scheduler.queued()).sum();
        self.queue_lengths
            .push(in_gateways + engines.iter().map(|engine| engine.load().waiting).sum::<usize>());
        if now >= self.acted_at + PERIOD {
            self.acted_at = now;
            let count = self.decide(now, routers);
            self.resize(now, count.clamp(1, self.replicas.len()));
        }
        self.announce(now, routers);
    }

    fn finish_changes(&mut self, now: Duration, routers: &mut [Router], engines: &mut [Engine]) {
        for (at, (state, ranks)) in self.replicas.iter_mut().zip(engines.chunks_mut(self.ranks)).enumerate() {
            let is_idle = ranks.iter().all(|engine| engine.load().running + engine.load().waiting == 0);
            match *state {
                State::Starting(until) if until <= now => *state = State::Ready,
                State::Draining if is_idle => {
                    *state = State::Off;
                    for engine in ranks {
                        *engine = Engine::new(*engine.spec());
                    }
                    for router in routers.iter_mut() {
                        router.replace(now, at);
                    }
                }
                _ => {}
            }
        }
    }

    fn decide(&mut self, now: Duration, routers: &mut [Router]) -> usize {
        let lengths = std::mem::take(&mut self.queue_lengths);
        match self.rule {
            Rule::Fixed(count) => count,
            Rule::Wanted => {
                routers.iter_mut().map(|router| router.scheduler.replicas_wanted(now)).max().unwrap_or(0)
                    as usize
            }
            Rule::Queue(each, window) => {
                let mean = lengths.iter().sum::<usize>() as f64 / lengths.len() as f64;
                self.advice.retain(|(at, _)| *at + window > now);
                self.advice.push_back((now, (mean / each).ceil() as usize));
                self.advice.iter().map(|(_, count)| *count).max().unwrap_or(0)
            }
        }
    }

    /// As in a Deployment, the replicas that are furthest from ready are the first to be stopped.
    fn resize(&mut self, now: Duration, count: usize) {
        let have = self.replicas.iter().filter(|state| **state >= State::Ready).count();
        let off = self.replicas.iter_mut().filter(|state| **state == State::Off);
        for state in off.take(count.saturating_sub(have)) {
            *state = State::Starting(now + self.startup);
            self.bill.starts += 1;
        }
        for _ in count..have {
            if let Some(state) = self.replicas.iter_mut().max() {
                *state = State::Draining;
            }
        }
    }
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let queue = |each: &str, window| {
            let each = each.parse().ok().filter(|each| (0.001..=1e5).contains(each))?;
            Some(Self::Queue(each, window))
        };
        let rule = match text.split(':').collect::<Vec<_>>()[..] {
            ["wanted"] => Some(Self::Wanted),
            ["fixed", count] => count.parse().ok().filter(|count| *count > 0).map(Self::Fixed),
            ["queue", each] => queue(each, STABILISATION),
            ["queue", each, window] => super::args::time(window).ok().and_then(|window| queue(each, window)),
            _ => None,
        };
        rule.ok_or("expected wanted, fixed:REPLICAS or queue:LENGTH[:TIME], such as fixed:8 or queue:0.5:10m")
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Wanted => write!(out, "wanted"),
            Self::Fixed(count) => write!(out, "fixed:{count}"),
            Self::Queue(each, window) => write!(out, "queue:{each}:{}", humantime::format_duration(*window)),
        }
    }
}
