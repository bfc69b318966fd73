//! A JSON reader that builds no tree. It says where values lie, so that a body can be forwarded
//! as the client wrote it, and reads strings piece by piece, so that they can be hashed in place.

use std::borrow::Cow;
use std::ops::Range;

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
    check_controls: bool,
}

impl<'a> Reader<'a> {
    /// A reader that checks the grammar but not the text inside strings.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, depth: 0, check_controls: false }
    }

    /// A reader that also refuses bad UTF-8 and raw control characters in strings.
    pub fn strict(bytes: &'a [u8]) -> Result<Self> {
        simdutf8::compat::from_utf8(bytes)
            .map_err(|e| Error { problem: "invalid UTF-8", at: e.valid_up_to() })?;
        // Compact JSON has no control characters at all, and one sweep is cheaper than one per string.
        Ok(Self { check_controls: has_controls(bytes), ..Self::new(bytes) })
    }

    pub fn position(&self) -> usize {
        self.at
    }

    pub fn error<T>(&self, problem: &'static str) -> Result<T> {
        Err(Error {
            problem: if self.at < self.bytes.len() { problem } else { "unexpected end" },
            at: self.at,
        })
    }

    /// The first byte of the next token.
    pub fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.bytes.get(self.at) {
            self.at += 1;
        }
        self.bytes.get(self.at).copied()
    }

    /// Passes over one value and returns where it lies.
    pub fn span(&mut self) -> Result<Range<usize>> {
        let first = self.peek();
        let start = self.at;
        match first {
            Some(b'"') => self.string(|_| ())?,
            Some(b'{') => self.object(|reader, _| reader.span().map(drop))?,
            Some(b'[') => self.array(|reader| {
                reader.integers(|_| ());
                reader.span().map(drop)
            })?,
            Some(b'-' | b'0'..=b'9') => self.number()?,
            _ => match [&b"null"[..], b"true", b"false"].iter().find(|word| self.rest().starts_with(word)) {
                Some(word) => self.at += word.len(),
                None => return self.error("expected a value"),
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
            let key = reader.text()?;
            reader.expect(b':', "expected ':'")?;
            member(reader, &key)
        })
    }

    /// Calls `item` at each item. It must read that item.
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result) -> Result {
        self.sequence(b'[', b']', item)
    }

    /// Reads a string and hands it to `piece` in one spelling, however it was written: decoded, but
    /// for the escapes that every encoder writes alike. Leaving those in keeps the pieces long.
    pub fn string(&mut self, mut piece: impl FnMut(&[u8])) -> Result {
        self.expect(b'"', "expected a string")?;
        let mut start = self.at;
        loop {
            if !self.rest().starts_with(b"\\") {
                self.at += memchr::memchr2(b'"', b'\\', self.rest()).unwrap_or(self.rest().len());
            }
            if let [b'\\', b'n' | b't' | b'r' | b'"' | b'\\', rest @ ..] = self.rest() {
                self.at += 2 + plain_blocks(rest);
                continue;
            }
            let run = &self.bytes[start..self.at];
            if self.check_controls && has_controls(run) {
                return self.error("a control character in the string");
            }
            if !run.is_empty() {
                piece(run);
            }
            if !self.eat(b"\\") {
                return self.expect(b'"', "unterminated string");
            }
            match self.escape()? {
                '\n' => piece(b"\\n"),
                '\t' => piece(b"\\t"),
                '\r' => piece(b"\\r"),
                escaped @ ('"' | '\\') => piece(&[b'\\', escaped as u8]),
                other => piece(other.encode_utf8(&mut [0; 4]).as_bytes()),
            }
            start = self.at;
        }
    }

    /// Inside an array, passes over the whole numbers that come next and are not its last item.
    pub fn integers(&mut self, mut visit: impl FnMut(u32)) {
        self.peek();
        let (rest, mut taken, mut number) = (self.rest(), 0, 0u32);
        for (at, &byte) in rest.iter().enumerate() {
            match byte {
                b'0'..=b'9' if number != 0 || at == taken => number = append_digit(number, byte),
                b',' if at > taken => {
                    visit(std::mem::take(&mut number));
                    taken = at + 1;
                }
                b' ' if at == taken => taken += 1,
                _ => break,
            }
        }
        self.at += taken;
    }

    /// Reads a string and decodes it, copying it only if it has escapes.
    fn text(&mut self) -> Result<Cow<'a, [u8]>> {
        self.peek();
        let start = self.at;
        self.string(|_| ())?;
        let written = &self.bytes[start + 1..self.at - 1];
        if !written.contains(&b'\\') {
            return Ok(Cow::Borrowed(written));
        }
        let (mut reader, mut text) = (Reader::new(written), Vec::new());
        while let Some(&byte) = reader.rest().first() {
            reader.at += 1;
            match byte {
                b'\\' => text.extend_from_slice(reader.escape()?.encode_utf8(&mut [0; 4]).as_bytes()),
                _ => text.push(byte),
            }
        }
        Ok(Cow::Owned(text))
    }

    fn escape(&mut self) -> Result<char> {
        let plain = match self.rest().first() {
            Some(b'n') => '\n',
            Some(b't') => '\t',
            Some(b'r') => '\r',
            Some(b'b') => '\u{8}',
            Some(b'f') => '\u{c}',
            Some(&same @ (b'"' | b'\\' | b'/')) => char::from(same),
            Some(b'u') => return self.unicode(),
            _ => return self.error("invalid escape"),
        };
        self.at += 1;
        Ok(plain)
    }

    /// A lone surrogate is read as U+FFFD: Python engines accept one, so the gateway must.
    fn unicode(&mut self) -> Result<char> {
        let unit = |text: &[u8]| {
            text.get(..4)?.iter().try_fold(0, |sum, &digit| Some(sum * 16 + char::from(digit).to_digit(16)?))
        };
        let Some(mut code) = unit(&self.rest()[1..]) else {
            return self.error("invalid escape");
        };
        self.at += 5;
        if (0xD800..0xDC00).contains(&code)
            && let Some(low @ 0xDC00..0xE000) = self.rest().strip_prefix(b"\\u").and_then(unit)
        {
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
            self.at += 6;
        }
        Ok(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
    }

    fn number(&mut self) -> Result {
        self.eat(b"-");
        if !self.eat(b"0") {
            self.digits()?;
        }
        if self.eat(b".") {
            self.digits()?;
        }
        if self.eat(b"eE") {
            self.eat(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { self.error("expected a digit") } else { Ok(()) }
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

    fn rest(&self) -> &'a [u8] {
        &self.bytes[self.at..]
    }
}

/// The length of the blocks at the start of `text` in which nothing needs a closer look: no closing
/// quote, and only the commonest escapes. It never ends inside an escape.
fn plain_blocks(text: &[u8]) -> usize {
    const BLOCK: usize = 32;
    let is_plain = |block: &[u8; BLOCK + 1]| {
        let odd = (0..BLOCK).fold(false, |odd, at| {
            let (escaped, next) = (block[at] == b'\\', block[at + 1]);
            let is_common = (next == b'n') | (next == b't') | (next == b'r') | (next == b'"');
            odd | (escaped & !is_common) | (!escaped & (next == b'"'))
        });
        !odd
    };
    let mut length = 0;
    while !text.starts_with(b"\"") && text[length..].first_chunk().is_some_and(is_plain) {
        length += BLOCK;
    }
    // Blocks overlap by a byte, which has been checked and may be the second of an escape.
    length + usize::from(length > 0 && text[length] != b'\\')
}

pub(super) fn append_digit(number: u32, digit: u8) -> u32 {
    number.wrapping_mul(10).wrapping_add(u32::from(digit & 15))
}

/// Has no early exit, so that the compiler turns it into vector instructions.
fn has_controls(bytes: &[u8]) -> bool {
    bytes.iter().fold(u8::MAX, |least, &byte| least.min(byte)) < 0x20
}

/// The text of one value. Asking it for something that it is not gives `None`, never an error.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a>(pub &'a [u8]);

impl<'a> Json<'a> {
    /// Visits an object's members, up to the first flaw. Returns whether there was none.
    pub fn members(self, mut visit: impl FnMut(&[u8], Json<'a>)) -> bool {
        Reader::new(self.0).object(|reader, key| reader.value().map(|value| visit(key, value))).is_ok()
    }

    /// Visits an array's items, up to the first flaw.
    pub fn items(self, mut visit: impl FnMut(Json<'a>)) {
        let _ = Reader::new(self.0).array(|reader| reader.value().map(&mut visit));
    }

    /// The last member called `name`, unless it is null.
    pub fn get(self, name: &str) -> Option<Json<'a>> {
        let mut found = None;
        self.members(|key, value| {
            if key == name.as_bytes() {
                found = value.present();
            }
        });
        found
    }

    pub fn present(self) -> Option<Self> {
        (self.0 != b"null").then_some(self)
    }

    pub fn text(self) -> Option<Cow<'a, str>> {
        match Reader::new(self.0).text().ok()? {
            Cow::Borrowed(bytes) => std::str::from_utf8(bytes).ok().map(Cow::Borrowed),
            Cow::Owned(bytes) => String::from_utf8(bytes).ok().map(Cow::Owned),
        }
    }

    /// A finite number. One in quotes counts, because Python engines read it as a number too.
    pub fn number(self) -> Option<f64> {
        let text = self.text().or_else(|| std::str::from_utf8(self.0).ok().map(Cow::Borrowed))?;
        text.trim().parse().ok().filter(|number: &f64| number.is_finite())
    }

    /// A number that is not negative, saturating at `u32::MAX`.
    pub fn count(self) -> Option<u32> {
        self.number().filter(|number| *number >= 0.0).map(|number| number as u32)
    }

    pub fn is_true(self) -> bool {
        self.0 == b"true"
    }
}
