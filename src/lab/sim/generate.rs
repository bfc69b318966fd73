//! The endpoints that generate text: from a call to a job on the engine and a reply in its format.

use axum::response::Response;

use super::call::{Call, Tool};
use super::engine::Role;
use super::error::Refusal;
use super::handoff;
use super::prompt::Prompt;
use super::reply::anthropic::Message;
use super::reply::openai::{Completion, Kind};
use super::reply::responses::ResponseObject;
use super::reply::{Answer, Format, Reply};
use super::server::{Server, unix_time};

/// What to generate, whichever API asked.
struct Order {
    prompts: Vec<Prompt>,
    copies: u32,
    limit: Option<u32>,
    tool: Option<Tool>,
}

pub async fn chat(server: &Server, call: Call) -> Result<Response, Refusal> {
    let order = Order {
        prompts: vec![call.conversation()?],
        copies: call.count("n")?.unwrap_or(1),
        limit: call.count("max_completion_tokens")?.or(call.count("max_tokens")?),
        tool: call.tool("messages"),
    };
    let format = Completion::new(Kind::Chat, &call, &server.options);
    run(server, call, order, format).await
}

pub async fn completion(server: &Server, call: Call) -> Result<Response, Refusal> {
    let order = Order {
        prompts: Prompt::batch(call.tokenizer, &call.body["prompt"], "prompt")?,
        copies: call.count("n")?.unwrap_or(1),
        limit: call.count("max_tokens")?,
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
    let order = Order { prompts: vec![call.conversation()?], copies: 1, limit, tool: call.tool("messages") };
    run(server, call, order, Message).await
}

pub async fn response(server: &Server, call: Call) -> Result<Response, Refusal> {
    let mut prompt = Prompt::new(call.tokenizer);
    match call.body["previous_response_id"].as_str() {
        Some(id) => prompt.clone_from(&server.store.get(id)?.history),
        None => prompt.push_preamble(&call.body["tools"], &call.body["instructions"]),
    }
    match &call.body["input"] {
        text if text.is_string() => prompt.push_turn("user", text),
        items => prompt.push_messages(items, "input")?,
    }
    let format = ResponseObject::new(&call, &prompt, &server.store);
    let limit = call.count("max_output_tokens")?;
    let order = Order { prompts: vec![prompt], copies: 1, limit, tool: call.tool("input") };
    run(server, call, order, format).await
}

async fn run(server: &Server, call: Call, order: Order, format: impl Format) -> Result<Response, Refusal> {
    let Order { mut prompts, copies, limit, tool } = order;
    let options = &server.options;
    let room = call.body["bootstrap_room"].as_u64();
    let role = match room {
        Some(_) if server.index < options.prefill => Role::Prefill,
        Some(_) => Role::Decode,
        None => handoff::requested_role(&call)?,
    };
    let named = call.rank.map(|rank| server.ranks.named(rank)).transpose()?;
    let mut sequences = call.sequences(&prompts, copies as usize, limit, role, options)?;
    let prompt_tokens: u32 = prompts.iter().map(Prompt::tokens).sum();
    let blocks = prompt_tokens.div_ceil(options.engine.block_tokens);
    let answer = Answer {
        id: call.id.clone(),
        model: options.model.clone(),
        created: unix_time().as_secs(),
        seed: prompts.first().map_or(0, Prompt::hash),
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
        reply.whole().await
    })
}
