//! The flags of `hopwise sim`.

use std::net::IpAddr;
use std::time::Duration;

use super::Options;
use super::engine::{Cost, Spec};

#[derive(clap::Args)]
pub struct Args {
    /// How many replicas to run
    #[arg(long, value_name = "N", default_value_t = Options::default().replicas)]
    replicas: usize,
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
    /// The length of an answer whose request sets no limit
    #[arg(long, help_heading = "HTTP", value_name = "N", default_value_t = Options::default().output_tokens)]
    output_tokens: u32,

    /// KV memory, shared by running sequences and the prefix cache
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Spec::default().cache_tokens)]
    cache_tokens: u32,
    /// Tokens in one block of KV memory
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Spec::default().block_tokens)]
    block_tokens: u32,
    /// The longest prompt plus answer
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Options::default().context_tokens)]
    context_tokens: u32,
    /// Prompt tokens prefilled in one step
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Spec::default().chunk_tokens)]
    chunk_tokens: u32,
    /// Sequences in one batch
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = Spec::default().max_sequences)]
    max_sequences: usize,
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
    /// Every step
    #[arg(long, value_name = "MS", value_parser = cost, default_value_t = shown(Cost::default().step, MILLI))]
    step_ms: f64,
    /// Per decoding sequence in a step
    #[arg(long, value_name = "US", value_parser = cost)]
    #[arg(default_value_t = shown(Cost::default().sequence, MICRO))]
    sequence_us: f64,
    /// Per token in the context of a decoding sequence
    #[arg(long, value_name = "NS", value_parser = cost)]
    #[arg(default_value_t = shown(Cost::default().context_token, NANO))]
    context_token_ns: f64,
    /// Per prefilled token
    #[arg(long, value_name = "US", value_parser = cost)]
    #[arg(default_value_t = shown(Cost::default().prefill_token, MICRO))]
    prefill_token_us: f64,
    /// Per prefilled token, times its position
    #[arg(long, value_name = "NS", value_parser = cost)]
    #[arg(default_value_t = shown(Cost::default().prefill_position, NANO))]
    prefill_position_ns: f64,
    /// Setting up one KV transfer
    #[arg(long, value_name = "MS", value_parser = cost)]
    #[arg(default_value_t = shown(Cost::default().transfer, MILLI))]
    transfer_ms: f64,
    /// Per transferred token
    #[arg(long, value_name = "US", value_parser = cost)]
    #[arg(default_value_t = shown(Cost::default().transfer_token, MICRO))]
    transfer_token_us: f64,
}

const MILLI: f64 = 1e3;
const MICRO: f64 = 1e6;
const NANO: f64 = 1e9;

impl Args {
    pub(super) fn into_options(self) -> Options {
        Options {
            replicas: self.replicas,
            host: self.host,
            port: self.port,
            model: self.model,
            speed: self.speed,
            slow: self.slow,
            slow_factor: self.slow_factor,
            prefill: self.prefill,
            engine: Spec {
                cost: self.cost.in_seconds(),
                chunk_tokens: if self.cost.pace.is_some() { u32::MAX } else { self.chunk_tokens },
                max_sequences: self.max_sequences,
                cache_tokens: self.cache_tokens,
                block_tokens: self.block_tokens,
            },
            context_tokens: self.context_tokens,
            output_tokens: self.output_tokens,
            tokens_per_event: self.tokens_per_event,
            max_queue: self.max_queue,
            api_key: self.api_key,
            metrics: !self.no_metrics,
            per_request_metrics: self.per_request_metrics,
        }
    }
}

impl CostArgs {
    fn in_seconds(&self) -> Cost {
        if let Some(pace) = self.pace {
            return Cost { step: pace.as_secs_f64(), ..Cost::default().slowed(0.0) };
        }
        Cost {
            step: self.step_ms / MILLI,
            sequence: self.sequence_us / MICRO,
            context_token: self.context_token_ns / NANO,
            prefill_token: self.prefill_token_us / MICRO,
            prefill_position: self.prefill_position_ns / NANO,
            transfer: self.transfer_ms / MILLI,
            transfer_token: self.transfer_token_us / MICRO,
        }
    }
}

/// A default in its flag's unit, without the noise of binary fractions.
fn shown(seconds: f64, unit: f64) -> f64 {
    (seconds * unit * 1e3).round() / 1e3
}

fn cost(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|cost| (0.0..=1e6).contains(cost)).ok_or("expected a number from 0 to 1000000")
}

fn pace(text: &str) -> Result<Duration, &'static str> {
    let pace = humantime::parse_duration(text).ok().filter(|pace| pace.as_secs() < 3600);
    pace.ok_or("expected a time under an hour, such as 20ms")
}
