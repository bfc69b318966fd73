//! The data plane, on Pingora. `pipeline` is the path of a request from top to bottom; start there.

mod abort;
mod auth;
mod downstream;
mod forward;
mod gateway;
mod header_lines;
mod http2;
mod keepalive;
mod keepalive_event;
mod listener;
mod metadata_routes;
mod ollama_routes;
mod pipeline;
mod prewarm;
mod record_guard;
mod relay;
mod reply;
mod request;
mod responder;
mod routes;
mod single_flight;
mod tls;

pub use gateway::Gateway;
pub use prewarm::keep_warm;
pub use tls::{ReloadableTls, TlsConfig, service};
