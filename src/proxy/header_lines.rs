//! Headers as the text that HTTP/1 sends: `name: value` lines that end in CRLF.

use http::HeaderValue;

/// Appends a header line. Values are the gateway's own or came through an HTTP parser, so none has a line break.
pub fn line(out: &mut Vec<u8>, name: &str, value: impl AsRef<[u8]>) {
    line_with(out, name, |out| out.extend_from_slice(value.as_ref()));
}

pub fn line_with(out: &mut Vec<u8>, name: &str, value: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    value(out);
    out.extend_from_slice(b"\r\n");
}

pub fn number_line(out: &mut Vec<u8>, name: &str, number: u64) {
    line(out, name, itoa::Buffer::new().format(number));
}

/// A value that is not ASCII reads as empty.
pub fn text(value: &HeaderValue) -> &str {
    value.to_str().unwrap_or("").trim()
}
