//! A tenant's API keys: as they are written, and as they are kept.

use std::fmt;
use std::sync::Arc;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer, de};

use super::Secret;

/// What is kept of an API key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    pub digest: [u8; 32],
    /// Stands for it in logs and usage. Without one of its own, it is the start of the digest.
    pub label: Arc<str>,
    /// The first instant at which it is refused.
    pub expires: Option<Timestamp>,
}

/// A key that expires within this time is warned of.
const NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

impl Key {
    pub fn default_label(digest: &[u8; 32]) -> String {
        hex::encode(&digest[..4])
    }

    pub fn is_label(text: &str) -> bool {
        (1..=64).contains(&text.chars().count()) && !text.contains(char::is_control)
    }

    /// Reads a date, or a date and a time, which is in UTC unless it has an offset.
    pub fn parse_expiry(text: &str) -> Result<Timestamp, &'static str> {
        let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?);
        text.parse().or_else(|_| in_utc()).map_err(|_: jiff::Error| EXPECTED_EXPIRY)
    }

    pub(super) fn warning(&self, tenant: &str, now: Timestamp) -> Option<String> {
        let expires = self.expires.filter(|expires| expires.duration_since(now) < NOTICE)?;
        let verb = if expires <= now { "expired" } else { "expires" };
        Some(format!("the key {:?} of tenant {tenant} {verb} at {expires}", self.label))
    }
}

const EXPECTED_EXPIRY: &str = r#"expected a date or a time, such as "2027-01-01" or "2027-01-01T12:00:00Z""#;

/// One member of `keys`: a secret alone, or a table that also has its label and expiry.
#[derive(Clone, Debug)]
pub(super) struct Entry(pub Table);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Table {
    pub key: Secret,
    label: Option<String>,
    #[serde(default, deserialize_with = "expiry")]
    expires: Option<Timestamp>,
}

impl Table {
    /// A key for each line of the secret, which must have been read by now.
    pub fn keys(&self) -> Result<Vec<Key>, &'static str> {
        if !self.label.as_deref().is_none_or(Key::is_label) {
            return Err("a label is one line of 1 to 64 characters");
        }
        let lines = self.key.0.lines().map(str::trim).filter(|line| !line.is_empty());
        lines.map(|line| self.key_of(line)).collect()
    }

    fn key_of(&self, line: &str) -> Result<Key, &'static str> {
        let mut digest = Secret::digest(line.as_bytes());
        if let Some(hashed) = line.strip_prefix("sha256:") {
            hex::decode_to_slice(hashed, &mut digest).map_err(|_| "`sha256:` needs 64 hex digits")?;
        }
        let label = self.label.clone().unwrap_or_else(|| Key::default_label(&digest));
        if self.label.is_some() && Secret::digest(label.as_bytes()) == digest {
            return Err("a label goes into logs, so it must not be the key itself");
        }
        Ok(Key { digest, label: label.into(), expires: self.expires })
    }
}

fn expiry<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    let parsed = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => Key::parse_expiry(&text),
        toml::Value::Datetime(time) => Key::parse_expiry(&time.to_string()),
        _ => Err(EXPECTED_EXPIRY),
    };
    parsed.map(Some).map_err(de::Error::custom)
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EitherForm).map(Self)
    }
}

/// Unlike an untagged enum, it keeps the error of the form that was meant.
struct EitherForm;

impl<'de> de::Visitor<'de> for EitherForm {
    type Value = Table;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a key in quotes, or { key = "…", label = "…", expires = "…" }"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Table, E> {
        Ok(Table { key: Secret(text.to_owned()), label: None, expires: None })
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Table, A::Error> {
        Table::deserialize(de::value::MapAccessDeserializer::new(map))
    }
}
