//! A JSON reader that builds no tree. It says where values lie, so that a body can be forwarded
//! as the client wrote it, and reads strings piece by piece, so that they can be hashed in place.

mod number;
mod string;
mod value;

use std::ops::Range;

pub(super) use number::integer;
use string::has_controls;
pub use value::Json;

/// Deeper nesting is refused, which also bounds this reader's recursion.
pub const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} at byte {at}")]
pub struct Error {
    pub problem: &'static str,
    pub at: usize,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// A position in a JSON text.
pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    depth: usize,
    strict: bool,
    check_controls: bool,
    /// The long runs that it has passed, if it is strict, and those that an earlier reader found ahead.
    found: Vec<Run>,
    known: &'a [Run],
}

/// Text in a string that has only the commonest escapes, and so is hashed as it is written.
pub type Run = Range<usize>;

impl<'a> Reader<'a> {
    /// A reader that checks the structure, but not the text in strings or the numbers in a flat list.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, depth: 0, strict: false, check_controls: false, found: Vec::new(), known: &[] }
    }

    /// A reader that refuses all that is not JSON.
    pub fn strict(bytes: &'a [u8]) -> Result<Self> {
        simdutf8::compat::from_utf8(bytes)
            .map_err(|e| Error { problem: "invalid UTF-8", at: e.valid_up_to() })?;
        // Compact JSON has no control characters at all, and one sweep is cheaper than one per string.
        Ok(Self { strict: true, check_controls: has_controls(bytes), ..Self::new(bytes) })
    }

    /// As [`Reader::new`], from `at` in a text whose `runs` a strict reader has found. It need not search those again.
    pub fn knowing(bytes: &'a [u8], at: usize, runs: &'a [Run]) -> Self {
        Self { at, known: runs, ..Self::new(bytes) }
    }

    pub fn into_runs(self) -> Vec<Run> {
        self.found
    }

    pub fn position(&self) -> usize {
        self.at
    }

    #[cold]
    pub fn error<T>(&self, problem: &'static str) -> Result<T> {
        Err(Error {
            problem: if self.at < self.bytes.len() { problem } else { "unexpected end" },
            at: self.at,
        })
    }

    /// The first byte of the next token.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.bytes.get(self.at)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\n' | b'\r') {
                return Some(byte);
            }
            self.at += 1;
        }
    }

    /// Passes over one value and returns where it lies.
    pub fn span(&mut self) -> Result<Range<usize>> {
        let first = self.peek();
        let start = self.at;
        match first {
            Some(b'"') if self.short_string().is_some() => (),
            Some(b'"') => self.string(|_| ())?,
            Some(b'{') => self.object(|reader, _| reader.span().map(drop))?,
            Some(b'[') if !self.strict && self.skip_flat_list() => (),
            Some(b'[') => self.array(|reader| {
                reader.skip_integers();
                reader.span().map(drop)
            })?,
            Some(b'-' | b'0'..=b'9') => self.number()?,
            _ => match self.rest() {
                [b'n', b'u', b'l', b'l', ..] | [b't', b'r', b'u', b'e', ..] => self.at += 4,
                [b'f', b'a', b'l', b's', b'e', ..] => self.at += 5,
                _ => return self.error("expected a value"),
            },
        }
        Ok(start..self.at)
    }

    /// Passes over one value and returns it.
    pub fn value(&mut self) -> Result<Json<'a>> {
        Ok(Json(&self.bytes[self.span()?]))
    }

    /// Calls `member` with each decoded key. It must read that key's value.
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &[u8]) -> Result) -> Result {
        self.sequence(b'{', b'}', |reader| {
            reader.peek();
            let decoded;
            let key = match reader.short_string() {
                Some(key) => key,
                None => {
                    decoded = reader.text()?;
                    &decoded
                }
            };
            reader.expect(b':', "expected ':'")?;
            member(reader, key)
        })
    }

    /// Calls `item` at each item. It must read that item.
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result) -> Result {
        self.sequence(b'[', b']', item)
    }

    /// An embedding is thousands of numbers that nobody here reads.
    fn skip_flat_list(&mut self) -> bool {
        let items = &self.rest()[1..];
        let end = memchr::memchr3(b']', b'[', b'"', items).filter(|end| items[*end] == b']');
        self.at += end.map_or(0, |end| end + 2);
        end.is_some()
    }

    fn sequence(&mut self, open: u8, close: u8, mut item: impl FnMut(&mut Self) -> Result) -> Result {
        self.expect(open, if open == b'{' { "expected an object" } else { "expected an array" })?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Error { problem: "nesting deeper than 128 levels", at: self.at });
        }
        if self.peek() != Some(close) {
            item(self)?;
            while self.peek() == Some(b',') {
                self.at += 1;
                item(self)?;
            }
        }
        self.depth -= 1;
        self.expect(close, "expected ',' or a closing bracket")
    }

    #[inline]
    fn expect(&mut self, byte: u8, problem: &'static str) -> Result {
        if self.peek() != Some(byte) {
            return self.error(problem);
        }
        self.at += 1;
        Ok(())
    }

    fn eat(&mut self, any_of: &[u8]) -> bool {
        let found = self.rest().first().is_some_and(|byte| any_of.contains(byte));
        self.at += usize::from(found);
        found
    }

    #[inline]
    fn rest(&self) -> &'a [u8] {
        &self.bytes[self.at..]
    }
}
