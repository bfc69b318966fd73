//! The access log: one line of JSON a request, written by a thread of its own so that a blocked
//! pipe costs requests nothing.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::Record;
use super::timing::write_millis;

pub(super) struct AccessLog(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    /// At most `MAX_PENDING`, and as much again with the writer. Lines beyond it are dropped and counted.
    lines: Vec<u8>,
    writing: bool,
    reopen: bool,
}

/// Of the format. It changes when a field goes or changes its meaning, not when one is added.
const VERSION: u32 = 1;

const MAX_PENDING: usize = 4 << 20;

/// Lines are written in batches, since waking a thread for each would cost more than making it.
const BATCH: Duration = Duration::from_millis(25);

impl AccessLog {
    pub fn open(target: &str, lost: IntCounter) -> anyhow::Result<Option<Self>> {
        if target == "off" {
            return Ok(None);
        }
        let output = open(target).with_context(|| format!("cannot open the access log {target}"))?;
        Self::start(target, output, lost).map(Some)
    }

    fn start(target: &str, output: Box<dyn Write + Send>, lost: IntCounter) -> anyhow::Result<Self> {
        let log = Self(Arc::default());
        let (pending, target) = (Arc::downgrade(&log.0), target.to_owned());
        std::thread::Builder::new()
            .name("access-log".into())
            .spawn(move || drain(&pending, &target, output, &lost))?;
        Ok(log)
    }

    /// Returns whether there was room.
    pub fn write(&self, record: &Record) -> bool {
        let mut line = Line(Vec::with_capacity(1024));
        line.record(record);
        let mut pending = self.0.lock();
        let fits = pending.lines.len() + line.0.len() <= MAX_PENDING;
        if fits {
            pending.lines.extend_from_slice(&line.0);
        }
        fits
    }

    pub fn reopen(&self) {
        self.0.lock().reopen = true;
    }

    pub async fn flush(&self) {
        let is_done = |pending: &Pending| pending.lines.is_empty() && !pending.writing;
        for _ in 0..40 {
            if is_done(&self.0.lock()) {
                return;
            }
            tokio::time::sleep(BATCH).await;
        }
    }
}

fn open(target: &str) -> io::Result<Box<dyn Write + Send>> {
    if target == "stdout" {
        return Ok(Box::new(io::stdout()));
    }
    Ok(Box::new(File::options().create(true).append(true).open(target)?))
}

fn drain(pending: &Weak<Mutex<Pending>>, target: &str, mut output: Box<dyn Write + Send>, lost: &IntCounter) {
    let (mut batch, mut failing) = (Vec::new(), false);
    while let Some(pending) = pending.upgrade() {
        let reopen = {
            let mut pending = pending.lock();
            std::mem::swap(&mut pending.lines, &mut batch);
            pending.writing = !batch.is_empty();
            std::mem::take(&mut pending.reopen)
        };
        match reopen.then(|| open(target)) {
            Some(Ok(fresh)) => output = fresh,
            Some(Err(error)) => {
                tracing::warn!("cannot reopen the access log, so the old file stays in use: {error}")
            }
            None => (),
        }
        if !batch.is_empty() {
            let written = output.write_all(&batch).and_then(|()| output.flush());
            if let (Err(error), false) = (&written, failing) {
                tracing::warn!("cannot write the access log: {error}");
            }
            failing = written.is_err();
            if failing {
                lost.inc_by(memchr::memchr_iter(b'\n', &batch).count() as u64);
            }
            batch.clear();
            pending.lock().writing = false;
        }
        std::thread::sleep(BATCH);
    }
}

/// A line under construction. Absent values leave no key.
struct Line(Vec<u8>);

