//! Made-up workloads, each with its own kind of prefix sharing.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Request, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Builtin {
    /// Many conversations that grow by short turns
    Chat,
    /// A few long system prompts, and sessions that grow by tool results
    Agent,
    /// Questions about long documents, some far more popular than others
    Rag,
    /// No two prompts share anything
    Unique,
}

impl Builtin {
    /// The first `count` requests, all arriving at zero until [`Arrivals`](super::Arrivals) is applied.
    pub fn requests(self, count: usize, seed: u64) -> Vec<Request> {
        let mut source = Source { random: fastrand::Rng::with_seed(seed) };
        match self {
            Self::Chat => CHAT.requests(count, &mut source),
            Self::Agent => AGENT.requests(count, &mut source),
            Self::Rag => {
                let system = source.segment(300);
                let documents: Vec<_> = (0..2000).map(|_| source.segment(6000)).collect();
                let ask = |_| {
                    let prompt = vec![system, source.popular(&documents), source.segment(60)];
                    request(prompt, source.length(200))
                };
                (0..count).map(ask).collect()
            }
            Self::Unique => {
                (0..count).map(|_| request(vec![source.segment(2000)], source.length(200))).collect()
            }
        }
    }
}

/// Sessions in which each prompt is the one before, its answer, and a new input. Lengths are medians.
struct Sessions {
    open: usize,
    system_prompts: usize,
    system_tokens: u32,
    input_tokens: u32,
    output_tokens: u32,
    mean_turns: u32,
}

const CHAT: Sessions = Sessions {
    open: 400,
    system_prompts: 16,
    system_tokens: 400,
    input_tokens: 120,
    output_tokens: 250,
    mean_turns: 6,
};

const AGENT: Sessions = Sessions {
    open: 120,
    system_prompts: 4,
    system_tokens: 8000,
    input_tokens: 600,
    output_tokens: 120,
    mean_turns: 12,
};

impl Sessions {
    fn requests(&self, count: usize, source: &mut Source) -> Vec<Request> {
        let systems: Vec<_> = (0..self.system_prompts).map(|_| source.segment(self.system_tokens)).collect();
        let start = |source: &mut Source| vec![source.popular(&systems)];
        // The first sessions are already under way, so that a short run looks like a long one.
        let mut open = VecDeque::new();
        for _ in 0..self.open {
            let mut history = start(source);
            while self.goes_on(&history, source) {
                history.extend([source.segment(self.input_tokens), source.segment(self.output_tokens)]);
            }
            open.push_back(history);
        }
        let next = |_| {
            // Only sessions that spoke a while ago may speak, since people and tools take time.
            let mut history = open.remove(source.random.usize(..self.open / 2)).unwrap_or_default();
            history.push(source.segment(self.input_tokens));
            let answer = source.segment(self.output_tokens);
            let request = request(history.clone(), answer.tokens);
            history.push(answer);
            open.push_back(if self.goes_on(&history, source) { history } else { start(source) });
            request
        };
        (0..count).map(next).collect()
    }

    /// A session ends by chance, or at three times the usual number of turns.
    fn goes_on(&self, history: &[Segment], source: &mut Source) -> bool {
        history.len() / 2 < 3 * self.mean_turns as usize && source.random.u32(..self.mean_turns) != 0
    }
}

struct Source {
    random: fastrand::Rng,
}

impl Source {
    /// Log-normal, cut at a quarter and four times the median.
    fn length(&mut self, median: u32) -> u32 {
        let normal = (0..12).map(|_| self.random.f64()).sum::<f64>() - 6.0;
        (f64::from(median) * (0.6 * normal).exp().clamp(0.25, 4.0)).ceil() as u32
    }

    fn segment(&mut self, median: u32) -> Segment {
        Segment { id: self.random.u64(..), tokens: self.length(median) }
    }

    /// Roughly Zipf: the chance of the nth choice falls as 1/n.
    fn popular(&mut self, choices: &[Segment]) -> Segment {
        let rank = (choices.len() as f64 + 1.0).powf(self.random.f64()) as usize;
        choices[rank.clamp(1, choices.len()) - 1]
    }
}

fn request(prompt: Vec<Segment>, output_tokens: u32) -> Request {
    Request { arrival: Duration::ZERO, prompt, output_tokens, tenant: 0 }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// The hit rate of one cache that never evicts.
    fn shared(workload: Builtin) -> f64 {
        let requests = workload.requests(3000, 1);
        let mut seen = HashSet::new();
        let (mut hits, mut all) = (0.0, 0.0);
        for request in &requests {
            for (end, segment) in request.prompt.iter().enumerate() {
                all += f64::from(segment.tokens);
                if !seen.insert(&request.prompt[..=end]) {
                    hits += f64::from(segment.tokens);
                }
            }
        }
        hits / all
    }

    #[test]
    fn workloads_differ_in_how_much_they_share() {
        assert_eq!(shared(Builtin::Unique), 0.0);
        assert!((0.6..0.85).contains(&shared(Builtin::Chat)));
        assert!((0.6..0.85).contains(&shared(Builtin::Rag)));
        assert!(shared(Builtin::Agent) > 0.85);
    }

    #[test]
    fn the_seed_decides_the_workload() {
        for workload in [Builtin::Chat, Builtin::Agent, Builtin::Rag, Builtin::Unique] {
            assert_eq!(workload.requests(50, 1), workload.requests(80, 1)[..50]);
            assert_ne!(workload.requests(50, 1), workload.requests(50, 2));
        }
    }
}
