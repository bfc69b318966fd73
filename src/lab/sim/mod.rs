//! Simulated replicas: the [`engine`] in real time, behind vLLM's HTTP interface.

pub mod engine;

mod args;
mod call;
mod error;
mod generate;
mod handoff;
mod images;
mod metrics;
mod pooling;
mod prompt;
mod ranks;
mod replica;
mod reply;
mod server;
mod sickness;
mod tokenizer;
mod words;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anstream::{eprintln, println};
use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;

pub use args::Args;
use engine::{Load, Profile, Spec, Totals};
use ranks::Ranks;
pub use reply::habits::{CachedCounts, HoldBack};
use server::Server;
pub use sickness::{Failure, Sickness};

/// Running replicas. Dropping this closes their ports and cuts their connections.
pub struct Fleet {
    members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub replicas: usize,
    /// Engines behind each replica's port.
    pub ranks: usize,
    pub host: IpAddr,
    /// The first replica's port, with the others after it; 0 takes free ports.
    pub port: u16,
    pub model: String,
    /// How many times faster than `engine` says time passes.
    pub speed: f64,
    /// How many replicas, counted from the last, take `slow_factor` times as long.
    pub slow: usize,
    pub slow_factor: f64,
    /// How many replicas, counted from the first, take the prefill side of a `bootstrap_room`.
    pub prefill: usize,
    pub engine: Spec,
    pub context_tokens: u32,
    /// The length of an answer whose request sets no limit.
    pub output_tokens: u32,
    /// Tokens in each streamed event after the first.
    pub tokens_per_event: u32,
    pub hold_back: HoldBack,
    pub cached_counts: CachedCounts,
    /// Bytes per token differ by `cache_salt` and by text, instead of being four.
    pub varied_tokens: bool,
    /// Each byte outside ASCII is a token of its own.
    pub byte_fallback: bool,
    /// What an image counts as. Without it, an image counts as its JSON.
    pub image_tokens: Option<u32>,
    /// How long a request with an image URL waits before it queues. Nothing is fetched.
    pub image_fetch: Duration,
    /// A request whose body has this text gets a 500.
    pub poison: Option<String>,
    /// Sequences that may wait on one engine; more get a 503.
    pub max_queue: usize,
    pub api_key: Option<String>,
    pub metrics: bool,
    pub per_request_metrics: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            replicas: 2,
            ranks: 1,
            host: Ipv4Addr::LOCALHOST.into(),
            port: 0,
            model: "sim".into(),
            speed: 1.0,
            slow: 0,
            slow_factor: 2.0,
            prefill: 0,
            engine: Spec::default(),
            context_tokens: Profile::Reference.context_tokens(),
            output_tokens: 64,
            tokens_per_event: 1,
            hold_back: HoldBack::Nothing,
            cached_counts: CachedCounts::Exact,
            varied_tokens: false,
            byte_fallback: false,
            image_tokens: None,
            image_fetch: Duration::ZERO,
            poison: None,
            max_queue: 16_384,
            api_key: None,
            metrics: true,
            per_request_metrics: false,
        }
    }
}

struct Member {
    address: SocketAddr,
    ranks: Arc<Ranks>,
    sickness: Arc<Mutex<Option<Sickness>>>,
    task: JoinHandle<()>,
}

/// Starts replicas on the current runtime. They accept connections once this returns.
pub async fn spawn(options: Options) -> anyhow::Result<Fleet> {
    options.check()?;
    let options = Arc::new(options);
    let rooms = Arc::default();
    let mut fleet = Fleet { members: Vec::new() };
    for index in 0..options.replicas {
        let port = if options.port == 0 { 0 } else { usize::from(options.port) + index };
        let port = u16::try_from(port).context("the replicas' ports would pass 65535")?;
        let wanted = SocketAddr::new(options.host, port);
        let listener = server::listen(wanted).with_context(|| format!("cannot listen on {wanted}"))?;
        let address = listener.local_addr()?;
        let slowdown = if index >= options.replicas - options.slow { options.slow_factor } else { 1.0 };
        let spec = Spec { cost: options.engine.cost.slowed(slowdown / options.speed), ..options.engine };
        let ranks = Arc::new(Ranks::new(options.ranks, spec, options.max_queue));
        let server = Server::new(options.clone(), index, address, ranks.clone(), Arc::clone(&rooms));
        let sickness = Arc::clone(&server.sickness);
        fleet.members.push(Member { address, ranks, sickness, task: tokio::spawn(server.serve(listener)) });
    }
    Ok(fleet)
}

