//! Embeddings and reranking, which cost a prefill and nothing more.

use std::collections::HashSet;

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::call::Call;
use super::engine::Role;
use super::error::Refusal;
use super::prompt::Prompt;
use super::server::{Server, unix_time};

const DIMENSIONS: usize = 32;
/// In all the vectors of one answer.
const MAX_NUMBERS: usize = 1 << 20;

pub async fn embed(server: &Server, call: Call) -> Result<Response, Refusal> {
    let prompts = Prompt::batch(call.tokenizer, &call.body["input"], "input")?;
    let dimensions = call.count("dimensions")?.map_or(DIMENSIONS, |count| count as usize);
    if dimensions.saturating_mul(prompts.len()) > MAX_NUMBERS {
        return Err(Refusal::invalid(
            "dimensions",
            format!("An answer may have at most {MAX_NUMBERS} numbers."),
        ));
    }
    let tokens = prefill(server, &call, &prompts).await?;
    let data = prompts.iter().enumerate().map(|(index, prompt)| {
        let vector = unit_vector(prompt.hash(), dimensions);
        let embedding = if call.body["encoding_format"] == "base64" {
            let bytes: Vec<u8> = vector.into_iter().flat_map(f32::to_le_bytes).collect();
            json!(BASE64_STANDARD.encode(bytes))
        } else {
            json!(vector)
        };
        json!({"index": index, "object": "embedding", "embedding": embedding})
    });
    let body = json!({
        "id": format!("embd-{}", call.id),
        "object": "list",
        "created": unix_time().as_secs(),
        "model": server.options.model,
        "data": data.collect::<Value>(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
    });
    Ok(Json(body).into_response())
}

/// A document's score is the share of the query's words that it contains.
pub async fn rerank(server: &Server, call: Call) -> Result<Response, Refusal> {
    let query =
        call.body["query"].as_str().ok_or_else(|| Refusal::invalid("query", "`query` must be text."))?;
    let documents: Vec<&str> = call.body["documents"]
        .as_array()
        .and_then(|documents| documents.iter().map(Value::as_str).collect())
        .ok_or_else(|| Refusal::invalid("documents", "`documents` must be a list of texts."))?;
    // Every pair repeats the query, so a small body could otherwise ask for a great deal of memory.
    if query.len().saturating_mul(documents.len()) > 64 << 20 {
        return Err(Refusal::invalid("documents", "There are too many documents for a query this long."));
    }
    let top = call.body["top_n"].as_u64().filter(|top| *top > 0).map_or(usize::MAX, |top| top as usize);
    let pairs: Vec<_> =
        documents.iter().map(|text| Prompt::from_text(call.tokenizer, &format!("{query}{text}"))).collect();
    let tokens = prefill(server, &call, &pairs).await?;

    let wanted: HashSet<&str> = query.split_whitespace().collect();
    let score = |text: &str| {
        let found: HashSet<&str> = text.split_whitespace().filter(|word| wanted.contains(word)).collect();
        found.len() as f64 / wanted.len().max(1) as f64
    };
    let mut ranking: Vec<(usize, f64)> = documents.iter().map(|text| score(text)).enumerate().collect();
    ranking.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results = ranking.into_iter().take(top).map(
        |(index, score)| json!({"index": index, "document": {"text": documents[index]}, "relevance_score": score}),
    );
    let body = json!({
        "id": format!("rerank-{}", call.id),
        "model": server.options.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "results": results.collect::<Value>(),
    });
    Ok(Json(body).into_response())
}

/// Runs the prompts through the engine, and counts their tokens. As in vLLM, no header picks the rank.
async fn prefill(server: &Server, call: &Call, prompts: &[Prompt]) -> Result<u32, Refusal> {
    let sequences = call.sequences(prompts, 1, Some(1), Role::Whole, &server.options)?;
    server.ranks.least_loaded().submit(sequences)?.finished().await;
    Ok(prompts.iter().map(Prompt::tokens).sum())
}

fn unit_vector(seed: u64, dimensions: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let vector: Vec<f32> = (0..dimensions).map(|_| random.f32() - 0.5).collect();
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
    vector.into_iter().map(|x| x / length).collect()
}
