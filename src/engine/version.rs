//! The version that an engine states.

use std::fmt;

/// Major, minor and patch; or a build number and two zeros.
pub type Release = [u32; 3];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    text: String,
    /// `None` for a build that does not say which release it follows.
    pub release: Option<Release>,
}

/// Where an engine states its version: the first of `paths` whose JSON has a text at `key`.
#[derive(Debug, PartialEq)]
pub struct VersionSource {
    pub paths: &'static [&'static str],
    pub key: &'static str,
}

const MAX_BYTES: usize = 64;

impl Version {
    /// `None` unless the text is short and plain, since it goes into logs and pages.
    pub fn parse(text: &str) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".+-_".contains(&byte);
        let is_valid = (1..=MAX_BYTES).contains(&text.len()) && text.bytes().all(is_plain);
        is_valid.then(|| Self { text: text.into(), release: release(text) })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

fn release(text: &str) -> Option<Release> {
    let text = text.strip_prefix(['v', 'b']).unwrap_or(text);
    let digits = text.split(|letter: char| !letter.is_ascii_digit() && letter != '.').next()?;
    let mut release = [0; 3];
    for (place, number) in release.iter_mut().zip(digits.trim_end_matches('.').split('.')) {
        *place = number.parse().ok()?;
    }
    // A build from a checkout without tags calls itself 0.0.0 or 0.1.devN.
    (release > [0, 1, 0]).then_some(release)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_engines_spelling_gives_its_release() {
        for (text, release) in [
            ("0.32.0+cpu", Some([0, 32, 0])),
            ("0.5.6.post2", Some([0, 5, 6])),
            ("v1.2.0rc4", Some([1, 2, 0])),
            ("0.33.0-rc1", Some([0, 33, 0])),
            ("b9222-9a532ae4b", Some([9222, 0, 0])),
            ("0.1.dev9245+g1a2b", None),
            ("0.0.0", None),
            ("dev", None),
            ("99999999999.1", None),
        ] {
            assert_eq!(Version::parse(text).unwrap().release, release, "{text}");
        }
        for text in ["", "1.0\nforged", "<b>", &"1".repeat(65)] {
            assert_eq!(Version::parse(text), None);
        }
    }
}
