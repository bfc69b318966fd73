//! One simulated inference engine, with no I/O and no clock.
//!
//! The caller submits requests, asks when the next thing happens ([`Engine::next_event`]) and
//! moves time on ([`Engine::advance`]). Time is a `Duration` since any fixed start.
//!
//! As in vLLM, a step gives one token to every decoding sequence and spends a fixed budget on
//! prefill, first come, first served. When KV memory runs out, the newest sequence is preempted
//! and later recomputed.

mod args;
mod cache;
mod learned;
mod profile;
mod spec;

use std::collections::VecDeque;
use std::time::Duration;

pub use args::EngineArgs;
use cache::{BlockCache, Holding};
pub use learned::NameOrFile;
pub use profile::Profile;
pub use spec::{Cost, Spec};

pub struct Engine {
    spec: Spec,
    cache: BlockCache,
    /// As unbounded as vLLM's: a caller that faces a network must limit what it submits.
    waiting: VecDeque<Sequence>,
    /// Oldest first; at most `max_sequences`.
    running: Vec<Sequence>,
    state: State,
    /// KV transfers share one link, which is busy until then.
    link_free: Duration,
    totals: Totals,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Chosen by the caller, and unique among its unfinished requests.
    pub id: u64,
    /// Chained hashes of the prompt's blocks of `block_tokens`. A partial last block is ignored,
    /// and the part of a prompt that has no hashes is never cached. With `cache_output`, the chain
    /// may go on through the answer.
    pub blocks: Vec<u64>,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    pub role: Role,
}

/// Which part of a request this engine serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Whole,
    /// All of it, with every prompt token computed whatever is cached, as `prompt_logprobs` needs.
    Scored,
    /// Ends with its first token.
    Prefill,
    /// Fetches the uncached part of the prompt from another engine instead of computing it.
    Decode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token {
    pub id: u64,
    pub at: Duration,
    /// Present on a request's first token.
    pub first: Option<First>,
    pub last: bool,
}

/// How a request came to its first token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct First {
    pub cached_tokens: u32,
    pub queued: Duration,
    /// From leaving the queue to the first token, KV transfer included.
    pub prefill: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    /// Share of KV memory that running sequences hold. Evictable blocks count as free.
    pub kv_usage: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub finished: u64,
    pub aborted: u64,
    pub preemptions: u64,
    /// Time spent in steps.
    pub busy: Duration,
}

/// The request would not fit in KV memory even alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooLong;

#[derive(Clone, Copy)]
enum State {
    Idle,
    /// No step is under way, but there may be work at this time.
    WakeAt(Duration),
    StepUntil(Duration),
}

struct Sequence {
    request: Request,
    holding: Holding,
    phase: Phase,
    /// Tokens whose KV exists once the current step ends.
    computed: u32,
    generated: u32,
    arrived: Duration,
    /// When it first left the queue.
    started: Option<Duration>,
    cached_tokens: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Prefilling,
    FetchingUntil(Duration),
    /// Yields a token at the end of every step that it takes part in.
    Decoding,
}

