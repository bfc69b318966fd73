//! From a request's bytes to what the fleet needs to serve it.

pub mod body;
mod cache_key;
pub mod encoding;
mod guards;
mod headers;
mod prepare;
mod prompt;
mod query;
pub mod routing;

pub use headers::RequestOptions;
pub use prepare::{Arrival, PreparedRequest};
