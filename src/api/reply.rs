//! The start and the end of an answer, as they pass to a client or into the cache.

use bytes::Bytes;

/// The start of an answer.
#[derive(Clone, Debug)]
pub struct ReplyHead {
    pub status: u16,
    /// Header lines to pass on, each ending in CRLF.
    pub headers: Bytes,
    /// The body is server-sent events.
    pub events: bool,
}

/// The end of an answer.
#[derive(Clone, Debug, Default)]
pub struct ReplyEnd {
    /// The last event of a stream: its terminator or an error.
    pub terminator: Bytes,
    /// Whether a comment may go before it.
    pub takes_comment: bool,
    /// The code of the failure that ended it.
    pub failure: Option<&'static str>,
    /// Every choice finished and no error appeared.
    pub complete: bool,
}
