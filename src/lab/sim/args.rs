//! The flags of `hopwise sim`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::engine::{Cost, EngineArgs, Spec};
use super::{CachedCounts, HoldBack, Options};

#[derive(clap::Args)]
pub struct Args {
    /// How many replicas to run
    #[arg(long, value_name = "N", default_value_t = Options::default().replicas)]
    replicas: usize,
    /// Data-parallel engines behind each port. X-data-parallel-rank picks one
    #[arg(long, value_name = "N", default_value_t = 1)]
    ranks: usize,
    /// The first replica's port, with the others after it; 0 takes free ports
    #[arg(long, default_value_t = 8001)]
    port: u16,
    /// The address to listen on
    #[arg(long, default_value_t = Options::default().host)]
    host: IpAddr,
    /// The name of the model
    #[arg(long, default_value_t = Options::default().model)]
    model: String,
    /// Run this many times faster than the cost model says
    #[arg(long, value_name = "FACTOR", default_value_t = Options::default().speed)]
    speed: f64,
    /// Slow the last N replicas down
    #[arg(long, value_name = "N", default_value_t = 0)]
    slow: usize,
    /// How many times as long the slow replicas take
    #[arg(long, value_name = "FACTOR", default_value_t = Options::default().slow_factor)]
    slow_factor: f64,
    /// The first N replicas prefill requests that carry SGLang's bootstrap_room; the others decode
    #[arg(long, value_name = "N", default_value_t = 0)]
    prefill: usize,
    /// A line for each replica, read again on SIGHUP: status CODE, garbage, silence, error-after N,
    /// abort-after N, stall-after N, or nothing for a replica that is well
    #[arg(long, value_name = "FILE")]
    pub(super) sickness_file: Option<PathBuf>,

    /// Require this bearer token under /v1
    #[arg(long, help_heading = "HTTP", value_name = "KEY")]
    api_key: Option<String>,
    /// Answer /metrics with 404
    #[arg(long, help_heading = "HTTP")]
    no_metrics: bool,
    /// Report each request's queue, prefill and decode times beside its usage
    #[arg(long, help_heading = "HTTP")]
    per_request_metrics: bool,
    /// Tokens in each streamed event after the first
    #[arg(long, help_heading = "HTTP", value_name = "N", default_value_t = 1)]
    tokens_per_event: u32,
    /// What the output parser holds back from a stream
    #[arg(long, help_heading = "HTTP", value_name = "WHAT", value_enum, default_value = "nothing")]
    hold_back: HoldBack,
    /// The cached-token count in usage: exact, absent, omit-zero, or a number that is always given
    #[arg(long, help_heading = "HTTP", value_name = "HOW", default_value = "exact")]
    cached_counts: CachedCounts,
    /// Bytes per token differ by cache_salt and by text, instead of being four
    #[arg(long, help_heading = "HTTP")]
    varied_tokens: bool,
    /// Each byte outside ASCII is a token, as in a script that the vocabulary lacks
    #[arg(long, help_heading = "HTTP", conflicts_with = "varied_tokens")]
    byte_fallback: bool,
    /// An image counts as this many tokens, instead of as its JSON
    #[arg(long, help_heading = "HTTP", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    image_tokens: Option<u32>,
    /// How long a request with an image URL waits before it queues. Nothing is fetched
    #[arg(long, help_heading = "HTTP", value_name = "TIME", value_parser = pace, default_value = "0s")]
    image_fetch: Duration,
    /// A request whose body has this text gets a 500 from every replica
    #[arg(long, help_heading = "HTTP", value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    poison: Option<String>,
    /// The length of an answer whose request sets no limit. On /v1/completions it is at most 16
    #[arg(long, help_heading = "HTTP", value_name = "N", default_value_t = Options::default().output_tokens)]
    output_tokens: u32,

    #[command(flatten)]
    engine: EngineArgs,

    /// Tokens in one block of KV memory
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Spec::default().block_tokens)]
    block_tokens: u32,
    /// The longest prompt plus answer [reference: 131072]
    #[arg(long, help_heading = "Size", value_name = "N")]
    context_tokens: Option<u32>,
    /// Sequences that may wait; more get a 503
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Options::default().max_queue)]
    max_queue: usize,

    #[command(flatten)]
    cost: CostArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cost")]
