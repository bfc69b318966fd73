//! What passes between the gateway and a hosted API: less than between it and an engine, in both directions.

use crate::api::Endpoint;
use crate::api::json::Json;
use crate::config::Provider;
use crate::engine::{CONTROL_FIELDS, ENGINE_ONLY_FIELDS};
use crate::proxy::header_lines::line;
use crate::upstream::UpstreamHead;

/// The provider's other headers are about the operator's account, such as its name and its rate limits.
const ANSWER_HEADERS: [&str; 4] = ["content-", "retry-after", "cache-control:", "vary:"];

/// Appends those of a client's header `lines` that are listed.
pub(super) fn write_headers(provider: &Provider, lines: &[u8], out: &mut Vec<u8>) {
    for line in lines.split_inclusive(|byte| *byte == b'\n') {
        let name = line.split(|byte| *byte == b':').next().unwrap_or_default();
        if provider.pass_headers.iter().any(|listed| listed.as_bytes() == name) {
            out.extend_from_slice(line);
        }
    }
    let name = "user-agent";
    if !provider.headers.contains_key(name) && !provider.pass_headers.iter().any(|listed| listed == name) {
        line(out, name, "hopwise");
    }
}

/// A JSON body without the fields that the provider would refuse.
pub(super) fn body(provider: &Provider, endpoint: Endpoint, body: &[u8]) -> Vec<u8> {
    let has = |names: &[String], name: &str| names.iter().any(|listed| listed == name);
    let json = Json(body.trim_ascii());
    let mut out = Vec::with_capacity(body.len());
    out.push(b'{');
    json.members(|key, value| {
        let key = String::from_utf8_lossy(key);
        let is_engines = (ENGINE_ONLY_FIELDS.contains(&&*key) || CONTROL_FIELDS.contains(&&*key))
            && !(key == "top_k" && (endpoint.is_anthropic() || !endpoint.generates()));
        let is_dropped = has(&provider.drop_fields, &key) || is_engines && !has(&provider.pass_fields, &key);
        let name = match &*key {
            name if !is_dropped => name,
            // The maximum may be a tenant's cap, so it goes by its newer name, or else stays.
            "max_tokens" if endpoint != Endpoint::Chat => "max_tokens",
            "max_tokens" if json.get("max_completion_tokens").is_none() => "max_completion_tokens",
            _ => return,
        };
        if key == "max_completion_tokens" && value.present().is_none() {
            return;
        }
        if out.len() > 1 {
            out.push(b',');
        }
        out.extend_from_slice(serde_json::Value::from(name).to_string().as_bytes());
        out.push(b':');
        out.extend_from_slice(value.0);
    });
    out.push(b'}');
    out
}

pub(super) fn trim_answer_head(head: &mut UpstreamHead) {
    let is_kept = |line: &&[u8]| ANSWER_HEADERS.iter().any(|start| line.starts_with(start.as_bytes()));
    let lines = head.passed.split_inclusive(|byte| *byte == b'\n');
    head.passed = lines.filter(is_kept).flatten().copied().collect();
}
