//! The part of vLLM's `/metrics` that describes load, cache and latency.

use std::fmt::{self, Display};
use std::time::Duration;

use super::Options;
use super::engine::{Load, Totals};

pub struct Page<'a> {
    pub snapshot: Snapshot,
    pub options: &'a Options,
    /// Seconds since the Unix epoch.
    pub started: f64,
}

pub struct Snapshot {
    pub load: Load,
    pub totals: Totals,
    pub latencies: Latencies,
}

#[derive(Clone, Copy, Default)]
pub struct Latencies {
    pub first_token: Histogram,
    pub token_gap: Histogram,
    pub queue: Histogram,
    pub prefill: Histogram,
    pub decode: Histogram,
}

#[derive(Clone, Copy, Default)]
pub struct Histogram {
    /// The last is for everything above the bounds.
    counts: [u64; BOUNDS.len() + 1],
    sum: f64,
}

const BOUNDS: [f64; 10] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];

impl Histogram {
    pub fn observe(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.counts[BOUNDS.iter().take_while(|bound| **bound < seconds).count()] += 1;
        self.sum += seconds;
    }

    fn write(&self, out: &mut fmt::Formatter, name: &str, labels: &str) -> fmt::Result {
        writeln!(out, "# TYPE vllm:{name} histogram")?;
        let mut total = 0;
        for (bound, count) in BOUNDS.iter().zip(self.counts) {
            total += count;
            writeln!(out, "vllm:{name}_bucket{{{labels},le=\"{bound:?}\"}} {total}.0")?;
        }
        total += self.counts[BOUNDS.len()];
        writeln!(out, "vllm:{name}_bucket{{{labels},le=\"+Inf\"}} {total}.0")?;
        writeln!(out, "vllm:{name}_count{{{labels}}} {total}.0")?;
        writeln!(out, "vllm:{name}_sum{{{labels}}} {:?}", self.sum)
    }
}

impl Display for Page<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Snapshot { load, totals, latencies } = &self.snapshot;
        let model = self.options.model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = format!("engine=\"0\",model_name=\"{model}\"");
        writeln!(
            out,
            "# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {}",
            self.started
        )?;
        for (name, value) in [
            ("num_requests_running", load.running as f64),
            ("num_requests_waiting", load.waiting as f64),
            ("kv_cache_usage_perc", load.kv_usage),
        ] {
            writeln!(out, "# TYPE vllm:{name} gauge\nvllm:{name}{{{labels}}} {value:?}")?;
        }
        for (name, value) in [
            ("prefix_cache_queries_total", totals.prompt_tokens),
            ("prefix_cache_hits_total", totals.cached_tokens),
            ("num_preemptions_total", totals.preemptions),
            ("prompt_tokens_total", totals.prompt_tokens),
            ("prompt_tokens_cached_total", totals.cached_tokens),
            ("generation_tokens_total", totals.output_tokens),
        ] {
            writeln!(out, "# TYPE vllm:{name} counter\nvllm:{name}{{{labels}}} {value}.0")?;
        }
        writeln!(out, "# TYPE vllm:request_success_total counter")?;
        for (reason, value) in [("length", totals.finished), ("abort", totals.aborted)] {
            writeln!(out, "vllm:request_success_total{{{labels},finished_reason=\"{reason}\"}} {value}.0")?;
        }
        latencies.first_token.write(out, "time_to_first_token_seconds", &labels)?;
        latencies.token_gap.write(out, "inter_token_latency_seconds", &labels)?;
        latencies.queue.write(out, "request_queue_time_seconds", &labels)?;
        latencies.prefill.write(out, "request_prefill_time_seconds", &labels)?;
        latencies.decode.write(out, "request_decode_time_seconds", &labels)?;
        let block = self.options.engine.block_tokens;
        let blocks = self.options.engine.cache_tokens / block;
        writeln!(
            out,
            "# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{block_size=\"{block}\",\
             enable_prefix_caching=\"True\",engine=\"0\",kv_cache_size_tokens=\"{}\",\
             num_gpu_blocks=\"{blocks}\"}} 1.0",
            blocks * block
        )
    }
}
