//! Ollama's own API, whose requests keep their settings under `options` and whose streams are lines of JSON.

mod request;
mod response;

pub use request::edits;
pub(super) use request::{CONTEXT, IMAGES, field, is_deterministic, max_output};
pub(super) use response::{close, line};
pub use response::{error, is_stream, read};
