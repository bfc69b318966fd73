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

use super::{FairBuffer, Record};

pub(super) struct AccessLog(Arc<Mutex<Pending>>);

struct Pending {
    /// At most `MAX_PENDING`, and as much again with the writer. Beyond it, the lines of the tenant that
    /// has the most are dropped and counted.
    lines: FairBuffer<Vec<u8>>,
    lost: IntCounter,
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
        let pending = Pending {
            lines: FairBuffer::new(MAX_PENDING),
            lost: lost.clone(),
            writing: false,
            reopen: false,
        };
        let log = Self(Arc::new(Mutex::new(pending)));
        let (pending, target) = (Arc::downgrade(&log.0), target.to_owned());
        std::thread::Builder::new()
            .name("access-log".into())
            .spawn(move || drain(&pending, &target, output, &lost))?;
        Ok(log)
    }

    pub fn write(&self, record: &Record) {
        let line = line::encode(record);
        let (tenant, size) = (record.tenant_key(), line.capacity());
        let Pending { lines, lost, .. } = &mut *self.0.lock();
        lines.push(tenant, line, size, |_| lost.inc());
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
    let mut failing = false;
    while let Some(pending) = pending.upgrade() {
        let (mut lines, reopen) = {
            let mut pending = pending.lock();
            let lines = std::mem::replace(&mut pending.lines, FairBuffer::new(MAX_PENDING));
            pending.writing = !lines.is_empty();
            (lines, std::mem::take(&mut pending.reopen))
        };
        let batch = lines.take(usize::MAX).concat();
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
    fn a_blocked_pipe_drops_whole_lines_of_the_tenant_that_floods_and_the_log_goes_on_when_it_clears() {
        let ((reader, writer), lost) = (io::pipe().unwrap(), IntCounter::new("lost", "lost").unwrap());
        let (log, flood) = (AccessLog::start("pipe", Box::new(writer), lost.clone()).unwrap(), served());
        // Nobody reads yet, so a write that waited would hang here.
        let mut written = 0;
        while lost.get() < 10_000 {
            if lost.get() == 1 {
                log.write(&Record { tenant: Some("quiet".into()), ..served() });
                written += 1;
            }
            log.write(&flood);
            written += 1;
        }
        assert!(log.0.lock().lines.used() <= MAX_PENDING);
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        let kept: Vec<_> = lines.by_ref().take(written - lost.get() as usize).collect();
        assert!(kept.iter().all(|line| line.starts_with("{\"time\"") && line.ends_with("}}")));
        assert!(kept.iter().any(|line| line.contains("quiet")));
        log.write(&Record { id: "after".into(), ..flood });
        assert!(lines.next().unwrap().contains(r#""id":"after""#));
    }
}
