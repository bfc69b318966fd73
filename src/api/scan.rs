//! One pass over a request body: checks that it is JSON and notes where the few fields lie that
//! the gateway acts on. Whether the request makes sense is for the engine to judge.

use std::ops::Range;

use bytes::Bytes;

use super::json::{self, Json, Reader};
use super::{ApiError, Code, Endpoint, Form, ollama};
use crate::engine::{ADAPTER_FIELDS, CONTROL_FIELDS};

/// A request body and the places of its known fields.
#[derive(Debug)]
pub struct Scan {
    pub endpoint: Endpoint,
    /// If the request is a form. `body` then has only its known fields.
    pub form: Option<Box<Form>>,
    pub(super) body: Bytes,
    /// In the order of the body. At most `MAX_MEMBERS`; a body with more is refused.
    pub(super) members: Vec<Member>,
    /// What lies between the outer braces.
    pub(super) inner: Range<usize>,
    runs: Vec<json::Run>,
}

const MAX_MEMBERS: usize = 128;

#[derive(Debug)]
pub(super) struct Member {
    pub field: Field,
    /// The end of the value before, so that `lead..value.end` is the member with its comma.
    pub lead: usize,
    pub value: Range<usize>,
}

/// A top-level field that the gateway reads or edits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Model,
    Stream,
    StreamOptions,
    MaxTokens,
    MaxCompletionTokens,
    MaxOutputTokens,
    MinTokens,
    Choices,
    BestOf,
    Temperature,
    Seed,
    CacheSalt,
    Store,
    Background,
    Conversation,
    PreviousResponse,
    Tools,
    System,
    Instructions,
    Messages,
    Input,
    Prompt,
    Query,
    Documents,
    Suffix,
    TemplateArguments,
    PromptLogprobs,
    Logprobs,
    Echo,
    CachePrompt,
    /// One of `OPERANDS`.
    Operand(&'static str),
    /// Steers an engine or picks an adapter, and so may have to be removed.
    Control(&'static str),
    /// Means something only on Ollama's own routes.
    Ollama(&'static str),
    /// A repeated or differently capitalised field. Engines disagree on which copy counts, so a
    /// limit could be checked against one and the other be obeyed. Always removed.
    Shadow,
}

const NAMES: [(&str, Field); 30] = [
    ("model", Field::Model),
    ("messages", Field::Messages),
    ("stream", Field::Stream),
    ("stream_options", Field::StreamOptions),
    ("max_tokens", Field::MaxTokens),
    ("max_completion_tokens", Field::MaxCompletionTokens),
    ("max_output_tokens", Field::MaxOutputTokens),
    ("min_tokens", Field::MinTokens),
    ("n", Field::Choices),
    ("best_of", Field::BestOf),
    ("temperature", Field::Temperature),
    ("seed", Field::Seed),
    ("cache_salt", Field::CacheSalt),
    ("store", Field::Store),
    ("background", Field::Background),
    ("conversation", Field::Conversation),
    ("previous_response_id", Field::PreviousResponse),
    ("tools", Field::Tools),
    ("system", Field::System),
    ("instructions", Field::Instructions),
    ("input", Field::Input),
    ("prompt", Field::Prompt),
    ("query", Field::Query),
    ("documents", Field::Documents),
    ("suffix", Field::Suffix),
    ("chat_template_kwargs", Field::TemplateArguments),
    ("prompt_logprobs", Field::PromptLogprobs),
    ("logprobs", Field::Logprobs),
    ("echo", Field::Echo),
    ("cache_prompt", Field::CachePrompt),
];

/// Where the scoring routes and Cohere's embeddings have their text, beside `input`, `query` and `documents`.
pub(super) const OPERANDS: [&str; 8] =
    ["text_1", "data_1", "queries", "text_2", "data_2", "items", "texts", "inputs"];

impl Field {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Control(name) | Self::Operand(name) | Self::Ollama(name) => name,
            _ => NAMES.iter().find(|(_, field)| *field == self).map_or("", |(name, _)| name),
        }
    }

    fn exact(key: &[u8]) -> Option<Self> {
        let known = NAMES.iter().find(|(name, _)| name.as_bytes() == key).map(|(_, field)| *field);
        let operand = || OPERANDS.into_iter().find(|name| name.as_bytes() == key).map(Self::Operand);
        known.or_else(operand).or_else(|| {
            CONTROL_FIELDS
                .iter()
                .chain(ADAPTER_FIELDS)
                .find(|name| name.as_bytes() == key)
                .map(|name| Self::Control(name))
        })
    }

    fn at(endpoint: Endpoint, key: &[u8]) -> Option<Self> {
        if !endpoint.is_ollama() {
            return Self::of(key);
        }
        let shadow = || ollama::field(fold(key)?.as_bytes()).map(|_| Self::Shadow);
        ollama::field(key).or_else(shadow).or_else(|| Self::of(key))
    }

    pub(super) fn of(key: &[u8]) -> Option<Self> {
        Self::exact(key).or_else(|| Self::exact(fold(key)?.as_bytes()).map(|_| Self::Shadow))
    }
}

