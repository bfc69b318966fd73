//! From a request's bytes to what the fleet needs to serve it.

pub mod body;
mod cache_key;
mod guards;
mod headers;
mod prepare;
mod prompt;
pub mod routing;

pub use headers::RequestOptions;
pub use prepare::{Arrival, PreparedRequest};
