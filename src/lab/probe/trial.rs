//! One request on a connection of its own, timed at each step.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::{HeaderMap, HeaderValue};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::api::json::Json;
use crate::api::{Endpoint, Report, Watcher};
use crate::lab::client::{Client, printable_error, read_document};
use crate::observe::ClientView;
use crate::upstream::{Body, Connection};

pub(super) struct Target<'a> {
    pub client: &'a Client,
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
    pub failure: Option<TrialFailure>,
}

pub(super) struct TrialFailure {
    pub code: String,
    /// Safe to print.
    pub message: String,
}

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Events that are nearer together than this came as one bunch.
const BUNCH_MS: f64 = 0.5;

impl Target<'_> {
    pub async fn resolve(&self) -> anyhow::Result<Resolved> {
        let url = self.client.http().url();
        let (host, start) = (url.bare_host(), Instant::now());
        let found = tokio::net::lookup_host((host, url.port)).await;
        let addresses = found.with_context(|| format!("cannot resolve {host}"))?.collect();
        Ok(Resolved { addresses, ms: host.parse::<IpAddr>().is_err().then(|| since(start)) })
    }

    /// Fails only if there is no connection to be had. What goes wrong later is part of the trial.
    pub async fn send(&self, resolved: &Resolved, body: Bytes, limit: Duration) -> anyhow::Result<Trial> {
        let (http, mut trial) = (self.client.http(), Trial::default());
        trial.view.dns_ms = resolved.ms;
        let connected = self.connect(resolved, &mut trial.view).await;
        let connection = connected
            .with_context(|| format!("cannot connect to {}:{}", http.url().bare_host(), http.url().port))?;

        let (start, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
        trial.sent_at = wall.as_secs_f64() * 1e3;
        let mut headers = HeaderMap::new();
        // An answer from a response cache would say nothing of the replicas.
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert("x-request-start", format!("t={}", wall.as_micros()).try_into()?);
        let request = self.client.chat_request(body, headers);
        let answer = async { trial.read(http.send_on(connection, &request).await?, start).await };
        match timeout(limit, answer).await {
            Ok(Ok(())) => (),
            Ok(Err(error)) => trial.fail("connection_closed", error.to_string()),
            Err(_) => trial.fail("probe_timeout", "it was not finished within --timeout".into()),
        }
        trial.view.total_ms = since(start);
        if trial.view.events == 0 {
            trial.view.first_token_ms = trial.view.total_ms;
        }
        Ok(trial)
    }

    async fn connect(&self, resolved: &Resolved, view: &mut ClientView) -> anyhow::Result<Connection> {
        let mut stream = Err(anyhow::anyhow!("its name has no address"));
        // Only the attempt that succeeds is timed, since that time also stands for one round trip.
        for address in &resolved.addresses {
            let start = Instant::now();
            let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
            view.tcp_ms = since(start);
            stream = connected.context("no answer").and_then(|stream| Ok(stream?));
            if stream.is_ok() {
                break;
            }
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        let (http, start) = (self.client.http(), Instant::now());
        let connection =
            timeout(CONNECT_TIMEOUT, http.handshake(stream)).await.context("no TLS handshake")??;
        view.tls_ms = http.url().tls.then(|| since(start));
        Ok(connection)
    }
}

impl Trial {
    async fn read(&mut self, response: http::Response<Body>, start: Instant) -> io::Result<()> {
        let (head, body) = response.into_parts();
        self.status = Some(head.status.as_u16());
        self.headers = head.headers;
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

    async fn read_events(&mut self, mut body: Body, start: Instant) -> io::Result<()> {
        let (mut watcher, mut events, mut latest) = (Watcher::new(Endpoint::Chat, true), Vec::new(), None);
        // Behind a gateway, the first token has to be the one that the gateway timed.
        watcher.awaits_text = !self.headers.contains_key("x-hopwise-timestamps");
        while watcher.terminator.is_none() {
            let Some(piece) = body.next().await? else { break };
            let (now, view) = (since(start), &mut self.view);
            watcher.feed(&piece, &mut events);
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
            if let Some(comment) = text.lines().rev().find_map(|line| line.strip_prefix(": server-timing ")) {
                self.comment = Some(comment.to_owned());
            }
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
        self.fail(code.as_deref().filter(is_name).unwrap_or(&otherwise), printable_error(body));
    }

    fn fail(&mut self, code: &str, message: String) {
        self.failure = Some(TrialFailure { code: code.to_owned(), message });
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