impl Line {
    fn record(&mut self, record: &Record) {
        let arrived = SystemTime::UNIX_EPOCH + Duration::from_micros(record.timeline.epoch);
        let _ = write!(self.0, r#"{{"time":"{}""#, humantime::format_rfc3339_millis(arrived));
        self.field("version", Some(VERSION));
        self.field("id", Some(&record.id));
        self.field("trace", std::str::from_utf8(&record.trace.header()[3..35]).ok());
        self.field("client", record.address);
        self.field("tenant", record.tenant.as_deref());
        self.field("class", record.class.as_deref());
        self.field("endpoint", record.endpoint.map(|endpoint| endpoint.name()));
        self.field("model", record.model.as_deref());
        self.field("stream", Some(record.streamed));
        self.field("status", Some(record.outcome.status));
        self.field("code", Some(record.outcome.code));
        self.field("ended_by", Some(record.outcome.by.name()));
        self.field("ended_in", Some(record.ended_in()));
        self.field("on_time", record.on_time());
        self.field("cache", record.cache.map(|result| result.name()));
        self.field("pool", record.pool.as_deref());
        self.field("replica", record.route.as_ref().map(|route| &*route.chosen.replica));
        self.field("rank", record.route.as_ref().and_then(|route| route.chosen.rank));
        self.field("route", record.route.as_ref().map(|route| route.reason));
        self.field("prompt_tokens", record.usage.prompt);
        self.field("cached_tokens", record.usage.cached);
        self.field("output_tokens", record.usage.output);
        let failed: Vec<_> = record.failed.iter().map(|attempt| [&*attempt.replica, attempt.cause]).collect();
        self.field("failed_attempts", Some(failed).filter(|failed| !failed.is_empty()));
        self.0.extend_from_slice(br#","ms":{"#);
        let (mut separator, mut notes): (&[u8], _) = (b"\"", Self(Vec::new()));
        record.entries(|entry| {
            notes.field(entry.name, entry.description);
            if let Some(duration) = entry.duration {
                self.0.extend_from_slice(std::mem::replace(&mut separator, b",\""));
                self.0.extend_from_slice(entry.name.as_bytes());
                self.0.extend_from_slice(b"\":");
                write_millis(&mut self.0, duration.as_micros() as u64);
            }
        });
        if let Some(notes) = notes.0.strip_prefix(b",") {
            self.0.extend_from_slice(br#"},"notes":{"#);
            self.0.extend_from_slice(notes);
        }
        self.0.extend_from_slice(b"}}\n");
    }

    fn field(&mut self, key: &str, value: Option<impl serde::Serialize>) {
        let Some(value) = value else { return };
        self.0.extend_from_slice(b",\"");
        self.0.extend_from_slice(key.as_bytes());
        self.0.extend_from_slice(b"\":");
        // Plain values written to memory cannot fail.
        let _ = serde_json::to_writer(&mut self.0, &value);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::observe::tests::{seeded, served};

    #[test]
    fn a_blocked_pipe_drops_whole_lines_and_the_log_goes_on_when_it_clears() {
        let (reader, writer) = io::pipe().unwrap();
        let (log, record) = (
            AccessLog::start("pipe", Box::new(writer), IntCounter::new("lost", "lost").unwrap()).unwrap(),
            served(),
        );
        // Nobody reads yet, so a write that waited would hang here.
        let accepted = (0..100_000).take_while(|_| log.write(&record)).count();
        assert!(accepted < 100_000 && log.0.lock().lines.len() <= MAX_PENDING);
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        assert!(
            lines.by_ref().take(accepted).all(|line| line.starts_with("{\"time\"") && line.ends_with("}}"))
        );
        assert!(log.write(&Record { id: "after".into(), ..record }));
        assert!(lines.next().unwrap().contains(r#""id":"after""#));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_id_stays_inside_one_line_of_json_and_estimates_are_marked(id in "(?s).{0,40}") {
            let mut line = Line(Vec::new());
            line.record(&Record { id: id.clone(), ..served() });
            prop_assert_eq!(memchr::memchr(b'\n', &line.0), Some(line.0.len() - 1));
            let line: Value = serde_json::from_slice(&line.0).unwrap();
            prop_assert_eq!((&line["id"], &line["notes"]["engine-prefill"]), (&json!(id), &json!("estimate")));
        }
    }
}