impl Scan {
    pub fn new(endpoint: Endpoint, body: Bytes) -> Result<Self, ApiError> {
        let (members, inner, runs) = find_members(&body, endpoint).map_err(|error| {
            Code::InvalidRequest.because(format!("The request body is not a valid JSON object: {error}."))
        })?;
        Ok(Self { endpoint, form: None, body, members, inner, runs })
    }

    pub fn of_form(endpoint: Endpoint, form: Form) -> Result<Self, ApiError> {
        let known = Self::new(endpoint, form.known_fields())?;
        Ok(Self { form: Some(Box::new(form)), ..known })
    }

    /// The files of a form.
    pub fn files(&self) -> impl Iterator<Item = &[u8]> {
        self.form.iter().flat_map(|form| form.files())
    }

    /// The bytes that it keeps in memory.
    pub fn size(&self) -> usize {
        self.body.len() + self.files().map(<[u8]>::len).sum::<usize>()
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// A field's value, unless it is absent or null.
    pub fn get(&self, field: Field) -> Option<Json<'_>> {
        let member = self.members.iter().find(|member| member.field == field)?;
        Json(&self.body[member.value.clone()]).present()
    }

    /// A reader at that value.
    pub(super) fn read(&self, field: Field) -> Option<Reader<'_>> {
        let value = &self.members.iter().find(|member| member.field == field)?.value;
        Json(&self.body[value.clone()]).present()?;
        Some(Reader::knowing(&self.body[..value.end], value.start, &self.runs))
    }

    /// The engine-control fields that the request has.
    pub fn controls(&self) -> impl Iterator<Item = &'static str> {
        self.members.iter().filter_map(|member| match member.field {
            Field::Control(name) => Some(name),
            _ => None,
        })
    }

    pub fn streamed(&self) -> bool {
        if self.endpoint.is_ollama() {
            return self.endpoint.generates() && self.get(Field::Stream).is_none_or(Json::is_true);
        }
        self.endpoint.streams_events() && self.get(Field::Stream).is_some_and(is_truthy)
    }

    /// Whether `model` is the request's model, with no escapes that an engine might read otherwise.
    pub fn names_model(&self, model: &str) -> bool {
        let name = self.get(Field::Model).and_then(|value| value.0.strip_prefix(b"\"")?.strip_suffix(b"\""));
        name == Some(model.as_bytes()) && !model.contains('\\')
    }

    /// Whether every engine would read the request as asking for a stream's usage.
    pub fn wants_usage(&self) -> bool {
        let Some(options) = self.get(Field::StreamOptions) else { return false };
        let (mut asks, mut declines) = (false, false);
        options.members(|key, value| {
            asks |= key == b"include_usage";
            declines |= is_usage_key(key) && !value.is_true();
        });
        asks && !declines
    }

    /// Whether the body has `field`, even as `null`.
    pub fn has(&self, field: Field) -> bool {
        self.members.iter().any(|member| member.field == field)
    }

    /// The fields that bound this endpoint's output. Every engine understands the first.
    pub fn output_fields(&self) -> &'static [Field] {
        match self.endpoint {
            Endpoint::Chat | Endpoint::Completions => &[Field::MaxTokens, Field::MaxCompletionTokens],
            Endpoint::Messages => &[Field::MaxTokens],
            Endpoint::Responses => &[Field::MaxOutputTokens],
            _ => &[],
        }
    }

    /// The most output tokens that one choice may have, if the request says.
    pub fn max_output(&self) -> Option<u32> {
        if self.endpoint.is_ollama() && self.endpoint.generates() {
            return ollama::max_output(self);
        }
        let stated = self.output_fields().iter().filter_map(|field| self.get(*field)?.count()).max();
        let may_generate = self.endpoint.generates() || self.endpoint == Endpoint::Extra;
        if may_generate { stated.filter(|tokens| *tokens > 0) } else { Some(0) }
    }

    /// How many choices the answer has: `n` for each prompt of a batch.
    pub fn choices(&self) -> u32 {
        if self.endpoint.is_ollama() {
            return 1;
        }
        self.prompts().saturating_mul(self.get(Field::Choices).and_then(Json::count).unwrap_or(1).max(1))
    }

    /// How many sequences the engine generates, counting those that `best_of` throws away.
    pub fn sequences(&self) -> u32 {
        if self.endpoint.is_ollama() {
            return if self.endpoint.generates() { 1 } else { self.prompts() };
        }
        let best_of = self.get(Field::BestOf).and_then(Json::count);
        self.choices().max(best_of.map_or(0, |each| each.saturating_mul(self.prompts())))
    }

    fn prompts(&self) -> u32 {
        let mut prompts = 0;
        let is_batch =
            |prompt: &Json<'_>| matches!(prompt.0[1..].trim_ascii_start(), [b'"' | b'[' | b'{', ..]);
        let field = match self.endpoint {
            Endpoint::Embeddings | Endpoint::OllamaEmbed => Field::Input,
            Endpoint::Classify | Endpoint::Pooling => Field::Input,
            Endpoint::Rerank => Field::Documents,
            Endpoint::Score => {
                let lists = ["text_2", "data_2", "items"].map(Field::Operand);
                lists.into_iter().find(|list| self.get(*list).is_some()).unwrap_or(Field::Documents)
            }
            _ => Field::Prompt,
        };
        if let Some(batch) = self.get(field).filter(|list| list.0.starts_with(b"[")).filter(is_batch) {
            batch.items(|_| prompts += 1);
        }
        prompts.max(1)
    }

    /// Whether asking again should give the same answer. A seed of -1 asks llama.cpp for a random one.
    pub fn deterministic(&self) -> bool {
        if self.endpoint.is_ollama() && self.endpoint.generates() {
            return ollama::is_deterministic(self);
        }
        !self.endpoint.generates()
            || self.get(Field::Temperature).and_then(Json::number) == Some(0.0)
            || self.get(Field::Seed).and_then(Json::number).is_some_and(|seed| seed != -1.0)
    }

    /// Whether the replica may keep the answer.
    pub fn stores(&self) -> bool {
        match self.get(Field::Store) {
            Some(store) => store.0 != b"false",
            None => self.endpoint == Endpoint::Responses,
        }
    }

    /// Whether the request reads or writes state in a replica.
    pub fn stateful(&self) -> bool {
        self.stores()
            || self.get(Field::PreviousResponse).or(self.get(Field::Conversation)).is_some()
            || self.background()
    }

    pub fn background(&self) -> bool {
        // An image's `background` is what lies behind its subject.
        self.endpoint != Endpoint::Images
            && self.get(Field::Background).is_some_and(|value| value.0 != b"false")
    }
}

