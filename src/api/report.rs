//! What a replica says about its own answer: usage, timing, whether it finished, and errors.
//! Anything malformed reads as absent.

use std::time::Duration;

use serde::Serialize;

use super::json::Json;
use crate::engine::{ERROR_PHRASES, TIME_FIELDS};

/// Gathered from a whole body, or from a stream's events one after another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub usage: Usage,
    pub engine: EngineTimes,
    /// How many choices have a finish reason.
    pub finished: u32,
    /// Which of the first 128 do, so that one that repeats its reason counts once.
    finished_choices: u128,
    /// The engine gave a choice up, although the response looks successful.
    pub aborted: bool,
    /// It had `null` for a stop reason, which is all that the Messages API can say of an abort.
    has_null_stop: bool,
    pub error: Option<ReplicaError>,
    /// A whole JSON object was read.
    pub is_object: bool,
    /// It had a list with something in it, as every API's answer has.
    has_list: bool,
    /// The id by which a stored response is continued.
    pub response_id: Option<String>,
}

/// Token counts. `prompt` includes `cached`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    pub prompt: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}

/// The engine's own account of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineTimes {
    pub queue: Option<Duration>,
    pub prefill: Option<Duration>,
    pub decode: Option<Duration>,
}

/// An error inside a 200 response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaError {
    /// The status that it stands for: 500 unless it says.
    pub status: u16,
    pub body: Vec<u8>,
}

/// No context is this long, so a larger count is garbage and must not be charged.
pub(super) const MAX_TOKENS: u32 = 1 << 28;

impl Report {
    /// Reads a response body or one event's data. Returns whether it holds usage and no choice.
    pub fn read(&mut self, data: Json<'_>) -> bool {
        self.read_object(data, true)
    }

    /// Whether what was read looks like an answer, in any of the APIs.
    pub fn is_answer(&self) -> bool {
        self.is_object && (self.has_list || self.finished > 0 || self.response_id.is_some())
    }

    /// Says that what was read only opens the answer, and so could not have a stop reason.
    pub fn open(&mut self) {
        self.has_null_stop = false;
    }

    /// Says that all of the answer has been read.
    pub fn close(&mut self) {
        self.aborted |= self.has_null_stop && self.finished == 0;
    }

    fn read_object(&mut self, data: Json<'_>, outer: bool) -> bool {
        let (mut has_usage, mut has_choice, mut is_response, mut id) = (false, false, false, None);
        self.is_object = data.members(|key, value| {
            self.has_list |= value.0.strip_prefix(b"[").is_some_and(|items| items.trim_ascii_start() != b"]");
            match (key, value.0) {
                (b"stop_reason", b"null") => self.has_null_stop = true,
                (_, b"null" | b"false" | b"\"\"") => (),
                (b"id", _) => id = Some(value),
                (b"object", b"\"response\"") | (b"output", _) => is_response = true,
                (b"usage", _) => {
                    has_usage = true;
                    self.usage.read(value);
                }
                // Cohere's.
                (b"meta", _) => {
                    value.get("billed_units").into_iter().for_each(|units| self.usage.read(units))
                }
                (b"choices", _) => value.items(|choice| {
                    has_choice = true;
                    let (mut reason, mut index) = (None, None);
                    choice.members(|key, value| match key {
                        b"finish_reason" => reason = value.present(),
                        b"index" => index = Some(value),
                        _ => (),
                    });
                    if let Some(reason) = reason {
                        self.finish(reason, index.and_then(Json::count));
                    }
                }),
                (b"stop_reason", _) | (b"status", b"\"completed\"" | b"\"incomplete\"") => {
                    self.finish(value, None)
                }
                (b"status", b"\"cancelled\"") => self.aborted = true,
                (b"error", _) => self.fail(value, data),
                (b"object" | b"type", b"\"error\"") | (b"status", b"\"failed\"") => {
                    self.fail(data.get("error").unwrap_or(data), data);
                }
                (b"response" | b"message" | b"delta" | b"nvext", _) if outer => {
                    _ = self.read_object(value, false)
                }
                _ => self.read_times(key, value),
            }
        });
        if is_response {
            self.response_id = id.and_then(Json::text).filter(|id| id.len() <= 256).map(Into::into);
        }
        has_usage && !has_choice
    }

