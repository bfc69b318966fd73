//! Strings, which are nearly all of a request's bytes.

use std::borrow::Cow;

use super::{Reader, Result};

/// A shorter run is not noted, so the notes take at most a sixteenth of a text's size.
const LONG_RUN: usize = 512;
const SHORT_STRING: usize = 32;

impl<'a> Reader<'a> {
    /// Reads a string and hands it to `piece` in one spelling, however it was written: decoded, but
    /// for the escapes that every encoder writes alike. Leaving those in keeps the pieces long.
    pub fn string(&mut self, mut piece: impl FnMut(&[u8])) -> Result {
        if let Some(text) = self.short_string() {
            if !text.is_empty() {
                piece(text);
            }
            return Ok(());
        }
        self.expect(b'"', "expected a string")?;
        loop {
            let run = self.run();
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
        }
    }

    /// Reads a string that starts just here and ends within a few words, unless it has anything to check or decode.
    /// Nearly all keys, ids and tokens are such, and end sooner than a vector search has started.
    #[inline]
    pub(super) fn short_string(&mut self) -> Option<&'a [u8]> {
        let text = self.rest().strip_prefix(b"\"").filter(|_| !self.check_controls)?;
        for (word, start) in text.as_chunks().0.iter().zip((0..SHORT_STRING).step_by(8)) {
            if let Some(end) = quote_or_backslash(*word).map(|place| start + place) {
                let (plain, [b'"', ..]) = text.split_at(end) else { return None };
                self.at += end + 2;
                return Some(plain);
            }
        }
        None
    }

    /// Reads up to a closing quote or a rare escape.
    fn run(&mut self) -> &'a [u8] {
        let start = self.at;
        while let [passed, later @ ..] = self.known
            && passed.start < start
        {
            self.known = later;
        }
        if let Some(run) = self.known.first().filter(|run| run.start == start) {
            self.at = run.end;
            return &self.bytes[run.clone()];
        }
        self.at += plain_length(self.rest());
        while let [b'\\', b'n' | b't' | b'r' | b'"' | b'\\', rest @ ..] = self.rest() {
            self.at += 2 + plain_blocks(rest);
            self.at += plain_length(self.rest());
        }
        if self.strict && self.at - start >= LONG_RUN {
            self.found.push(start..self.at);
        }
        &self.bytes[start..self.at]
    }

    /// Reads a string and decodes it, copying it only if it has escapes.
    pub(super) fn text(&mut self) -> Result<Cow<'a, [u8]>> {
        self.peek();
        if let [b'"', rest @ ..] = self.rest()
            && let (plain, [b'"', ..]) = rest.split_at(plain_length(rest))
            && !(self.check_controls && has_controls(plain))
        {
            self.at += plain.len() + 2;
            return Ok(Cow::Borrowed(plain));
        }
        let start = self.at;
        self.string(|_| ())?;
        let written = &self.bytes[start + 1..self.at - 1];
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
}

/// The length of the text before the next quote or backslash.
#[inline]
fn plain_length(text: &[u8]) -> usize {
    let near = text.first_chunk().and_then(|word| quote_or_backslash(*word));
    near.or_else(|| memchr::memchr2(b'"', b'\\', text)).unwrap_or(text.len())
}

#[inline]
fn quote_or_backslash(word: [u8; 8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let places = |byte: u8| {
        let zeroed = u64::from_le_bytes(word) ^ (ONES * u64::from(byte));
        zeroed.wrapping_sub(ONES) & !zeroed & (ONES << 7)
    };
    let found = places(b'"') | places(b'\\');
    (found != 0).then(|| found.trailing_zeros() as usize / 8)
}

/// The length of the blocks at the start of `text` in which nothing needs a closer look: no closing
/// quote, and only the commonest escapes. It never ends inside an escape.
fn plain_blocks(text: &[u8]) -> usize {
    const BLOCK: usize = 64;
    let is_plain = |block: &[u8; BLOCK + 1]| {
        let odd = (0..BLOCK).fold(false, |odd, at| {
            let (escaped, next) = (block[at] == b'\\', block[at + 1]);
            let is_common = (next == b'n') | (next == b't') | (next == b'r') | (next == b'"');
            odd | (escaped & !is_common) | (!escaped & (next == b'"'))
        });
        !odd
    };
    if text.first() == Some(&b'"') {
        return 0;
    }
    let mut length = 0;
    while text[length..].first_chunk().is_some_and(is_plain) {
        length += BLOCK;
    }
    // Blocks overlap by a byte, which has been checked and may be the second of an escape.
    length + usize::from(length > 0 && text[length] != b'\\')
}

/// Has no early exit, so that the compiler turns it into vector instructions.
pub(super) fn has_controls(bytes: &[u8]) -> bool {
    bytes.iter().fold(u8::MAX, |least, &byte| least.min(byte)) < 0x20
}
