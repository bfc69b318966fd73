//! Watches a streamed answer go by. Whole events are passed on unchanged, apart from a usage event
//! that only the gateway asked for; the terminator is held so that the request can be settled first.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::added_usage::AddedUsage;
use super::error::{failure_code, response_failed};
use super::json::{self, Json, Reader};
use super::sse::{Boundary, Event};
use super::{Endpoint, ReplicaError, Report, UsageFinder, ollama};

/// The state of one stream.
#[derive(Debug, Default)]
pub struct Watcher {
    pub report: Report,
    /// Events that carried output. The first is the first token.
    pub events: u32,
    /// There has been more than an opening, such as a chunk with only a role, that is no loss to a client.
    pub has_output: bool,
    /// Passes on nothing from the chunk in which the engine gives up, so that another can go on in its place.
    pub hides_abort: bool,
    /// The event that ended the stream: its terminator, or an error. Not yet passed on.
    pub terminator: Option<Vec<u8>>,
    /// The stream has used `id:`, after which a comment makes OpenAI's Python SDK raise.
    pub has_ids: bool,
    /// Takes an opening chunk that has only a role for no token. Engines send theirs with the first
    /// token, but another server may send it at once.
    pub awaits_text: bool,
    endpoint: Endpoint,
    hide_usage: bool,
    added_usage: AddedUsage,
    boundary: Boundary,
    /// The start of an event whose end has not come. At most `MAX_EVENT` plus one read.
    partial: Vec<u8>,
    /// The current event outgrew `MAX_EVENT`, and is being passed on with only its usage read.
    oversized: Option<Box<UsageFinder>>,
}

const MAX_EVENT: usize = 1 << 20;

/// No API opens with more events than this. Any more say something, such as how far a prefill has come.
const MAX_OPENING_EVENTS: u32 = 2;

