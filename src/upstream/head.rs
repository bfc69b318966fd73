//! What is kept of a response's head: the part that a client may see, or all of it.

use http::{HeaderName, HeaderValue, StatusCode};

/// A response's status and headers.
#[derive(Debug, Default)]
pub struct UpstreamHead {
    pub status: u16,
    pub events: bool,
    /// Its body has no stated length, and ends when the connection does.
    pub until_close: bool,
    /// The end-to-end header lines that the gateway does not write itself, each ending in CRLF.
    pub passed: Vec<u8>,
    pub timing: String,
    pub stamps: String,
}

impl UpstreamHead {
    /// The value of a header that is passed on, named in lower case.
    pub fn get(&self, name: &str) -> Option<&str> {
        let mut lines = self.passed.split(|byte| *byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
        std::str::from_utf8(value.trim_ascii()).ok()
    }
}

/// Built while a head is parsed, so that no header is copied only to be dropped.
pub(super) trait FromHead {
    /// `length` is that of the whole head, in bytes.
    fn begin(status: u16, length: usize) -> Self;

    /// Takes a header, named in lower case. `connection` is the value of the head's `Connection`.
    fn add(&mut self, name: &str, value: &[u8], connection: &str);
}

impl FromHead for UpstreamHead {
    fn begin(status: u16, length: usize) -> Self {
        Self { status, passed: Vec::with_capacity(length), ..Self::default() }
    }

    fn add(&mut self, name: &str, value: &[u8], connection: &str) {
        let text = std::str::from_utf8(value).unwrap_or("");
        match name {
            "server-timing" => self.timing.extend([text, ","]),
            "x-hopwise-timestamps" => self.stamps.extend([text, ","]),
            "x-request-id"
            | "request-id"
            | "x-accel-buffering"
            | "set-cookie"
            | "timing-allow-origin"
            | "alt-svc" => (),
            _ if name.starts_with("x-hopwise-") || name.starts_with("access-control-") => (),
            _ if is_hop_by_hop(name, connection) => (),
            _ => {
                let kind = text.get(..17).filter(|_| name == "content-type");
                self.events |= kind.is_some_and(|kind| kind.eq_ignore_ascii_case("text/event-stream"));
                for part in [name.as_bytes(), b": ", value, b"\r\n"] {
                    self.passed.extend_from_slice(part);
                }
            }
        }
    }
}

impl FromHead for http::Response<()> {
    fn begin(status: u16, _: usize) -> Self {
        let mut response = Self::default();
        // Only a status below 100 is not valid, and such a head is skipped as informational.
        *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::CONTINUE);
        response
    }

    fn add(&mut self, name: &str, value: &[u8], _: &str) {
        if let Ok(name) = HeaderName::try_from(name)
            && let Ok(value) = HeaderValue::from_bytes(value)
        {
            self.headers_mut().append(name, value);
        }
    }
}

/// Whether a header, named in lower case, concerns one connection only.
pub fn is_hop_by_hop(name: &str, connection: &str) -> bool {
    matches!(
        name,
        "connection" | "keep-alive" | "proxy-connection" | "proxy-authenticate" | "proxy-authorization"
    ) || matches!(name, "te" | "trailer" | "transfer-encoding" | "upgrade" | "content-length")
        || connection.split(',').any(|listed| listed.trim().eq_ignore_ascii_case(name))
}
