//! Replicas that are listed in a pool's `replicas_file`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::io::AsyncReadExt;

use crate::config::ReplicaUrl;
use crate::fleet::Pool;

#[derive(Default)]
pub struct Watcher {
    last_read: Option<Reading>,
    acted_on: Option<Reading>,
}

#[derive(Clone, PartialEq)]
struct Reading {
    path: Option<PathBuf>,
    urls: Result<Vec<ReplicaUrl>, String>,
}

/// A longer file is refused.
const MAX_FILE: u64 = 1 << 20;

impl Watcher {
    pub async fn poll(&mut self, pool: &Arc<Pool>) {
        let path = pool.settings().config.replicas_file.clone();
        let urls = match &path {
            Some(path) => read(path, pool.settings().config.scales_to_zero()).await,
            None => Ok(Vec::new()),
        };
        let reading = Reading { path, urls };
        // Only what reads the same twice is acted on, so that a half-written file is not.
        let is_steady = self.last_read.replace(reading.clone()).is_none_or(|last| last == reading);
        if !is_steady || self.acted_on.as_ref() == Some(&reading) {
            return;
        }
        self.acted_on = Some(reading.clone());
        pool.change(|sources| {
            sources.file_tried = reading.path;
            match reading.urls {
                Ok(urls) => sources.from_file = urls,
                Err(error) => tracing::warn!("pool {} keeps its replicas: {error}", pool.name),
            }
        });
    }
}

pub async fn read(path: &Path, may_be_empty: bool) -> Result<Vec<ReplicaUrl>, String> {
    let read = async {
        let mut text = String::new();
        let length = tokio::fs::File::open(path).await?.take(MAX_FILE + 1).read_to_string(&mut text).await?;
        if length as u64 > MAX_FILE {
            Err(std::io::Error::other("it is longer than 1 MiB"))
        } else {
            Ok(text)
        }
    };
    let text = read.await.map_err(|error| error.to_string());
    let urls = text.and_then(|text| ReplicaUrl::parse_list(&text));
    let urls = urls.and_then(|urls| {
        if urls.is_empty() && !may_be_empty { Err("it lists no replica".into()) } else { Ok(urls) }
    });
    urls.map_err(|error| format!("{}: {error}", path.display()))
}
