//! The access log: one line of JSON a request, written by a thread of its own so that a blocked
//! pipe costs requests nothing.

mod line;

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use prometheus::IntCounter;

use super::Record;

pub(super) struct AccessLog(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    /// At most `MAX_PENDING`, and as much again with the writer. Lines beyond it are dropped and counted.
    lines: Vec<u8>,
    writing: bool,
    reopen: bool,
}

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
        let line = line::encode(record);
        let mut pending = self.0.lock();
        let fits = pending.lines.len() + line.len() <= MAX_PENDING;
        if fits {
            pending.lines.extend_from_slice(&line);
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
            if !failing && let Err(error) = &written {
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

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;
    use crate::observe::tests::served;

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
}
