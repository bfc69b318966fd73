//! A request's prompt as normalised text, in the order that chat templates render it, so that two JSON
//! spellings of one prompt read the same and a longer conversation starts with the shorter one.

use super::json::{Json, Reader, Result, integer};
use super::scan::OPERANDS;
use super::{Field, Scan, ollama};

/// Receives a prompt.
pub trait PromptSink {
    fn text(&mut self, text: &[u8]);
    /// An image, sound or file, whose length says nothing about its tokens.
    fn media(&mut self, data: &[u8]);
    /// An earlier turn's reasoning, which some chat templates leave out.
    fn reasoning(&mut self, text: &[u8]) {
        self.text(text);
    }
}

/// Those that follow the system prompt.
const PARTS: [Field; 7] = [
    Field::Instructions,
    Field::Messages,
    Field::Input,
    Field::Prompt,
    Field::Query,
    Field::Documents,
    Field::Suffix,
];

/// The members of a message that follow its content, in this order whatever order they came in.
const TRAILERS: [&[u8]; 10] = [
    b"role",
    b"name",
    b"tool_calls",
    b"arguments",
    b"input",
    b"output",
    b"reasoning",
    b"reasoning_content",
    b"thinking",
    b"summary",
];

/// The members of a message or a part that hold an image, a sound, a video or a file, in any engine's spelling.
#[rustfmt::skip]
const MEDIA: [&[u8]; 16] = [
    b"image_url", b"image", b"image_embeds", b"video_url", b"video", b"input_video", b"audio_url", b"audio", b"input_audio",
    b"audio_embeds", b"file", b"file_data", b"file_url", b"file_id", b"source", b"result",
];

/// An unknown member of a message that is no longer than this is taken for an id or a marker, which is not rendered.
const MAX_LABEL_BYTES: usize = 128;

/// Long members that only their provider can read.
const SEALED: [&[u8]; 3] = [b"signature", b"encrypted_content", b"logprobs"];

/// Claude Code's first system block, which can differ between turns and which vLLM drops. A long block is not that one.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
const MAX_BILLING_BYTES: usize = 512;

/// How the user messages begin in which Codex describes its folder, ahead of the question.
const PREAMBLES: [&str; 3] = ["<environment_context>", "<user_instructions>", "# AGENTS.md instructions"];

impl Field {
    pub(super) fn is_prompt(self) -> bool {
        PARTS.contains(&self) || matches!(self, Self::Operand(_))
    }
}

impl Scan {
    /// Feeds the whole prompt to `sink`.
    pub fn prompt(&self, sink: &mut impl PromptSink) {
        // The body was validated, so reading cannot fail.
        if let Some(stored) = self.get(Field::PreviousResponse).or(self.get(Field::Conversation)) {
            sink.media(stored.0);
        }
        for mut whole in
            [Field::TemplateArguments, Field::Tools].into_iter().filter_map(|field| self.read(field))
        {
            let _ = everything(&mut whole, sink);
        }
        if let Some(images) = self.get(ollama::IMAGES) {
            images.items(|image| sink.media(image.0));
        }
        if let Some(context) = self.get(ollama::CONTEXT) {
            let _ = content(&mut Reader::new(context.0), sink);
        }
        if let Some(system) = self.get(Field::System) {
            system_prompt(system, sink);
        }
        for mut part in PARTS.into_iter().filter_map(|field| self.read(field)) {
            let _ = content(&mut part, sink);
        }
        if !self.endpoint.generates() {
            for operand in OPERANDS.into_iter().filter_map(|name| self.get(Field::Operand(name))) {
                let _ = content(&mut Reader::new(operand.0), sink);
            }
            for file in self.files() {
                sink.media(file);
            }
        }
    }

    /// Whether the engine will compute the whole prompt, whatever it has cached.
    pub fn skips_cache(&self) -> bool {
        let is_on = |field| self.get(field).is_some_and(|value| value.0 != b"false");
        is_on(Field::PromptLogprobs)
            || is_on(Field::Echo) && is_on(Field::Logprobs)
            || self.get(Field::CachePrompt).is_some_and(|value| value.0 == b"false")
    }

    /// Feeds the part that every turn of one conversation repeats: up to the first message that its user wrote.
    /// A prompt that has no turns is a conversation of its own.
    pub fn opening(&self, sink: &mut impl PromptSink) {
        let mut found_user = false;
        if let Some(turns) = self.get(Field::Messages).or(self.get(Field::Input)) {
            turns.items(|message| {
                if !found_user && let Some(role) = message.get("role") {
                    let _ = content(&mut Reader::new(message.0), sink);
                    found_user = role.text().is_some_and(|role| role == "user") && !is_preamble(message);
                }
            });
        }
        if !found_user {
            self.prompt(sink);
        }
    }
}