/// True, or one of the spellings that Python's engines take for it.
fn is_truthy(value: Json<'_>) -> bool {
    let is_yes =
        |text: &str| ["true", "t", "yes", "y", "on"].iter().any(|yes| text.eq_ignore_ascii_case(yes));
    value.is_true()
        || value.0 != b"false"
            && (value.number() == Some(1.0) || value.text().is_some_and(|text| is_yes(&text)))
}

/// Whether some engine reads `key` as `include_usage`.
pub(super) fn is_usage_key(key: &[u8]) -> bool {
    key == b"include_usage" || fold(key).is_some_and(|key| key == "include_usage")
}

/// Go, and so Ollama, matches keys under Unicode case folding. `None` if that changes nothing.
fn fold(key: &[u8]) -> Option<String> {
    let foldable = key.len() <= 64 && key.iter().any(|byte| byte.is_ascii_uppercase() || !byte.is_ascii());
    foldable.then(|| String::from_utf8_lossy(key).to_uppercase().to_lowercase())
}

fn find_members(
    body: &[u8],
    endpoint: Endpoint,
) -> json::Result<(Vec<Member>, Range<usize>, Vec<json::Run>)> {
    let mut reader = Reader::strict(body)?;
    let mut members: Vec<Member> = Vec::with_capacity(8);
    reader.peek();
    let open = reader.position() + 1;
    let mut lead = open;
    reader.object(|reader, key| {
        let value = reader.span()?;
        let lead = std::mem::replace(&mut lead, value.end);
        let Some(field) = Field::at(endpoint, key) else { return Ok(()) };
        if members.len() == MAX_MEMBERS {
            return reader.error("too many repeated keys");
        }
        if let Some(earlier) = members.iter_mut().find(|member| member.field == field) {
            earlier.field = Field::Shadow;
        }
        members.push(Member { field, lead, value });
        Ok(())
    })?;
    if reader.peek().is_some() {
        return reader.error("text after the object");
    }
    Ok((members, open..lead, reader.into_runs()))
}