/// A chunk is parsed only if one of these keys has a value in it, which spares nearly all of them.
static NOTABLE: LazyLock<[Finder<'static>; 3]> =
    LazyLock::new(|| ["\"finish_reason\"", "\"usage\"", "\"error\""].map(Finder::new));

impl Watcher {
    pub fn new(endpoint: Endpoint, hide_usage: bool) -> Self {
        Self { endpoint, hide_usage, ..Self::default() }
    }

    /// Takes the next bytes of the stream, and appends to `out` what the client should get now.
    pub fn feed(&mut self, mut bytes: &[u8], out: &mut Vec<u8>) {
        while self.terminator.is_none() && !bytes.is_empty() {
            let Some(length) = self.event_length(bytes) else {
                return self.hold(bytes, out);
            };
            let (end, rest) = bytes.split_at(length);
            bytes = rest;
            if let Some(mut finder) = self.oversized.take() {
                finder.feed(end, &mut self.report.usage);
                out.extend_from_slice(end);
            } else if self.partial.is_empty() {
                self.event(end, out);
            } else {
                let mut whole = std::mem::take(&mut self.partial);
                whole.extend_from_slice(end);
                self.event(&whole, out);
            }
        }
    }

    /// Takes the clean end of the stream. A last event that lacks only its blank line is given one.
    pub fn close(&mut self, out: &mut Vec<u8>) {
        let mut last = std::mem::take(&mut self.partial);
        if self.endpoint.is_ollama() {
            return ollama::close(self, last, out);
        }
        let is_whole = |data: &[u8]| data == b"[DONE]" || Json(data).members(|_, _| ());
        if self.terminator.is_none() && Event::parse(&last).data.is_some_and(|data| is_whole(&data)) {
            last.truncate(last.trim_ascii_end().len());
            last.extend_from_slice(b"\n\n");
            self.event(&last, out);
        }
        self.release(out);
    }

    /// Whether a chunk with a finish reason is kept back for the usage event that should follow at once.
    pub fn awaits_usage(&self) -> bool {
        self.added_usage.is_holding()
    }

    /// Passes that chunk on without waiting any longer.
    pub fn release(&mut self, out: &mut Vec<u8>) {
        self.added_usage.release(out);
    }

    /// How many of `bytes` belong to the current event, if it ends within them.
    fn event_length(&mut self, bytes: &[u8]) -> Option<usize> {
        if self.endpoint.is_ollama() {
            Some(memchr::memchr(b'\n', bytes)? + 1)
        } else {
            self.boundary.find(bytes)
        }
    }

    fn hold(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        if let Some(finder) = &mut self.oversized {
            finder.feed(bytes, &mut self.report.usage);
            return out.extend_from_slice(bytes);
        }
        self.partial.extend_from_slice(bytes);
        if self.partial.len() > MAX_EVENT {
            self.spill(out);
        }
    }

    /// The memory that an unfinished event takes.
    pub fn held(&self) -> usize {
        self.partial.capacity()
    }

    /// Passes on the unfinished event as it comes, with only its usage read.
    pub fn spill(&mut self, out: &mut Vec<u8>) {
        self.release(out);
        let start = std::mem::take(&mut self.partial);
        self.oversized.insert(Box::default()).feed(&start, &mut self.report.usage);
        self.has_output = true;
        self.events = self.events.saturating_add(1);
        // The last event of the Responses API repeats the whole answer, so it is the likeliest to be this long.
        self.report.finished += u32::from(Event::parse(&start).name == b"response.completed");
        out.extend_from_slice(&start);
    }

    fn event(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        if self.endpoint.is_ollama() {
            return ollama::line(self, bytes, out);
        }
        let event = Event::parse(bytes);
        self.has_ids |= event.has_id;
        let Some(data) = event.data.as_deref() else {
            self.release(out);
            return out.extend_from_slice(bytes);
        };
        let (had_output, finished) = (self.has_output, self.report.finished);
        let kind = match data {
            b"[DONE]" => Kind::End,
            _ if self.endpoint.has_choices() => self.chunk(data),
            _ if self.endpoint.is_opaque() => {
                // Only its usage and its errors are understood.
                self.chunk(data);
                Kind::Output
            }
            _ => self.typed(event.name, Json(data)),
        };
        if event.name == b"error" && self.report.error.is_none() {
            self.report.error = Some(ReplicaError { status: 500, body: data.to_vec() });
        }
        let is_given_up = self.report.aborted && (self.hides_abort || !self.has_output);
        if kind == Kind::Usage && self.hide_usage && self.report.error.is_none() && !is_given_up {
            return self.added_usage.hide(Json(data), self.endpoint, out);
        }
        self.release(out);
        if kind == Kind::End || self.report.error.is_some() {
            let mut terminator = bytes.to_vec();
            if self.endpoint == Endpoint::Responses
                && let Some(error) = self.report.error.as_ref().filter(|_| kind != Kind::End)
            {
                // The stream is not read past its error, so the engine's own last event would be lost.
                let message = super::error_message(&error.body).unwrap_or_default();
                let stated = Json(&error.body)
                    .get("error")
                    .unwrap_or(Json(&error.body))
                    .get("code")
                    .and_then(Json::text);
                let code = stated.as_deref().unwrap_or(failure_code("server_error", error.status));
                terminator
                    .extend(response_failed(self.report.response_id.as_deref(), code, &message).bytes());
            }
            self.terminator = Some(terminator);
            return;
        }
        if is_given_up {
            return;
        }
        if kind == Kind::Output {
            self.events = self.events.saturating_add(1);
            self.has_output = self.has_output || self.events > MAX_OPENING_EVENTS || !is_opening(Json(data));
        }
        let may_be_last = self.hide_usage && had_output && self.report.finished > finished;
        if !(may_be_last && self.added_usage.hold(bytes, data)) {
            out.extend_from_slice(bytes);
        }
    }

    /// An event of the chat or completions API.
    fn chunk(&mut self, data: &[u8]) -> Kind {
        let has_value = |key: &Finder<'_>| {
            key.find_iter(data).any(|at| {
                let after = data[at + key.needle().len()..].trim_ascii_start();
                !after.strip_prefix(b":").is_some_and(|value| value.trim_ascii_start().starts_with(b"null"))
            })
        };
        if NOTABLE.iter().any(has_value) && self.report.read(Json(data)) {
            Kind::Usage
        } else if self.awaits_text && self.events == 0 && is_opening(Json(data)) {
            Kind::Other
        } else {
            Kind::Output
        }
    }

    /// An event of the Responses or Messages API.
    fn typed(&mut self, name: &[u8], data: Json<'_>) -> Kind {
        let stated = if name.is_empty() { data.get("type").and_then(Json::text) } else { None };
        let name = stated.as_deref().map_or(name, str::as_bytes);
        let kind = match name {
            // These close what has had no text, as before an abort.
            _ if !self.has_output && (name.ends_with(b".done") || name == b"content_block_stop") => {
                return Kind::Other;
            }
            b"response.created" | b"response.queued" | b"response.in_progress" => Kind::Other,
            b"message_start" | b"message_delta" | b"ping" | b"error" | b"" => Kind::Other,
            b"response.completed" | b"response.incomplete" | b"response.failed" | b"message_stop" => {
                Kind::End
            }
            _ => return Kind::Output,
        };
        self.report.read(data);
        match name {
            b"message_start" => self.report.open(),
            b"message_stop" => self.report.close(),
            _ => (),
        }
        kind
    }
}

/// Whether an event only announces output, or is no event of any API. Every stream asks this, so it reads in one pass.
fn is_opening(data: Json<'_>) -> bool {
    const ANNOUNCEMENTS: [&[u8]; 3] =
        [b"\"content_block_start\"", b"\"response.output_item.added\"", b"\"response.content_part.added\""];
    let (mut has_choices, mut announces, mut has_text) = (false, false, false);
    let read = Reader::new(data.0).object(|reader, key| match key {
        b"choices" => {
            has_choices = true;
            reader.array(|reader| find_text(reader, &mut has_text))
        }
        _ => reader.value().map(|value| announces |= key == b"type" && ANNOUNCEMENTS.contains(&value.0)),
    });
    !has_text && (read.is_err() || announces || has_choices)
}

/// Reads one choice.
fn find_text(reader: &mut Reader<'_>, found: &mut bool) -> json::Result {
    let says_something = |value: Json<'_>| !matches!(value.0, b"null" | b"\"\"" | b"[]");
    reader.object(|reader, key| match key {
        b"delta" if reader.peek() == Some(b'{') => reader.object(|reader, key| {
            reader.value().map(|value| *found |= key != b"role" && says_something(value))
        }),
        _ => reader.value().map(|value| *found |= key == b"text" && says_something(value)),
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Output,
    Usage,
    Other,
    End,
}
