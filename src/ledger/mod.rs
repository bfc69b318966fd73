//! What tenants have used, kept on disk by hour, tenant, key, model and pool. A request only adds to
//! sums in memory, and one thread writes those out. docs/usage.md is the manual.

mod database;
mod pending;
mod query;
mod report;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;

use database::Database;
use pending::Pending;
pub use pending::{Entry, Usage};
pub use query::{Dimension, Period, Query};
pub use report::{Report, TooManyRows};

/// Half of the second that a kill may lose. The other half is for the disk.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

pub struct Ledger {
    path: PathBuf,
    /// Held only for work in memory, so that a request never waits for the disk.
    pending: Mutex<Pending>,
    /// Sums leave `pending` only under this lock, so whoever holds it sees each exactly once.
    /// `None` while the file cannot be used.
    database: Mutex<Option<Database>>,
    id: Mutex<Option<Arc<str>>>,
    error: Mutex<Option<String>>,
    retention_days: AtomicU32,
}

/// What the operator is told.
pub struct Health {
    /// Why the last write failed, until one succeeds.
    pub error: Option<String>,
    pub unwritten_rows: usize,
    /// Requests for which there was no room in memory either.
    pub lost_requests: u64,
}

impl Ledger {
    /// Opens or makes the ledger in `state_dir`. A file that cannot be used is reported and tried
    /// again, but is no reason to stay down.
    pub fn start(state_dir: &Path, retention_days: u32) -> anyhow::Result<Arc<Self>> {
        let ledger = Arc::new(Self::new(state_dir, retention_days));
        ledger.flush();
        let weak = Arc::downgrade(&ledger);
        std::thread::Builder::new()
            .name("ledger".into())
            .spawn(move || keep_writing(&weak))
            .context("cannot start the ledger's thread")?;
        Ok(ledger)
    }

    fn new(state_dir: &Path, retention_days: u32) -> Self {
        Self {
            path: state_dir.join(database::FILE_NAME),
            pending: Mutex::default(),
            database: Mutex::default(),
            id: Mutex::default(),
            error: Mutex::default(),
            retention_days: retention_days.into(),
        }
    }

    /// Random, and the same for as long as the file lives. `None` until the file has been opened.
    pub fn id(&self) -> Option<Arc<str>> {
        self.id.lock().clone()
    }

    pub fn set_retention(&self, days: u32) {
        self.retention_days.store(days, Relaxed);
    }

    /// Books `usage`. It does no I/O.
    pub fn add(&self, entry: Entry, usage: Usage) {
        self.pending.lock().add(entry, usage);
    }

    pub fn health(&self) -> Health {
        let error = self.error.lock().clone();
        let pending = self.pending.lock();
        Health { error, unwritten_rows: pending.rows.len(), lost_requests: pending.lost_requests }
    }

    /// Each tenant's usage from the hour of `since`, in Unix seconds, with what is not yet written.
    /// It waits for the disk, and fails while the file cannot be read.
    pub fn spent_since(&self, since: i64) -> anyhow::Result<HashMap<String, Usage>> {
        let query = Query { since: Some(since), until: None, by: vec![Dimension::Tenant], tenant: None };
        Ok(self.report(&query)?.rows().map(|(names, usage)| (names.concat(), usage)).collect())
    }

    /// Answers `query`, with what is not yet written. It waits for the disk.
    pub fn report(&self, query: &Query) -> anyhow::Result<Report> {
        let mut report = Report::new(query.by.clone());
        let mut hours = query.hours();
        // A slice at a time, so that a long report does not keep the writer waiting.
        while !hours.is_empty() {
            let mut database = self.database.lock();
            let read = self.with_file(&mut database, |file| file.read_slice(hours.clone()));
            let (mut rows, end) = read.with_context(|| format!("cannot read {}", self.path.display()))?;
            rows.extend(self.pending.lock().within(hours.start..end));
            drop(database);
            report.add_entries(rows, query)?;
            hours.start = end;
        }
        Ok(report)
    }

    /// Writes out what is in memory, or keeps it for the next try. It waits for the disk.
    pub fn flush(&self) {
        let mut database = self.database.lock();
        let oldest_kept = now() - i64::from(self.retention_days.load(Relaxed)) * DAY;
        let result = self.with_file(&mut database, |file| {
            let rows = std::mem::take(&mut self.pending.lock().rows);
            file.write(&rows, hour_of(oldest_kept)).inspect_err(|_| self.pending.lock().put_back(rows))
        });
        let error = result.err().map(|error| format!("{}: {error}", self.path.display()));
        let before = std::mem::replace(&mut *self.error.lock(), error.clone());
        match (before, error) {
            (Some(_), None) => tracing::info!("the usage ledger is being written again"),
            (None, Some(error)) => {
                tracing::error!("the usage ledger cannot be written, so usage is kept in memory: {error}")
            }
            _ => (),
        }
    }

    /// The last flush of a process, which says what it could not save.
    pub fn close(&self) {
        self.flush();
        if let Health { error: Some(error), unwritten_rows: rows @ 1.., .. } = self.health() {
            tracing::error!("{rows} rows of usage are lost with this process: {error}");
        }
    }

    /// Runs `work` on the file that is at the path now. After a sign of damage the file is closed, so
    /// that it is checked again before anything more is written.
    fn with_file<T>(
        &self,
        database: &mut Option<Database>,
        work: impl FnOnce(&mut Database) -> rusqlite::Result<T>,
    ) -> anyhow::Result<T> {
        let mut file = match database.take().filter(|file| file.is_at(&self.path) && !file.needs_check()) {
            Some(file) => file,
            None => {
                let (known, size) = (self.id(), self.path.metadata().map(|file| file.len()).ok());
                // Whoever emptied it may be copying a backup into it.
                anyhow::ensure!(
                    known.is_none() || size != Some(0),
                    "it has been emptied; delete it to start anew"
                );
                let mut file = Database::open(&self.path)?;
                if let Some(id) = known.filter(|_| size.is_none()) {
                    // The store knows this gateway's spending by that id, and would count it again under another.
                    file.set_id(id)?;
                }
                *self.id.lock() = Some(file.id.clone());
                file
            }
        };
        let result = work(&mut file);
        if result.as_ref().err().is_none_or(database::is_passing) {
            *database = Some(file);
        }
        Ok(result?)
    }
}

/// Answers `query` from the ledger in `state_dir`, without changing it. Also returns the ledger's id.
pub fn read(state_dir: &Path, query: &Query) -> anyhow::Result<(Report, Arc<str>)> {
    let file = Database::open_to_read(&state_dir.join(database::FILE_NAME))?;
    let mut report = Report::new(query.by.clone());
    let mut hours = query.hours();
    while !hours.is_empty() {
        let (rows, end) = file.read_slice(hours.clone())?;
        report.add_entries(rows, query)?;
        hours.start = end;
    }
    Ok((report, file.id))
}

/// The start of the present hour, in Unix seconds.
pub fn this_hour() -> i64 {
    hour_of(now())
}

fn hour_of(time: i64) -> i64 {
    time - time.rem_euclid(HOUR)
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

fn keep_writing(ledger: &Weak<Ledger>) {
    loop {
        std::thread::sleep(FLUSH_INTERVAL);
        let Some(ledger) = ledger.upgrade() else { return };
        ledger.flush();
    }
}
