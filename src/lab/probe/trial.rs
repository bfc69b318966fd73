//! One request on a connection of its own, timed at each step.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use http::header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, HOST, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::Args;
use crate::api::json::Json;
use crate::api::{Endpoint, Report, Watcher};
use crate::lab::client::{error_message, read_document};
use crate::observe::ClientView;

pub(super) struct Target {
    host: String,
    port: u16,
    path: Uri,
    headers: HeaderMap,
    tls: Option<TlsConnector>,
}

pub(super) struct Resolved {
    addresses: Vec<SocketAddr>,
    /// `None` if the URL has an address.
    ms: Option<f64>,
}

/// What was seen of one request.
#[derive(Default)]
pub(super) struct Trial {
    pub view: ClientView,
    /// The wall clock when it was sent, in milliseconds.
    pub sent_at: f64,
    pub status: Option<u16>,
    pub headers: HeaderMap,
    pub streamed: bool,
    /// The last `: server-timing` comment, which is the outermost gateway's.
    pub comment: Option<String>,
    pub report: Report,
    /// A code, and a message that is safe to print.
    pub failure: Option<(String, String)>,
}

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Events that are nearer together than this came as one bunch.
const BUNCH_MS: f64 = 0.5;

impl Target {
    /// `base` has been checked, and has lost the query of `args.url`.
    pub fn new(base: &str, args: &Args) -> anyhow::Result<Self> {
        let uri: Uri = base.parse()?;
        let (authority, is_tls) =
            (uri.authority().context("the URL has no host")?, uri.scheme_str() == Some("https"));
        let query = args.url.find('?').map_or("", |at| &args.url[at..]);
        let mut headers = HeaderMap::from_iter([
            (HOST, authority.as_str().try_into()?),
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (USER_AGENT, HeaderValue::from_static(concat!("hopwise/", env!("CARGO_PKG_VERSION")))),
            // An answer from a response cache would say nothing of the replicas.
            (CACHE_CONTROL, HeaderValue::from_static("no-store")),
        ]);
        if let Some(key) = &args.api_key {
            headers.insert(AUTHORIZATION, format!("Bearer {}", key.trim()).try_into()?);
        }
        headers.extend(args.header.iter().cloned().collect::<HeaderMap>());
        let tls = is_tls.then(|| args.tls.config(true)).transpose()?;
        Ok(Self {
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: authority.port_u16().unwrap_or(if is_tls { 443 } else { 80 }),
            path: format!("{}/chat/completions{query}", uri.path().trim_end_matches('/')).parse()?,
            headers,
            tls: tls.map(|config| Arc::new(config).into()),
        })
    }

    pub async fn resolve(&self) -> anyhow::Result<Resolved> {
        let start = Instant::now();
        let found = tokio::net::lookup_host((&*self.host, self.port)).await;
        let addresses = found.with_context(|| format!("cannot resolve {}", self.host))?.collect();
        Ok(Resolved { addresses, ms: self.host.parse::<IpAddr>().is_err().then(|| since(start)) })
    }

    /// Fails only if there is no connection to be had. What goes wrong later is part of the trial.
    pub async fn send(&self, resolved: &Resolved, body: Bytes, limit: Duration) -> anyhow::Result<Trial> {
        let (mut trial, mut connection) = (Trial::default(), JoinSet::new());
        trial.view.dns_ms = resolved.ms;
        let connected = self.connect(resolved, &mut trial.view, &mut connection).await;
        let mut sender =
            connected.with_context(|| format!("cannot connect to {}:{}", self.host, self.port))?;

        let mut request = http::Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.path.clone());
        *request.headers_mut() = self.headers.clone();
        let (start, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
        trial.sent_at = wall.as_secs_f64() * 1e3;
        request
            .headers_mut()
            .entry("x-request-start")
            .or_insert(format!("t={}", wall.as_micros()).try_into()?);
        let answer = async { trial.read(sender.send_request(request).await?, start).await };
        match timeout(limit, answer).await {
            Ok(Ok(())) => (),
            Ok(Err(error)) => trial.fail("connection_closed", format!("{:#}", anyhow::Error::from(error))),
            Err(_) => trial.fail("probe_timeout", "it was not finished within --timeout".into()),
        }
        trial.view.total_ms = since(start);
        if trial.view.events == 0 {
            trial.view.first_token_ms = trial.view.total_ms;
        }
        Ok(trial)
    }

