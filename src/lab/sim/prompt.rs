//! The simulated chat template: each message is one token for its role, and then its content.

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::error::Refusal;
use super::images;
use super::tokenizer::{Id, Tokenizer, image_ids, role_id};

#[derive(Clone)]
pub struct Prompt {
    tokenizer: Tokenizer,
    image_tokens: Option<u32>,
    ids: Vec<Id>,
}

impl Prompt {
    pub fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, image_tokens: None, ids: Vec::new() }
    }

    /// An empty prompt in which each image will count as `image_tokens`, if that is given.
    pub fn with_images(tokenizer: Tokenizer, image_tokens: Option<u32>) -> Self {
        Self { image_tokens, ..Self::new(tokenizer) }
    }

    pub fn from_text(tokenizer: Tokenizer, text: &str) -> Self {
        let mut prompt = Self::new(tokenizer);
        prompt.push_text(text);
        prompt
    }

    /// Reads a text, a list of token ids, or a list of either.
    pub fn batch(tokenizer: Tokenizer, value: &Value, param: &'static str) -> Result<Vec<Self>, Refusal> {
        let items = match value {
            Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items.as_slice(),
            single => std::slice::from_ref(single),
        };
        let prompts: Option<Vec<Self>> =
            items.iter().map(|item| Self::from_text_or_ids(tokenizer, item)).collect();
        prompts.filter(|prompts| prompts.iter().all(|prompt| prompt.tokens() > 0)).ok_or_else(|| {
            Refusal::invalid(param, format!("`{param}` must be text or token ids, and must not be empty."))
        })
    }

    pub fn tokens(&self) -> u32 {
        self.ids.len() as u32
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.ids.iter().map(|id| u32::from_le_bytes(*id))
    }

    pub fn hash(&self) -> u64 {
        xxh3_64(self.ids.as_flattened())
    }

    /// Chained hashes of the full blocks. Prompts with different salts have none in common.
    pub fn blocks(&self, block_tokens: u32, salt: &str) -> Vec<u64> {
        let mut hash = xxh3_64(salt.as_bytes());
        let chain = |block: &[Id]| {
            hash = xxh3_64_with_seed(block.as_flattened(), hash);
            hash
        };
        self.ids.chunks_exact(block_tokens as usize).map(chain).collect()
    }

    /// Adds what templates put before the messages.
    pub fn push_preamble(&mut self, tools: &Value, system: &Value) {
        if tools.as_array().is_some_and(|tools| !tools.is_empty()) {
            self.push_text(&tools.to_string());
        }
        if !system.is_null() {
            self.push_turn("system", system);
        }
    }

    /// Adds chat messages, Anthropic messages or Responses items.
    pub fn push_messages(&mut self, messages: &[Value]) {
        for message in messages {
            match message["role"].as_str() {
                Some(role) => self.push_turn(role, &message["content"]),
                None => self.push_turn("item", message),
            }
            self.push_content(message.get("reasoning").unwrap_or(&message["reasoning_content"]));
            self.push_content(&message["tool_calls"]);
        }
    }

    pub fn push_turn(&mut self, role: &str, content: &Value) {
        self.ids.push(role_id(role));
        self.push_content(content);
    }

    pub fn push_text(&mut self, text: &str) {
        self.tokenizer.encode(text, &mut self.ids);
    }

    fn push_content(&mut self, content: &Value) {
        match content {
            Value::Null => {}
            Value::String(text) => self.push_text(text),
            Value::Array(parts) => {
                for part in parts {
                    self.push_content(part);
                }
            }
            part => self.push_part(part),
        }
    }

    /// A part that is neither text, thinking nor an image of known size counts as its JSON.
    fn push_part(&mut self, part: &Value) {
        if let Some(text) = part["text"].as_str().or(part["thinking"].as_str()) {
            return self.push_text(text);
        }
        let Some(tokens) = self.image_tokens else { return self.push_text(&part.to_string()) };
        if let Some(image) = images::source(part) {
            self.ids.extend(image_ids(image, tokens));
        } else if images::within(part).is_empty() {
            self.push_text(&part.to_string());
        } else {
            self.push_content(images::inner_parts(part));
        }
    }

    fn from_text_or_ids(tokenizer: Tokenizer, value: &Value) -> Option<Self> {
        if let Some(text) = value.as_str() {
            return Some(Self::from_text(tokenizer, text));
        }
        let ids = value.as_array()?.iter().map(|id| Some(u32::try_from(id.as_u64()?).ok()?.to_le_bytes()));
        ids.collect::<Option<_>>().map(|ids| Self { ids, ..Self::new(tokenizer) })
    }
}
