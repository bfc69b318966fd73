//! Keeps the identity provider's keys current. A fetch that fails never takes a key away.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, USER_AGENT};
use http::{Request, Uri};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until, timeout};

use super::saved;
use crate::config::{Identity, Jwks};
use crate::upstream::{HttpClient, trust};

pub(super) struct Provider {
    state: watch::Receiver<State>,
    wanted: Arc<Notify>,
    /// Requests that wait for a fetch. Beyond `MAX_WAITING`, a token is judged by the keys at hand.
    waiting: Semaphore,
    /// Empty if the keys come from a file. Dropping it stops the fetching.
    task: JoinSet<()>,
}

/// How the last fetch went.
pub struct ProviderStatus {
    pub error: Option<String>,
}

#[derive(Clone, Default)]
struct State {
    keys: Arc<Jwks>,
    /// When the last finished fetch began.
    asked: Option<Instant>,
    error: Option<String>,
}

/// The least time between two fetches, however many tokens ask for one.
const MIN_GAP: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);
/// For one fetch, and for a request that waits for one.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 256;
const MAX_ANSWER: usize = 1 << 20;

impl Provider {
    /// Until its first fetch it has the keys of `old`, or else those that were saved in `state_dir`.
    pub fn start(settings: &Identity, state_dir: Option<&Path>, old: Option<&Self>) -> Self {
        let first = match (&settings.jwks_url, old) {
            (None, _) => State { keys: settings.jwks.clone(), ..State::default() },
            (Some(_), Some(old)) => old.state.borrow().clone(),
            (Some(url), None) => {
                let keys = state_dir.and_then(|folder| saved::read(folder, url)).unwrap_or_default();
                State { keys: keys.into(), ..State::default() }
            }
        };
        let (sender, state) = watch::channel(first);
        let (wanted, mut task) = (Arc::new(Notify::new()), JoinSet::new());
        if let Some(url) = settings.jwks_url.clone() {
            let fetcher = Fetcher {
                url,
                ca_file: settings.ca_file.clone(),
                state_dir: state_dir.map(Path::to_owned),
                refresh: settings.refresh.0,
                client: None,
                saved: None,
            };
            task.spawn(fetcher.run(sender, wanted.clone()));
        }
        Self { state, wanted, waiting: Semaphore::new(MAX_WAITING), task }
    }

    pub fn keys(&self) -> Arc<Jwks> {
        self.state.borrow().keys.clone()
    }

    /// Waits for the keys to change, or for a fetch that begins after this call to find that they have not.
    pub async fn newer_keys(&self) -> Arc<Jwks> {
        if let Ok(_place) = self.waiting.try_acquire()
            && !self.task.is_empty()
        {
            let (now, known, mut state) = (Instant::now(), self.keys().digest, self.state.clone());
            self.wanted.notify_one();
            let is_newer = |state: &State| state.keys.digest != known || state.asked >= Some(now);
            let _ = timeout(PATIENCE, state.wait_for(is_newer)).await;
        }
        self.keys()
    }

    /// `None` if there is nothing to fetch, or the first fetch has not ended.
    pub fn status(&self) -> Option<ProviderStatus> {
        let state = self.state.borrow();
        state.asked.map(|_| ProviderStatus { error: state.error.clone() })
    }
}

struct Fetcher {
    url: Uri,
    ca_file: Option<PathBuf>,
    state_dir: Option<PathBuf>,
    refresh: Duration,
    client: Option<HttpClient>,
    /// The digest of the keys that it last saved.
    saved: Option<[u8; 32]>,
}

impl Fetcher {
    async fn run(mut self, state: watch::Sender<State>, wanted: Arc<Notify>) {
        loop {
            let asked = Instant::now();
            let fetched = timeout(PATIENCE, self.fetch()).await.context("no answer in time").flatten();
            let was = state.borrow().clone();
            let (keys, error, pause) = match fetched {
                Ok((keys, text)) => {
                    if was.error.is_some() {
                        tracing::info!("identity.jwks_url answers again");
                    }
                    self.save(keys.digest, text).await;
                    (keys.into(), None, self.refresh)
                }
                Err(error) => {
                    if was.error.is_none() {
                        tracing::warn!("cannot fetch identity.jwks_url, so the known keys stay: {error:#}");
                    }
                    (was.keys, Some(format!("{error:#}")), self.refresh.min(RETRY))
                }
            };
            state.send_replace(State { keys, asked: Some(asked), error });
            let _ = timeout(pause, wanted.notified()).await;
            sleep_until(asked + MIN_GAP).await;
        }
    }

    async fn fetch(&mut self) -> anyhow::Result<(Jwks, String)> {
        let client = match self.client.take() {
            Some(client) => client,
            None => {
                // Reading the system's roots takes too long for a thread that serves requests.
                let (url, ca_file) = (self.url.clone(), self.ca_file.clone());
                let tls = move || trust::client_config(trust::roots(ca_file.as_deref())?);
                spawn_blocking(move || HttpClient::new(&url, tls)).await??
            }
        };
        let request = Request::get(&self.url)
            .header(ACCEPT, "application/jwk-set+json, application/json")
            .header(USER_AGENT, concat!("hopwise/", env!("CARGO_PKG_VERSION")))
            // Fetches are minutes apart, and an idle connection may have been dropped on the way.
            .header(http::header::CONNECTION, "close")
            .body(Bytes::new())?;
        let response = self.client.insert(client).send(&request).await?;
        ensure!(response.status() == 200, "it answered {}", response.status());
        let body = response.into_body().collect(MAX_ANSWER).await;
        let text = String::from_utf8(body.context("its answer was cut short, or is over 1 MiB")?)?;
        Ok((Jwks::parse(&text).map_err(anyhow::Error::msg)?, text))
    }

    async fn save(&mut self, digest: [u8; 32], text: String) {
        let Some(folder) = self.state_dir.clone().filter(|_| self.saved != Some(digest)) else { return };
        let url = self.url.clone();
        let writing = spawn_blocking(move || saved::write(&folder, &url, text));
        // A disk that hangs must not hold the new keys back.
        match timeout(Duration::from_secs(1), writing).await {
            Ok(Ok(Ok(()))) => self.saved = Some(digest),
            Ok(Ok(Err(error))) => tracing::warn!("cannot save the identity provider's keys: {error}"),
            _ => tracing::warn!("cannot save the identity provider's keys in time"),
        }
    }
}
