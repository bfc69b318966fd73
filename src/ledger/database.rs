//! The SQLite file: its schema, its migrations and the few statements that are run on it.
//!
//! It uses a rollback journal, not a write-ahead log, so that between writes the ledger is one file
//! that can be copied, moved, or read by another user. Writes only add, so two processes can share it.

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, params};

use super::{DAY, Entry, HOUR, Usage};

pub(super) const FILE_NAME: &str = "usage.db";

/// "hopw", which tells a ledger from another program's database.
const APPLICATION_ID: i64 = 0x686f_7077;

/// The schema's version is the number of these that have run. Never edit one that was released, and
/// keep the last release's statements working: it writes beside its successor during an upgrade.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE usage (
        hour INTEGER NOT NULL, tenant TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL, pool TEXT NOT NULL,
        requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL, cost REAL NOT NULL,
        PRIMARY KEY (hour, tenant, key, model, pool)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE ledger (id TEXT NOT NULL) STRICT;
    INSERT INTO ledger VALUES (lower(hex(randomblob(16))));
"];

const ADD: &str = "
    INSERT INTO usage (hour, tenant, key, model, pool, requests, prompt_tokens, cached_tokens, output_tokens, cost)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests,
        prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        output_tokens = output_tokens + excluded.output_tokens,
        cost = cost + excluded.cost";

const SELECT: &str = "
    SELECT hour, tenant, key, model, pool, requests, prompt_tokens, cached_tokens, output_tokens, cost
    FROM usage WHERE hour >= ? AND hour < ?";

/// How long to wait for another process that has the file locked.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// The hours that are read under one lock.
const SLICE: i64 = 6 * HOUR;

const CHECK_INTERVAL: Duration = Duration::from_secs(600);

pub(super) struct Database {
    pub id: Arc<str>,
    connection: Connection,
    inode: u64,
    opened: Instant,
}

impl Database {
    /// Makes or migrates the file. One that is damaged, foreign or newer is refused before any write.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        if let Some(folder) = path.parent() {
            let made = DirBuilder::new().recursive(true).mode(0o750).create(folder);
            made.map_err(|error| anyhow!("cannot make its folder: {error}"))?;
        }
        let mut connection = connect(path, OpenFlags::SQLITE_OPEN_CREATE)?;
        let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        ensure!(verdict == "ok", "it is damaged: {}", verdict.replace('\n', " "));
        migrate(&mut connection, MIGRATIONS)?;
        Self::on(connection, path)
    }

    pub fn open_to_read(path: &Path) -> anyhow::Result<Self> {
        path.metadata().with_context(|| format!("found no ledger at {}", path.display()))?;
        // SQLite falls back to reading alone. It needs more only to undo a write that a kill cut short.
        let connection = connect(path, OpenFlags::empty())?;
        ensure!(version(&connection, MIGRATIONS)? > 0, "{} is empty", path.display());
        Self::on(connection, path)
    }

    fn on(connection: Connection, path: &Path) -> anyhow::Result<Self> {
        let id: String = connection.query_row("SELECT id FROM ledger", [], |row| row.get(0))?;
        Ok(Self { id: id.into(), connection, inode: path.metadata()?.ino(), opened: Instant::now() })
    }

    pub fn set_id(&mut self, id: Arc<str>) -> rusqlite::Result<()> {
        self.connection.execute("UPDATE ledger SET id = ?", [&*id])?;
        self.id = id;
        Ok(())
    }

    /// Damage to a page that SQLite has cached, or never reads, shows only when the file is opened again.
    pub fn needs_check(&self) -> bool {
        self.opened.elapsed() > CHECK_INTERVAL
    }

    /// False once the file has been moved, deleted or replaced.
    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| file.ino() == self.inode)
    }

    /// Adds all of `rows` or none, and deletes up to a day of the rows before `oldest_kept`.
    pub fn write(&mut self, rows: &HashMap<Entry, Usage>, oldest_kept: i64) -> rusqlite::Result<()> {
        let expired = self.first_hour(i64::MIN..oldest_kept)?;
        if rows.is_empty() && expired.is_none() {
            return Ok(());
        }
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if let Some(first) = expired {
            transaction.execute("DELETE FROM usage WHERE hour < ?", [oldest_kept.min(first + DAY)])?;
        }
        let mut add = transaction.prepare(ADD)?;
        for (Entry { hour, tenant, key, model, pool }, usage) in rows {
            let [requests, prompt, cached, output] =
                [usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens]
                    .map(u64::cast_signed);
            add.execute(params![
                hour, tenant, key, model, pool, requests, prompt, cached, output, usage.cost
            ])?;
        }
        drop(add);
        transaction.commit()
    }

    /// The first few hours of rows in `hours`, and the time up to which that is all of them.
    pub fn read_slice(&self, hours: Range<i64>) -> rusqlite::Result<(Vec<(Entry, Usage)>, i64)> {
        let Some(first) = self.first_hour(hours.clone())? else { return Ok((Vec::new(), hours.end)) };
        let end = hours.end.min(first.saturating_add(SLICE));
        let mut select = self.connection.prepare(SELECT)?;
        let rows = select.query_map([first, end], |row| {
            let count = |column: usize| row.get(column).map(i64::cast_unsigned);
            let entry = Entry {
                hour: row.get(0)?,
                tenant: row.get(1)?,
                key: row.get(2)?,
                model: row.get(3)?,
                pool: row.get(4)?,
            };
            let usage = Usage {
                requests: count(5)?,
                prompt_tokens: count(6)?,
                cached_tokens: count(7)?,
                output_tokens: count(8)?,
                cost: row.get(9)?,
            };
            Ok((entry, usage))
        })?;
        Ok((rows.collect::<rusqlite::Result<_>>()?, end))
    }

    fn first_hour(&self, hours: Range<i64>) -> rusqlite::Result<Option<i64>> {
        let select = "SELECT min(hour) FROM usage WHERE hour >= ? AND hour < ?";
        self.connection.query_row(select, [hours.start, hours.end], |row| row.get(0))
    }

    #[cfg(test)]
    pub fn connection(&self) -> &Connection {
        &self.connection
    }
}

/// Whether `error` casts no doubt on what is in the file.
pub(super) fn is_passing(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::DatabaseBusy))
}

fn connect(path: &Path, flags: OpenFlags) -> anyhow::Result<Connection> {
    // SQLite takes a file of one byte for an empty one, and would write over it.
    ensure!(!path.metadata().is_ok_and(|file| file.len() == 1), "file is not a database");
    let connection = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    Ok(connection)
}

/// Brings the schema up to date, all the way or not at all.
pub(super) fn migrate(connection: &mut Connection, migrations: &[&str]) -> anyhow::Result<()> {
    if version(connection, migrations)? == migrations.len() {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Read again under the lock, since another process may have got there first.
    for migration in &migrations[version(&transaction, migrations)?..] {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", migrations.len() as i64)?;
    Ok(transaction.commit()?)
}

/// How many of `migrations` the file has had.
fn version(connection: &Connection, migrations: &[&str]) -> anyhow::Result<usize> {
    let select = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                  FROM pragma_application_id, pragma_user_version";
    let (application, version, tables): (i64, i64, i64) =
        connection.query_row(select, [], |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
    let is_new = application == 0 && version == 0 && tables == 0;
    ensure!(is_new || application == APPLICATION_ID, "it is another program's database");
    let known = migrations.len();
    usize::try_from(version).ok().filter(|version| *version <= known).with_context(|| {
        format!("a newer release wrote it: its schema is version {version}, and this one knows up to {known}")
    })
}
