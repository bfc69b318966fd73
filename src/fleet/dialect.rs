//! How the engines differ. It is all data, and all here; the request path only looks it up.

use crate::api::Endpoint::{self, Chat, Completions, Embeddings, Messages, Rerank, Responses};
use crate::config::Engine;
use crate::schedule::EngineLoad;

#[derive(Debug, PartialEq)]
pub struct Dialect {
    pub engine: Engine,
    pub name: &'static str,
    /// What `/v1/models` says in `owned_by`.
    pub owned_by: Option<&'static str>,
    /// A path that only this engine answers, with a JSON `version`.
    pub version_path: Option<&'static str>,
    /// A path that is cheap and fails while the engine cannot serve.
    pub health_path: &'static str,
    /// A path whose `total_slots` is how many requests run at once.
    pub slots_path: Option<&'static str>,
    pub gauges: Option<Gauges>,
    /// The endpoints at which `cache_salt` splits the KV cache. It is sent to no other.
    pub salted: &'static [Endpoint],
    /// Whether `stream_options.include_usage` is known to be accepted.
    pub streams_usage: bool,
    /// A model is also reached without this suffix.
    pub default_tag: Option<&'static str>,
    /// An adapter is also reached as `base:adapter`.
    pub joins_adapters: bool,
    /// The status by which it says that it is full.
    pub overload: u16,
    /// What turns on the report of cached tokens, and of the engine's own times. Empty if nothing can.
    pub cached_tokens_flag: Option<&'static str>,
    pub times_flag: Option<&'static str>,
}

/// The names of an engine's Prometheus series. Where there are several, they are from different releases.
#[derive(Debug, PartialEq)]
pub struct Gauges {
    pub path: &'static str,
    /// What turns them on.
    pub flag: &'static str,
    waiting: &'static [&'static str],
    running: &'static [&'static str],
    kv_usage: &'static [&'static str],
    preemptions: &'static [&'static str],
    /// Ways to the KV capacity in tokens, each a product of series or of `series/label`.
    capacity: &'static [&'static [&'static str]],
}

const NO_GAUGES: Gauges = Gauges {
    path: "/metrics",
    flag: "",
    waiting: &[],
    running: &[],
    kv_usage: &[],
    preemptions: &[],
    capacity: &[],
};

const BASE: Dialect = Dialect {
    engine: Engine::Generic,
    name: "generic",
    owned_by: None,
    version_path: None,
    health_path: "/health",
    slots_path: None,
    gauges: None,
    salted: &[],
    streams_usage: true,
    default_tag: None,
    joins_adapters: false,
    overload: 503,
    cached_tokens_flag: None,
    times_flag: Some(""),
};

/// Assumes nothing beyond the OpenAI API.
pub static GENERIC: Dialect = Dialect { streams_usage: false, ..BASE };

pub static DIALECTS: [Dialect; 6] = [
    Dialect {
        engine: Engine::Vllm,
        name: "vllm",
        owned_by: Some("vllm"),
        gauges: Some(Gauges {
            flag: "no --disable-log-stats",
            waiting: &["vllm:num_requests_waiting"],
            running: &["vllm:num_requests_running"],
            kv_usage: &["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
            preemptions: &["vllm:num_preemptions_total"],
            capacity: &[
                &["vllm:cache_config_info/kv_cache_size_tokens"],
                &["vllm:cache_config_info/num_gpu_blocks", "vllm:cache_config_info/block_size"],
            ],
            ..NO_GAUGES
        }),
        salted: &[Chat, Completions, Responses, Messages, Embeddings, Rerank],
        cached_tokens_flag: Some("--enable-prompt-tokens-details"),
        times_flag: Some("--enable-per-request-metrics"),
        ..BASE
    },
    Dialect {
        engine: Engine::Sglang,
        name: "sglang",
        owned_by: Some("sglang"),
        // Its /health generates a token.
        health_path: "/ready",
        gauges: Some(Gauges {
            flag: "--enable-metrics",
            waiting: &["sglang:num_queue_reqs"],
            running: &["sglang:num_running_reqs"],
            kv_usage: &["sglang:token_usage"],
            preemptions: &["sglang:num_retracted_requests_total"],
            capacity: &[&["sglang:max_total_num_tokens"]],
            ..NO_GAUGES
        }),
        salted: &[Chat, Completions, Responses, Messages],
        joins_adapters: true,
        cached_tokens_flag: Some("--enable-cache-report"),
        ..BASE
    },
    Dialect {
        engine: Engine::LlamaCpp,
        name: "llama.cpp",
        owned_by: Some("llamacpp"),
        slots_path: Some("/props"),
        gauges: Some(Gauges {
            flag: "--metrics",
            waiting: &["llamacpp:requests_deferred"],
            running: &["llamacpp:requests_processing"],
            ..NO_GAUGES
        }),
        times_flag: None,
        ..BASE
    },
    Dialect {
        engine: Engine::TensorRtLlm,
        name: "tensorrt-llm",
        owned_by: Some("tensorrt_llm"),
        gauges: Some(Gauges {
            // Its /metrics is JSON, and reading drains it.
            path: "/prometheus/metrics",
            flag: "return_perf_metrics and enable_iter_perf_stats",
            waiting: &["trtllm_num_requests_waiting"],
            running: &["trtllm_num_requests_running"],
            kv_usage: &["trtllm_kv_cache_utilization"],
            capacity: &[&["trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"]],
            ..NO_GAUGES
        }),
        salted: &[Chat],
        ..BASE
    },
    Dialect {
        engine: Engine::Dynamo,
        name: "dynamo",
        owned_by: Some("nvidia"),
        // Its /health is 200 with no workers; an empty model list shows that instead.
        health_path: "/live",
        // Its queued_requests includes prefill, so it does not say how many wait.
        gauges: Some(Gauges { running: &["dynamo_frontend_inflight_requests"], ..NO_GAUGES }),
        salted: &[Chat, Completions],
        overload: 529,
        ..BASE
    },
    Dialect {
        engine: Engine::Ollama,
        name: "ollama",
        version_path: Some("/api/version"),
        health_path: "/",
        default_tag: Some(":latest"),
        cached_tokens_flag: Some(""),
        ..BASE
    },
];

/// Request headers that steer an engine, in lower case. One that ends in `*` is a prefix.
#[rustfmt::skip]
const CONTROL_HEADERS: &[&str] = &[
    "x-vllm-*", "x-data-parallel-rank", "x-session-id", "endpoint-load-metrics-format",
    "x-override-*", "x-sgl*",
    "x-conversation-id",
    "x-trtllm-*",
    "x-tenant-id", "x-dynamo-*", "x-worker-instance-id", "x-prefill-instance-id", "x-dp-rank", "x-prefill-dp-rank",
];

pub fn is_control_header(name: &str) -> bool {
    CONTROL_HEADERS
        .iter()
        .any(|known| known.strip_suffix('*').map_or(name == *known, |prefix| name.starts_with(prefix)))
}

impl Dialect {
    pub fn of(engine: Engine) -> &'static Self {
        DIALECTS.iter().find(|dialect| dialect.engine == engine).unwrap_or(&GENERIC)
    }
}

