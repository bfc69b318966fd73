//! Sessions in kv-cache-tester's format, with `hash_ids` or with the shorter `hash_runs`.

use std::collections::HashMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Number;
use serde_json::value::RawValue;

use super::{BlockRun, RecordedTurn, Session};
use crate::input::{hint, json, line_at};
use crate::lab::workload::trace::{MAX_TOKENS, block_id};

const DEFAULT_BLOCK_TOKENS: u32 = 64;
/// An error quotes this many characters of an id or a bad number.
const QUOTED: usize = 40;

/// Parses every session in a text.
pub(super) fn sessions(text: &str) -> anyhow::Result<Vec<Session>> {
    let mut sessions = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|error| {
            let json::Error { line, problem } = json::Error::new(&error, text);
            anyhow::anyhow!("line {line}, session {}: {problem}", sessions.len() + 1)
        })?;
        for value in parse::<Vec<&RawValue>>(value).unwrap_or_else(|| vec![value]) {
            let place = format!("session {}", sessions.len() + 1);
            sessions.push(session(Object::new(text, value, place)?)?);
        }
    }
    Ok(sessions)
}

fn session(mut object: Object) -> anyhow::Result<Session> {
    if let Some(id) = object.fields.get("id") {
        object.place = format!("{} ({})", object.place, quote(id));
    }
    if object.fields.contains_key("input_length") {
        return Err(object.error(object.whole, "this is a trace of single requests, not of sessions"));
    }
    let block_tokens = object.count("block_size", 1)?.unwrap_or(DEFAULT_BLOCK_TOKENS);
    let tool_tokens = object.count("tool_tokens", 0)?.unwrap_or(0);
    let requests = object.get("requests", "a list", parse::<Vec<&RawValue>>)?;
    let mut turns = Vec::new();
    for (number, request) in (1u64..).zip(object.required("requests", requests)?) {
        let request = Object::new(object.text, request, format!("{}, request {number}", object.place))?;
        let kind = request.fields.get("type").and_then(|kind| parse::<String>(kind));
        if kind.as_deref() != Some("subagent") {
            turns.push(turn(&request, block_tokens)?);
        }
    }
    Ok(Session { block_tokens, tool_tokens, turns })
}

fn turn(request: &Object, block_tokens: u32) -> anyhow::Result<RecordedTurn> {
    let prompt_tokens = request.required("in", request.count("in", 1)?)?;
    let output_tokens = request.required("out", request.count("out", 0)?)?;
    let seconds = |value| Duration::try_from_secs_f64(parse(value)?).ok();
    let pause = request.get("think_time", "a number of seconds from 0 up", seconds)?.unwrap_or_default();
    let runs = request.get("hash_runs", "a list of [first id, count] pairs", runs)?;
    let field = if runs.is_some() { "hash_runs" } else { "hash_ids" };
    let ids = request.get("hash_ids", "a list of numbers", ids)?;
    let blocks = request.required("hash_ids", runs.or(ids))?;
    let count: u64 = blocks.iter().map(|run| u64::from(run.count)).sum();
    if count > prompt_tokens.div_ceil(block_tokens).into() {
        let problem = format!(
            "`{field}` has {count} blocks of {block_tokens} tokens (`block_size`), \
             but `in` is only {prompt_tokens} tokens"
        );
        return Err(request.error(request.whole, &problem));
    }
    Ok(RecordedTurn { pause, prompt_tokens, output_tokens, blocks })
}

fn runs(value: &RawValue) -> Option<Vec<BlockRun>> {
    let run = |[first, count]: &[Number; 2]| {
        Some(BlockRun { first: block_id(first), count: whole(count.as_f64()?, 0)? })
    };
    parse::<Vec<[Number; 2]>>(value)?.iter().map(run).collect()
}

fn ids(value: &RawValue) -> Option<Vec<BlockRun>> {
    let ids: Vec<u64> = parse::<Vec<Number>>(value)?.iter().map(block_id).collect();
    let runs = ids.chunk_by(|id, next| id.wrapping_add(1) == *next);
    Some(runs.map(|run| BlockRun { first: run[0], count: run.len() as u32 }).collect())
}

fn whole(value: f64, least: u32) -> Option<u32> {
    (value.fract() == 0.0 && (f64::from(least)..=MAX_TOKENS).contains(&value)).then_some(value as u32)
}

fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}

fn quote(value: &RawValue) -> String {
    let mut characters = value.get().chars().filter(|character| !character.is_control());
    let start: String = characters.by_ref().take(QUOTED).collect();
    if characters.next().is_some() { start + "..." } else { start }
}

/// Text is not repeated, since it may be a prompt.
fn describe(value: &RawValue) -> String {
    match value.get().as_bytes() {
        [b'"', ..] => "text in quotes".into(),
        [b'[', ..] => "this list".into(),
        [b'{', ..] => "keys with values".into(),
        _ => quote(value),
    }
}

/// A JSON object that knows where it stands in the file, so that its errors can say so.
struct Object<'a> {
    text: &'a str,
    whole: &'a RawValue,
    place: String,
    fields: HashMap<String, &'a RawValue>,
}

impl<'a> Object<'a> {
    /// `whole` is borrowed from `text`.
    fn new(text: &'a str, whole: &'a RawValue, place: String) -> anyhow::Result<Self> {
        let mut object = Self { text, whole, place, fields: HashMap::new() };
        let Some(fields) = parse(whole) else {
            return Err(object.error(whole, &format!("expected a JSON object, not {}", describe(whole))));
        };
        object.fields = fields;
        Ok(object)
    }

