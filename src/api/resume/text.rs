//! The text that a client has, and the seam between it and its continuation.

use serde_json::Value;

use crate::api::Usage;
use crate::api::json::Json;

#[derive(Debug, Default)]
pub(super) struct Written {
    pub text: String,
    pub reasoning: String,
    /// What the engine calls reasoning in a message.
    pub reasoning_field: &'static str,
    /// The answer has had something other than plain text, or is cut.
    pub is_unsound: bool,
    /// Some of its text is not here, since it could not be read or would make more than `MAX_TEXT`.
    pub is_cut: bool,
    /// It has had its finish reason.
    pub is_finished: bool,
    /// Events that carried text, and how many of the latest had only white space.
    pieces: u32,
    blank_pieces: u32,
    /// One of them looked like more than one token.
    has_long_piece: bool,
}

/// What another replica is given to go on from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefix {
    pub text: String,
    /// The field that holds it, and the reasoning that came before the text.
    pub reasoning: Option<(&'static str, String)>,
    /// One for each event, unless a tokenizer has been asked.
    pub tokens: u32,
    /// Some events seem to have had several tokens, so a tokenizer should be asked.
    pub needs_tokenizer: bool,
    /// White space that the client has, and that the replica may write again.
    pub(super) overlap: String,
}

/// Where a continuation joins what came before.
#[derive(Debug)]
pub(super) struct Seam {
    pub earlier: Usage,
    pub overlap: String,
    /// The continuation's first block or item has been taken into the one that was open.
    pub is_joined: bool,
    /// It began with one of another kind, so all of its own stand one place later.
    pub is_shifted: bool,
}

/// A continuation that cannot be made to follow what the client has.
#[derive(Debug, PartialEq, Eq)]
pub struct Diverged;

const MAX_TEXT: usize = 4 << 20;

/// Few tokens are longer.
const LONGEST_TOKEN: usize = 16;

impl Written {
    pub fn push_text(&mut self, value: Json<'_>) {
        if let Some(piece) = self.count(value) {
            self.text.push_str(&piece);
        }
    }

    pub fn push_reasoning(&mut self, field: &'static str, value: Json<'_>) {
        self.is_unsound |= !self.text.is_empty();
        self.reasoning_field = field;
        if let Some(piece) = self.count(value) {
            self.reasoning.push_str(&piece);
        }
    }

    /// A template that `may_trim` drops white space from the end, and its model then writes that again. A
    /// second line break cannot be told from a repeated one, so those are left for the model to write.
    pub fn prefix(&self, may_trim: bool) -> Prefix {
        let kept = if may_trim { self.text.trim_end() } else { &self.text };
        let overlap = &self.text[kept.len()..];
        let is_trimmed = overlap.contains('\n') || kept.is_empty();
        Prefix {
            text: if is_trimmed { kept.into() } else { self.text.clone() },
            reasoning: (!self.reasoning.is_empty()).then(|| (self.reasoning_field, self.reasoning.clone())),
            tokens: self.pieces - if is_trimmed { self.blank_pieces } else { 0 },
            needs_tokenizer: self.has_long_piece,
            overlap: overlap.into(),
        }
    }

    fn count<'a>(&mut self, value: Json<'a>) -> Option<std::borrow::Cow<'a, str>> {
        let piece =
            value.text().filter(|piece| self.text.len() + self.reasoning.len() + piece.len() <= MAX_TEXT);
        self.is_cut |= piece.is_none();
        self.is_unsound |= self.is_cut;
        let piece = piece.filter(|piece| !piece.is_empty())?;
        let word = piece.trim();
        self.pieces += 1;
        self.blank_pieces = if word.is_empty() { self.blank_pieces + 1 } else { 0 };
        self.has_long_piece |=
            word.len() > LONGEST_TOKEN || !word.bytes().all(|byte| byte.is_ascii_graphic());
        Some(piece)
    }
}

impl Seam {
    /// Takes from the start of a continuation's text the white space that the client has already.
    pub fn strip_overlap(&mut self, piece: &mut Value) {
        let Value::String(piece) = piece else { return };
        let same = piece.chars().zip(self.overlap.chars()).take_while(|(new, old)| new == old);
        let length = same.map(|(new, _)| new.len_utf8()).sum();
        piece.drain(..length);
        self.overlap.drain(..if piece.is_empty() { length } else { self.overlap.len() });
    }

    /// Makes a continuation's `usage` that of the whole answer. It gains no field.
    pub fn add_up(&self, usage: &mut Value) {
        let mut own = Usage::default();
        own.read(Json(usage.to_string().as_bytes()));
        let Usage { prompt, cached, output } = own.after(self.earlier);
        // Anthropic counts cached tokens beside `input_tokens`, not within.
        let is_beside = usage.get("cache_read_input_tokens").is_some_and(Value::is_number);
        let input = prompt.map(|tokens| tokens.saturating_sub(cached.filter(|_| is_beside).unwrap_or(0)));
        for (field, tokens) in [
            ("/prompt_tokens", prompt),
            ("/input_tokens", input),
            ("/completion_tokens", output),
            ("/output_tokens", output),
            ("/total_tokens", prompt.zip(output).map(|(prompt, output)| prompt.saturating_add(output))),
            ("/prompt_tokens_details/cached_tokens", cached),
            ("/input_tokens_details/cached_tokens", cached),
            ("/cache_read_input_tokens", Some(cached.unwrap_or(0))),
            ("/cache_creation_input_tokens", Some(0)),
        ] {
            if let Some(tokens) = tokens {
                replace(usage, field, tokens);
            }
        }
    }

    /// Moves an event's index on, if the continuation's blocks or items stand one place later.
    pub fn shift(&self, event: &mut Value, pointer: &str) {
        if let Some(index) = event.pointer(pointer).and_then(Value::as_u64) {
            replace(event, pointer, index.saturating_add(self.is_shifted.into()));
        }
    }
}

/// Sets what `pointer` names, if it is there.
pub(super) fn replace(event: &mut Value, pointer: &str, value: impl Into<Value>) {
    if let Some(place) = event.pointer_mut(pointer) {
        *place = value.into();
    }
}

/// Gives `event` the `fields` of the one that the client saw first, where both have them.
pub(super) fn copy_fields(first: &Value, event: &mut Value, fields: &[&str]) {
    for field in fields {
        if let Some((old, new)) = first.get(field).zip(event.get_mut(field)) {
            new.clone_from(old);
        }
    }
}

pub(super) fn parse(data: Json<'_>) -> Value {
    serde_json::from_slice(data.0).unwrap_or_default()
}
