//! The simulated tokenizer and chat template: four bytes of text are one token, and each message
//! adds one for its role.

use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::error::Refusal;

/// Token ids, kept as bytes so that a block can be hashed in place.
#[derive(Clone, Default)]
pub struct Prompt(Vec<[u8; 4]>);

/// Ids have 17 bits, like those of a real vocabulary, so `/tokenize` answers at a realistic size.
const ID_BITS: u32 = 17;

impl Prompt {
    pub fn from_text(text: &str) -> Self {
        let mut prompt = Self::default();
        prompt.push_text(text);
        prompt
    }

    /// Reads a text, a list of token ids, or a list of either.
    pub fn batch(value: &Value, param: &'static str) -> Result<Vec<Self>, Refusal> {
        let items = match value {
            Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items.as_slice(),
            single => std::slice::from_ref(single),
        };
        let prompts: Option<Vec<Self>> = items.iter().map(Self::from_text_or_ids).collect();
        prompts.filter(|prompts| prompts.iter().all(|prompt| prompt.tokens() > 0)).ok_or_else(|| {
            Refusal::invalid(param, format!("`{param}` must be text or token ids, and must not be empty."))
        })
    }

    pub fn tokens(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|id| u32::from_le_bytes(*id))
    }

    pub fn hash(&self) -> u64 {
        xxh3_64(self.0.as_flattened())
    }

    /// Chained hashes of the full blocks. Prompts with different salts have none in common.
    pub fn blocks(&self, block_tokens: u32, salt: &str) -> Vec<u64> {
        let mut hash = xxh3_64(salt.as_bytes());
        let chain = |block: &[[u8; 4]]| {
            hash = xxh3_64_with_seed(block.as_flattened(), hash);
            hash
        };
        self.0.chunks_exact(block_tokens as usize).map(chain).collect()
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
    pub fn push_messages(&mut self, messages: &Value, param: &'static str) -> Result<(), Refusal> {
        let messages = messages.as_array().filter(|all| !all.is_empty() && all.iter().all(Value::is_object));
        let complaint =
            || Refusal::invalid(param, format!("`{param}` must be a list of at least one message."));
        for message in messages.ok_or_else(complaint)? {
            match message["role"].as_str() {
                Some(role) => self.push_turn(role, &message["content"]),
                None => self.push_turn("item", message),
            }
            self.push_content(&message["tool_calls"]);
        }
        Ok(())
    }

    pub fn push_turn(&mut self, role: &str, content: &Value) {
        self.0.push(id(xxh3_64(role.as_bytes()) as u32));
        self.push_content(content);
    }

    pub fn push_text(&mut self, text: &str) {
        let (words, rest) = text.as_bytes().as_chunks();
        self.0.extend(words.iter().map(|word| id(u32::from_le_bytes(*word))));
        if !rest.is_empty() {
            self.0.push(id(rest.iter().fold(0, |word, byte| word << 8 | u32::from(*byte))));
        }
    }

    /// A part that is not text, such as an image or a tool call, counts as its JSON.
    fn push_content(&mut self, content: &Value) {
        match content {
            Value::Null => {}
            Value::String(text) => self.push_text(text),
            Value::Array(parts) => parts.iter().for_each(|part| self.push_content(part)),
            part => match part["text"].as_str() {
                Some(text) => self.push_text(text),
                None => self.push_text(&part.to_string()),
            },
        }
    }

    fn from_text_or_ids(value: &Value) -> Option<Self> {
        if let Some(text) = value.as_str() {
            return Some(Self::from_text(text));
        }
        let ids = value.as_array()?.iter().map(|id| Some(u32::try_from(id.as_u64()?).ok()?.to_le_bytes()));
        ids.collect::<Option<_>>().map(Self)
    }
}

fn id(word: u32) -> [u8; 4] {
    (word.wrapping_mul(0x9e37_79b1) >> (32 - ID_BITS)).to_le_bytes()
}
