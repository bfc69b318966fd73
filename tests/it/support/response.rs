//! A response, and readers for its events and timing.

use std::fmt;

use serde_json::Value;

use super::Headers;

#[derive(Clone)]
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
    /// Whether the transfer ended as its framing said.
    pub complete: bool,
}

impl Response {
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let Some(value) = self.headers.get(name) else { panic!("no {name} in {self:?}") };
        value
    }

    pub fn has(&self, name: &str) -> bool {
        self.headers.get(name).is_some()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let Ok(json) = serde_json::from_slice(&self.body) else { panic!("not JSON: {self:?}") };
        json
    }

    /// The data of each event that has JSON.
    pub fn events(&self) -> Vec<Value> {
        let text = self.text();
        let data = text.split(['\r', '\n']).filter_map(|line| line.strip_prefix("data:"));
        data.filter_map(|data| serde_json::from_str(data).ok()).collect()
    }

    /// What the assistant said, streamed or not.
    pub fn content(&self) -> String {
        let parts = serde_json::from_slice(&self.body).map_or_else(|_| self.events(), |whole| vec![whole]);
        let choices = parts.iter().map(|part| &part["choices"][0]);
        choices
            .filter_map(|it| it["delta"]["content"].as_str().or(it["message"]["content"].as_str()))
            .collect()
    }

    /// The body without the gateway's timing comment.
    pub fn relayed(&self) -> String {
        let text = self.text();
        match text.split_once(": server-timing ") {
            Some((before, rest)) => format!("{before}{}", rest.split_once('\n').unwrap().1),
            None => text,
        }
    }

    /// Asserts a whole 200 with no error event.
    #[track_caller]
    pub fn ok(self) -> Self {
        let failed = self.events().iter().any(|event| event.get("error").is_some());
        assert!(self.status == 200 && self.complete && !failed, "{self:?}");
        self
    }

    /// Asserts an error in OpenAI's shape, and returns its message.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> String {
        assert!(self.status == status && self.complete, "expected {status} {code}: {self:?}");
        let error = &self.json()["error"];
        assert!(error["code"] == code && error["type"].is_string(), "expected {code}: {self:?}");
        error["message"].as_str().unwrap().to_owned()
    }

    /// Asserts a stream that ends cleanly after an error event, and returns the error.
    #[track_caller]
    pub fn stream_error(&self) -> Value {
        let last = self.events().into_iter().rfind(|event| event["type"] != "response.failed");
        let error = last.map(|event| event["error"].clone()).unwrap_or_default();
        assert!(
            self.status == 200 && self.complete && error.is_object(),
            "expected an error event: {self:?}"
        );
        error
    }

    #[track_caller]
    pub fn timing(&self) -> Timing {
        Timing::parse(self.header("server-timing"))
    }

    /// The timing in a stream's closing comment.
    pub fn final_timing(&self) -> Option<Timing> {
        self.text().lines().find_map(|line| line.strip_prefix(": server-timing ")).map(Timing::parse)
    }

    /// A parameter of a header such as `prefix;cached-tokens=4096`.
    #[track_caller]
    pub fn parameter(&self, header: &str, name: &str) -> Option<&str> {
        let mut pairs = self.header(header).split([';', ',']).filter_map(|part| part.trim().split_once('='));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value.trim_matches('"'))
    }

    /// The reason in `x-hopwise-route`.
    #[track_caller]
    pub fn route(&self) -> &str {
        self.header("x-hopwise-route").split(';').next().unwrap()
    }

    /// Whether `cache-status` has a parameter without a value, such as `hit`.
    pub fn cache_says(&self, flag: &str) -> bool {
        self.headers
            .get("cache-status")
            .is_some_and(|status| status.split(';').any(|part| part.trim() == flag))
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} (complete: {})", self.status, self.complete)?;
        self.headers.0.iter().try_for_each(|(name, value)| writeln!(f, "{name}: {value}"))?;
        write!(f, "\n{:.3000}", self.text())
    }
}

/// The entries of `server-timing`: name, milliseconds and description.
#[derive(Debug)]
pub struct Timing(pub Vec<(String, Option<f64>, Option<String>)>);

impl Timing {
    /// The phases that sum to `ttft`.
    pub const PHASES: [&str; 8] =
        ["upload", "gateway", "queue", "retry", "connect", "tls", "send", "replica"];

    pub fn parse(value: &str) -> Self {
        let entry = |entry: &str| {
            let parts: Vec<_> = entry.split(';').map(str::trim).collect();
            let parameter = |name| parts.iter().find_map(|part| part.strip_prefix(name));
            let description = parameter("desc=").map(|text| text.trim_matches('"').to_owned());
            (parts[0].to_owned(), parameter("dur=").map(|millis| millis.parse().unwrap()), description)
        };
        Self(value.split(',').map(entry).collect())
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|entry| entry.0 == name)?.1
    }

    #[track_caller]
    pub fn millis(&self, name: &str) -> f64 {
        let Some(millis) = self.get(name) else { panic!("no {name} in {self:?}") };
        millis
    }

    /// Each phase may be rounded by a microsecond.
    #[track_caller]
    pub fn assert_sums_to_ttft(&self) {
        let sum: f64 = Self::PHASES.iter().filter_map(|phase| self.get(phase)).sum();
        assert!((sum - self.millis("ttft")).abs() < 0.01, "the phases sum to {sum}: {self:?}");
    }
}
