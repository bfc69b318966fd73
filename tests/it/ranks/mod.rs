//! Data-parallel ranks behind one port. The pages of metrics have the shape that vLLM 0.13 and 0.35, and
//! SGLang 0.5.13 and 1.0, give them.

mod addressing;
mod discovery;

use std::ops::Range;

use crate::support::*;

/// What one rank holds, on every engine here.
const TOKENS: u64 = 160_000;

fn text(body: String) -> Script {
    Script::response(200, "", body)
}

/// Each rank runs one request. Every rank repeats the sum of all ranks' blocks, and only newer releases
/// state a rank's own tokens.
fn vllm_metrics(ranks: Range<u32>, states_tokens: bool) -> Script {
    let blocks = TOKENS / 16 * ranks.len() as u64;
    let own = if states_tokens { format!(r#"kv_cache_size_tokens="{TOKENS}","#) } else { String::new() };
    let series = |rank| {
        format!(
            r#"vllm:num_requests_running{{engine="{rank}",model_name="m"}} 1.0
vllm:num_requests_waiting{{engine="{rank}",model_name="m"}} 0.0
vllm:kv_cache_usage_perc{{engine="{rank}",model_name="m"}} 0.25
vllm:cache_config_info{{block_size="16",engine="{rank}",{own}num_cpu_blocks="None",num_gpu_blocks="{blocks}"}} 1.0
"#
        )
    };
    text(ranks.map(series).collect())
}

/// Each rank runs one request, on four GPUs that all report it.
fn sglang_metrics(ranks: Range<u32>) -> Script {
    let series = |gpu| {
        let labels = format!(r#"dp_rank="{}",engine_type="unified",pp_rank="0",tp_rank="{gpu}""#, gpu / 4);
        format!(
            "sglang:num_running_reqs{{{labels}}} 1.0\nsglang:num_queue_reqs{{{labels}}} 0.0\n\
             sglang:max_total_num_tokens{{{labels}}} {TOKENS}.0\n"
        )
    };
    text((4 * ranks.start..4 * ranks.end).map(series).collect())
}

fn sglang_loads(ranks: Range<u32>) -> Script {
    let load = |rank| json!({"dp_rank": rank, "num_running_reqs": 1, "num_waiting_reqs": 0, "token_usage": 0.25, "max_total_num_tokens": TOKENS});
    Script::json(200, json!({"version": "1.0.1", "loads": ranks.map(load).collect::<Vec<_>>()}))
}

fn engine(name: &str, metrics: Script) -> Mock {
    let mock = Mock::serving(name, &[MODEL]);
    mock.page("/metrics", metrics);
    mock
}

fn vllm(ranks: Range<u32>) -> Mock {
    engine("vllm", vllm_metrics(ranks, true))
}

fn sglang(ranks: Range<u32>) -> Mock {
    engine("sglang", sglang_metrics(ranks))
}

/// Waits until `count` more scrapes are over.
async fn await_scrapes(replica: &Mock, count: usize) {
    let begun = || replica.probes().iter().filter(|seen| seen.path == "/metrics").count();
    let before = begun();
    eventually("more scrapes", async || begun() > before + count).await;
}
