//! Values with units, and secrets.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

/// A duration written with its unit, such as `"250ms"`. At most a year, so that adding it to an instant is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

impl Time {
    pub(super) const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse =
            |text: &str| humantime::parse_duration(text).ok().filter(|time| time.as_secs() <= 366 * 86_400);
        deserializer
            .deserialize_str(Text(r#"a duration with a unit, such as "250ms" or "5m""#, parse))
            .map(Self)
    }
}

/// A number of bytes written with its unit, such as `"32MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    pub(super) const fn mebibytes(mebibytes: u64) -> Self {
        Self(mebibytes << 20)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&bytesize::ByteSize(self.0).to_string().replace(".0 ", " "))
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| {
            text.parse::<bytesize::ByteSize>()
                .ok()
                .map(|size| size.0)
                .filter(|size| *size > 0 && text.ends_with(char::is_alphabetic))
        };
        deserializer
            .deserialize_str(Text(r#"a size above zero with a unit, such as "32MiB""#, parse))
            .map(Self)
    }
}

/// An address to listen on.
pub(super) fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let parse = |text: &str| text.replacen("localhost:", "127.0.0.1:", 1).parse().ok();
    deserializer
        .deserialize_str(Text(r#"an address and a port, such as "127.0.0.1:8700" or "0.0.0.0:8700""#, parse))
}

/// What is expected, and how to read it.
struct Text<F>(&'static str, F);

impl<T, F: Fn(&str) -> Option<T>> de::Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.1)(text).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

/// Text that must stay out of logs. In a file it may be `env:NAME` or `file:PATH`, which loading replaces.
#[derive(Clone, Deserialize, PartialEq, Eq)]
#[serde(transparent)]
pub struct Secret(pub(super) String);

impl Secret {
    /// `None` if `text` is blank.
    pub fn new(text: &str) -> Option<Self> {
        Some(Self(text.trim().to_owned())).filter(|secret| !secret.0.is_empty())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The SHA-256 by which a key is stored and compared.
    pub fn digest(key: &[u8]) -> [u8; 32] {
        let mut digest = [0; 32];
        digest.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, key).as_ref());
        digest
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