impl Engine {
    pub fn new(spec: Spec) -> Self {
        let spec = Spec {
            chunk_tokens: spec.chunk_tokens.max(1),
            block_tokens: spec.block_tokens.max(1),
            max_sequences: spec.max_sequences.max(1),
            ..spec
        };
        Self {
            cache: BlockCache::new(
                spec.cache_tokens / spec.block_tokens,
                spec.host_tokens / spec.block_tokens,
            ),
            spec,
            waiting: VecDeque::new(),
            running: Vec::new(),
            state: State::Idle,
            link_free: Duration::ZERO,
            totals: Totals::default(),
        }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Changes the speed from the next step on, as throttling would.
    pub fn set_cost(&mut self, cost: Cost) {
        self.spec.cost = cost;
    }

    /// Queues a request. No step that begins before `now` can take it.
    pub fn submit(&mut self, now: Duration, mut request: Request) -> Result<(), TooLong> {
        request.prompt_tokens = request.prompt_tokens.max(1);
        request.output_tokens = if request.role == Role::Prefill { 1 } else { request.output_tokens.max(1) };
        let longest = request.prompt_tokens.checked_add(request.output_tokens).ok_or(TooLong)?;
        if longest.div_ceil(self.spec.block_tokens) > self.cache.capacity() {
            return Err(TooLong);
        }
        let cacheable = if self.spec.cache_output { longest } else { request.prompt_tokens };
        request.blocks.truncate((cacheable / self.spec.block_tokens) as usize);
        self.waiting.push_back(Sequence {
            request,
            holding: Holding::default(),
            phase: Phase::Prefilling,
            computed: 0,
            generated: 0,
            arrived: now,
            started: None,
            cached_tokens: 0,
        });
        self.wake(now);
        Ok(())
    }

    /// Drops a request, and says whether it was unfinished. What it computed stays cached.
    pub fn abort(&mut self, now: Duration, id: u64) -> bool {
        let found = match self.running.iter().position(|s| s.request.id == id) {
            Some(index) => Some(self.running.remove(index)),
            None => self.waiting.iter().position(|s| s.request.id == id).and_then(|i| self.waiting.remove(i)),
        };
        let Some(mut sequence) = found else { return false };
        self.cache.release(&mut sequence.holding);
        self.totals.aborted += 1;
        self.wake(now);
        true
    }

    /// When `advance` next has something to do; `None` while idle.
    pub fn next_event(&self) -> Option<Duration> {
        match self.state {
            State::Idle => None,
            State::WakeAt(at) | State::StepUntil(at) => Some(at),
        }
    }

    /// Runs every step that ends by `now`. Each starts when the one before it ended, so a caller
    /// that comes late sees the same tokens at the same times.
    pub fn advance(&mut self, now: Duration, mut emit: impl FnMut(Token)) {
        while let Some(at) = self.next_event().filter(|at| *at <= now) {
            if matches!(self.state, State::StepUntil(_)) {
                self.end_step(at, &mut emit);
            }
            self.state = self.begin_step(at);
        }
    }

    pub fn load(&self) -> Load {
        Load { waiting: self.waiting.len(), running: self.running.len(), kv_usage: self.cache.usage() }
    }

    /// How much of a prompt with these blocks is cached now.
    pub fn cached_tokens(&self, blocks: &[u64]) -> u32 {
        blocks.partition_point(|&hash| self.cache.contains(hash)) as u32 * self.spec.block_tokens
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    fn wake(&mut self, now: Duration) {
        match self.state {
            State::Idle => self.state = State::WakeAt(now),
            State::WakeAt(at) => self.state = State::WakeAt(at.min(now)),
            State::StepUntil(_) => {}
        }
    }

    fn begin_step(&mut self, now: Duration) -> State {
        let preemptions = self.totals.preemptions;
        let mut step = Step { now, prefilled: 0, decoding: 0, seconds: 0.0 };
        let mut index = 0;
        while index < self.running.len() && self.make_room(index) {
            self.prefill(index, &mut step);
            index += 1;
        }
        // Admitting straight after a preemption would only take the freed memory back.
        while self.totals.preemptions == preemptions
            && step.prefilled < self.spec.chunk_tokens
            && self.admit(&mut step)
        {
            self.prefill(self.running.len() - 1, &mut step);
        }
        if step.prefilled == 0 || !self.spec.prefill_first {
            for index in 0..self.running.len() {
                self.decode(index, &mut step);
            }
        }
        if step.prefilled > 0 || step.decoding > 0 {
            let length = Duration::from_secs_f64(self.spec.cost.whole_step(
                step.prefilled,
                step.decoding,
                step.seconds,
            ));
            self.totals.busy += length;
            return State::StepUntil(now + length);
        }
        let fetches = self.running.iter().filter_map(|sequence| match sequence.phase {
            Phase::FetchingUntil(at) => Some(at),
            _ => None,
        });
        let arrival = self.waiting.front().map(|sequence| sequence.arrived).filter(|at| *at > now);
        fetches.chain(arrival).min().map_or(State::Idle, State::WakeAt)
    }

    /// Finds memory for a running sequence's next token by preempting the newest sequences.
    /// False if that took the sequence itself.
    fn make_room(&mut self, index: usize) -> bool {
        while let Some(sequence) = self.running.get_mut(index) {
            let blocks = sequence.length().div_ceil(self.spec.block_tokens);
            if self.cache.grow(&mut sequence.holding, blocks) {
                return true;
            }
            if let Some(mut victim) = self.running.pop() {
                self.cache.release(&mut victim.holding);
                self.totals.preemptions += 1;
                self.waiting.push_front(victim);
            }
        }
        false
    }

    /// Moves the head of the queue into the batch, if all of its prompt fits in memory.
    fn admit(&mut self, step: &mut Step) -> bool {
        let now = step.now;
        if self.running.len() >= self.spec.max_sequences {
            return false;
        }
        let Some(sequence) = self.waiting.front_mut().filter(|sequence| sequence.arrived <= now) else {
            return false;
        };
        let length = sequence.length();
        let block = self.spec.block_tokens;
        // The last token is always computed, because its logits are needed.
        let reusable = sequence.request.blocks.len().min(((length - 1) / block) as usize);
        let prefix =
            if sequence.request.role == Role::Scored { &[] } else { &sequence.request.blocks[..reusable] };
        let Some(hits) = self.cache.claim(&mut sequence.holding, prefix, length.div_ceil(block)) else {
            return false;
        };
        sequence.computed = hits.blocks * block;
        step.seconds += self.spec.cost.host_token * f64::from(hits.from_host * block);
        sequence.phase = Phase::Prefilling;
        if sequence.started.is_none() {
            sequence.started = Some(now);
            sequence.cached_tokens = sequence.computed;
            self.totals.prompt_tokens += u64::from(length);
            self.totals.cached_tokens += u64::from(sequence.computed);
            if sequence.request.role == Role::Decode {
                let cost = &self.spec.cost;
                let on_the_wire = cost.transfer_token * f64::from(length - sequence.computed);
                self.link_free = self.link_free.max(now) + Duration::from_secs_f64(on_the_wire);
                sequence.phase =
                    Phase::FetchingUntil(self.link_free + Duration::from_secs_f64(cost.transfer));
            }
        }
        self.running.extend(self.waiting.pop_front());
        true
    }

    /// Gives a sequence that is prefilling what is left of the step's budget.
    fn prefill(&mut self, index: usize, step: &mut Step) {
        let sequence = &self.running[index];
        if sequence.phase != Phase::Prefilling {
            return;
        }
        let tokens = (self.spec.chunk_tokens - step.prefilled).min(sequence.length() - sequence.computed);
        step.prefilled += tokens;
        step.seconds += self.spec.cost.prefill(sequence.computed, tokens);
        self.compute(index, sequence.computed + tokens);
    }

    /// Gives a sequence its next token, unless it is not ready or its prefill ends in this step.
    fn decode(&mut self, index: usize, step: &mut Step) {
        let sequence = &self.running[index];
        let ready = match sequence.phase {
            Phase::Prefilling => false,
            Phase::FetchingUntil(at) => at <= step.now,
            Phase::Decoding => sequence.computed < sequence.length(),
        };
        if ready {
            step.decoding += 1;
            step.seconds += self.spec.cost.decode(sequence.length());
            self.compute(index, sequence.length());
        }
    }

    /// Gives a sequence the KV of its first `tokens`, and caches the blocks that are now full.
    fn compute(&mut self, index: usize, tokens: u32) {
        let sequence = &mut self.running[index];
        sequence.computed = tokens;
        let full = sequence.request.blocks.len().min((tokens / self.spec.block_tokens) as usize);
        self.cache.publish(&mut sequence.holding, &sequence.request.blocks[..full]);
        if tokens == sequence.length() {
            sequence.phase = Phase::Decoding;
        }
    }

    fn end_step(&mut self, at: Duration, emit: &mut impl FnMut(Token)) {
        self.running.retain_mut(|sequence| {
            if sequence.phase != Phase::Decoding || sequence.computed < sequence.length() {
                return true;
            }
            sequence.generated += 1;
            self.totals.output_tokens += 1;
            let first = sequence.started.filter(|_| sequence.generated == 1).map(|started| First {
                cached_tokens: sequence.cached_tokens,
                queued: started - sequence.arrived,
                prefill: at - started,
            });
            let last = sequence.generated == sequence.request.output_tokens;
            if last {
                self.cache.release(&mut sequence.holding);
                self.totals.finished += 1;
            }
            emit(Token { id: sequence.request.id, at, first, last });
            !last
        });
    }
}

/// A step being planned.
struct Step {
    now: Duration,
    /// Prompt tokens so far; at most `chunk_tokens`.
    prefilled: u32,
    /// Sequences that decode.
    decoding: u32,
    /// What the sequences add to the step's base.
    seconds: f64,
}

impl Sequence {
    /// The tokens that need KV before the next one can be sampled.
    fn length(&self) -> u32 {
        self.request.prompt_tokens + self.generated
    }
}

#[cfg(test)]
mod tests;
