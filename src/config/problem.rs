//! Config errors that name the file, the line and the key, and never repeat a secret.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use crate::input;

#[derive(Debug)]
pub struct ConfigError {
    file: PathBuf,
    line: Option<usize>,
    key: String,
    message: String,
}

impl ConfigError {
    pub(super) fn in_file(file: &Path, message: String) -> Self {
        Self { file: file.to_owned(), line: None, key: String::new(), message }
    }
}

impl std::error::Error for ConfigError {}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.key.is_empty() {
            write!(f, ": {}", self.key)?;
        }
        write!(f, ": {}", self.message)
    }
}

/// Something wrong, at a dotted key or at some bytes of the text. `locate` finds the other.
pub(super) struct Problem {
    key: String,
    place: Option<Range<usize>>,
    message: String,
}

impl Problem {
    pub fn at(key: impl Into<String>, message: impl Into<String>) -> Self {
        Self { key: key.into(), place: None, message: message.into() }
    }

    pub fn from_toml(error: &toml::de::Error, text: &str) -> Self {
        let place = error.span();
        let key = place.as_ref().and_then(|place| key_at(text, place)).unwrap_or_default();
        Self { key, place, message: input::plain(error.message()) }
    }

    /// Whether it is at `key`, or at a key inside it.
    pub fn is_under(&self, key: &str) -> bool {
        self.key.strip_prefix(key).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    pub fn locate(self, text: &str, file: &Path) -> ConfigError {
        let place = self.place.clone().or_else(|| {
            let around = keys(text).into_iter().filter(|(key, _)| self.is_under(key));
            around.max_by_key(|(key, _)| key.len()).map(|(_, entry)| entry)
        });
        let line = place.as_ref().map(|place| input::line_at(text, place.start));
        let hint = place.map(|place| hint(text, place)).unwrap_or_default();
        ConfigError { file: file.to_owned(), line, key: self.key, message: self.message + &hint }
    }
}

/// A parser may take a stray character for a value and stop only after it, so it lists that one as a later error.
fn hint(text: &str, place: Range<usize>) -> String {
    let errors = DeTable::parse_recoverable(text).1;
    let earlier = errors.iter().filter_map(toml::de::Error::span).filter(|other| other.start < place.start);
    let mut hints = [place.clone()].into_iter().chain(earlier).map(|place| input::hint_around(text, place));
    hints.find(|hint| !hint.is_empty()).unwrap_or_default()
}

/// The key that `place` belongs to: the last one before it on its line or around it, or else the header that it is.
fn key_at(text: &str, place: &Range<usize>) -> Option<String> {
    let line_start = text.bytes().take(place.start).rposition(|byte| byte == b'\n').map_or(0, |at| at + 1);
    let near = keys(text).into_iter().filter(|(_, entry)| entry.end > line_start && entry.start <= place.end);
    let (before, within): (Vec<_>, Vec<_>) = near.partition(|(_, entry)| entry.start <= place.start);
    let candidates = if before.is_empty() { within } else { before };
    candidates.into_iter().max_by_key(|(_, entry)| entry.start).map(|(key, _)| key)
}

/// Every dotted key in `text` with the bytes from it to the end of its value, as far as the text can be parsed.
fn keys(text: &str) -> Vec<(String, Range<usize>)> {
    fn walk(value: &DeValue<'_>, path: &str, found: &mut Vec<(String, Range<usize>)>) {
        match value {
            DeValue::Array(items) => items.iter().for_each(|item| walk(item.get_ref(), path, found)),
            DeValue::Table(table) => {
                for (key, value) in table {
                    let path = [path, key.get_ref()].join(".");
                    found.push((path.trim_start_matches('.').to_owned(), key.span().start..value.span().end));
                    walk(value.get_ref(), &path, found);
                }
            }
            _ => (),
        }
    }
    let mut found = Vec::new();
    walk(&DeValue::Table(DeTable::parse_recoverable(text).0.into_inner()), "", &mut found);
    found
}