/// `hopwise sim`: prints each replica's URL and serves until it is told to stop.
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Best effort: a load test holds a socket for every stream.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    // One thread costs the least per token, and leaves the other cores to what is being measured.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let sickness_file = args.sickness_file.clone();
        let options = args.into_options();
        let model = options.model.clone();
        let fleet = spawn(options).await?;
        let mut watched = None;
        if let Some(file) = sickness_file {
            fleet.load_sickness(&file)?;
            watched = Some((file, signal(SignalKind::hangup())?));
        }
        let reload = async {
            if let Some((file, hangups)) = &mut watched {
                while hangups.recv().await.is_some() {
                    match fleet.load_sickness(file) {
                        Ok(sick) => eprintln!("Sick replicas: {sick}."),
                        Err(error) => eprintln!("No replica was changed: {error:#}"),
                    }
                }
            }
            std::future::pending().await
        };
        eprintln!("Simulated replicas of the model {model:?}; Ctrl-C stops them.");
        println!("{}", fleet.urls().join("\n"));
        tokio::select! {
            () = reload => {}
            _ = terminate.recv() => {}
            interrupted = tokio::signal::ctrl_c() => interrupted?,
        }
        Ok(ExitCode::SUCCESS)
    })
}

impl Fleet {
    pub fn urls(&self) -> Vec<String> {
        self.members.iter().map(|member| format!("http://{}", member.address)).collect()
    }

    /// What each engine is doing now: the first replica's ranks, then the next one's.
    pub fn loads(&self) -> Vec<Load> {
        self.members.iter().flat_map(|member| member.ranks.snapshots()).map(|rank| rank.load).collect()
    }

    /// What each engine has done so far, in the same order.
    pub fn totals(&self) -> Vec<Totals> {
        self.members.iter().flat_map(|member| member.ranks.snapshots()).map(|rank| rank.totals).collect()
    }

    /// Makes one replica sick, or well again, for the requests that arrive from now on.
    pub fn set_sickness(&self, index: usize, sickness: Option<Sickness>) {
        if let Some(member) = self.members.get(index) {
            *member.sickness.lock() = sickness;
        }
    }

    /// Sets every replica as the file says, and counts the sick ones.
    fn load_sickness(&self, file: &Path) -> anyhow::Result<usize> {
        let lines = Sickness::read_all(file)?;
        let replicas = self.members.len();
        ensure!(
            lines.iter().skip(replicas).all(Option::is_none),
            "{} has more lines than the {replicas} replicas",
            file.display()
        );
        for index in 0..replicas {
            self.set_sickness(index, lines.get(index).copied().flatten());
        }
        Ok(lines.iter().flatten().count())
    }

    /// Stops one replica as a crash would.
    pub fn kill(&self, index: usize) {
        if let Some(member) = self.members.get(index) {
            member.task.abort();
        }
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for member in &self.members {
            member.task.abort();
        }
    }
}

impl Options {
    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.replicas > 0, "--replicas must be at least 1");
        ensure!((1..=1024).contains(&self.ranks), "--ranks must be between 1 and 1024");
        ensure!(self.slow <= self.replicas, "--slow is more than the {} replicas", self.replicas);
        ensure!(self.prefill <= self.replicas, "--prefill is more than the {} replicas", self.replicas);
        for (flag, factor) in [("--speed", self.speed), ("--slow-factor", self.slow_factor)] {
            ensure!((1e-3..=1e6).contains(&factor), "{flag} must be between 0.001 and 1000000");
        }
        for (flag, count) in [
            ("--block-tokens", self.engine.block_tokens as usize),
            ("--chunk-tokens", self.engine.chunk_tokens as usize),
            ("--max-sequences", self.engine.max_sequences),
            ("--output-tokens", self.output_tokens as usize),
            ("--tokens-per-event", self.tokens_per_event as usize),
            ("--max-queue", self.max_queue),
        ] {
            ensure!(count > 0, "{flag} must be at least 1");
        }
        ensure!(self.context() >= 2, "--context-tokens and --cache-tokens leave no room for a request");
        Ok(())
    }

    /// The longest sequence: one that is alone must fit in KV memory.
    fn context(&self) -> u32 {
        let Spec { cache_tokens, block_tokens, .. } = self.engine;
        self.context_tokens.min(cache_tokens / block_tokens * block_tokens)
    }
}

#[cfg(test)]
mod tests;
