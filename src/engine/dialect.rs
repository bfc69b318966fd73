//! One table of what each engine offers and how it spells it. The request path only looks it up.

use super::Endpoint::{
    self, Chat, Classify, Completions, Embeddings, Messages, Pooling, Rerank, Responses, Score,
};
use super::{Engine, Release, SaltGap, Version, VersionSource};

#[derive(Debug, PartialEq)]
pub struct Dialect {
    pub engine: Engine,
    pub name: &'static str,
    /// What `/v1/models` says in `owned_by`.
    pub owned_by: Option<&'static str>,
    /// A path that only this engine answers, with a JSON `version`.
    pub version_path: Option<&'static str>,
    pub version: Option<VersionSource>,
    /// A path that is cheap and fails while the engine cannot serve.
    pub health_path: &'static str,
    /// For releases without that one: a path that does the same by generating a token.
    pub slow_health_path: Option<&'static str>,
    /// A path whose `total_slots` is how many requests run at once.
    pub slots_path: Option<&'static str>,
    pub gauges: Option<Gauges>,
    /// `None` if its data-parallel ranks cannot be addressed.
    pub addressing: Option<Addressing>,
    /// The endpoints at which it takes `cache_salt` to split the KV cache. It is sent to no other.
    pub salted: &'static [Endpoint],
    /// The header that carries the salt in place of that field.
    pub salt_header: Option<&'static str>,
    pub salt_gaps: &'static [SaltGap],
    /// Its stream may be silent for as long as it writes a tool call.
    pub holds_tool_calls: bool,
    /// `None` if it cannot go on from a partial answer.
    pub continuation: Option<Continuation>,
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
    pub waiting: &'static [&'static str],
    /// Further queues, which add to `waiting`.
    pub also_waiting: &'static [&'static str],
    pub running: &'static [&'static str],
    pub kv_usage: &'static [&'static str],
    pub preemptions: &'static [&'static str],
    pub capacity: &'static [Capacity],
    /// `None` if it cannot be put to sleep.
    pub awake: Option<Awake>,
    /// The last release in which they keep their values after the requests have ended.
    pub stale_up_to: Option<Release>,
}

/// The gauge that is 0 while an engine sleeps. It then passes its health check, and answers no request.
#[derive(Debug, PartialEq)]
pub struct Awake {
    pub series: &'static str,
    pub label: &'static str,
    pub value: &'static str,
}

/// A way to the KV capacity in tokens.
#[derive(Debug, PartialEq)]
pub struct Capacity {
    /// It is their product. Each is a series, or `series/label`.
    pub factors: &'static [&'static str],
    /// Every rank states the sum over all ranks, in place of its own.
    pub summed: bool,
}

/// How an engine shows its data-parallel ranks, and how a request names one beside [`RANK_HEADER`].
#[derive(Debug, PartialEq)]
pub struct Addressing {
    /// The label of its series that numbers them.
    pub label: &'static str,
    /// A request names a rank by that number, and not by its place among the ranks of this port.
    pub by_label: bool,
    /// A path that lists every rank with its load, even with metrics off.
    pub loads_path: Option<&'static str>,
    /// The body field that does what the header does, and its name in releases that have no header.
    pub field: Option<&'static str>,
    pub old_field: Option<&'static str>,
    /// How its errors begin when it has no such rank, with `#` for the rank.
    pub rejections: &'static [&'static str],
}

/// How an engine goes on from a partial answer. Each of them counts tokens at [`TOKENIZE_PATH`].
#[derive(Debug, PartialEq)]
pub struct Continuation {
    pub endpoints: &'static [Endpoint],
    /// It continues a last assistant message without being asked to.
    pub is_default: bool,
    /// The partial answer passes through the chat template, which may trim its end.
    pub may_trim: bool,
    /// The `max_tokens` of a completion that states none.
    pub completion_tokens: Option<u32>,
}

pub const TOKENIZE_PATH: &str = "/tokenize";

/// Read on the routes that generate.
pub const RANK_HEADER: &str = "x-data-parallel-rank";

/// Stands for every later number of a release.
const ANY: u32 = u32::MAX;

