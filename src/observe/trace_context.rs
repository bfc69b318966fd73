//! W3C trace context: the caller's trace, and this gateway's span in it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TraceContext {
    pub trace: [u8; 16],
    pub span: [u8; 8],
    /// The caller's span, if it sent a valid `traceparent`.
    pub parent: Option<[u8; 8]>,
    pub sampled: bool,
}

impl TraceContext {
    /// Joins the trace in `traceparent`, or, if there is no valid one, starts one that is kept with chance `sample`.
    pub fn new(traceparent: Option<&str>, sample: f64) -> Self {
        let span = fastrand::u64(1..).to_be_bytes();
        match traceparent.and_then(parse) {
            Some((trace, parent, sampled)) => Self { trace, span, parent: Some(parent), sampled },
            None => Self {
                trace: fastrand::u128(1..).to_be_bytes(),
                span,
                parent: None,
                sampled: fastrand::f64() < sample,
            },
        }
    }

    /// The `traceparent` that makes the next hop a child of this span.
    pub fn header(&self) -> [u8; 55] {
        let mut header = [b'-'; 55];
        let flags = [u8::from(self.sampled)];
        for (at, bytes) in [(0, &[0][..]), (3, &self.trace), (36, &self.span), (53, &flags)] {
            // Each range is twice as long as its bytes, so this cannot fail.
            let _ = hex::encode_to_slice(bytes, &mut header[at..at + 2 * bytes.len()]);
        }
        header
    }
}

fn parse(header: &str) -> Option<([u8; 16], [u8; 8], bool)> {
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
    valid.then_some((trace, parent, flags & 1 == 1))
}
