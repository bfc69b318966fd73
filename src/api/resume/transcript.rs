//! What a client has been sent of one answer, over however many replicas it has come from.

use serde_json::Value;

use super::chunks::Chunks;
use super::messages::Blocks;
use super::responses::Items;
use super::text::{Diverged, Prefix, Seam, Written, parse};
use crate::api::json::Json;
use crate::api::sse::{Boundary, Event};
use crate::api::{Endpoint, Usage};

#[derive(Debug)]
pub struct Transcript {
    endpoint: Endpoint,
    shape: Shape,
    written: Written,
    /// `None` while the events come from the first replica, and pass unchanged.
    seam: Option<Seam>,
    /// Events that close the text, until the next shows that the answer did not break there. vLLM sends them
    /// before it says that it has aborted, and a client that had them could be given no more text.
    closing: Vec<u8>,
}

#[derive(Debug)]
enum Shape {
    Chunks(Chunks),
    Blocks(Blocks),
    Items(Box<Items>),
}

const DONE: &[u8] = b"[DONE]";

const CLOSING_EVENTS: [&[u8]; 4] = [
    b"content_block_stop",
    b"response.output_text.done",
    b"response.content_part.done",
    b"response.output_item.done",
];

/// Closing events repeat the text. More than this of them are not held back.
const MAX_CLOSING: usize = 1 << 20;

impl Transcript {
    pub fn new(endpoint: Endpoint) -> Self {
        let shape = match endpoint {
            Endpoint::Messages => Shape::Blocks(Blocks::default()),
            Endpoint::Responses => Shape::Items(Box::default()),
            _ => Shape::Chunks(Chunks::default()),
        };
        Self { endpoint, shape, written: Written::default(), seam: None, closing: Vec::new() }
    }

    /// Notes whole events on their way to the client. Those of a continuation are rewritten, and if one
    /// cannot be, only those before it are left.
    pub fn pass(&mut self, events: &mut Vec<u8>) -> Result<(), Diverged> {
        if self.endpoint.has_choices() {
            return self.pass_now(events);
        }
        if !self.closing.is_empty() {
            events.splice(..0, std::mem::take(&mut self.closing));
        }
        let length =
            split(events).fold(0, |run, event| if is_closing(event) { run + event.len() } else { 0 });
        let mut closing = events.split_off(events.len() - length);
        self.pass_now(events)?;
        if self.is_plain_text() && length <= MAX_CLOSING {
            self.closing = closing;
            return Ok(());
        }
        self.pass_now(&mut closing)?;
        events.extend(closing);
        Ok(())
    }

    /// Passes a `terminator`. Any events that must come before it are appended to `out`.
    pub fn pass_last(&mut self, terminator: &[u8], out: &mut Vec<u8>) -> Result<Vec<u8>, Diverged> {
        let mut events = std::mem::take(&mut self.closing);
        if self.seam.is_none() {
            out.extend(events);
            return Ok(terminator.to_vec());
        }
        events.extend_from_slice(terminator);
        self.pass_now(&mut events)?;
        let last = events.split_off(events.len() - split(&events).last().map_or(0, <[u8]>::len));
        out.extend(events);
        Ok(last)
    }

    /// Whether the rest of the answer follows from its text alone. In the middle of reasoning it does not.
    pub fn is_plain_text(&self) -> bool {
        !self.written.is_unsound
            && (self.written.reasoning.is_empty() || !self.written.text.trim().is_empty())
    }

    /// Whether it lacks nothing but its usage and its terminator.
    pub fn is_finished(&self) -> bool {
        self.written.is_finished
    }

    pub fn bytes(&self) -> usize {
        self.written.text.capacity() + self.written.reasoning.capacity() + self.closing.capacity()
    }

    /// Frees the text so far, without which the answer cannot be continued.
    pub fn forget(&mut self) {
        self.written.text = String::new();
        self.written.reasoning = String::new();
        self.written.is_cut = true;
        self.written.is_unsound = true;
    }

    pub fn prefix(&self, may_trim: bool) -> Prefix {
        self.written.prefix(may_trim && self.endpoint != Endpoint::Completions)
    }

