//! Sends one request and times its answer.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout};

use super::answer::Answer;
use super::sample::{Failure, Served};
use crate::lab::client::{Client, printable_error, read_document};
use crate::lab::workload::{BYTES_PER_TOKEN, Request, Yardstick};
use crate::upstream::Body;

const BEFORE_PROMPT: &[u8] = br#","messages":[{"role":"user","content":""#;
const AFTER_PROMPT: &[u8] = br#""}]}"#;

pub(super) struct Sender {
    pub client: Client,
    pub model: String,
    pub extra_body: Map<String, Value>,
    pub yardstick: Yardstick,
    pub timeout: Duration,
    pub deadlines: bool,
    pub session_ids: bool,
    /// Seconds of the workload's time in one second of the clock's.
    pub speed: f64,
}

/// An answer that has had its first token.
pub(super) struct Stream {
    body: Body,
    answer: Answer,
    sent: Instant,
    ttft: Duration,
    asked_tokens: u32,
    prediction: Option<Prediction>,
}

impl Sender {
    /// Sends a request as a client that hangs up when its patience runs out.
    pub async fn send(
        &self,
        request: &Request,
        salt: u64,
        on_gap: impl FnMut(Duration),
    ) -> Result<Served, Failure> {
        let patience = self.real(self.yardstick.hang_up(request.prompt_tokens()));
        let silent = |_| Failure::new("hung_up", "no token had come by --patience times the deadline");
        let exchange = async {
            let stream = timeout(patience, self.first_token(request, salt, None)).await.map_err(silent)??;
            self.rest(stream, on_gap).await
        };
        self.within_timeout(exchange).await
    }

    /// Sends a request, and waits with no limit for its first token. A head or a comment is not one.
    pub async fn first_token(
        &self,
        request: &Request,
        salt: u64,
        session: Option<u64>,
    ) -> Result<Stream, Failure> {
        let body = self.body(request, salt);
        let headers = self.headers(request, session.map(|session| session ^ salt));
        let sent = Instant::now();
        let response = self.client.chat(body, headers).await;
        let (head, mut body) =
            response.map_err(|error| Failure::new("connection", error.to_string()))?.into_parts();
        if !head.status.is_success() {
            let failure = Failure::new(head.status.as_str(), printable_error(&read_document(body).await));
            return Err(Failure { retry_after: retry_after(&head.headers, SystemTime::now()), ..failure });
        }
        let mut answer = Answer::default();
        while answer.events == 0 && read(&mut body, &mut answer).await? {}
        Ok(Stream {
            body,
            answer,
            sent,
            ttft: self.since(sent),
            asked_tokens: request.output_tokens,
            prediction: prediction(&head.headers),
        })
    }

    /// Reads an answer to its end. `on_gap` gets the time between each two events that carry output.
    pub async fn rest(&self, stream: Stream, mut on_gap: impl FnMut(Duration)) -> Result<Served, Failure> {
        let Stream { mut body, mut answer, sent, ttft, asked_tokens, prediction } = stream;
        let mut last_token = ttft;
        let mut seen = answer.events;
        while read(&mut body, &mut answer).await? {
            while seen < answer.events {
                let now = self.since(sent);
                on_gap(now.saturating_sub(last_token));
                last_token = now;
                seen += 1;
            }
        }
        answer.finish()?;
        Ok(Served {
            ttft,
            decode: last_token.saturating_sub(ttft),
            total: self.since(sent),
            events: answer.events,
            asked_tokens,
            output_tokens: answer.usage.completion_tokens,
            prompt_tokens: answer.usage.prompt_tokens,
            cached_tokens: answer.usage.cached_tokens(),
            prediction_error: prediction.map(|prediction| prediction.error(self.real(ttft))),
        })
    }

    pub async fn within_timeout(
        &self,
        answer: impl Future<Output = Result<Served, Failure>>,
    ) -> Result<Served, Failure> {
        let late = |_| Failure::new("timeout", "the answer had not ended by --timeout");
        timeout(self.real(self.timeout), answer).await.map_err(late)?
    }

    /// How long a stretch of the workload's time takes on the clock.
    pub fn real(&self, time: Duration) -> Duration {
        Duration::try_from_secs_f64(time.as_secs_f64() / self.speed).unwrap_or(Duration::MAX)
    }

    fn since(&self, instant: Instant) -> Duration {
        instant.elapsed().mul_f64(self.speed)
    }