struct CostArgs {
    /// Replace the cost model: every step takes this long, and prefill takes one step. 0s answers at once
    #[arg(long, value_name = "TIME", value_parser = pace)]
    pace: Option<Duration>,
    /// The base of every step [reference: 6]
    #[arg(long, value_name = "MS", value_parser = cost)]
    step_ms: Option<f64>,
    /// The base of a step that has any prefill, in place of --step-ms [reference: 6]
    #[arg(long, value_name = "MS", value_parser = cost)]
    prefill_step_ms: Option<f64>,
    /// The least that a step with prefill takes if it has over 512 tokens [reference: 0]
    #[arg(long, value_name = "MS", value_parser = cost)]
    large_step_floor_ms: Option<f64>,
    /// Per doubling of the batch, in a step that only decodes [reference: 0]
    #[arg(long, value_name = "MS", value_parser = cost)]
    batch_doubling_ms: Option<f64>,
    /// Per decoding sequence in a step [reference: 28]
    #[arg(long, value_name = "US", value_parser = cost)]
    sequence_us: Option<f64>,
    /// Per token in the context of a decoding sequence [reference: 21]
    #[arg(long, value_name = "NS", value_parser = cost)]
    context_token_ns: Option<f64>,
    /// Per prefilled token [reference: 28]
    #[arg(long, value_name = "US", value_parser = cost)]
    prefill_token_us: Option<f64>,
    /// Per prefilled token, times its position [reference: 0.9]
    #[arg(long, value_name = "NS", value_parser = cost)]
    prefill_position_ns: Option<f64>,
    /// Per token brought back from host memory [reference: 2]
    #[arg(long, value_name = "US", value_parser = cost)]
    host_token_us: Option<f64>,
    /// Setting up one KV transfer [reference: 2]
    #[arg(long, value_name = "MS", value_parser = cost)]
    transfer_ms: Option<f64>,
    /// Per transferred token [reference: 1.2]
    #[arg(long, value_name = "US", value_parser = cost)]
    transfer_token_us: Option<f64>,
}

const MILLI: f64 = 1e3;
const MICRO: f64 = 1e6;
const NANO: f64 = 1e9;

impl Args {
    pub(super) fn into_options(self) -> Options {
        let spec = self.engine.spec();
        Options {
            replicas: self.replicas,
            ranks: self.ranks,
            host: self.host,
            port: self.port,
            model: self.model,
            speed: self.speed,
            slow: self.slow,
            slow_factor: self.slow_factor,
            prefill: self.prefill,
            engine: Spec {
                cost: self.cost.applied_to(spec.cost),
                chunk_tokens: if self.cost.pace.is_some() { u32::MAX } else { spec.chunk_tokens },
                block_tokens: self.block_tokens,
                ..spec
            },
            context_tokens: self.context_tokens.unwrap_or(self.engine.profile.context_tokens()),
            output_tokens: self.output_tokens,
            tokens_per_event: self.tokens_per_event,
            hold_back: self.hold_back,
            cached_counts: self.cached_counts,
            varied_tokens: self.varied_tokens,
            byte_fallback: self.byte_fallback,
            image_tokens: self.image_tokens,
            image_fetch: self.image_fetch,
            poison: self.poison,
            max_queue: self.max_queue,
            api_key: self.api_key,
            metrics: !self.no_metrics,
            per_request_metrics: self.per_request_metrics,
        }
    }
}

impl CostArgs {
    fn applied_to(&self, profile: Cost) -> Cost {
        if let Some(pace) = self.pace {
            let step = pace.as_secs_f64();
            return Cost { step, prefill_step: step, ..profile.slowed(0.0) };
        }
        let seconds = |flag: Option<f64>, unit: f64, default: f64| flag.map_or(default, |value| value / unit);
        Cost {
            step: seconds(self.step_ms, MILLI, profile.step),
            prefill_step: seconds(self.prefill_step_ms.or(self.step_ms), MILLI, profile.prefill_step),
            large_step_floor: seconds(self.large_step_floor_ms, MILLI, profile.large_step_floor),
            batch_doubling: seconds(self.batch_doubling_ms, MILLI, profile.batch_doubling),
            sequence: seconds(self.sequence_us, MICRO, profile.sequence),
            context_token: seconds(self.context_token_ns, NANO, profile.context_token),
            prefill_token: seconds(self.prefill_token_us, MICRO, profile.prefill_token),
            prefill_position: seconds(self.prefill_position_ns, NANO, profile.prefill_position),
            host_token: seconds(self.host_token_us, MICRO, profile.host_token),
            transfer: seconds(self.transfer_ms, MILLI, profile.transfer),
            transfer_token: seconds(self.transfer_token_us, MICRO, profile.transfer_token),
        }
    }
}

fn cost(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|cost| (0.0..=1e6).contains(cost)).ok_or("expected a number from 0 to 1000000")
}

fn pace(text: &str) -> Result<Duration, &'static str> {
    let pace = humantime::parse_duration(text).ok().filter(|pace| pace.as_secs() < 3600);
    pace.ok_or("expected a time under an hour, such as 20ms")
}
