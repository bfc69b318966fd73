//! Carries what the fleet has learned to a later process: through `state_dir`, or over a socket in an upgrade.
//!
//! Both carry a line with the format's name and version, then JSON in a Zstandard frame with a checksum.
//! Whatever goes wrong here is reported, and the gateway learns again.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::net::UnixListener;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::fleet::SavedFleet;
use crate::proxy::Gateway;

const FILE: &str = "learned.state";
const NAME: &str = "hopwise-state ";
const VERSION: u32 = 1;
/// Of the JSON. It is several times what the bounds on blocks, sessions and tenants allow a pool.
const MAX_BYTES: u64 = 256 << 20;

const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// A disk or a predecessor that hangs delays a start or a stop by no more than this.
const PATIENCE: Duration = Duration::from_secs(10);

/// What is in `state_dir`, if it can be used.
pub async fn load(gateway: &Gateway) -> Option<SavedFleet> {
    let path = gateway.config.load().server.state_dir.as_ref()?.join(FILE);
    let source = path.display().to_string();
    let read = move || if path.exists() { decode(File::open(&path)?).map(Some) } else { Ok(None) };
    off_thread(read).await.unwrap_or_else(|error| {
        tracing::warn!("{source} is ignored, so speeds and prefixes are learned again: {error:#}");
        None
    })
}

/// Does nothing without a `state_dir`.
pub async fn save(gateway: &Gateway) {
    let Some(folder) = gateway.config.load().server.state_dir.clone() else { return };
    let (fleet, path) = (gateway.fleet.clone(), folder.join(FILE));
    if let Err(error) = off_thread(move || write(&folder, &fleet.save())).await {
        tracing::warn!("cannot save what was learned to {}: {error:#}", path.display());
    }
}

/// Saves for the sake of a crash. It ends at a drain, after which the file may be a successor's.
pub async fn keep_saving(gateway: Arc<Gateway>) {
    sleep(SAVE_INTERVAL).await;
    while !gateway.observer.status.draining.load(Relaxed) {
        save(&gateway).await;
        sleep(SAVE_INTERVAL).await;
    }
}

/// Answers the first process that connects.
pub async fn send(gateway: &Gateway, listener: &UnixListener) -> anyhow::Result<()> {
    let socket = listener.accept().await?.0.into_std()?;
    socket.set_nonblocking(false)?;
    socket.set_write_timeout(Some(PATIENCE))?;
    let fleet = gateway.fleet.clone();
    off_thread(move || encode(&fleet.save(), socket)).await
}

/// `None` also if the predecessor is of a release that offers nothing.
pub async fn receive(path: &Path) -> Option<SavedFleet> {
    let socket = UnixStream::connect(path).ok()?;
    let read = move || {
        socket.set_read_timeout(Some(PATIENCE))?;
        decode(socket).map(Some)
    };
    off_thread(read).await.unwrap_or_else(|error| {
        tracing::warn!("what the old process has learned is ignored: {error:#}");
        None
    })
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    timeout(PATIENCE, spawn_blocking(work)).await.context("it took too long")??
}

fn write(folder: &Path, saved: &SavedFleet) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder)?;
    // Writers take turns at one draft, so that crashes leave no pile of them. Where a folder cannot be
    // locked, the checksum catches a clash.
    let turn = File::open(folder)?;
    let _ = turn.lock();
    let draft = folder.join(format!("{FILE}.new"));
    let replace = || {
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        encode(saved, &file)?;
        file.sync_all()?;
        Ok(std::fs::rename(&draft, folder.join(FILE))?)
    };
    let replaced = replace();
    if replaced.is_err() {
        let _ = std::fs::remove_file(&draft);
    }
    replaced
}

fn encode(saved: &SavedFleet, mut out: impl Write) -> anyhow::Result<()> {
    writeln!(out, "{NAME}{VERSION}")?;
    let mut frame = zstd::Encoder::new(out, 1)?;
    frame.include_checksum(true)?;
    let mut json = BufWriter::new(&mut frame);
    serde_json::to_writer(&mut json, saved)?;
    json.flush()?;
    drop(json);
    frame.finish()?;
    Ok(())
}

fn decode(input: impl Read) -> anyhow::Result<SavedFleet> {
    let mut input = BufReader::new(input);
    let mut line = Vec::new();
    input.by_ref().take(64).read_until(b'\n', &mut line)?;
    let version = String::from_utf8_lossy(&line).strip_prefix(NAME).and_then(|rest| rest.trim().parse().ok());
    let version: u32 = version.context("it is not a saved state")?;
    ensure!(version == VERSION, "its format is version {version}, and this hopwise reads version {VERSION}");
    let json = BufReader::new(zstd::Decoder::with_buffer(input)?.take(MAX_BYTES));
    serde_json::from_reader(json).context("it is damaged")
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Most fields have defaults, so one that was renamed would otherwise be lost without a word.
    #[test]
    fn every_field_of_a_state_in_version_1_is_still_read() {
        fn assert_kept(stored: &Value, read: &Value, at: &str) {
            match stored {
                Value::Object(fields) => {
                    for (name, field) in fields {
                        assert_kept(field, &read[name], &format!("{at}.{name}"));
                    }
                }
                Value::Array(items) => {
                    for (place, item) in items.iter().enumerate() {
                        assert_kept(item, &read[place], &format!("{at}[{place}]"));
                    }
                }
                Value::Number(number) if number.is_f64() => {
                    let (stored, read) = (number.as_f64().unwrap(), read.as_f64().unwrap_or(f64::NAN));
                    assert!((stored - read).abs() <= 1e-6 * stored.abs(), "{at} was {stored} and is {read}");
                }
                _ => assert_eq!(stored, read, "{at}"),
            }
        }
        let file = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/learned-v1.state")).unwrap();
        let json = zstd::decode_all(file.strip_prefix(b"hopwise-state 1\n").unwrap()).unwrap();
        let read = serde_json::to_value(decode(&file[..]).unwrap()).unwrap();
        assert_kept(&serde_json::from_slice(&json).unwrap(), &read, "");
    }
}
