//! The fields that the simulator reads from a request body.

use http::HeaderMap;
use serde_json::Value;

use super::Options;
use super::engine::{Request, Role};
use super::error::Refusal;
use super::images;
use super::prompt::Prompt;
use super::tokenizer::Tokenizer;

/// A JSON object that names the right model, or none.
pub struct Call {
    pub body: Value,
    /// The caller's `x-request-id`, or a random one.
    pub id: String,
    /// `X-data-parallel-rank`. As in vLLM, a value that is not a whole number is ignored.
    pub rank: Option<i128>,
    pub tokenizer: Tokenizer,
    image_tokens: Option<u32>,
}

/// The function that an answer calls. The generated words are its one argument.
pub struct Tool {
    pub name: String,
    pub parameter: String,
}

/// The most sequences that one request may ask for.
const MAX_SEQUENCES: usize = 2048;

impl Call {
    pub fn parse(bytes: &[u8], headers: &HeaderMap, options: &Options) -> Result<Self, Refusal> {
        let body: Value = serde_json::from_slice(bytes)
            .map_err(|error| Refusal::invalid("body", format!("JSON decode error: {error}")))?;
        if !body.is_object() {
            return Err(Refusal::invalid("body", "The body must be a JSON object."));
        }
        if let Some(model) = body["model"].as_str().filter(|model| *model != options.model) {
            let message = format!("The model `{model}` does not exist. Valid aliases: {}.", options.model);
            return Err(Refusal::not_found("model", message));
        }
        let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let id = header("x-request-id").map_or_else(random_id, String::from);
        let rank = header("x-data-parallel-rank").and_then(|rank| rank.parse().ok());
        let tokenizer = if options.varied_tokens {
            Tokenizer::varied(body["cache_salt"].as_str())
        } else if options.byte_fallback {
            Tokenizer::ByteFallback
        } else {
            Tokenizer::Even
        };
        let call = Self { body, id, rank, tokenizer, image_tokens: options.image_tokens };
        // Checked before any prompt is built, because a few bytes of JSON become many tokens.
        if let Some(tokens) = call.image_tokens
            && call.images().len().saturating_mul(tokens as usize) > options.context() as usize
        {
            let message = format!(
                "The images pass this model's maximum context length of {} tokens.",
                options.context()
            );
            return Err(Refusal::invalid("input_tokens", message));
        }
        Ok(call)
    }

    /// The URL or the data of each image in the conversation.
    pub fn images(&self) -> Vec<&str> {
        images::within(self.body.get("messages").unwrap_or(&self.body["input"]))
    }

    pub fn empty_prompt(&self) -> Prompt {
        Prompt::with_images(self.tokenizer, self.image_tokens)
    }

    /// An optional field that must be at least 1.
    pub fn count(&self, field: &'static str) -> Result<Option<u32>, Refusal> {
        if self.body[field].is_null() {
            return Ok(None);
        }
        let count = self.body[field].as_u64().and_then(|count| u32::try_from(count).ok());
        match count {
            Some(1..) => Ok(count),
            _ => Err(Refusal::invalid(field, format!("`{field}` must be a whole number, at least 1."))),
        }
    }

    /// Chat messages, Anthropic messages or Responses items: at least one.
    pub fn messages(&self, field: &'static str) -> Result<&[Value], Refusal> {
        match self.body[field].as_array() {
            Some(all) if !all.is_empty() && all.iter().all(Value::is_object) => Ok(all),
            _ => Err(Refusal::invalid(field, format!("`{field}` must be a list of at least one message."))),
        }
    }

    /// What a chat or an Anthropic message has before its messages.
    pub fn preamble(&self) -> Prompt {
        let mut prompt = self.empty_prompt();
        prompt.push_preamble(&self.body["tools"], &self.body["system"]);
        prompt
    }

    /// The prompt of a chat or of an Anthropic message.
    pub fn conversation(&self) -> Result<Prompt, Refusal> {
        let mut prompt = self.preamble();
        prompt.push_messages(self.messages("messages")?);
        Ok(prompt)
    }

    /// Whether a chat asks for its last message to be continued.
    pub fn continues_final_message(&self) -> Result<bool, Refusal> {
        let continues = self.body["continue_final_message"] == true;
        // As in vLLM, `add_generation_prompt` is true unless the request says otherwise.
        if continues && self.body["add_generation_prompt"] != false {
            let message = "`continue_final_message` needs `add_generation_prompt` to be false.";
            return Err(Refusal::invalid("continue_final_message", message));
        }
        Ok(continues)
    }

    /// The chosen tool, or else the first, unless tools are ruled out or one has just answered.
    pub fn tool(&self, messages: &str) -> Option<Tool> {
        let choice = &self.body["tool_choice"];
        let answered = self.body[messages].as_array().and_then(|all| all.last()).is_some_and(|last| {
            last["role"] == "tool"
                || last["type"] == "function_call_output"
                || last["content"][0]["type"] == "tool_result"
        });
        if answered || choice == "none" || choice["type"] == "none" {
            return None;
        }
        let chosen = &function(choice)["name"];
        let mut tools = self.body["tools"].as_array()?.iter().map(function);
        let tool = tools.find(|tool| chosen.is_null() || tool["name"] == *chosen)?;
        let schema = tool.get("parameters").unwrap_or(&tool["input_schema"]);
        let parameter = schema["properties"].as_object().and_then(|all| all.keys().next());
        Some(Tool {
            name: tool["name"].as_str()?.into(),
            parameter: parameter.map_or("text", String::as_str).into(),
        })
    }

    /// `copies` sequences for each prompt, with answers as long as `limit` or else the default.
    pub fn sequences(
        &self,
        prompts: &[Prompt],
        copies: usize,
        limit: Option<u32>,
        role: Role,
        options: &Options,
    ) -> Result<Vec<Request>, Refusal> {
        if prompts.len().saturating_mul(copies) > MAX_SEQUENCES {
            return Err(Refusal::invalid(
                "n",
                format!("A request may have at most {MAX_SEQUENCES} sequences."),
            ));
        }
        let salt = self.salt()?;
        let context = options.context();
        let mut requests = Vec::new();
        for prompt in prompts {
            let prompt_tokens = prompt.tokens();
            let needed = limit.unwrap_or(1);
            let room = context.saturating_sub(prompt_tokens);
            if needed > room {
                let message = format!(
                    "This model's maximum context length is {context} tokens. However, your prompt contains \
                     {prompt_tokens} input tokens and needs room for {needed} output tokens."
                );
                return Err(Refusal::invalid("input_tokens", message));
            }
            let output_tokens = limit.unwrap_or(options.output_tokens.min(room));
            let blocks = prompt.blocks(options.engine.block_tokens, salt);
            let request = Request { id: 0, blocks, prompt_tokens, output_tokens, role };
            requests.extend(std::iter::repeat_n(request, copies));
        }
        Ok(requests)
    }

    /// vLLM's rules, so that a salt which it would refuse fails here too.
    pub fn salt(&self) -> Result<&str, Refusal> {
        match &self.body["cache_salt"] {
            Value::Null => Ok(""),
            Value::String(salt)
                if (1..=128).contains(&salt.chars().count()) && !salt.contains(['@', '/', '\\', '\0']) =>
            {
                Ok(salt)
            }
            _ => Err(Refusal::invalid(
                "cache_salt",
                "`cache_salt` must have 1 to 128 characters, without @, /, \\ or NUL.",
            )),
        }
    }
}

pub fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Chat nests a tool's description under `function`; the other APIs do not.
fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}
