//! The one HTTP client, with its pool of connections and its TLS.

mod connection;
mod dial;
mod framing;
mod options;
mod pool;
mod tcp_stats;
pub mod trust;

pub use connection::{Connection, UpstreamHead, is_hop_by_hop};
pub use options::ClientOptions;
pub use pool::{ConnectError, ConnectionPool, MAX_ANSWER};
pub use tcp_stats::TcpStats;