    fn finish(&mut self, reason: Json<'_>, choice: Option<u32>) {
        let bit = choice.and_then(|index| 1u128.checked_shl(index)).unwrap_or(0);
        match reason.0 {
            b"\"abort\"" | b"\"error\"" => self.aborted = true,
            reason if reason == b"\"\"" || self.finished_choices & bit != 0 => (),
            _ => {
                self.finished = self.finished.saturating_add(1);
                self.finished_choices |= bit;
            }
        }
    }

    fn fail(&mut self, error: Json<'_>, whole: Json<'_>) {
        let stated = error.get("code").and_then(Json::count).filter(|code| (400..600).contains(code));
        let status = stated.unwrap_or_else(|| match error.get("type").and_then(Json::text).as_deref() {
            Some("invalid_request_error" | "BadRequestError") => 400,
            Some("overloaded_error") => 529,
            _ => status_by_message(error).unwrap_or(500),
        });
        self.error = Some(ReplicaError { status: status as u16, body: whole.0.to_vec() });
    }

    fn read_times(&mut self, key: &[u8], times: Json<'_>) {
        let Some((_, keys)) = TIME_FIELDS.iter().find(|(name, _)| *name == key) else { return };
        let [queue, prefill, decode] = keys.map(|key| {
            let ms = times.get(key)?.number().filter(|ms| (0.0..1e8).contains(ms))?;
            Some(Duration::from_secs_f64(ms / 1e3))
        });
        self.engine = EngineTimes { queue, prefill, decode };
        self.usage.cached = self.usage.cached.or_else(|| tokens(times.get("cache_n")?));
    }
}

fn status_by_message(error: Json<'_>) -> Option<u32> {
    let message = error.get("message")?.text()?;
    ERROR_PHRASES.iter().find(|(phrase, _)| message.contains(phrase)).map(|(_, status)| *status)
}

/// What an error body says, in any engine's shape, cut to a sentence or two.
pub fn error_message(body: &[u8]) -> Option<String> {
    let error = Json(body).get("error").unwrap_or(Json(body));
    Some(error.get("message").unwrap_or(error).text()?.chars().take(400).collect())
}

impl Usage {
    /// The usage of a whole answer, given that of its continuation, whose prompt ended in the `earlier` output.
    pub fn after(self, earlier: Self) -> Self {
        let written = earlier.output.unwrap_or(0);
        let prompt = earlier.prompt.or(self.prompt.map(|tokens| tokens.saturating_sub(written)));
        let cached = if earlier.prompt.is_some() { earlier.cached } else { self.cached.min(prompt) };
        Self { prompt, cached, output: self.output.map(|tokens| tokens.saturating_add(written)) }
    }

    /// Reads OpenAI's, Anthropic's or a reranker's usage object, on top of what is known.
    pub fn read(&mut self, usage: Json<'_>) {
        let (mut prompt, mut total, mut outside_prompt) = (None, None, 0);
        usage.members(|key, value| match key {
            b"prompt_tokens" | b"input_tokens" => prompt = tokens(value),
            b"completion_tokens" | b"output_tokens" => self.output = tokens(value).or(self.output),
            b"total_tokens" => total = tokens(value),
            b"prompt_tokens_details" | b"input_tokens_details" => {
                self.cached = value.get("cached_tokens").and_then(tokens).or(self.cached);
            }
            // Anthropic counts these beside `input_tokens`, not within.
            b"cache_read_input_tokens" | b"cache_creation_input_tokens" => {
                outside_prompt = tokens(value).unwrap_or(0).saturating_add(outside_prompt);
                if key == b"cache_read_input_tokens" {
                    self.cached = tokens(value).or(self.cached);
                }
            }
            _ => (),
        });
        let prompt = prompt.or(total.filter(|_| self.output.is_none()));
        self.prompt = prompt.map(|tokens| tokens.saturating_add(outside_prompt)).max(self.prompt);
    }
}

pub(super) fn tokens(value: Json<'_>) -> Option<u32> {
    value.count().filter(|count| *count <= MAX_TOKENS)
}
