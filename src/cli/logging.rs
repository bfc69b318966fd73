//! The operator's log, on stderr. A thread of its own writes it, so a blocked pipe stops nothing else.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Lines waiting to be written. Any more are dropped.
const MAX_PENDING: usize = 4096;

/// Dropping it waits a moment for the last lines.
pub struct Log(SyncSender<Message>);

enum Message {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

/// `HOPWISE_LOG` sets the level: `error`, `warn`, `info` or `debug`.
pub fn start() -> Log {
    let (lines, pending) = mpsc::sync_channel(MAX_PENDING);
    std::thread::spawn(move || {
        for message in pending {
            match message {
                Message::Line(line) => drop(io::stderr().write_all(&line)),
                Message::Flush(done) => drop(done.try_send(())),
            }
        }
    });
    let level = std::env::var("HOPWISE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    // Below errors, Pingora's lines may quote requests. Its socket transfer calls a normal wait an error.
    let filter =
        Targets::new().with_target("hopwise", level).with_target("pingora_core::services", Level::ERROR);
    let writer = lines.clone();
    let format =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(move || Writer(writer.clone()));
    let _ = tracing_subscriber::registry().with(filter).with(format).try_init();
    Log(lines)
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.0.try_send(Message::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(Duration::from_secs(1));
        }
    }
}

struct Writer(SyncSender<Message>);

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(Message::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
