//! The part of vLLM's `/metrics` that describes load, cache and latency.

use std::fmt::{self, Display};
use std::time::Duration;

use super::Options;
use super::engine::{Load, Totals};

pub struct Page<'a> {
    pub ranks: Vec<Snapshot>,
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
        writeln!(
            out,
            "# TYPE process_start_time_seconds gauge\nprocess_start_time_seconds {}",
            self.started
        )?;
        self.gauge(out, "num_requests_running", |load| load.running as f64)?;
        self.gauge(out, "num_requests_waiting", |load| load.waiting as f64)?;
        self.gauge(out, "kv_cache_usage_perc", |load| load.kv_usage)?;
        self.counter(out, "prefix_cache_queries_total", |totals| totals.prompt_tokens)?;
        self.counter(out, "prefix_cache_hits_total", |totals| totals.cached_tokens)?;
        self.counter(out, "num_preemptions_total", |totals| totals.preemptions)?;
        self.counter(out, "prompt_tokens_total", |totals| totals.prompt_tokens)?;
        self.counter(out, "prompt_tokens_cached_total", |totals| totals.cached_tokens)?;
        self.counter(out, "generation_tokens_total", |totals| totals.output_tokens)?;
        writeln!(out, "# TYPE vllm:request_success_total counter")?;
        for (labels, rank) in self.labelled() {
            for (reason, value) in [("length", rank.totals.finished), ("abort", rank.totals.aborted)] {
                writeln!(
                    out,
                    "vllm:request_success_total{{{labels},finished_reason=\"{reason}\"}} {value}.0"
                )?;
            }
        }
        self.histogram(out, "time_to_first_token_seconds", |times| times.first_token)?;
        self.histogram(out, "inter_token_latency_seconds", |times| times.token_gap)?;
        self.histogram(out, "request_queue_time_seconds", |times| times.queue)?;
        self.histogram(out, "request_prefill_time_seconds", |times| times.prefill)?;
        self.histogram(out, "request_decode_time_seconds", |times| times.decode)?;
        self.capacity(out)
    }
}

impl Page<'_> {
    fn labelled(&self) -> impl Iterator<Item = (String, &Snapshot)> {
        let model = self.options.model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels = (0..).map(move |engine: usize| format!("engine=\"{engine}\",model_name=\"{model}\""));
        labels.zip(&self.ranks)
    }

    fn gauge(&self, out: &mut fmt::Formatter, name: &str, read: fn(&Load) -> f64) -> fmt::Result {
        writeln!(out, "# TYPE vllm:{name} gauge")?;
        for (labels, rank) in self.labelled() {
            writeln!(out, "vllm:{name}{{{labels}}} {:?}", read(&rank.load))?;
        }
        Ok(())
    }

    fn counter(&self, out: &mut fmt::Formatter, name: &str, read: fn(&Totals) -> u64) -> fmt::Result {
        writeln!(out, "# TYPE vllm:{name} counter")?;
        for (labels, rank) in self.labelled() {
            writeln!(out, "vllm:{name}{{{labels}}} {}.0", read(&rank.totals))?;
        }
        Ok(())
    }

    fn histogram(
        &self,
        out: &mut fmt::Formatter,
        name: &str,
        read: fn(&Latencies) -> Histogram,
    ) -> fmt::Result {
        writeln!(out, "# TYPE vllm:{name} histogram")?;
        for (labels, rank) in self.labelled() {
            read(&rank.latencies).write(out, name, &labels)?;
        }
        Ok(())
    }

    /// As in vLLM, every rank repeats the `num_gpu_blocks` of all ranks together, while
    /// `kv_cache_size_tokens` is its own. Host memory is in neither.
    fn capacity(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let block = self.options.engine.block_tokens;
        let blocks = self.options.engine.cache_tokens / block;
        let own_tokens = blocks * block;
        let all_blocks = u64::from(blocks) * self.ranks.len() as u64;
        writeln!(out, "# TYPE vllm:cache_config_info gauge")?;
        for engine in 0..self.ranks.len() {
            writeln!(
                out,
                "vllm:cache_config_info{{block_size=\"{block}\",enable_prefix_caching=\"True\",\
                 engine=\"{engine}\",kv_cache_size_tokens=\"{own_tokens}\",\
                 num_gpu_blocks=\"{all_blocks}\"}} 1.0"
            )?;
        }
        Ok(())
    }
}
