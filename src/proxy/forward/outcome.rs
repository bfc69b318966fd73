//! The ways in which an attempt on a replica can end.

use std::time::Duration;

use super::rank::Rejection;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The gateway never sent it, or called it off because its other half failed.
    Cancelled,
    /// Its client left or ran out of time.
    Abandoned,
    /// The replica gave a whole answer.
    Answered,
    /// The replica's refusal, with this status, is the client's answer.
    Rejected(u16),
    Failed(Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    ConnectionRefused,
    ConnectTimeout,
    ConnectFailed,
    TlsFailed,
    /// The gateway's own lack.
    OutOfSockets,
    /// It does not have the rank that the gateway named, and has done nothing.
    RankRejected(Rejection),
    /// It is full, which is no sickness.
    Overloaded,
    Unauthorized,
    ServerError,
    BadResponse,
    ConnectionClosed,
    /// A pooled connection closed before any answer.
    StaleConnection,
    /// A 3xx or 4xx that a sibling might not give.
    Rejected,
    /// A 200 with something other than an answer in it.
    InvalidAnswer,
    /// It answers neither probes nor requests.
    Frozen,
    /// It passes its probes, and gives nothing while its siblings answer.
    Silent,
    /// The deadline of its drain has passed.
    Drained,
    FirstTokenTimeout,
    Stalled,
    /// The engine gave the answer up.
    Aborted,
}

/// An attempt that gave the client nothing.
#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Cause,
    /// For the client alone, since an engine's message may quote the prompt.
    pub detail: String,
    /// When a replica that is full said to come back.
    pub retry_after: Option<Duration>,
    /// A pooled connection had swallowed the request first.
    pub was_stale: bool,
}

impl Cause {
    /// The name in metrics and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::ConnectionRefused => "connection_refused",
            Self::ConnectTimeout => "connect_timeout",
            Self::ConnectFailed => "connect_failed",
            Self::TlsFailed => "tls_failed",
            Self::OutOfSockets => "out_of_sockets",
            Self::RankRejected(_) => "rank_rejected",
            Self::Overloaded => "overloaded",
            Self::Unauthorized => "unauthorized",
            Self::ServerError => "server_error",
            Self::BadResponse => "bad_response",
            Self::ConnectionClosed => "connection_closed",
            Self::StaleConnection => "stale_connection",
            Self::Rejected => "rejected",
            Self::InvalidAnswer => "invalid_answer",
            Self::Frozen => "frozen",
            Self::Silent => "silent",
            Self::Drained => "drained",
            Self::FirstTokenTimeout => "first_token_timeout",
            Self::Stalled => "stalled",
            Self::Aborted => "aborted",
        }
    }

    /// Its RFC 9209 error type, if that has one of its own.
    pub fn proxy_error(self) -> Option<&'static str> {
        Some(match self {
            Self::ConnectionRefused => "connection_refused",
            Self::ConnectTimeout => "connection_timeout",
            Self::ConnectFailed | Self::ServerError | Self::Unauthorized => "destination_unavailable",
            Self::TlsFailed => "tls_protocol_error",
            Self::ConnectionClosed | Self::StaleConnection => "connection_terminated",
            Self::BadResponse => "http_protocol_error",
            Self::Frozen | Self::Silent => "connection_read_timeout",
            _ => return None,
        })
    }

    /// Whether the replica has read the request and failed on it, so that the request may be to blame.
    pub fn is_delivered(self) -> bool {
        !matches!(
            self,
            Self::ConnectionRefused
                | Self::ConnectTimeout
                | Self::ConnectFailed
                | Self::TlsFailed
                | Self::OutOfSockets
                | Self::RankRejected(_)
                | Self::Overloaded
                | Self::Drained
        )
    }

    /// Whether it says anything about the replica's health.
    pub fn is_sickness(self) -> bool {
        !matches!(
            self,
            Self::OutOfSockets
                | Self::RankRejected(_)
                | Self::Overloaded
                | Self::Drained
                | Self::StaleConnection
        )
    }

    pub fn because(self, detail: impl Into<String>) -> Failure {
        Failure { cause: self, detail: detail.into(), retry_after: None, was_stale: false }
    }
}
