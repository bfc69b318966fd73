//! W3C trace context: the caller's trace, and this gateway's span in it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TraceContext {
    pub trace: [u8; 16],
    pub span: [u8; 8],
    /// The caller's span, if it sent a valid `traceparent`.
    pub parent: Option<[u8; 8]>,
    pub sampled: bool,
    /// The caller says that the trace's id is random.
    pub random: bool,
}

/// What only a span shows of a request, and so is kept only if there will be one.
#[derive(Clone, Debug, Default)]
pub struct SpanDetails {
    pub method: String,
    pub path: String,
    pub trace_state: String,
}

const SAMPLED: u8 = 1;
const RANDOM: u8 = 2;

/// A longer path or `tracestate` is left out.
const MAX_DETAIL_BYTES: usize = 512;

impl SpanDetails {
    pub fn new(method: &str, path: &str, trace_state: Option<&str>) -> Self {
        let [method, path, trace_state] = [Some(method), Some(path), trace_state]
            .map(|text| text.filter(|text| text.len() <= MAX_DETAIL_BYTES).unwrap_or_default().to_owned());
        Self { method, path, trace_state }
    }
}

impl TraceContext {
    /// Joins the trace in `traceparent`, or, if there is no valid one, starts one that is kept with chance `sample`.
    pub fn new(traceparent: Option<&str>, sample: f64) -> Self {
        let span = fastrand::u64(1..).to_be_bytes();
        match traceparent.and_then(parse) {
            Some((trace, parent, flags)) => Self {
                trace,
                span,
                parent: Some(parent),
                sampled: flags & SAMPLED != 0,
                random: flags & RANDOM != 0,
            },
            None => Self {
                trace: fastrand::u128(1..).to_be_bytes(),
                span,
                parent: None,
                sampled: fastrand::f64() < sample,
                random: false,
            },
        }
    }

    /// The `traceparent` that makes the next hop a child of this span.
    pub fn header(&self) -> [u8; 55] {
        let mut header = [b'-'; 55];
        let flags = [u8::from(self.sampled) * SAMPLED + u8::from(self.random) * RANDOM];
        for (at, bytes) in [(0, &[0][..]), (3, &self.trace), (36, &self.span), (53, &flags)] {
            // Each range is twice as long as its bytes, so this cannot fail.
            let _ = hex::encode_to_slice(bytes, &mut header[at..at + 2 * bytes.len()]);
        }
        header
    }
}

fn parse(header: &str) -> Option<([u8; 16], [u8; 8], u8)> {
    fn field<const N: usize>(text: Option<&str>) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let text = text.filter(|text| !text.contains(char::is_uppercase))?;
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| bytes)
    }
    let mut parts = header.split('-');
    let ([version], trace, parent, [flags]) =
        (field(parts.next())?, field(parts.next())?, field(parts.next())?, field(parts.next())?);
    // A later version may add fields; version 0 may not.
    let valid =
        version != 0xff && (version > 0 || parts.next().is_none()) && trace != [0; 16] && parent != [0; 8];
    valid.then_some((trace, parent, flags))
}
