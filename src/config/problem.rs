//! Config errors that name the file, the line and the key, and never repeat a secret.

use std::fmt;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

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

/// Something wrong, at a dotted key or at a byte of the text. `locate` finds the other.
pub(super) struct Problem {
    key: String,
    offset: Option<usize>,
    message: String,
}

/// Keys whose values may be or hold a credential.
const SENSITIVE: [&str; 9] =
    ["keys", "secret", "api_key", "admin_token", "url", "replicas", "prefill", "headers", "tenants"];

impl Problem {
    pub fn at(key: impl Into<String>, message: impl Into<String>) -> Self {
        Self { key: key.into(), offset: None, message: message.into() }
    }

    pub fn from_toml(error: &toml::de::Error, text: &str) -> Self {
        let offset = error.span().map(|span| span.start);
        let before = |(_, start): &(String, usize)| Some(*start) <= offset;
        let nearest = keys(text).into_iter().filter(before).max_by_key(|(_, start)| *start);
        let key = nearest.map(|(key, _)| key).unwrap_or_default();
        let mut message =
            error.message().replace("unknown field", "unknown key").replace("missing field", "missing key");
        // serde words these as: unknown field `x`, expected one of `a`, `b`.
        let mut quoted = error.message().split('`').skip(1).step_by(2);
        if message.starts_with("unknown ")
            && let Some(written) = quoted.next()
            && let Some(meant) = super::closest(written, quoted)
        {
            let what = if message.starts_with("unknown key") { "key" } else { "value" };
            message = format!("unknown {what} `{written}`; did you mean `{meant}`?");
        } else if message.starts_with("invalid type")
            && key.rsplit('.').take(2).any(|part| SENSITIVE.contains(&part))
            && let Some((_, expected)) = message.rsplit_once(", expected ")
        {
            message = format!("expected {expected}");
        }
        Self { key, offset, message: message.replace("a sequence", "a list, in [brackets]") }
    }

    /// Whether it is at `key`, or at a key inside it.
    pub fn is_under(&self, key: &str) -> bool {
        self.key.strip_prefix(key).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    pub fn locate(self, text: &str, file: &Path) -> ConfigError {
        let offset = self.offset.or_else(|| {
            keys(text)
                .into_iter()
                .filter(|(key, _)| self.is_under(key))
                .max_by_key(|(key, _)| key.len())
                .map(|(_, start)| start)
        });
        let line = offset.map(|offset| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1);
        ConfigError { file: file.to_owned(), line, key: self.key, message: self.message }
    }
}

/// Every dotted key in `text` with the byte at which it is written, as far as the text can be parsed.
fn keys(text: &str) -> Vec<(String, usize)> {
    fn walk(value: &DeValue<'_>, path: &str, found: &mut Vec<(String, usize)>) {
        match value {
            DeValue::Array(items) => items.iter().for_each(|item| walk(item.get_ref(), path, found)),
            DeValue::Table(table) => {
                for (key, value) in table {
                    let path = [path, key.get_ref()].join(".");
                    found.push((path.trim_start_matches('.').to_owned(), key.span().start));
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