/// What one scrape says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scrape {
    pub load: EngineLoad,
    pub cache_tokens: Option<u64>,
    /// Changes when the engine restarts.
    pub started: Option<f64>,
}

impl Gauges {
    /// Reads Prometheus text. Whatever is missing or absurd is `None`.
    pub fn read(&self, text: &str) -> Scrape {
        let lines = text.lines().filter(|line| !line.starts_with('#') && !line.contains("_bucket{"));
        let samples: Vec<_> = lines.filter_map(Sample::parse).filter(Sample::is_total).collect();
        let values = |key: &str| -> Vec<f64> {
            let (name, label) = key.split_once('/').map_or((key, None), |(name, label)| (name, Some(label)));
            let texts = samples.iter().filter(|sample| sample.name == name);
            let texts =
                texts.filter_map(|sample| label.map_or(Some(sample.value), |label| sample.label(label)));
            texts.filter_map(|text| text.parse().ok()).filter(|value| (0.0..1e12).contains(value)).collect()
        };
        let first = |keys: &[&str]| keys.iter().map(|key| values(key)).find(|values| !values.is_empty());
        // Data-parallel ranks each report their own share.
        let sum = |keys: &[&str]| first(keys).map(|values| values.iter().sum::<f64>());
        let requests = |keys: &[&str]| sum(keys).filter(|count| *count < 1e6).map(|count| count as u32);
        let fullest = first(self.kv_usage).and_then(|values| values.into_iter().reduce(f64::max));
        let capacity = self.capacity.iter().find_map(|factors| {
            let (total, sizes) = factors.split_first()?;
            sizes.iter().try_fold(sum(&[total])?, |product, size| Some(product * values(size).first()?))
        });
        Scrape {
            load: EngineLoad {
                waiting: requests(self.waiting),
                running: requests(self.running),
                kv_usage: fullest.filter(|usage| *usage <= 1.0).map(|usage| usage as f32),
                preemptions: sum(self.preemptions).map(|count| count as u64),
            },
            cache_tokens: capacity.filter(|tokens| (1.0..1e12).contains(tokens)).map(|tokens| tokens as u64),
            started: values("process_start_time_seconds").first().copied(),
        }
    }
}

struct Sample<'a> {
    name: &'a str,
    labels: &'a str,
    value: &'a str,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, rest) = line.split_at(line.find(['{', ' '])?);
        let (labels, value) = rest.rsplit_once('}').unwrap_or(("", rest));
        Some(Self { name, labels, value: value.split_whitespace().next()? })
    }

    fn label(&self, name: &str) -> Option<&'a str> {
        let mut pairs = self.labels.split(['{', ',']).filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim_matches('"'))
    }

    /// SGLang repeats its totals for each priority, and for each rank that holds a slice of one model.
    fn is_total(&self) -> bool {
        self.label("priority").is_none_or(str::is_empty)
            && (self.label("dp_rank").is_some_and(|rank| !matches!(rank, "" | "None" | "0"))
                || ["tp_rank", "pp_rank"].iter().all(|rank| self.label(rank).is_none_or(|rank| rank == "0")))
    }
}
