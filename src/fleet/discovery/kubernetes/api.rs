//! The two calls to the Kubernetes API: list and watch.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, USER_AGENT};
use http::{Request, StatusCode, Uri};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::slices::{Expired, Slices, Status};
use crate::config::{Kubernetes, Service};
use crate::upstream::{Body, HttpClient, trust};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// For a list, and for the head of a watch.
const PATIENCE: Duration = Duration::from_secs(8);
/// The server is asked to end a watch after this long. One that it does not end has lost its connection.
const WATCH_TIME: Duration = Duration::from_secs(45);
/// For a list or one event. A longer one is an error.
const MAX_ANSWER: usize = 16 << 20;
const MAX_TOKEN: u64 = 64 << 10;

pub struct Api {
    client: HttpClient,
    token_file: Option<PathBuf>,
    /// The path and query of the Service's slices.
    target: String,
}

/// The events of one watch.
pub struct Watch {
    body: Body,
    unread: Vec<u8>,
    deadline: Instant,
}

impl Api {
    pub fn new(config: &Kubernetes, service: &Service) -> anyhow::Result<Self> {
        let url = config.api_url.clone().or_else(in_cluster_url);
        let url =
            url.context("this is no pod (KUBERNETES_SERVICE_HOST is unset), so set kubernetes.api_url")?;
        let url: Uri = url.trim().parse().context("the API's address is not valid")?;
        // The pod's own token goes only to the pod's own cluster.
        let own = |name| config.api_url.is_none().then(|| Path::new(SERVICE_ACCOUNT).join(name));
        let ca_file = config.ca_file.clone().or_else(|| own("ca.crt"));
        let Service { namespace, name, .. } = service;
        Ok(Self {
            client: HttpClient::new(&url, || trust::client_config(trust::roots(ca_file.as_deref())?))?,
            token_file: config.token_file.clone().or_else(|| own("token")),
            target: format!(
                "/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices\
                 ?labelSelector=kubernetes.io%2Fservice-name%3D{name}"
            ),
        })
    }

    pub async fn list(&self) -> anyhow::Result<Slices> {
        let list = async {
            let body = self.get("").await?.collect(MAX_ANSWER).await;
            Slices::from_list(&body.context("the list was cut short, or is longer than 16 MiB")?)
        };
        timeout(PATIENCE, list).await.ok().context("the API did not answer in time")?
    }

    pub async fn watch(&self, version: &str) -> anyhow::Result<Watch> {
        let (version, seconds) = (utf8_percent_encode(version, NON_ALPHANUMERIC), WATCH_TIME.as_secs());
        let query =
            format!("&watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}");
        let body =
            timeout(PATIENCE, self.get(&query)).await.ok().context("the API did not answer in time")??;
        Ok(Watch { body, unread: Vec::new(), deadline: Instant::now() + WATCH_TIME + PATIENCE })
    }

    async fn get(&self, query: &str) -> anyhow::Result<Body> {
        let mut request = Request::get(format!("{}{query}", self.target))
            .header(ACCEPT, "application/json")
            .header(USER_AGENT, "hopwise");
        if let Some(path) = &self.token_file {
            let token = read_token(path).await.with_context(|| format!("cannot read {}", path.display()))?;
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Bytes::new()).context("the token file holds no token")?;
        let response = self.client.send(&request).await.with_context(|| self.client.url().name())?;
        let status = response.status();
        if status == StatusCode::OK {
            return Ok(response.into_body());
        }
        ensure!(status != StatusCode::GONE, Expired);
        let body = response.into_body().collect(64 << 10).await.unwrap_or_default();
        let message = serde_json::from_slice::<Status>(&body).unwrap_or_default().message();
        let advice = if status == StatusCode::FORBIDDEN { " (see config/kubernetes-rbac.yaml)" } else { "" };
        bail!("the API answered {status}: {message}{advice}")
    }
}

impl Watch {
    /// The whole lines that have come, of which there may be none. `None` once the server has ended the watch.
    pub async fn lines(&mut self) -> anyhow::Result<Option<Vec<u8>>> {
        let piece =
            timeout_at(self.deadline, self.body.next()).await.ok().context("the watch went silent")?;
        let Some(piece) = piece.context("the watch broke")? else { return Ok(None) };
        ensure!(self.unread.len() + piece.len() <= MAX_ANSWER, "an event is longer than 16 MiB");
        let end = memchr::memrchr(b'\n', &piece).map_or(0, |at| self.unread.len() + at + 1);
        self.unread.extend_from_slice(&piece);
        Ok(Some(self.unread.drain(..end).collect()))
    }
}

fn in_cluster_url() -> Option<String> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").ok().filter(|host| !host.is_empty())?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").unwrap_or_else(|_| "443".into());
    Some(if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}

async fn read_token(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    tokio::fs::File::open(path).await?.take(MAX_TOKEN).read_to_string(&mut text).await?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}
