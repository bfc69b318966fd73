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
    Frozen,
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
            Self::Frozen => "frozen",
            Self::FirstTokenTimeout => "first_token_timeout",
            Self::Stalled => "stalled",
            Self::Aborted => "aborted",
        }
    }

    /// Whether the replica may have begun to work on the request.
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
        )
    }

    /// Some engines answer a client's mistake in these ways, so they count only if another replica serves the request.
    pub fn may_be_the_requests(self) -> bool {
        matches!(self, Self::ServerError | Self::ConnectionClosed | Self::FirstTokenTimeout)
    }

    pub fn because(self, detail: impl Into<String>) -> Failure {
        Failure { cause: self, detail: detail.into(), retry_after: None }
    }
}
