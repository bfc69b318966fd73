//! One record per request, and its views: headers, metrics, the access log, traces and a verdict.
//! Prompts and keys are never in it.

mod access_log;
mod conditions;
mod diagnosis;
mod error_budget;
mod estimate;
mod export;
mod fair_buffer;
mod gpu;
pub mod history;
mod hold;
mod ledger_row;
mod metrics;
mod objective;
mod record;
pub mod recording;
mod series;
mod slowest;
#[cfg(test)]
mod tests;
mod timeline;
mod timing;
mod trace_context;

pub use conditions::Conditions;
pub use diagnosis::{Account, Cause, ClientView, Part, Place, Timing, Verdict, spoken};
pub use error_budget::Concurrency;
pub use fair_buffer::FairBuffer;
pub use gpu::{GpuTrouble, Throttle};
pub use hold::{CacheSpace, Hold};
pub use metrics::Metrics;
pub use objective::{SHORTEST_DEADLINE, Targets};
pub use record::{
    Alternative, CacheResult, Charge, EndedBy, FailedAttempt, Hop, LeftPool, Outcome, PlacementRecord,
    Record, Resume, ResumeResult,
};
pub use timeline::{Phase, Timeline};
pub use timing::{COLD_FOR, SLOW_RATIO, parse_request_start};
pub use trace_context::{SpanDetails, TraceContext};

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::config::Config;
use crate::ledger::Ledger;
use crate::process::Status;
use access_log::AccessLog;
use error_budget::ErrorBudgets;
use export::Exporter;
use history::History;
use recording::Recorder;

/// What tells tenants apart in the buffers that they share.
pub fn tenant_key(name: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes())
}

/// Receives each finished request's record. Nothing here can make a request wait.
pub struct Observer {
    pub metrics: Metrics,
    pub status: Status,
    pub history: History,
    pub recorder: Recorder,
    /// `None` without a `server.state_dir`.
    pub ledger: Option<Arc<Ledger>>,
    budgets: Mutex<ErrorBudgets>,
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
        let start = |folder| Ledger::start(folder, config.server.usage_retention_days);
        let ledger = config.server.state_dir.as_deref().map(start).transpose()?;
        Ok(Self {
            ledger,
            metrics,
            status: Status::default(),
            history: History::default(),
            recorder: Recorder::default(),
            budgets: Mutex::default(),
            access_log,
            exporter,
        })
    }

    /// Takes on `config`, and forgets the series of all that is no longer in it.
    pub fn apply(&self, config: &Config) {
        self.budgets.lock().apply(config, Instant::now());
        self.metrics.prune(config);
        if let Some(ledger) = &self.ledger {
            ledger.set_retention(config.server.usage_retention_days);
        }
    }

    pub fn publish(&self, mut record: Record) {
        if let Some(ledger) = &self.ledger
            && let Some((entry, usage)) = record.ledger_row()
        {
            ledger.add(entry, usage);
        }
        let met = record.meets_objective();
        let counted = met.filter(|met| self.budgets.lock().counts(&record, record.tenant_key(), *met));
        self.metrics.observe(&record, counted);
        if let Some(met) = met {
            self.metrics.observe_tenant(&record, met);
        }
        if let Some(log) = &self.access_log {
            log.write(&record);
        }
        // Model lists and stray paths would only crowd inference out.
        if record.endpoint.is_none() {
            return;
        }
        self.recorder.add(&mut record);
        record.trim();
        let record = Arc::new(record);
        if let Some(exporter) = self.exporter.as_ref().filter(|_| record.trace.sampled) {
            exporter.offer(&record);
        }
        self.history.keep(record, counted);
    }

    /// Opens the access log's file anew, for log rotation.
    pub fn reopen(&self) {
        self.access_log.iter().for_each(AccessLog::reopen);
    }

    /// Writes out what is still buffered, waiting a moment at most. Call it before the process exits.
    pub async fn flush(&self) {
        if let Some(ledger) = self.ledger.clone() {
            let _ = tokio::task::spawn_blocking(move || ledger.flush()).await;
        }
        if let Some(log) = &self.access_log {
            log.flush().await;
        }
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }
}
