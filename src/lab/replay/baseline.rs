//! Simple policies to compare the scheduler with. They send every request at once, and shed none.

use rustc_hash::FxHashMap;

use super::Policy;
use super::text;
use crate::lab::sim::engine::Engine;
use crate::lab::workload::Request;

pub(super) struct Baseline {
    policy: Policy,
    /// For each engine, its requests and the uncached tokens of those that have no first token yet.
    connections: Vec<usize>,
    prefill: Vec<u32>,
    /// Each such request's engine and tokens.
    prefilling: FxHashMap<usize, (usize, u32)>,
    /// Where each prefix was last sent. It grows with the run's text.
    homes: FxHashMap<u64, usize>,
    turn: usize,
}

/// Stickiness looks at prefixes in steps of this many tokens.
const STICKY_BLOCK_TOKENS: u32 = 256;

impl Baseline {
    pub fn new(policy: Policy, engines: usize) -> Self {
        Self {
            policy,
            connections: vec![0; engines],
            prefill: vec![0; engines],
            prefilling: FxHashMap::default(),
            homes: FxHashMap::default(),
            turn: 0,
        }
    }

    /// The place in `engines` of the one that gets the request.
    pub fn choose(&mut self, index: usize, request: &Request, engines: &[Engine]) -> usize {
        self.turn += 1;
        let in_turn = (self.turn..self.turn + engines.len()).map(|at| at % engines.len());
        let least_busy = in_turn.clone().min_by_key(|&at| self.connections[at]).unwrap_or(0);
        let chosen = match self.policy {
            Policy::RoundRobin => self.turn % engines.len(),
            Policy::Sticky => self.stick(index, request, least_busy),
            Policy::Lmetric => {
                let blocks = text::blocks(request, index as u64, engines[0].spec().block_tokens);
                let uncached =
                    |at: usize| request.prompt_tokens().saturating_sub(engines[at].cached_tokens(&blocks));
                let score = |&at: &usize| {
                    (u64::from(self.prefill[at]) + u64::from(uncached(at)))
                        * (self.connections[at] as u64 + 1)
                };
                let chosen = in_turn.min_by_key(score).unwrap_or(0);
                self.prefill[chosen] += uncached(chosen);
                self.prefilling.insert(index, (chosen, uncached(chosen)));
                chosen
            }
            Policy::LeastConnections | Policy::Hopwise => least_busy,
        };
        self.connections[chosen] += 1;
        chosen
    }

    pub fn first_token(&mut self, index: usize) {
        if let Some((at, tokens)) = self.prefilling.remove(&index) {
            self.prefill[at] -= tokens;
        }
    }

    pub fn finish(&mut self, index: usize, at: usize) {
        self.first_token(index);
        self.connections[at] -= 1;
    }

    /// A prompt that goes on from the end of an earlier one is that conversation's next turn.
    fn stick(&mut self, index: usize, request: &Request, least_busy: usize) -> usize {
        let mut blocks = text::blocks(request, index as u64, STICKY_BLOCK_TOKENS);
        blocks.truncate((request.prompt_tokens() / STICKY_BLOCK_TOKENS) as usize);
        let home = blocks.iter().rev().find_map(|block| self.homes.remove(block)).unwrap_or(least_busy);
        // The last block may be rewritten.
        if let Some(&[block, _]) = blocks.last_chunk() {
            self.homes.insert(block, home);
        }
        home
    }
}