    async fn connect(
        &self,
        resolved: &Resolved,
        view: &mut ClientView,
        tasks: &mut JoinSet<()>,
    ) -> anyhow::Result<SendRequest<Full<Bytes>>> {
        let mut stream = Err(anyhow::anyhow!("its name has no address"));
        // Only the attempt that succeeds is timed, since that time also stands for one round trip.
        for address in &resolved.addresses {
            let start = Instant::now();
            let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
            (stream, view.tcp_ms) =
                (connected.context("no answer").and_then(|stream| Ok(stream?)), since(start));
            if stream.is_ok() {
                break;
            }
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return speak_http(stream, tasks).await };
        let (start, name) = (Instant::now(), ServerName::try_from(self.host.clone())?);
        let stream =
            timeout(CONNECT_TIMEOUT, tls.connect(name, stream)).await.context("no TLS handshake")??;
        view.tls_ms = Some(since(start));
        speak_http(stream, tasks).await
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Its errors reach the request too.
    tasks.spawn(async { drop(connection.await) });
    Ok(sender)
}

impl Trial {
    async fn read(&mut self, response: http::Response<Incoming>, start: Instant) -> hyper::Result<()> {
        let (head, body) = response.into_parts();
        (self.status, self.headers) = (Some(head.status.as_u16()), head.headers);
        self.streamed = head.status.is_success() && self.header("content-type").contains("text/event-stream");
        if self.streamed {
            return self.read_events(body, start).await;
        }
        let body = read_document(body).await;
        self.report.read(Json(&body));
        if !head.status.is_success() || self.report.error.is_some() {
            self.refused(&body);
        } else if self.report.finished == 0 {
            self.fail("bad_response", "the answer is not a chat completion".into());
        }
        Ok(())
    }

    async fn read_events(&mut self, mut body: Incoming, start: Instant) -> hyper::Result<()> {
        let (mut watcher, mut events, mut latest) = (Watcher::new(Endpoint::Chat, true), Vec::new(), None);
        // Behind a gateway, the first token has to be the one that the gateway timed.
        watcher.awaits_text = !self.headers.contains_key("x-hopwise-timestamps");
        while watcher.terminator.is_none() {
            let Some(frame) = body.frame().await.transpose()? else { break };
            let (now, view) = (since(start), &mut self.view);
            watcher.feed(frame.data_ref().map_or(&[], |data| data), &mut events);
            if watcher.events > view.events {
                let gap = latest.replace(now).map(|latest| now - latest);
                view.first_token_ms = if gap.is_none() { now } else { view.first_token_ms };
                view.longest_gap_ms = view.longest_gap_ms.max(gap.unwrap_or(0.0));
                view.bunches += u32::from(gap.is_none_or(|gap| gap > BUNCH_MS));
                view.events = watcher.events;
            }
            // The timing of a stream that is refused while it is held comes as part of its error event.
            events.extend(watcher.terminator.iter().flatten());
            let text = String::from_utf8_lossy(&events);
            let comments = text.lines().filter_map(|line| line.strip_prefix(": server-timing "));
            comments.for_each(|comment| self.comment = Some(comment.to_owned()));
            events.clear();
        }
        watcher.close(&mut Vec::new());
        self.report = watcher.report;
        match self.report.error.take() {
            Some(error) => self.refused(&error.body),
            None if watcher.terminator.is_none() && self.report.finished == 0 => {
                self.fail("connection_closed", "the stream broke off before its end".into());
            }
            None => (),
        }
        Ok(())
    }

    fn refused(&mut self, body: &[u8]) {
        let code = Json(body).get("error").and_then(|error| error.get("code")?.text());
        let is_name = |code: &&str| code.len() <= 40 && code.bytes().all(|byte| byte.is_ascii_graphic());
        let status = self.status.filter(|status| *status >= 300);
        let otherwise = status.map_or("an error".into(), |status| format!("status {status}"));
        self.fail(code.as_deref().filter(is_name).unwrap_or(&otherwise), error_message(body));
    }

    fn fail(&mut self, code: &str, message: String) {
        self.failure = Some((code.to_owned(), message));
    }

    /// All its values, as one list. Those that are not ASCII are left out.
    pub fn header(&self, name: &str) -> String {
        self.headers
            .get_all(name)
            .iter()
            .filter_map(|value| value.to_str().ok())
            .collect::<Vec<_>>()
            .join(", ")
    }
}

fn since(start: Instant) -> f64 {
    start.elapsed().as_micros() as f64 / 1e3
}