    fn body(&self, request: &Request, salt: u64) -> Bytes {
        let mut fields = json!({
            "model": self.model,
            "stream": true,
            "stream_options": {"include_usage": true},
            "max_tokens": request.output_tokens,
            "ignore_eos": true,
        });
        if let Some(fields) = fields.as_object_mut() {
            fields.extend(self.extra_body.clone());
            fields.retain(|_, value| !value.is_null());
        }
        // The prompt is written in place, because a serialiser would copy it and search it for escapes.
        let mut body = fields.to_string().into_bytes();
        body.pop();
        body.reserve(
            BEFORE_PROMPT.len() + request.prompt_tokens() as usize * BYTES_PER_TOKEN + AFTER_PROMPT.len(),
        );
        body.extend_from_slice(BEFORE_PROMPT);
        request.write_prompt(salt, &mut body);
        body.extend_from_slice(AFTER_PROMPT);
        body.into()
    }

    fn headers(&self, request: &Request, session: Option<u64>) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if self.deadlines {
            let ms = |time| HeaderValue::from((self.real(time).as_millis() as u64).max(1));
            headers.insert("x-hopwise-ttft-ms", ms(self.yardstick.first_token(request.prompt_tokens())));
            headers.insert("x-hopwise-tpot-ms", ms(self.yardstick.tpot));
        }
        if let Some(session) = session.filter(|_| self.session_ids) {
            headers.insert("x-session-id", session.into());
        }
        headers
    }
}

/// Feeds the answer the body's next piece. False at the end of the body.
async fn read(body: &mut Body, answer: &mut Answer) -> Result<bool, Failure> {
    let broken = |_| Failure::new("cut_short", "the connection broke during the answer");
    let Some(piece) = body.next().await.map_err(broken)? else { return Ok(false) };
    answer.feed(&piece).map(|()| true)
}

/// As the official SDKs read it: `retry-after-ms`, or else `retry-after` in seconds or as a date.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let time =
        |name: &str, unit: f64| Duration::try_from_secs_f64(text(name)?.parse::<f64>().ok()? * unit).ok();
    let date = || httpdate::parse_http_date(text("retry-after")?).ok()?.duration_since(now).ok();
    time("retry-after-ms", 1e-3).or_else(|| time("retry-after", 1.0)).or_else(date)
}

/// A hopwise gateway predicts the first token from the moment of dispatch. Both are real milliseconds.
struct Prediction {
    waited: f64,
    predicted: f64,
}

impl Prediction {
    /// As a share of the time that it really took from dispatch.
    fn error(&self, ttft: Duration) -> f64 {
        let actual = ttft.as_secs_f64() * 1e3 - self.waited;
        ((self.predicted - actual) / actual).abs()
    }
}

fn prediction(headers: &HeaderMap) -> Option<Prediction> {
    let route = headers.get("x-hopwise-route")?.to_str().ok()?;
    let predicted = route.split([';', ',']).find_map(|part| part.trim().strip_prefix("predicted-ms="))?;
    let timings = headers.get_all("server-timing").iter().filter_map(|value| value.to_str().ok());
    let waited = timings.flat_map(|value| value.split(',')).filter_map(|entry| {
        let (phase, rest) = entry.trim().split_once(";dur=")?;
        let before_dispatch = matches!(phase, "upload" | "gateway" | "queue" | "retry");
        rest.split(';').next()?.parse::<f64>().ok().filter(|_| before_dispatch)
    });
    Some(Prediction { waited: waited.sum(), predicted: predicted.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_each_of_its_forms() {
        for (lines, millis) in [
            (&["retry-after: 2"][..], Some(2000)),
            (&["retry-after: 2", "retry-after-ms: 1500"], Some(1500)),
            (&["retry-after: Thu, 01 Jan 1970 00:00:09 GMT"], Some(9000)),
            (&["retry-after: -1"], None),
            (&["retry-after: 1e99"], None),
        ] {
            let headers = lines.iter().map(|line| crate::lab::client::parse_header(line).unwrap()).collect();
            assert_eq!(retry_after(&headers, SystemTime::UNIX_EPOCH), millis.map(Duration::from_millis));
        }
    }

    #[test]
    fn time_in_the_queue_is_no_part_of_a_predictions_error() {
        let mut headers = HeaderMap::new();
        headers.insert("x-hopwise-route", HeaderValue::from_static("prefix;cached-tokens=1;predicted-ms=80"));
        headers.insert(
            "server-timing",
            HeaderValue::from_static("gateway;dur=1, queue;dur=399, replica;dur=99"),
        );
        assert_eq!(prediction(&headers).unwrap().error(Duration::from_millis(500)), 0.2);
    }
}
