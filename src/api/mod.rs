//! Wire formats: what is read from requests and responses, and how errors are spelled. No I/O.

mod added_usage;
mod credentials;
mod edits;
mod error;
mod form;
pub mod json;
pub mod ollama;
mod prompt;
mod reply;
mod report;
pub mod resume;
mod scan;
mod sse;
mod usage_finder;
mod watch;

pub use crate::engine::Endpoint;
pub use credentials::{bearer, credential};
pub use edits::Edits;
pub use error::{ApiError, Code};
pub use form::Form;
pub use prompt::PromptSink;
pub use reply::{ReplyEnd, ReplyHead};
pub use report::{EngineTimes, ReplicaError, Report, Usage, error_message};
pub use scan::{Field, Scan};
pub use usage_finder::UsageFinder;
pub use watch::Watcher;

#[cfg(test)]
pub(crate) mod tests;