    /// Says that the next events come from a replica that was given `prefix`.
    pub fn join(&mut self, prefix: Prefix, earlier: Usage) {
        self.closing = Vec::new();
        self.seam = Some(Seam { earlier, overlap: prefix.overlap, is_joined: false, is_shifted: false });
    }

    /// Appends the last events of an answer that is finished or has had all of its tokens, and returns its terminator.
    pub fn ending(&self, prompt: u32, output: u32, wants_usage: bool, out: &mut Vec<u8>) -> Vec<u8> {
        let mut events = match &self.shape {
            Shape::Chunks(chunks) => chunks.ending(
                &self.written,
                self.endpoint == Endpoint::Chat,
                wants_usage.then_some((prompt, output)),
            ),
            Shape::Blocks(blocks) => blocks.ending(&self.written, output),
            Shape::Items(items) => items.ending(&self.written, (prompt, output)),
        };
        let last = if self.endpoint.has_choices() { None } else { events.pop() };
        out.extend(events.iter().flat_map(|event| self.encode(event)));
        last.map_or_else(|| b"data: [DONE]\n\n".to_vec(), |event| self.encode(&event))
    }

    fn pass_now(&mut self, events: &mut Vec<u8>) -> Result<(), Diverged> {
        if self.seam.is_none() {
            for bytes in split(events) {
                self.note_bytes(bytes);
            }
            return Ok(());
        }
        let continuation = std::mem::take(events);
        split(&continuation).try_for_each(|bytes| self.stitch(bytes, events))
    }

    fn note_bytes(&mut self, bytes: &[u8]) {
        let event = Event::parse(bytes);
        // A client could ask to go on from an id that the next replica does not know.
        self.written.is_unsound |= event.has_id;
        let Some(data) = event.data.as_deref().filter(|data| *data != DONE).map(Json) else { return };
        let kind = || data.get("type").and_then(Json::text).unwrap_or_default();
        match &mut self.shape {
            Shape::Chunks(chunks) => chunks.note(data, &mut self.written),
            Shape::Blocks(blocks) => blocks.note(&kind(), data, &mut self.written),
            Shape::Items(items) => items.note(&kind(), data, &mut self.written),
        }
    }

    fn stitch(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Diverged> {
        let event = Event::parse(bytes).data.map(|data| parse(Json(&data))).filter(Value::is_object);
        let Some((event, seam)) = event.zip(self.seam.as_mut()) else {
            self.note_bytes(bytes);
            out.extend_from_slice(bytes);
            return Ok(());
        };
        let events = match &self.shape {
            Shape::Chunks(chunks) => chunks.stitch(event, seam, &self.written),
            Shape::Blocks(blocks) => blocks.stitch(event, seam),
            // Its last events must repeat all of the text.
            Shape::Items(_) if self.written.is_cut => Err(Diverged),
            Shape::Items(items) => items.stitch(event, seam, &self.written),
        };
        for event in events? {
            let bytes = self.encode(&event);
            self.note_bytes(&bytes);
            out.extend(bytes);
        }
        Ok(())
    }

    fn encode(&self, event: &Value) -> Vec<u8> {
        let is_name = |name: &&str| !self.endpoint.has_choices() && !name.contains(['\r', '\n']);
        match event["type"].as_str().filter(is_name) {
            Some(name) => format!("event: {name}\ndata: {event}\n\n").into_bytes(),
            None => format!("data: {event}\n\n").into_bytes(),
        }
    }
}

fn is_closing(bytes: &[u8]) -> bool {
    let event = Event::parse(bytes);
    if !event.name.is_empty() {
        return CLOSING_EVENTS.contains(&event.name);
    }
    let kind = event.data.as_deref().and_then(|data| Json(data).get("type")?.text());
    kind.is_some_and(|kind| CLOSING_EVENTS.contains(&kind.as_bytes()))
}

/// Each event with its blank line, and then any part of one that was too long to hold.
fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = Boundary::default().find(bytes).unwrap_or(bytes.len());
        bytes.split_off(..length).filter(|event| !event.is_empty())
    })
}
