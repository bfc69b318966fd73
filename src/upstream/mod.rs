//! The one HTTP client, with its pool of connections and its TLS.

mod client;
mod connection;
mod dial;
mod framing;
mod head;
mod options;
mod pool;
mod tcp_stats;
pub mod trust;

pub use client::{Body, HttpClient};
pub use connection::{Connection, MAX_READ};
pub use head::{UpstreamHead, is_hop_by_hop};
pub use options::ClientOptions;
pub use pool::{ConnectError, ConnectionPool, MAX_ANSWER};
pub use tcp_stats::TcpStats;
