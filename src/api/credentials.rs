//! Keys and tokens as they arrive in headers.

use std::borrow::Cow;

use http::HeaderValue;

/// A secret with accents comes as UTF-8 from curl, and as Latin-1 from Python and browsers.
pub fn credential(value: &HeaderValue) -> Cow<'_, str> {
    decode(value.as_bytes())
}

/// What follows the scheme in an `Authorization` header, if that is `Bearer`.
pub fn bearer(value: &HeaderValue) -> Option<Cow<'_, str>> {
    let (scheme, rest) = value.as_bytes().split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| decode(rest))
}

fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let bytes = bytes.trim_ascii();
    std::str::from_utf8(bytes).map_or_else(|_| encoding_rs::mem::decode_latin1(bytes), Cow::Borrowed)
}
