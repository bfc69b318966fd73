//! Server-sent events: where one ends, and what its fields are. Lines may end in LF, CRLF or CR.

use std::borrow::Cow;

/// Finds the blank line that ends an event, however the stream is cut into reads.
#[derive(Debug, Default)]
pub struct Boundary {
    in_line: bool,
    /// The last byte was a CR that ended a line, so an LF now belongs to it.
    after_cr: bool,
    /// The last line ended in CRLF, so the blank line is expected to as well.
    crlf: bool,
    /// The blank line's CR has come and its LF is awaited.
    closing: bool,
}

impl Boundary {
    /// How many of `bytes` belong to the current event, if it ends within them.
    pub fn find(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while let Some(&byte) = bytes.get(at) {
            if self.closing {
                return self.end(at + usize::from(byte == b'\n'));
            }
            at += 1;
            match (byte, std::mem::take(&mut self.after_cr)) {
                (b'\n', true) => self.crlf = true,
                (b'\n' | b'\r', _) if self.in_line => {
                    *self = Self { after_cr: byte == b'\r', ..Self::default() };
                }
                (b'\r', _) if self.crlf => self.closing = true,
                (b'\n' | b'\r', _) => return self.end(at),
                _ => {
                    self.in_line = true;
                    at += memchr::memchr2(b'\n', b'\r', &bytes[at..])?;
                }
            }
        }
        None
    }

    fn end(&mut self, length: usize) -> Option<usize> {
        *self = Self::default();
        Some(length)
    }
}

/// The fields of one event.
#[derive(Debug, Default)]
pub struct Event<'a> {
    pub name: &'a [u8],
    pub data: Option<Cow<'a, [u8]>>,
    pub has_id: bool,
}

impl<'a> Event<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Self {
        let mut event = Self::default();
        while !bytes.is_empty() {
            let length = memchr::memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len());
            let line = &bytes[..length];
            bytes = bytes[length..].trim_ascii_start();
            if let Some(more) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                match &mut event.data {
                    None => event.data = Some(more.into()),
                    Some(data) => data.to_mut().extend(b"\n".iter().chain(more)),
                }
            } else if let Some(name) = line.strip_prefix(b"event:") {
                event.name = name.trim_ascii();
            } else if line.starts_with(b"id:") {
                event.has_id = true;
            }
        }
        event
    }
}
