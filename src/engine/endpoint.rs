//! The inference routes. Engines keep admin routes under `/v1/` too, so only exact paths pass.

/// An inference API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Endpoint {
    #[default]
    Chat,
    Completions,
    Embeddings,
    Rerank,
    Responses,
    Messages,
}

const PATHS: [(&str, Endpoint); 8] = [
    ("/v1/chat/completions", Endpoint::Chat),
    ("/v1/completions", Endpoint::Completions),
    ("/v1/embeddings", Endpoint::Embeddings),
    ("/v1/responses", Endpoint::Responses),
    ("/v1/messages", Endpoint::Messages),
    ("/v1/rerank", Endpoint::Rerank),
    ("/v2/rerank", Endpoint::Rerank),
    ("/rerank", Endpoint::Rerank),
];

impl Endpoint {
    pub const GENERATING: [Self; 4] = [Self::Chat, Self::Completions, Self::Responses, Self::Messages];

    /// The endpoint at `path`, with the path as it is sent on to a replica.
    pub fn at(path: &str) -> Option<(&'static str, Self)> {
        PATHS.into_iter().find(|(known, _)| *known == path)
    }

    /// The name in logs and metric labels.
    pub fn name(self) -> &'static str {
        match self {
            Self::Chat => "chat",
            Self::Completions => "completions",
            Self::Embeddings => "embeddings",
            Self::Rerank => "rerank",
            Self::Responses => "responses",
            Self::Messages => "messages",
        }
    }

    /// Whether it produces output tokens.
    pub fn generates(self) -> bool {
        Self::GENERATING.contains(&self)
    }

    /// Whether its answers are `choices`, and its streams end in `[DONE]` and report usage only on request.
    pub fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions)
    }
}
