//! One record per request, and its views: headers, metrics, the access log, traces and a verdict.
//! Prompts and keys are never in it.

mod access_log;
mod conditions;
mod diagnosis;
mod estimate;
mod export;
pub mod history;
mod hold;
mod metrics;
mod record;
#[cfg(test)]
mod tests;
mod timeline;
mod timing;
mod trace_context;

pub use conditions::Conditions;
pub use diagnosis::{Account, Cause, ClientView, Part, Place, Timing, Verdict, spoken};
pub use hold::{CacheSpace, Hold};
pub use metrics::Metrics;
pub use record::{
    Alternative, CacheResult, Charge, EndedBy, FailedAttempt, Hop, Outcome, PlacementRecord, Record, Resume,
    ResumeResult,
};
pub use timeline::{Phase, Timeline};
pub use timing::{COLD_FOR, SLOW_RATIO, parse_request_start};
pub use trace_context::TraceContext;

use std::sync::Arc;

use crate::config::Config;
use crate::process::Status;
use access_log::AccessLog;
use export::Exporter;
use history::History;

/// Receives each finished request's record. Nothing here can make a request wait.
pub struct Observer {
    pub metrics: Metrics,
    pub status: Status,
    pub history: History,
    access_log: Option<AccessLog>,
    exporter: Option<Exporter>,
}

impl Observer {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let metrics = Metrics::new()?;
        let access_log =
            AccessLog::open(&config.server.access_log, metrics.dropped.with_label_values(&["access_log"]))?;
        let start = |tracing| {
            Exporter::start(tracing, &config.server.name, metrics.dropped.with_label_values(&["trace"]))
        };
        let exporter = config.tracing.as_ref().map(start).transpose()?;
        Ok(Self { metrics, status: Status::default(), history: History::default(), access_log, exporter })
    }

    pub fn publish(&self, mut record: Record) {
        let on_time = record.on_time();
        self.metrics.observe(&record, on_time);
        if self.access_log.as_ref().is_some_and(|log| !log.write(&record)) {
            self.metrics.dropped.with_label_values(&["access_log"]).inc();
        }
        // Model lists and stray paths would only crowd inference out.
        if record.endpoint.is_none() {
            return;
        }
        record.trim();
        let record = Arc::new(record);
        if let Some(exporter) = self.exporter.as_ref().filter(|_| record.trace.sampled) {
            exporter.offer(&record);
        }
        self.history.keep(record, on_time);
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
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }
}
