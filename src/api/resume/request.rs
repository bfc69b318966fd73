//! The request that asks a replica for the rest of an answer.

use serde_json::{Value, json};

use super::text::{Prefix, parse};
use crate::api::json::Json;
use crate::api::{Endpoint, Field, Scan};
use crate::engine::{Continuation, UNREPEATABLE_FIELDS};

/// Whether all that an answer to this request goes on from is its text so far.
pub fn can_continue(scan: &Scan, engine: &Continuation) -> bool {
    let is_text =
        |format: Json<'_>| format.get("type").and_then(Json::text).is_some_and(|kind| kind == "text");
    let mut is_plain = true;
    Json(scan.body()).members(|key, value| {
        is_plain &= match (key, value.0) {
            (_, b"null" | b"false" | b"\"\"" | b"{}") => true,
            (b"response_format", _) => is_text(value),
            (b"text" | b"output_config", _) => value.get("format").is_none_or(is_text),
            // A call that is required is written under a grammar.
            (b"tool_choice", _) => value
                .get("type")
                .unwrap_or(value)
                .text()
                .is_some_and(|choice| choice == "auto" || choice == "none"),
            _ => !UNREPEATABLE_FIELDS.iter().any(|field| field.as_bytes() == key),
        };
    });
    is_plain && extend_prompt(scan, engine, &Prefix::default()).is_some()
}

/// The most tokens that the whole answer may have. `reserved` is the largest limit that the request states, under its tenant's.
pub fn max_tokens(scan: &Scan, engine: &Continuation, reserved: Option<u32>) -> Option<u32> {
    // Where a chat states both, engines follow the newer field.
    let newer = scan.get(Field::MaxCompletionTokens).and_then(Json::count).filter(|tokens| *tokens > 0);
    match scan.endpoint {
        Endpoint::Chat => reserved.into_iter().chain(newer).min(),
        Endpoint::Completions => reserved.or(engine.completion_tokens),
        _ => reserved,
    }
}

/// The body that asks for at most `max_tokens` after `prefix`. All else stays as the client wrote it.
pub fn continuation(
    scan: &Scan,
    engine: &Continuation,
    prefix: &Prefix,
    max_tokens: Option<u32>,
) -> Option<Vec<u8>> {
    // An engine that is asked to continue nothing may write the template's own words.
    if prefix.text.is_empty() {
        return Some(scan.body().to_vec());
    }
    let (field, prompt) = extend_prompt(scan, engine, prefix)?;
    let mut changes = vec![(field.name(), prompt)];
    if scan.endpoint == Endpoint::Chat {
        changes
            .extend([("continue_final_message", "true".into()), ("add_generation_prompt", "false".into())]);
    }
    if let Some(tokens) = max_tokens {
        let fields = scan.output_fields().iter().enumerate();
        let stated = fields.filter(|(place, field)| *place == 0 || scan.get(**field).is_some());
        changes.extend(stated.map(|(_, field)| (field.name(), tokens.to_string())));
    }
    if let Some(least) = scan.get(Field::MinTokens).and_then(Json::count) {
        changes.push((Field::MinTokens.name(), least.saturating_sub(prefix.tokens).to_string()));
    }
    let mut members = Vec::new();
    Json(scan.body()).members(|key, value| {
        if changes.iter().all(|(name, _)| name.as_bytes() != key) {
            members.push(format!(
                "{}:{}",
                Value::from(String::from_utf8_lossy(key)),
                String::from_utf8_lossy(value.0)
            ));
        }
    });
    members.extend(changes.iter().map(|(name, value)| format!("\"{name}\":{value}")));
    Some(format!("{{{}}}", members.join(",")).into_bytes())
}

/// The field that holds the prompt, and its JSON with `prefix` at the end.
fn extend_prompt(scan: &Scan, engine: &Continuation, prefix: &Prefix) -> Option<(Field, String)> {
    if scan.endpoint == Endpoint::Completions {
        let prompt = parse(scan.get(Field::Prompt)?);
        let prompt = prompt.as_str().or(prompt[0].as_str())?;
        return Some((Field::Prompt, Value::from(format!("{prompt}{}", prefix.text)).to_string()));
    }
    let field = if scan.endpoint == Endpoint::Responses { Field::Input } else { Field::Messages };
    let conversation = scan.get(field)?;
    let mut turns = Vec::new();
    match conversation.text() {
        Some(question) => turns.push(json!({"role": "user", "content": question}).to_string()),
        None => conversation.items(|turn| turns.push(String::from_utf8_lossy(turn.0).into_owned())),
    }
    let mut text = prefix.text.clone();
    if is_prefill(scan, engine, Json(turns.last()?.as_bytes()))? {
        text.insert_str(0, &sole_text(Json(turns.pop()?.as_bytes()))?);
    }
    let mut answer = json!({"role": "assistant", "content": text});
    if scan.endpoint == Endpoint::Responses {
        let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
        answer = json!({"type": "message", "id": "msg_resumed", "role": "assistant", "status": "in_progress", "content": content});
    }
    if let Some((name, reasoning)) = &prefix.reasoning {
        answer[name] = reasoning.as_str().into();
    }
    turns.push(answer.to_string());
    Some((field, format!("[{}]", turns.join(","))))
}

/// Whether the client's own last turn is the start of the answer. `None` if the answer is no turn at all.
fn is_prefill(scan: &Scan, engine: &Continuation, last: Json<'_>) -> Option<bool> {
    let is = |field, value: &str| last.get(field).and_then(Json::text).is_some_and(|text| text == value);
    let body = Json(scan.body());
    let is_asked = body.get("continue_final_message").is_some_and(|value| value.0 != b"false")
        || is("status", "in_progress")
        || is("status", "incomplete");
    if is("role", "assistant") && (is_asked || engine.is_default) {
        return Some(true);
    }
    (!is_asked && body.get("add_generation_prompt").is_none_or(Json::is_true)).then_some(false)
}

fn sole_text(turn: Json<'_>) -> Option<String> {
    let content = parse(turn.get("content")?);
    let text = match content.as_array().map(Vec::as_slice) {
        Some([part]) => &part["text"],
        _ => &content,
    };
    text.as_str().map(str::to_owned)
}
