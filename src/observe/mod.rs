//! One record per request, and its views: headers, metrics and the access log.
//! Prompts and keys are never in it.

mod access_log;
mod conditions;
mod metrics;
mod record;
mod status;
mod timeline;
mod timing;
mod trace_context;

pub use conditions::Conditions;
pub use metrics::Metrics;
pub use record::{Alternative, CacheResult, EndedBy, FailedAttempt, Hop, Link, Outcome, Record, Route};
pub use status::{Held, Status};
pub use timeline::{Phase, Timeline};
pub use timing::parse_request_start;
pub use trace_context::TraceContext;

use crate::config::Config;
use access_log::AccessLog;

/// Receives each finished request's record. Nothing here can make a request wait.
pub struct Observer {
    pub metrics: Metrics,
    pub status: Status,
    access_log: Option<AccessLog>,
}

impl Observer {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let access_log = AccessLog::open(&config.server.access_log)?;
        Ok(Self { metrics: Metrics::new()?, status: Status::default(), access_log })
    }

    pub fn publish(&self, record: Record) {
        self.metrics.observe(&record);
        if self.access_log.as_ref().is_some_and(|log| !log.write(&record)) {
            self.metrics.dropped.with_label_values(&["access_log"]).inc();
        }
    }

    /// Opens the access log's file anew, for log rotation.
    pub fn reopen(&self) {
        self.access_log.iter().for_each(AccessLog::reopen);
    }

    /// Writes out what is still buffered, waiting a moment at most. Call it before the process exits.
    pub async fn flush(&self) {
        if let Some(log) = &self.access_log {
            log.flush().await;
        }
    }
}
