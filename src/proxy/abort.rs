//! Why a request ends short of a whole answer.

use crate::api::ApiError;

#[derive(Debug)]
pub enum Abort {
    ClientLeft,
    /// The client took nothing for `write_timeout`, or was taking nothing when it had to give way.
    ClientStalled,
    /// The whole request's deadline passed.
    TimedOut,
    /// A task of the gateway's own panicked or was cancelled.
    Internal,
    Error(ApiError),
}

impl From<ApiError> for Abort {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}
