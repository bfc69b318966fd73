//! Finds out by experiment whether a replica keeps prefixes with different salts apart, and what its answers report.

use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::Settings;
use super::profile::Profile;
use crate::api::json::Json;
use crate::api::{self, Endpoint, Report};
use crate::engine::{Dialect, RANK_HEADER};
use crate::upstream::ConnectionPool;

/// Each with its evidence or its reason.
#[derive(Debug)]
pub enum Proof {
    Isolated(String),
    NotIsolated(String),
    CannotTell(String),
}

/// One route of one replica.
struct Trial<'a> {
    connections: &'a ConnectionPool,
    settings: &'a Settings,
    dialect: &'a Dialect,
    rank: Option<u32>,
    endpoint: Endpoint,
    path: &'static str,
    body: Value,
}

/// Several cache blocks of most engines, and well within a context of 2,048 tokens.
const PROMPT_WORDS: usize = 700;

/// Each is one token in common vocabularies.
const WORDS: [&str; 16] = [
    "time", "water", "house", "road", "light", "paper", "river", "stone", "green", "small", "north", "table",
    "music", "field", "glass", "night",
];

/// Behind a router, one miss may only mean that another worker answered.
const OTHER_SALTS: usize = 3;

/// Enough for an engine on a CPU.
const PATIENCE: Duration = Duration::from_secs(120);

/// Sends inference. Every request names `rank`, since each rank has a cache of its own.
pub(super) async fn prove(
    connections: &ConnectionPool,
    settings: &Settings,
    profile: &Profile,
    rank: Option<u32>,
) -> Vec<(Endpoint, Proof)> {
    let mut proofs = Vec::new();
    for (endpoint, _) in profile.isolation() {
        let proof = match (profile.names().next(), fresh_request(endpoint)) {
            (None, _) => Proof::CannotTell("it names no model to ask for: set the pool's models".into()),
            (_, None) => Proof::CannotTell("its answers do not count cached tokens".into()),
            (Some(model), Some((path, mut body))) => {
                body["model"] = model.into();
                let trial =
                    Trial { connections, settings, dialect: profile.dialect, rank, endpoint, path, body };
                trial.run().await.unwrap_or_else(Proof::CannotTell)
            }
        };
        proofs.push((endpoint, proof));
    }
    proofs
}

/// Sends one chat twice, and returns what the second answer reported, which should be a hit.
pub(super) async fn sample(
    connections: &ConnectionPool,
    settings: &Settings,
    profile: &Profile,
    rank: Option<u32>,
) -> Result<Report, String> {
    let endpoint = Endpoint::Chat;
    let request = profile.names().next().zip(fresh_request(endpoint));
    let (model, (path, mut body)) = request.ok_or("it names no model to ask for: set the pool's models")?;
    body["model"] = model.into();
    let trial = Trial { connections, settings, dialect: profile.dialect, rank, endpoint, path, body };
    let salt = fresh_salt();
    trial.send(&salt).await?;
    trial.send(&salt).await
}

impl Trial<'_> {
    async fn run(&self) -> Result<Proof, String> {
        let salt = fresh_salt();
        let cold = self.cached_tokens(&salt).await?;
        let counted = self.send(&salt).await?.usage.cached;
        let warm = counted.unwrap_or(0);
        if !self.dialect.salted.contains(&self.endpoint) {
            let seen =
                if warm > cold { format!(", and a repeat had {warm} tokens cached") } else { String::new() };
            return Ok(Proof::NotIsolated(format!("it takes no salt on this route{seen}")));
        }
        if warm <= cold {
            let flag = self.dialect.cached_tokens_flag.filter(|flag| !flag.is_empty() && counted.is_none());
            let advice = flag.map(|flag| format!(" (it needs {flag})")).unwrap_or_default();
            return Err(format!(
                "a repeat under the same salt showed no hit, so it does not cache prefixes or does not count them{advice}"
            ));
        }
        let mut other = 0;
        for _ in 0..OTHER_SALTS {
            other = other.max(self.cached_tokens(&fresh_salt()).await?);
            if other > cold {
                break;
            }
        }
        let seen = format!("{warm} tokens cached under the same salt, {other} under another");
        Ok(if other > cold { Proof::NotIsolated(seen) } else { Proof::Isolated(seen) })
    }

    /// Several engines leave a count of zero out.
    async fn cached_tokens(&self, salt: &str) -> Result<u32, String> {
        Ok(self.send(salt).await?.usage.cached.unwrap_or(0))
    }

    /// Sends the salt as the gateway would.
    async fn send(&self, salt: &str) -> Result<Report, String> {
        let (mut body, mut lines) = (self.body.clone(), String::new());
        if self.dialect.salted.contains(&self.endpoint) {
            match self.dialect.salt_header {
                Some(header) => lines += &format!("{header}: {salt}\r\n"),
                None => body["cache_salt"] = salt.into(),
            }
        }
        if let Some((rank, addressing)) = self.rank.zip(self.dialect.addressing.as_ref()) {
            lines += &format!("{RANK_HEADER}: {rank}\r\n");
            for field in addressing.field.into_iter().chain(addressing.old_field) {
                body[field] = rank.into();
            }
        }
        let body = body.to_string();
        let call = self.connections.post(self.path, &self.settings.client, lines.as_bytes(), body.as_bytes());
        let answer = timeout(PATIENCE, call).await.map_err(|_| "it did not answer in time")?;
        let (head, answer) = answer.map_err(|error| error.to_string())?;
        let mut report = Report::default();
        report.read(Json(&answer));
        if head.status != 200 || report.error.is_some() {
            let message = api::error_message(&answer).unwrap_or_else(|| "no message".into());
            return Err(format!("it answered {}: {message}", head.status));
        }
        Ok(report)
    }
}

/// A path, and a body with a prompt that no engine has seen.
fn fresh_request(endpoint: Endpoint) -> Option<(&'static str, Value)> {
    let words: Vec<_> = (0..PROMPT_WORDS).filter_map(|_| fastrand::choice(WORDS)).collect();
    let prompt = words.join(" ");
    let conversation = json!({"messages": [{"role": "user", "content": prompt}], "max_tokens": 1});
    Some(match endpoint {
        Endpoint::Chat => ("/v1/chat/completions", conversation),
        Endpoint::Messages => ("/v1/messages", conversation),
        Endpoint::Completions => ("/v1/completions", json!({"prompt": prompt, "max_tokens": 1})),
        // The API allows no fewer.
        Endpoint::Responses => {
            ("/v1/responses", json!({"input": prompt, "max_output_tokens": 16, "store": false}))
        }
        Endpoint::Embeddings => ("/v1/embeddings", json!({"input": prompt})),
        _ => return None,
    })
}

fn fresh_salt() -> String {
    format!("{:032x}", fastrand::u128(..))
}

impl fmt::Display for Proof {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Isolated(evidence) => write!(out, "isolated: {evidence}"),
            Self::NotIsolated(evidence) => write!(out, "NOT isolated: {evidence}"),
            Self::CannotTell(reason) => write!(out, "cannot tell: {reason}"),
        }
    }
}
