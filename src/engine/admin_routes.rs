//! The routes by which engines are managed, or which show one tenant what others do. None may ever be exposed.

/// In lower case, without `/v1`. A `*` stands for any text. Whatever lies below one of these is covered too.
#[rustfmt::skip]
const ADMIN_ROUTES: &[&str] = &[
    // vLLM
    "/load_lora_adapter*", "/unload_lora_adapter*", "/fault_tolerance", "/*scal*_elastic_ep", "/checkpoint",
    "/start_profile", "/stop_profile", "/invocations", "/kv_event_sources", "/tokenizer_info", "/health_generate",
    "/metrics", "/collective_rpc", "/sleep", "/is_sleeping", "/wake_up", "/pause", "/is_paused", "/resume",
    "/abort_request*", "/reset_*_cache", "/*weight*", "/*server_info",
    // SGLang
    "/set_internal_state", "/pause_generation", "/continue_generation", "/pd_role_switch", "/*hicache*", "/dumper",
    "/loads", "/get_load", "/vertex_generate", "/flush_cache", "/slow_down", "/*_memory_occupation",
    "/configure_logging", "/open_session", "/close_session", "/*_expert_distribution_record", "/freeze_gc",
    // llama.cpp
    "/slots", "/props", "/lora-adapters", "/models", "/tools", "/cors-proxy", "/chat/completions/control",
    "/stream", "/streams",
    // Ollama
    "/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs", "/api/me", "/api/signout",
    "/api/user", "/api/show", "/api/ps", "/api/experimental",
];

/// Whether some engine, or a proxy in front of one, could take `path` for an admin route.
pub fn is_admin_route(path: &str) -> bool {
    let path = normalise(path);
    let path = path.strip_prefix("/v1").unwrap_or(&path);
    let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
    ends.map(|end| &path[..end]).any(|ancestor| ADMIN_ROUTES.iter().any(|route| matches(route, ancestor)))
}

fn normalise(path: &str) -> String {
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    let mut segments = Vec::new();
    for segment in path.split(['?', '#']).next().unwrap_or_default().split('/') {
        match segment {
            "" | "." => (),
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    format!("/{}", segments.join("/"))
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).any(|skipped| text.get(skipped..).is_some_and(|tail| matches(rest, tail)))
}
