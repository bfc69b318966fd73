//! A request's record while it is being written. Nothing on the request's path is decided by reading it.

use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use crate::fleet::Side;
use crate::observe::{Observer, Outcome, Record};

/// The record is published when its last holder lets go, even if that is a task being cancelled. A shared
/// call that outlives its client is one such holder, so the record has all that the call cost.
#[derive(Clone)]
pub struct SharedRecord(Arc<RecordGuard>);

struct RecordGuard {
    record: Mutex<Record>,
    /// `None` for the gateway's own calls.
    observer: Option<Arc<Observer>>,
    canary_side: OnceLock<Side>,
}

impl SharedRecord {
    pub fn new(record: Record, observer: Option<&Arc<Observer>>) -> Self {
        Self(Arc::new(RecordGuard {
            record: record.into(),
            observer: observer.cloned(),
            canary_side: OnceLock::new(),
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, Record> {
        self.0.record.lock()
    }

    /// Makes the finished record count towards one side of a canary.
    pub fn score_for(&self, side: Side) {
        self.0.canary_side.get_or_init(|| side);
    }
}

impl Drop for RecordGuard {
    fn drop(&mut self) {
        let Some(observer) = &self.observer else { return };
        let mut record = std::mem::take(self.record.get_mut());
        if record.timeline.total.is_none() {
            record.timeline.end();
            record.outcome = Outcome::INTERNAL_ERROR;
        }
        if let Some(side) = self.canary_side.take() {
            side.score(&record);
        }
        observer.publish(record);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[tokio::test]
    async fn a_cancelled_task_still_publishes_its_record_once() {
        let mut config = Config::default();
        config.server.access_log = "off".into();
        let observer = Arc::new(Observer::new(&config).unwrap());
        let record = SharedRecord::new(Record::default(), Some(&observer));
        let holders = [record.clone(), record];
        let task = tokio::spawn(async move {
            let _holders = holders;
            std::future::pending::<()>().await;
        });
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());

        let text =
            prometheus::TextEncoder::new().encode_to_string(&observer.metrics.registry.gather()).unwrap();
        let counted: Vec<_> =
            text.lines().filter(|line| line.starts_with("hopwise_requests_total")).collect();
        assert!(
            matches!(counted[..], [line] if line.contains("internal_error") && line.ends_with(" 1")),
            "{counted:?}"
        );
    }
}