const NO_GAUGES: Gauges = Gauges {
    path: "/metrics",
    flag: "",
    waiting: &[],
    also_waiting: &[],
    running: &[],
    kv_usage: &[],
    preemptions: &[],
    capacity: &[],
    awake: None,
    stale_up_to: None,
};

const BASE: Dialect = Dialect {
    engine: Engine::Generic,
    name: "generic",
    owned_by: None,
    version_path: None,
    version: None,
    health_path: "/health",
    slow_health_path: None,
    slots_path: None,
    gauges: None,
    addressing: None,
    salted: &[],
    salt_header: None,
    salt_gaps: &[],
    holds_tool_calls: false,
    continuation: None,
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
        version: Some(VersionSource { paths: &["/version"], key: "version" }),
        holds_tool_calls: true,
        gauges: Some(Gauges {
            flag: "no --disable-log-stats",
            waiting: &["vllm:num_requests_waiting"],
            running: &["vllm:num_requests_running"],
            kv_usage: &["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"],
            preemptions: &["vllm:num_preemptions_total"],
            capacity: &[
                Capacity { factors: &["vllm:cache_config_info/kv_cache_size_tokens"], summed: false },
                Capacity {
                    factors: &["vllm:cache_config_info/num_gpu_blocks", "vllm:cache_config_info/block_size"],
                    summed: true,
                },
            ],
            awake: Some(Awake { series: "vllm:engine_sleep_state", label: "sleep_state", value: "awake" }),
            ..NO_GAUGES
        }),
        addressing: Some(Addressing {
            label: "engine",
            by_label: false,
            loads_path: None,
            field: None,
            old_field: None,
            rejections: &["data_parallel_rank # is out of range"],
        }),
        salted: &[Chat, Completions, Responses, Messages, Embeddings, Rerank, Score, Classify, Pooling],
        salt_gaps: &[
            SaltGap::Releases { endpoints: &[Messages], ignored_up_to: [0, 26, ANY], works_from: [0, 29, 0] },
            SaltGap::Releases {
                endpoints: &[Embeddings, Rerank, Score, Classify, Pooling],
                ignored_up_to: [0, 13, ANY],
                works_from: [0, 19, 1],
            },
        ],
        continuation: Some(Continuation {
            endpoints: &[Chat, Completions, Responses],
            is_default: false,
            may_trim: true,
            completion_tokens: Some(16),
        }),
        cached_tokens_flag: Some("--enable-prompt-tokens-details"),
        times_flag: Some("--enable-per-request-metrics"),
        ..BASE
    },
    Dialect {
        engine: Engine::Sglang,
        name: "sglang",
        owned_by: Some("sglang"),
        version: Some(VersionSource { paths: &["/server_info", "/get_server_info"], key: "version" }),
        health_path: "/ready",
        slow_health_path: Some("/health"),
        gauges: Some(Gauges {
            flag: "--enable-metrics",
            waiting: &["sglang:num_queue_reqs"],
            also_waiting: &[
                "sglang:num_prefill_bootstrap_queue_reqs",
                "sglang:num_decode_prealloc_queue_reqs",
                "sglang:num_decode_transfer_queue_reqs",
            ],
            stale_up_to: Some([0, 5, 13]),
            running: &["sglang:num_running_reqs"],
            kv_usage: &["sglang:token_usage"],
            preemptions: &["sglang:num_retracted_requests_total"],
            capacity: &[Capacity { factors: &["sglang:max_total_num_tokens"], summed: false }],
            ..NO_GAUGES
        }),
        addressing: Some(Addressing {
            label: "dp_rank",
            by_label: true,
            loads_path: Some("/v1/loads"),
            field: Some("routed_dp_rank"),
            old_field: Some("data_parallel_rank"),
            rejections: &["routed_dp_rank=# out of range", "DP rank # is not active"],
        }),
        salted: &[Chat, Completions, Responses, Messages],
        salt_gaps: &[SaltGap::Releases {
            endpoints: &[Messages],
            ignored_up_to: [0, 5, ANY],
            works_from: [1, 0, 1],
        }],
        continuation: Some(Continuation {
            endpoints: &[Chat, Completions],
            is_default: false,
            may_trim: false,
            completion_tokens: Some(16),
        }),
        joins_adapters: true,
        cached_tokens_flag: Some("--enable-cache-report"),
        ..BASE
    },
    Dialect {
        engine: Engine::LlamaCpp,
        name: "llama.cpp",
        owned_by: Some("llamacpp"),
        version: Some(VersionSource { paths: &["/props"], key: "build_info" }),
        slots_path: Some("/props"),
        gauges: Some(Gauges {
            flag: "--metrics",
            waiting: &["llamacpp:requests_deferred"],
            running: &["llamacpp:requests_processing"],
            ..NO_GAUGES
        }),
        continuation: Some(Continuation {
            endpoints: &[Chat, Completions, Responses, Messages],
            is_default: true,
            may_trim: false,
            completion_tokens: None,
        }),
        times_flag: None,
        ..BASE
    },
    Dialect {
        engine: Engine::TensorRtLlm,
        name: "tensorrt-llm",
        owned_by: Some("tensorrt_llm"),
        version: Some(VersionSource { paths: &["/version"], key: "version" }),
        gauges: Some(Gauges {
            // Its /metrics is JSON, and reading drains it.
            path: "/prometheus/metrics",
            flag: "return_perf_metrics and enable_iter_perf_stats, in a release from after March 2026",
            stale_up_to: Some([ANY; 3]),
            waiting: &["trtllm_num_requests_waiting"],
            running: &["trtllm_num_requests_running"],
            kv_usage: &["trtllm_kv_cache_utilization"],
            capacity: &[Capacity {
                factors: &["trtllm_kv_cache_max_blocks", "trtllm_kv_cache_tokens_per_block"],
                summed: false,
            }],
            ..NO_GAUGES
        }),
        salted: &[Chat],
        salt_gaps: &[SaltGap::Model("gpt-oss")],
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
        salted: &[Chat, Completions, Responses, Messages],
        // Older releases refuse the body field, and ignore the header. The backend has to obey it too.
        salt_header: Some("x-tenant-id"),
        salt_gaps: &[SaltGap::Unstated],
        overload: 529,
        ..BASE
    },
    Dialect {
        engine: Engine::Ollama,
        name: "ollama",
        version_path: Some("/api/version"),
        version: Some(VersionSource { paths: &["/api/version"], key: "version" }),
        holds_tool_calls: true,
        health_path: "/",
        default_tag: Some(":latest"),
        cached_tokens_flag: Some(""),
        ..BASE
    },
];

