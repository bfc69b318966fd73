//! Ways in which a replica fails its requests while its health, models and metrics look normal.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, anyhow};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;

/// What a replica does to each `POST` that arrives while it is sick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sickness {
    /// Answers with this status and an error.
    Status(StatusCode),
    /// Answers 200 with something that is not JSON.
    Garbage,
    /// Reads the request and never answers.
    Silence,
    /// Generates this many tokens and then fails. An answer that is no longer is not affected.
    After(u32, Failure),
}

/// How an answer that has begun goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// An error event, or a 500 if the answer is not streamed.
    Error,
    /// An orderly ending which says that the engine aborted the request.
    Abort,
    /// Nothing more, on a connection that stays open.
    Stall,
}

pub const MESSAGE: &str = "This simulated replica is sick.";

impl Sickness {
    /// Reads a line for each replica, in order. An empty line is a replica that is well.
    pub(super) fn read_all(path: &Path) -> anyhow::Result<Vec<Option<Self>>> {
        let name = path.display();
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {name}"))?;
        let parse = |(index, line): (usize, &str)| {
            if line.trim().is_empty() {
                return Ok(None);
            }
            line.parse().map(Some).map_err(|error| anyhow!("{name}, line {}: {error}", index + 1))
        };
        text.lines().enumerate().map(parse).collect()
    }
}

impl FromStr for Sickness {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let after = |tokens: &str, failure| Some(Self::After(tokens.parse().ok()?, failure));
        let sickness = match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["status", code] => code
                .parse()
                .ok()
                .filter(|code: &StatusCode| (300..600).contains(&code.as_u16()))
                .map(Self::Status),
            ["garbage"] => Some(Self::Garbage),
            ["silence"] => Some(Self::Silence),
            ["error-after", tokens] => after(tokens, Failure::Error),
            ["abort-after", tokens] => after(tokens, Failure::Abort),
            ["stall-after", tokens] => after(tokens, Failure::Stall),
            _ => None,
        };
        sickness.ok_or(
            "expected `status CODE` (300 to 599), `garbage`, `silence`, `error-after N`, `abort-after N` \
             or `stall-after N`",
        )
    }
}

/// Has the content type that the request expects, so that only the body gives it away.
pub fn garbage(streamed: bool) -> Response {
    if streamed {
        ([(CONTENT_TYPE, "text/event-stream; charset=utf-8")], "data: <garbage>\n\n").into_response()
    } else {
        ([(CONTENT_TYPE, "application/json")], "<garbage>").into_response()
    }
}
