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
    /// The routes of Ollama's own API.
    OllamaChat,
    OllamaGenerate,
    OllamaEmbed,
    Score,
    Classify,
    Pooling,
    /// Anthropic's token counting.
    CountTokens,
    /// Any other way to count tokens, or to turn text into tokens and back.
    Tokenize,
    /// Audio to text, in its own language or in English.
    Transcription,
    Speech,
    Images,
    /// A route that the operator has listed, of whose requests only `model` is understood.
    Extra,
}

const PATHS: &[(&str, Endpoint)] = &[
    ("/v1/chat/completions", Endpoint::Chat),
    ("/v1/completions", Endpoint::Completions),
    ("/v1/embeddings", Endpoint::Embeddings),
    ("/v1/responses", Endpoint::Responses),
    ("/v1/messages", Endpoint::Messages),
    ("/v1/rerank", Endpoint::Rerank),
    ("/v2/rerank", Endpoint::Rerank),
    ("/rerank", Endpoint::Rerank),
    ("/api/chat", Endpoint::OllamaChat),
    ("/api/generate", Endpoint::OllamaGenerate),
    ("/api/embed", Endpoint::OllamaEmbed),
    ("/api/embeddings", Endpoint::OllamaEmbed),
    ("/v2/embed", Endpoint::Embeddings),
    ("/v1/score", Endpoint::Score),
    ("/score", Endpoint::Score),
    ("/v1/classify", Endpoint::Classify),
    ("/classify", Endpoint::Classify),
    ("/pooling", Endpoint::Pooling),
    ("/v1/messages/count_tokens", Endpoint::CountTokens),
    ("/v1/responses/input_tokens", Endpoint::Tokenize),
    ("/v1/chat/completions/input_tokens", Endpoint::Tokenize),
    ("/v1/tokenize", Endpoint::Tokenize),
    ("/tokenize", Endpoint::Tokenize),
    ("/v1/detokenize", Endpoint::Tokenize),
    ("/detokenize", Endpoint::Tokenize),
    ("/apply-template", Endpoint::Tokenize),
    ("/v1/audio/transcriptions", Endpoint::Transcription),
    ("/v1/audio/translations", Endpoint::Transcription),
    ("/v1/audio/speech", Endpoint::Speech),
    ("/v1/images/generations", Endpoint::Images),
    ("/v1/images/edits", Endpoint::Images),
    ("/v1/images/variations", Endpoint::Images),
];

impl Endpoint {
    pub const GENERATING: [Self; 4] = [Self::Chat, Self::Completions, Self::Responses, Self::Messages];

    /// The endpoint at `path`, with the path as it is sent on to a replica. A client may leave `/v1` out.
    pub fn at(path: &str) -> Option<(&'static str, Self)> {
        let exact = PATHS.iter().find(|(known, _)| *known == path);
        exact.or_else(|| PATHS.iter().find(|(known, _)| known.strip_prefix("/v1") == Some(path))).copied()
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
            Self::OllamaChat => "ollama_chat",
            Self::OllamaGenerate => "ollama_generate",
            Self::OllamaEmbed => "ollama_embed",
            Self::Score => "score",
            Self::Classify => "classify",
            Self::Pooling => "pooling",
            Self::CountTokens => "count_tokens",
            Self::Tokenize => "tokenize",
            Self::Transcription => "transcription",
            Self::Speech => "speech",
            Self::Images => "images",
            Self::Extra => "extra",
        }
    }

    /// Whether it produces output tokens.
    pub fn generates(self) -> bool {
        Self::GENERATING.contains(&self) || matches!(self, Self::OllamaChat | Self::OllamaGenerate)
    }

    /// Whether it belongs to Ollama's own API, whose streams are lines of JSON and have no comments.
    pub fn is_ollama(self) -> bool {
        matches!(self, Self::OllamaChat | Self::OllamaGenerate | Self::OllamaEmbed)
    }

    /// What ends one event of its streams.
    pub fn event_end(self) -> &'static [u8] {
        if self.is_ollama() { b"\n" } else { b"\n\n" }
    }

    /// Whether `stream` makes its answer a stream of events.
    pub fn streams_events(self) -> bool {
        self.generates() || matches!(self, Self::Transcription | Self::Images)
    }

    /// Whether it only runs the tokeniser. It then takes no place in the queue and spends no tokens.
    pub fn only_counts(self) -> bool {
        matches!(self, Self::CountTokens | Self::Tokenize)
    }

    /// Whether its answers may be anything, such as audio or plain text, and so are passed on as they come.
    pub fn is_opaque(self) -> bool {
        matches!(self, Self::Transcription | Self::Speech | Self::Images | Self::Extra)
    }

    /// Whether its requests may be `multipart/form-data`.
    pub fn takes_forms(self) -> bool {
        self.is_opaque()
    }

    /// Whether its clients are Anthropic's.
    pub fn is_anthropic(self) -> bool {
        matches!(self, Self::Messages | Self::CountTokens)
    }

    /// Whether its answers are `choices`, and its streams end in `[DONE]` and report usage only on request.
    pub fn has_choices(self) -> bool {
        matches!(self, Self::Chat | Self::Completions)
    }
}
