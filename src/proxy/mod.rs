//! The data plane, on Pingora. `path` is the way of a request from top to bottom; start there.

mod asked;
mod attempt;
mod body;
mod call;
mod client;
mod disaggregate;
mod exchange;
mod fetch;
mod head;
mod keepalive;
mod live;
mod lookup;
mod path;
mod rank;
mod refusal;
mod relay;
mod server;
mod share;
mod tls;
mod warm;

use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::api::ApiError;
use crate::cache::Cache;
use crate::config::Config;
use crate::fleet::Fleet;
use crate::observe::{Observer, Record};
use crate::tenant::Tenants;
pub use server::service;
pub use tls::{ReloadableTls, TlsConfig};
pub use warm::keep_warm;

/// What every request needs.
pub struct Gateway {
    pub config: Arc<ArcSwap<Config>>,
    pub fleet: Arc<Fleet>,
    pub tenants: Arc<Tenants>,
    pub cache: Arc<Cache>,
    pub observer: Arc<Observer>,
    /// Connections beyond this are refused, unless the config sets a number.
    pub max_connections: usize,
}

/// A request's record while it is being written. Its upstream call may outlive its client, so it is shared.
type Notes = Arc<Mutex<Record>>;

/// Why a request ends short of a whole answer.
#[derive(Debug)]
enum Ending {
    ClientLeft,
    /// The client took nothing for `write_timeout`.
    ClientStalled,
    /// The whole request's deadline passed.
    TimedOut,
    Error(ApiError),
}

impl From<ApiError> for Ending {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}