/// The object in which vLLM, llama.cpp and Dynamo report times, and its queue, prefill and decode keys.
pub const TIME_FIELDS: [(&[u8], [&str; 3]); 3] = [
    (b"metrics", ["queue_time_ms", "time_to_first_token_ms", "generation_time_ms"]),
    (b"timings", ["", "prompt_ms", "predicted_ms"]),
    (b"timing", ["prefill_wait_time_ms", "prefill_time_ms", ""]),
];

/// The status that an error stands for if it states none. SGLang's Responses stream calls all of these `server_error`.
pub const ERROR_PHRASES: [(&str, u32); 4] = [
    ("request queue is full", 503),
    ("is longer than the model's context length", 400),
    ("exceeds the model's maximum context length", 400),
    ("exceeds the maximum allowed length", 400),
];

impl Gauges {
    /// An unknown version counts as the newest.
    pub fn may_be_stale(&self, version: Option<&Version>) -> bool {
        let release = version.and_then(|version| version.release).unwrap_or([ANY; 3]);
        self.stale_up_to.is_some_and(|last| release <= last)
    }
}

impl Dialect {
    pub fn continuation_at(&self, endpoint: Endpoint) -> Option<&Continuation> {
        self.continuation.as_ref().filter(|continuation| continuation.endpoints.contains(&endpoint))
    }

    pub fn of(engine: Engine) -> &'static Self {
        DIALECTS.iter().find(|dialect| dialect.engine == engine).unwrap_or(&GENERIC)
    }
}