    /// A field that is absent or null is `None`. One that `read` rejects is an error.
    fn get<T>(
        &self,
        name: &str,
        expected: &str,
        read: impl FnOnce(&'a RawValue) -> Option<T>,
    ) -> anyhow::Result<Option<T>> {
        let Some(&value) = self.fields.get(name).filter(|value| value.get() != "null") else {
            return Ok(None);
        };
        let rejected = || self.error(value, &format!("`{name}` must be {expected}, not {}", describe(value)));
        read(value).map(Some).ok_or_else(rejected)
    }

    fn count(&self, name: &str, least: u32) -> anyhow::Result<Option<u32>> {
        let expected = format!("a whole number of tokens from {least} to {MAX_TOKENS}");
        self.get(name, &expected, |value| whole(parse(value)?, least))
    }

    fn required<T>(&self, name: &str, value: Option<T>) -> anyhow::Result<T> {
        value.ok_or_else(|| {
            let keys: Vec<_> = self.fields.keys().map(String::as_str).collect();
            self.error(self.whole, &format!("`{name}` is missing{}", hint(&keys.join(" "))))
        })
    }

    fn error(&self, at: &RawValue, problem: &str) -> anyhow::Error {
        let offset = at.get().as_ptr().addr().saturating_sub(self.text.as_ptr().addr());
        let line = line_at(self.text, offset);
        anyhow::anyhow!("line {line}, {}: {problem}", self.place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_and_packed_formats_agree_and_leave_out_sub_agents() {
        let published = r#"{"id": "a", "block_size": 64, "tool_tokens": 70, "models": ["m"], "requests": [
            {"type": "n", "in": 200, "out": 9, "hash_ids": [1, 2, 3], "think_time": 0.0},
            {"type": "subagent", "requests": [{"in": 64, "out": 1, "hash_ids": [4]}]},
            {"type": "s", "in": 260.0, "out": 0, "hash_ids": [1, 2, 5, 6], "think_time": 2.5}]}"#;
        let packed = r#"{"tool_tokens": 70, "requests": [{"in": 200, "out": 9, "hash_runs": [[1, 3]]},
            {"in": 260, "out": 0, "hash_runs": [[1, 2], [5, 2]], "think_time": 2.5}]}"#;
        let read = sessions(published).unwrap();
        assert_eq!(read, sessions(packed).unwrap());
        assert_eq!(read[0].turns[1].block_ids().collect::<Vec<_>>(), [1, 2, 5, 6]);
        assert_eq!(read[0].turns[1].pause, Duration::from_millis(2500));
        assert_eq!(sessions(&format!("[{packed},{packed}]\n{packed}")).unwrap().len(), 3);
    }

    #[test]
    fn a_bad_request_is_an_error_that_names_its_place() {
        for (bad, problem) in [
            (r#"7"#, "expected a JSON object, not 7"),
            (r#"{"out": 1, "hash_ids": []}"#, "`in` is missing"),
            (r#"{"in": 1, "out": 1}"#, "`hash_ids` is missing"),
            (r#"{"in": "9", "out": 1, "hash_ids": []}"#, "`in` must be a whole number"),
            (r#"{"in": 1e12, "out": 1, "hash_ids": []}"#, "`in` must be a whole number"),
            (r#"{"in": 1, "out": -1, "hash_ids": []}"#, "`out` must be a whole number"),
            (r#"{"in": 1, "out": 1, "hash_ids": [], "think_time": -1}"#, "`think_time` must be"),
            (r#"{"in": 1, "out": 1, "hash_ids": [], "think_time": 1e300}"#, "`think_time` must be"),
            (r#"{"in": 1, "out": 1, "hash_ids": ["a"]}"#, "`hash_ids` must be a list of numbers"),
            (r#"{"in": 1, "out": 1, "hash_runs": [[1, 1e15]]}"#, "`hash_runs` must be a list of"),
            (r#"{"in": 64, "out": 1, "hash_runs": [[1, 9000000]]}"#, "`hash_runs` has 9000000 blocks"),
        ] {
            let good = r#"{"in": 1, "out": 1, "hash_ids": []}"#;
            let text = format!("{{\"requests\": []}}\n{{\"id\": \"b\", \"requests\": [{good},\n{bad}]}}");
            let error = sessions(&text).unwrap_err().to_string();
            assert!(
                error.starts_with(&format!("line 3, session 2 (\"b\"), request 2: {problem}")),
                "{error}"
            );
        }
    }

    #[test]
    fn a_bad_session_is_an_error_that_names_its_line() {
        for (bad, problem) in [
            (r#"{"block_size": 0, "requests": []}"#, "line 2, session 1: `block_size` must be"),
            (r#"{"id": 4}"#, "line 2, session 1 (4): `requests` is missing"),
            (r#"{"timestamp": 0, "input_length": 9}"#, "line 2, session 1: this is a trace"),
            (r#"{"requests": [{"in""#, "cut short"),
            ("<html>", "line 2, session 1: it is not valid JSON: expected value"),
            ("{\"requests\":\u{a0}[]}", "a non-breaking space"),
            ("{\"requests\u{200b}\": []}", "a zero-width space"),
            (r#"{"requests": ["a prompt"]}"#, "expected a JSON object, not text in quotes"),
        ] {
            let error = sessions(&format!("\n{bad}")).unwrap_err().to_string();
            assert!(error.contains(problem), "{error}");
        }
    }
}
