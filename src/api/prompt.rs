//! A request's prompt as normalised text, in the order that chat templates render it, so that two JSON
//! spellings of one prompt read the same and a longer conversation starts with the shorter one.

use super::json::{Reader, Result, integer};
use super::{Field, Scan};

/// Receives a prompt.
pub trait PromptSink {
    fn text(&mut self, text: &[u8]);
    /// An image, sound or file, whose length says nothing about its tokens.
    fn media(&mut self, data: &[u8]);
}

const PARTS: [Field; 7] = [
    Field::System,
    Field::Instructions,
    Field::Messages,
    Field::Input,
    Field::Prompt,
    Field::Query,
    Field::Documents,
];

/// The members of a message that follow its content, in this order whatever order they came in.
const TRAILERS: [&[u8]; 6] = [b"role", b"name", b"tool_calls", b"arguments", b"input", b"output"];

impl Scan {
    /// Feeds the whole prompt to `sink`.
    pub fn prompt(&self, sink: &mut impl PromptSink) {
        // The body was validated, so reading cannot fail.
        if let Some(tools) = self.get(Field::Tools) {
            let _ = everything(&mut Reader::new(tools.0), sink);
        }
        for part in PARTS.into_iter().filter_map(|field| self.get(field)) {
            let _ = content(&mut Reader::new(part.0), sink);
        }
    }

    /// Feeds the part that every turn of one conversation repeats: up to its first user message.
    /// A prompt that has no turns is a conversation of its own.
    pub fn opening(&self, sink: &mut impl PromptSink) {
        let mut found_user = false;
        if let Some(turns) = self.get(Field::Messages).or(self.get(Field::Input)) {
            turns.items(|message| {
                if !found_user && let Some(role) = message.get("role") {
                    let _ = content(&mut Reader::new(message.0), sink);
                    found_user = role.text().is_some_and(|role| role == "user");
                }
            });
        }
        if !found_user {
            self.prompt(sink);
        }
    }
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
                b"content" | b"text" => content(reader, sink),
                b"image_url" | b"video_url" | b"audio_url" | b"input_audio" | b"source" | b"file"
                | b"file_data" => reader.value().map(|media| sink.media(media.0)),
                _ => reader.value().map(|value| {
                    if let Some(place) = TRAILERS.iter().position(|name| *name == key) {
                        trailers[place] = value.present();
                    }
                }),
            })?;
            trailers.into_iter().flatten().try_for_each(|value| everything(&mut Reader::new(value.0), sink))
        }
        _ => reader.value().map(|value| {
            if value.0.first().is_some_and(u8::is_ascii_digit) {
                sink.text(&integer(value.0, value.0.len()).to_le_bytes());
            }
        }),
    }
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
