//! The endpoints that generate text: from a call to a job on the engine and a reply in its format.

use axum::response::Response;
use serde_json::Value;

use super::call::{Call, Tool};
use super::engine::Role;
use super::error::Refusal;
use super::prompt::Prompt;
use super::reply::anthropic::Message;
use super::reply::openai::{Completion, Kind};
use super::reply::responses::ResponseObject;
use super::reply::{Answer, Format, Reply};
use super::server::{Server, unix_time};
use super::sickness::Sickness;
use super::words::Words;
use super::{handoff, images};

/// What to generate, whichever API asked.
struct Order {
    prompts: Vec<Prompt>,
    words: Words,
    copies: u32,
    limit: Option<u32>,
    tool: Option<Tool>,
}

/// vLLM's `max_tokens` for a text completion that gives none.
const COMPLETION_TOKENS: u32 = 16;

pub async fn chat(server: &Server, call: Call) -> Result<Response, Refusal> {
    let continues = call.continues_final_message()?;
    let mut prompt = call.preamble();
    let words = push_conversation(&mut prompt, call.messages("messages")?, continues);
    let order = Order {
        prompts: vec![prompt],
        words,
        copies: call.count("n")?.unwrap_or(1),
        limit: call.count("max_completion_tokens")?.or(call.count("max_tokens")?),
        tool: call.tool("messages").filter(|_| !continues),
    };
    let format = Completion::new(Kind::Chat, &call, &server.options);
    run(server, call, order, format).await
}

pub async fn completion(server: &Server, call: Call) -> Result<Response, Refusal> {
    let prompt = &call.body["prompt"];
    let prompts = Prompt::batch(call.tokenizer, prompt, "prompt")?;
    let words = match prompt.as_str().or(prompt[0].as_str()) {
        Some(text) => Words::after(0, text),
        None => Words::after(prompts.first().map_or(0, Prompt::hash), ""),
    };
    let default_limit = COMPLETION_TOKENS.min(server.options.output_tokens);
    let order = Order {
        prompts,
        words,
        copies: call.count("n")?.unwrap_or(1),
        limit: Some(call.count("max_tokens")?.unwrap_or(default_limit)),
        tool: None,
    };
    let format = Completion::new(Kind::Text, &call, &server.options);
    run(server, call, order, format).await
}

pub async fn message(server: &Server, call: Call) -> Result<Response, Refusal> {
    let limit = call.count("max_tokens")?;
    if limit.is_none() {
        return Err(Refusal::invalid("max_tokens", "`max_tokens` is required."));
    }
    let mut prompt = call.preamble();
    // vLLM's adapter for this API never continues a message.
    let words = push_conversation(&mut prompt, call.messages("messages")?, false);
    let order = Order { prompts: vec![prompt], words, copies: 1, limit, tool: call.tool("messages") };
    run(server, call, order, Message).await
}

pub async fn response(server: &Server, call: Call) -> Result<Response, Refusal> {
    let mut prompt = call.empty_prompt();
    match call.body["previous_response_id"].as_str() {
        Some(id) => prompt.clone_from(&server.store.get(id)?.history),
        None => prompt.push_preamble(&call.body["tools"], &call.body["instructions"]),
    }
    let input = &call.body["input"];
    let last_item = input.as_array().and_then(|items| items.last());
    let continues = last_item.is_some_and(|item| {
        item["role"] == "assistant" && (item["status"] == "in_progress" || item["status"] == "incomplete")
    });
    let words = if input.is_string() {
        prompt.push_turn("user", input);
        Words::after(prompt.hash(), "")
    } else {
        push_conversation(&mut prompt, call.messages("input")?, continues)
    };
    let format = ResponseObject::new(&call, &prompt, &server.store);
    let limit = call.count("max_output_tokens")?;
    let tool = call.tool("input").filter(|_| !continues);
    let order = Order { prompts: vec![prompt], words, copies: 1, limit, tool };
    run(server, call, order, format).await
}

/// Adds the messages, and gives the words that follow them. A message that is continued gets no
/// token for its role, so that the prompt grows by exactly what was generated, as real ones do.
fn push_conversation(prompt: &mut Prompt, messages: &[Value], continues: bool) -> Words {
    let (earlier, begun) = match messages.split_last() {
        Some((last, earlier)) if continues => (earlier, text_of(&last["content"])),
        _ => (messages, String::new()),
    };
    prompt.push_messages(earlier);
    let words = Words::after(prompt.hash(), &begun);
    prompt.push_text(&begun);
    words
}

fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        text => text.as_str().unwrap_or_default().into(),
    }
}

async fn run(server: &Server, call: Call, order: Order, format: impl Format) -> Result<Response, Refusal> {
    let Order { mut prompts, words, copies, limit, tool } = order;
    let options = &server.options;
    let room = call.body["bootstrap_room"].as_u64();
    let role = match room {
        Some(_) if server.index < options.prefill => Role::Prefill,
        Some(_) => Role::Decode,
        None => handoff::requested_role(&call)?,
    };
    let is_scored = role == Role::Whole && !call.body["prompt_logprobs"].is_null();
    let role = if is_scored { Role::Scored } else { role };
    if !options.image_fetch.is_zero() && call.images().into_iter().any(images::is_remote) {
        tokio::time::sleep(options.image_fetch.div_f64(options.speed)).await;
    }
    let named = call.rank.map(|rank| server.ranks.named(rank)).transpose()?;
    let mut sequences = call.sequences(&prompts, copies as usize, limit, role, options)?;
    let mut length = limit.unwrap_or(options.output_tokens.saturating_sub(words.written));
    let mut failure = None;
    if let Some(Sickness::After(tokens, how)) = *server.sickness.lock()
        && tokens < length
        && role != Role::Prefill
    {
        length = tokens;
        failure = Some(how);
    }
    for sequence in &mut sequences {
        // Even an empty answer takes one step, in which the engine finds that it is over.
        sequence.output_tokens = sequence.output_tokens.min(length.max(1));
    }
    let prompt_tokens: u32 = prompts.iter().map(Prompt::tokens).sum();
    let blocks = prompt_tokens.div_ceil(options.engine.block_tokens);
    let answer = Answer {
        id: call.id.clone(),
        model: options.model.clone(),
        created: unix_time().as_secs(),
        words,
        length,
        failure,
        prompt_tokens,
        copies: copies as usize,
        limited: limit.is_some() || role == Role::Prefill,
        tool,
        cached_counts: options.cached_counts,
        transfer: (role == Role::Prefill && room.is_none())
            .then(|| handoff::transfer_params(&call, server.address, blocks)),
    };
    // Only the first choice is cached, which bounds the text that is written ahead of its time.
    if options.engine.cache_output
        && let Some(sequence) = sequences.first_mut()
        && let Some(prompt) = prompts.first_mut()
    {
        format.append_answer(prompt, &answer, sequence.output_tokens);
        sequence.blocks = prompt.blocks(options.engine.block_tokens, call.salt()?);
    }
    let streamed = call.body["stream"] == true;
    // The request may now wait for a long time, and its text is no longer needed.
    drop((call, prompts));

    let seat = match room {
        Some(number) => Some(server.rooms.join(number, role).await?),
        None => None,
    };
    let job = named.unwrap_or_else(|| server.ranks.least_loaded()).submit(sequences)?;
    if let Some(seat) = seat.filter(|seat| seat.role == Role::Prefill) {
        job.finished().await;
        seat.prefilled();
    }
    let reply = Reply { job, answer, format };
    Ok(if streamed {
        reply.streamed(options.tokens_per_event, options.hold_back)
    } else {
        reply.whole().await?
    })
}
