//! Wire formats: what is read from requests and responses, and how errors are spelled. No I/O.

mod endpoint;
mod error;
pub mod json;
mod prompt;
mod report;
mod scan;
mod splice;
mod sse;
mod watch;

pub use endpoint::Endpoint;
pub use error::{ApiError, Code};
pub use prompt::PromptSink;
pub use report::{EngineTimes, ReplicaError, Report, Usage, error_message};
pub use scan::{Field, Scan};
pub use splice::Edits;
pub use watch::Watcher;

#[cfg(test)]
pub(crate) mod tests;
