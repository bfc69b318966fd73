//! The request fields and headers that steer an engine. They are removed unless the operator allows them.

use super::RANK_HEADER;

/// Top-level fields of a request body.
#[rustfmt::skip]
pub const CONTROL_FIELDS: &[&str] = &[
    // vLLM
    "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority", "request_id", "session_id",
    "chat_template", "prompt_embeds", "mm_processor_kwargs", "media_io_kwargs",
    // SGLang
    "bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "disagg_prefill_dp_rank", "rid",
    "extra_key", "lora_path", "session_params", "input_ids", "custom_logit_processor", "custom_params",
    "custom_labels", "return_hidden_states", "data_parallel_rank",
    // llama.cpp
    "id_slot", "lora", "verbose", "n_predict", "n_cmpl",
    // TensorRT-LLM
    "disaggregated_params", "lora_request", "prompt_token_ids", "prompt_token_ids_b64", "kv_hints",
    "conversation_params",
    // Ollama, Dynamo
    "_debug_render_only", "nvext",
];

/// Fields that tune an engine's sampling or caching, and that hosted APIs refuse as unknown. Those that give the
/// answer a form, such as a grammar, are left out: a refusal is better than an answer that ignores them.
#[rustfmt::skip]
pub const ENGINE_ONLY_FIELDS: &[&str] = &[
    "cache_salt", "cache_prompt", "chat_template_kwargs", "top_k", "min_p", "typical_p", "repetition_penalty",
    "repeat_penalty", "repeat_last_n", "length_penalty", "min_tokens", "ignore_eos", "stop_token_ids",
    "skip_special_tokens", "spaces_between_special_tokens", "add_special_tokens", "separate_reasoning",
    "stream_reasoning", "timings_per_token", "keep_alive",
];

/// Members of `options`, on Ollama's own routes. A value other than the loaded model's makes Ollama load it again.
#[rustfmt::skip]
pub const OLLAMA_LOADING_OPTIONS: &[&str] = &[
    "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "low_vram", "numa", "f16_kv",
    "logits_all", "vocab_only", "draft_num_predict",
];

/// Request headers that steer an engine, in lower case. One that ends in `*` is a prefix.
#[rustfmt::skip]
const CONTROL_HEADERS: &[&str] = &[
    "x-vllm-*", RANK_HEADER, "x-session-id", "endpoint-load-metrics-format",
    "x-override-*", "x-sgl*", "x-custom-labels",
    "x-conversation-id",
    "x-trtllm-*",
    "x-tenant-id", "x-dynamo-*", "x-worker-instance-id", "x-prefill-instance-id", "x-dp-rank", "x-prefill-dp-rank",
];

/// Fields by which an engine, or a router in front of one, runs other weights than `model` names.
/// A tenant that is held to some models may never send them.
#[rustfmt::skip]
pub const ADAPTER_FIELDS: &[&str] = &[
    "lora", "lora_path", "lora_request", "lora_name", "lora_id", "adapter_id", "adapter_name", "adapters",
];

/// Headers that do the same.
const MODEL_HEADERS: &[&str] = &["model", "x-model*", "x-lora*", "x-gateway-model-name*", "x-ai-eg-model"];

pub fn is_control_header(name: &str) -> bool {
    is_among(CONTROL_HEADERS, name)
}

pub fn is_model_header(name: &str) -> bool {
    is_among(MODEL_HEADERS, name)
}

fn is_among(headers: &[&str], name: &str) -> bool {
    headers
        .iter()
        .any(|known| known.strip_suffix('*').map_or(name == *known, |prefix| name.starts_with(prefix)))
}

/// Fields under which an answer is more than its text, so that it cannot be continued from that. A grammar
/// would begin again at its root, and the others repeat or surround the prompt.
#[rustfmt::skip]
pub const UNREPEATABLE_FIELDS: &[&str] = &[
    "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag",
    "json_schema", "regex", "ebnf", "grammar", "output_format",
    "echo", "suffix", "prompt_logprobs", "use_beam_search", "truncate_prompt_tokens", "return_token_ids", "audio",
];