fn system_prompt(system: Json<'_>, sink: &mut impl PromptSink) {
    let reader = &mut Reader::new(system.0);
    let mut is_first = true;
    // The body was validated, so reading cannot fail.
    let _ = match reader.peek() {
        Some(b'[') => reader.array(|reader| {
            if !std::mem::take(&mut is_first) {
                return content(reader, sink);
            }
            let block = reader.value()?;
            if block.0.len() <= MAX_BILLING_BYTES && begins_with(block, &[BILLING_LINE]) {
                return Ok(());
            }
            content(&mut Reader::new(block.0), sink)
        }),
        _ => content(reader, sink),
    };
}

fn is_preamble(message: Json<'_>) -> bool {
    let Some(parts) = message.get("content") else { return false };
    let mut found = false;
    parts.items(|part| found |= begins_with(part, &PREAMBLES));
    found
}

/// Whether a content part's text begins in one of these ways.
fn begins_with(part: Json<'_>, starts: &[&str]) -> bool {
    let text = part.get("text").and_then(Json::text);
    text.is_some_and(|text| starts.iter().any(|start| text.starts_with(start)))
}

/// A string, a token id, a message, a content part, or a list of any of these.
fn content(reader: &mut Reader<'_>, sink: &mut impl PromptSink) -> Result {
    match reader.peek() {
        Some(b'"') => reader.string(|text| sink.text(text)),
        Some(b'[') => reader.array(|reader| {
            reader.integers(|ids| sink.text(ids));
            content(reader, sink)
        }),
        Some(b'{') => {
            let mut trailers = [None; TRAILERS.len()];
            reader.object(|reader, key| match key {
                b"content" | b"text" | b"prompt_string" => content(reader, sink),
                b"images" | b"multimodal_data" => {
                    reader.value().map(|list| list.items(|media| sink.media(media.0)))
                }
                _ if MEDIA.contains(&key) => media(reader.value()?, sink),
                _ => reader.value().map(|value| {
                    if let Some(place) = TRAILERS.iter().position(|name| *name == key) {
                        trailers[place] = value.present();
                    } else if is_long(value) && !SEALED.contains(&key) {
                        // Some template may render it. The body was validated, so reading cannot fail.
                        let _ = everything(&mut Reader::new(value.0), sink);
                    }
                }),
            })?;
            let mut present =
                TRAILERS.into_iter().zip(trailers).filter_map(|(key, value)| Some((key, value?)));
            present.try_for_each(|(key, value)| trailer(key, value, sink))
        }
        _ => reader.value().map(|value| {
            if value.0.first().is_some_and(u8::is_ascii_digit) {
                sink.text(&integer(value.0, value.0.len()).to_le_bytes());
            }
        }),
    }
}

fn trailer(key: &[u8], value: Json<'_>, sink: &mut impl PromptSink) -> Result {
    let reader = &mut Reader::new(value.0);
    match key {
        // A tool's result is a text, or content parts like those of a message.
        b"output" if is_parts(value) => content(reader, sink),
        b"reasoning" | b"reasoning_content" | b"thinking" if value.0.starts_with(b"\"") => {
            reader.string(|text| sink.reasoning(text))
        }
        b"summary" => {
            value.items(|part| {
                let _ = Reader::new(part.get("text").unwrap_or(part).0).string(|text| sink.reasoning(text));
            });
            Ok(())
        }
        _ => everything(reader, sink),
    }
}

/// By its text, so that all spellings of it agree.
fn is_long(value: Json<'_>) -> bool {
    let mut length = Length(0);
    value.0.len() > MAX_LABEL_BYTES
        && everything(&mut Reader::new(value.0), &mut length).is_ok()
        && length.0 > MAX_LABEL_BYTES
}

struct Length(usize);

impl PromptSink for Length {
    fn text(&mut self, text: &[u8]) {
        self.0 += text.len();
    }

    fn media(&mut self, _: &[u8]) {}
}

fn is_parts(value: Json<'_>) -> bool {
    let mut is_typed = value.get("type").is_some();
    value.items(|part| is_typed |= part.get("type").is_some());
    is_typed
}

fn media(value: Json<'_>, sink: &mut impl PromptSink) -> Result {
    // The Messages API wraps a plain document as it does an image.
    let kind = value.get("type").and_then(Json::text);
    match (kind.as_deref(), value.present()) {
        (Some("text"), _) => content(&mut Reader::new(value.get("data").unwrap_or(value).0), sink)?,
        (Some("content"), _) => content(&mut Reader::new(value.0), sink)?,
        (_, Some(value)) => sink.media(value.0),
        (_, None) => (),
    }
    Ok(())
}

/// Every key and scalar of a value that templates render whole, such as a tool's schema.
fn everything(reader: &mut Reader<'_>, sink: &mut impl PromptSink) -> Result {
    match reader.peek() {
        Some(b'"') => reader.string(|text| sink.text(text)),
        Some(b'[') => reader.array(|reader| everything(reader, sink)),
        Some(b'{') => reader.object(|reader, key| {
            sink.text(key);
            everything(reader, sink)
        }),
        _ => reader.value().map(|value| sink.text(value.0)),
    }
}
