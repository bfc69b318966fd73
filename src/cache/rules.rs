//! What a replica's `Cache-Control` and `Vary` allow. Header lines have their names in lower case.

/// Stands for the values that a request gave to the headers that an answer varies with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Variant(Option<blake3::Hash>);

/// Whether an answer with these header lines may be stored, or given to another request. `is_anonymous` says that
/// callers are not told apart, so that the cache is a shared one in HTTP's sense.
pub fn may_reuse(answer: &[u8], is_anonymous: bool) -> bool {
    let forbids = |directive: &[u8]| {
        let mut parts = directive.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
        let (name, value) = (parts.next().unwrap_or_default(), parts.next());
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        let is_stale = (is("max-age") || is("s-maxage")) && matches!(value, Some(b"0" | b"\"0\""));
        is("no-store") || is("no-cache") || is_stale || (is_anonymous && is("private"))
    };
    // The gateway writes these anew for each request.
    let never_matches = |name: &[u8]| {
        let name = name.to_ascii_lowercase();
        matches!(&name[..], b"*" | b"x-request-id" | b"x-request-start" | b"traceparent")
            || name.starts_with(b"x-hopwise-")
    };
    !items(answer, b"cache-control").any(forbids) && !items(answer, b"vary").any(never_matches)
}

impl Variant {
    /// `request` has the lines that go on to a replica. Credentials are part of the key already.
    pub fn of(answer: &[u8], request: &[u8]) -> Self {
        let mut hasher = None;
        for name in items(answer, b"vary") {
            let hasher = hasher.get_or_insert_with(blake3::Hasher::new);
            for value in values(request, name) {
                hasher.update(value).update(b"\n");
            }
            hasher.update(b"\r");
        }
        Self(hasher.map(|hasher| hasher.finalize()))
    }
}

fn values<'a>(lines: &'a [u8], name: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    lines.split(|byte| *byte == b'\n').filter_map(move |line| {
        let (start, rest) = line.split_at_checked(name.len())?;
        rest.strip_prefix(b":").filter(|_| start.eq_ignore_ascii_case(name)).map(<[u8]>::trim_ascii)
    })
}

/// The members of a list, which may take several lines.
fn items<'a>(lines: &'a [u8], name: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    values(lines, name).flat_map(|value| value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}
