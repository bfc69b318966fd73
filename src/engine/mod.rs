//! Everything that differs between inference engines and their versions. No I/O.

mod admin_routes;
mod controls;
mod dialect;
mod endpoint;
mod isolation;
mod version;

use serde::{Deserialize, Serialize};

pub use admin_routes::is_admin_route;
pub use controls::{
    ADAPTER_FIELDS, CONTROL_FIELDS, ENGINE_ONLY_FIELDS, OLLAMA_LOADING_OPTIONS, UNREPEATABLE_FIELDS,
    is_control_header, is_model_header,
};
pub use dialect::{
    Addressing, Capacity, Continuation, DIALECTS, Dialect, ERROR_PHRASES, GENERIC, Gauges, RANK_HEADER,
    TIME_FIELDS, TOKENIZE_PATH,
};
pub use endpoint::Endpoint;
pub use isolation::{Isolation, SaltGap};
pub use version::{Release, Version, VersionSource};

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Vllm,
    Sglang,
    #[serde(rename = "llama.cpp", alias = "llamacpp")]
    LlamaCpp,
    #[serde(rename = "tensorrt-llm")]
    TensorRtLlm,
    Dynamo,
    Ollama,
    Generic,
}

/// How a request is split between a prefill and a decode replica.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    /// Prefill first; its answer tells decode where the KV cache is.
    Vllm,
    /// Both at once; they meet in a numbered room.
    Sglang,
}
