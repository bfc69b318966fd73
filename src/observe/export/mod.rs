//! Traces to an OTLP/HTTP collector. A request only puts its record in a queue: a thread of its own
//! encodes and sends, so a slow or dead collector costs requests nothing.

mod spans;

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use parking_lot::Mutex;
use prometheus::IntCounter;
use prost::Message;
use tokio::time::{sleep, timeout};

use super::{FairBuffer, Record};
use crate::config::Tracing;
use crate::upstream::{HttpClient, trust};

pub(super) struct Exporter {
    queue: Arc<Mutex<Queue>>,
    dropped: IntCounter,
}

struct Queue {
    /// At most `MAX_QUEUED`, about 10 MB. Beyond it, those of the tenant that has the most are dropped and counted.
    records: FairBuffer<Arc<Record>>,
    sending: bool,
}

const MAX_QUEUED: usize = 8192;

/// About half a megabyte.
const BATCH: usize = 256;
const INTERVAL: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(5);

/// The pauses before a batch is sent again. After the last, it is dropped and counted.
const RETRIES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
/// A collector may ask for a longer pause, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

impl Exporter {
    pub fn start(config: &Tracing, service: &str, dropped: IntCounter) -> anyhow::Result<Self> {
        let collector = Collector::new(config).context("[tracing]")?;
        let queue = Queue { records: FairBuffer::new(MAX_QUEUED), sending: false };
        let exporter = Self { queue: Arc::new(Mutex::new(queue)), dropped: dropped.clone() };
        let (queue, service) = (Arc::downgrade(&exporter.queue), service.to_owned());
        std::thread::Builder::new().name("traces".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(drain(&queue, &collector, &service, &dropped)),
                Err(error) => tracing::error!("cannot export traces: {error}"),
            }
        })?;
        Ok(exporter)
    }

    pub fn offer(&self, record: &Arc<Record>) {
        self.queue.lock().records.push(record.tenant_key(), record.clone(), 1, |_| self.dropped.inc());
    }

    /// Waits a second at most.
    pub async fn flush(&self) {
        let is_done = |queue: &Queue| queue.records.is_empty() && !queue.sending;
        for _ in 0..50 {
            if is_done(&self.queue.lock()) {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}

async fn drain(queue: &Weak<Mutex<Queue>>, collector: &Collector, service: &str, dropped: &IntCounter) {
    let mut failing = false;
    while let Some(queue) = queue.upgrade() {
        let batch: Vec<_> = {
            let mut queue = queue.lock();
            queue.sending = !queue.records.is_empty();
            queue.records.take(BATCH)
        };
        if !batch.is_empty() {
            let sent = collector.deliver(spans::encode(service, &batch).into()).await;
            // The collector does not say whose spans it rejected, so each is taken for another request's.
            let lost = sent.as_ref().map_or(u64::MAX, |rejected| *rejected).min(batch.len() as u64);
            dropped.inc_by(lost);
            match sent {
                _ if failing || lost == 0 => (),
                Ok(rejected) => tracing::warn!("the collector rejected {rejected} spans of a batch"),
                Err(error) => tracing::warn!("cannot export traces, so they are dropped: {error:#}"),
            }
            failing = lost > 0;
            queue.lock().sending = false;
        }
        if batch.len() < BATCH {
            sleep(INTERVAL).await;
        }
    }
}

struct Collector {
    client: HttpClient,
    uri: Uri,
    headers: HeaderMap,
}

struct Answer {
    status: u16,
    retry_after: Option<Duration>,
    /// Spans of a batch that was otherwise taken.
    rejected: u64,
}

impl Collector {
    fn new(config: &Tracing) -> anyhow::Result<Self> {
        let base = config.endpoint.trim_end_matches('/').trim_end_matches("/v1/traces");
        let uri: Uri = format!("{base}/v1/traces").parse().context("the endpoint is not a URL")?;
        let mut headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf")),
            (USER_AGENT, HeaderValue::from_static(concat!("hopwise/", env!("CARGO_PKG_VERSION")))),
        ]);
        for (name, value) in &config.headers {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.expose()).ok());
            headers.extend([header.with_context(|| format!("{name:?} is not a valid header"))?]);
        }
        let client = HttpClient::new(&uri, || trust::client_config(trust::roots(None)?))?;
        Ok(Self { client, uri, headers })
    }

    /// Tries again where OTLP allows it. Returns how many spans the collector rejected.
    async fn deliver(&self, body: Bytes) -> anyhow::Result<u64> {
        let mut pauses = RETRIES.into_iter();
        loop {
            let answer = timeout(PATIENCE, self.post(body.clone())).await.context("no answer").flatten();
            let (error, retry_after) = match answer {
                Ok(Answer { status: 200..300, rejected, .. }) => return Ok(rejected),
                Ok(Answer { status: status @ (429 | 502..=504), retry_after, .. }) => {
                    (anyhow::anyhow!("the collector answered {status}"), retry_after)
                }
                Ok(Answer { status, .. }) => bail!("the collector answered {status}"),
                Err(error) => (error, None),
            };
            let pause = pauses.next().ok_or(error)?;
            sleep(retry_after.unwrap_or(pause).clamp(pause, LONGEST_PAUSE)).await;
        }
    }

    async fn post(&self, body: Bytes) -> anyhow::Result<Answer> {
        let mut request = http::Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        let (head, body) = self.client.send(&request).await?.into_parts();
        // Only a connection that was read to its end is used again.
        let body = body.collect(64 << 10).await.unwrap_or_default();
        let partial =
            ExportTraceServiceResponse::decode(&body[..]).ok().and_then(|answer| answer.partial_success);
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Ok(Answer {
            status: head.status.as_u16(),
            retry_after: seconds.map(Duration::from_secs),
            rejected: partial.map_or(0, |partial| partial.rejected_spans.try_into().unwrap_or(0)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::tests::served;

    #[test]
    fn a_collector_that_never_answers_fills_a_bounded_queue_and_the_rest_is_counted() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", silent.local_addr().unwrap());
        let dropped = IntCounter::new("dropped", "dropped").unwrap();
        let config = Tracing { endpoint, sample: None, headers: Default::default() };
        let exporter = Exporter::start(&config, "test", dropped.clone()).unwrap();
        let record = Arc::new(served());
        for _ in 0..3 * MAX_QUEUED {
            exporter.offer(&record);
        }
        assert!(exporter.queue.lock().records.used() <= MAX_QUEUED);
        assert!(dropped.get() as usize >= MAX_QUEUED);
    }
}
