//! What is read from a request to Ollama's own routes, and the edits that hold it to its limits.

use crate::api::json::Json;
use crate::api::{ApiError, Code, Edits, Field, Scan};
use crate::engine::OLLAMA_LOADING_OPTIONS;

const OPTIONS: Field = Field::Ollama("options");
const KEEP_ALIVE: Field = Field::Ollama("keep_alive");
const TEMPLATE: Field = Field::Ollama("template");
/// The tokens of earlier turns, as `/api/generate` gave them out.
pub const CONTEXT: Field = Field::Ollama("context");
pub const IMAGES: Field = Field::Ollama("images");

const MAX_OUTPUT: &str = "num_predict";

/// The field that `key` names on these routes alone.
pub fn field(key: &[u8]) -> Option<Field> {
    [OPTIONS, KEEP_ALIVE, TEMPLATE, CONTEXT, IMAGES].into_iter().find(|field| field.name().as_bytes() == key)
}

/// Anything below 1 means no maximum.
pub fn max_output(scan: &Scan) -> Option<u32> {
    option(scan, MAX_OUTPUT)?.count().filter(|tokens| *tokens > 0)
}

pub fn is_deterministic(scan: &Scan) -> bool {
    let number = |name| option(scan, name).and_then(Json::number);
    number("temperature") == Some(0.0) || number("seed").is_some_and(|seed| seed >= 0.0)
}

/// Takes out the controls that are not `allowed`, and holds the output to `cap`. Returns the names of what it took out.
pub fn edits(
    scan: &Scan,
    cap: Option<u32>,
    allowed: &[String],
    edits: &mut Edits,
) -> Result<Vec<&'static str>, ApiError> {
    let is_allowed = |name: &str| allowed.iter().any(|allowed| allowed == name);
    let mut removed = Vec::new();
    for control in [KEEP_ALIVE, TEMPLATE] {
        if states(scan, control) && !is_allowed(control.name()) {
            edits.remove(control);
            removed.push(control.name());
        }
    }
    let has_work =
        [Field::Prompt, Field::Messages, Field::Input].into_iter().any(|field| states(scan, field));
    if removed.contains(&KEEP_ALIVE.name()) && !has_work {
        // With the field taken out, a request to unload the model would load it.
        return Err(Code::NotAllowed.because(
            "A request with keep_alive and no prompt only loads or unloads a model, which is left to the operator.",
        ));
    }

    let cap = cap.filter(|_| scan.endpoint.generates());
    let removed_fields = removed.len();
    let mut kept = String::new();
    // Unlike the fields of a request, options are matched in their exact spelling.
    let is_object =
        scan.get(OPTIONS).unwrap_or(Json(b"{}")).members(|key, value| {
            match OLLAMA_LOADING_OPTIONS.iter().find(|name| name.as_bytes() == key && !is_allowed(name)) {
                Some(name) if removed.contains(name) => (),
                Some(name) => removed.push(name),
                None if cap.is_some() && key == MAX_OUTPUT.as_bytes() => (),
                None => {
                    let key = serde_json::Value::from(String::from_utf8_lossy(key));
                    kept += &format!("{key}:{},", String::from_utf8_lossy(value.0));
                }
            }
        });
    if !is_object {
        return Err(Code::InvalidRequest.because("`options` must be a JSON object."));
    }
    if let Some(cap) = cap {
        kept += &format!("\"{MAX_OUTPUT}\":{}", max_output(scan).map_or(cap, |stated| stated.min(cap)));
    }
    if cap.is_some() || removed.len() > removed_fields {
        edits.set(OPTIONS, format!("{{{}}}", kept.trim_end_matches(',')));
    }
    Ok(removed)
}

fn option<'a>(scan: &'a Scan, name: &str) -> Option<Json<'a>> {
    scan.get(OPTIONS)?.get(name)
}

/// Go's clients send the fields that they do not use as empty values.
fn states(scan: &Scan, field: Field) -> bool {
    let is_empty_list = |value: &[u8]| value.strip_prefix(b"[").is_some_and(|rest| rest.trim_ascii() == b"]");
    scan.get(field).is_some_and(|value| value.0 != b"\"\"" && !is_empty_list(value.0))
}
