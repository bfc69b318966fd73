//! JSON, read with errors that name the line and the key.

use std::fmt;

use serde::de::DeserializeOwned;
use serde_json::error::Category;
use serde_path_to_error::Segment;

use super::{hint, hint_around, line_at, plain};

#[derive(Debug, PartialEq, Eq)]
pub struct Error {
    pub line: usize,
    /// Starts with the key, where there is one.
    pub problem: String,
}

/// Reads a text that is one object.
pub fn object<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let object = next_object(&mut reader, text)?;
    reader.end().map_err(|error| Error::new(&error, text))?;
    Ok(object)
}

/// Reads the object that a text starts with.
pub fn first_object<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    next_object(&mut serde_json::Deserializer::from_str(text), text)
}

type Reader<'a> = serde_json::Deserializer<serde_json::de::StrRead<'a>>;

fn next_object<T: DeserializeOwned>(reader: &mut Reader<'_>, text: &str) -> Result<T, Error> {
    // Serde would also fill a struct from a list, by position.
    let start = text.len() - text.trim_ascii_start().len();
    if !text[start..].starts_with('{') {
        let problem = format!("expected one JSON object, in {{braces}}{}", hint_around(text, start..start));
        return Err(Error { line: line_at(text, start), problem });
    }
    serde_path_to_error::deserialize(reader).map_err(|error| {
        let Error { line, problem } = Error::new(error.inner(), text);
        let key = key(error.path());
        let is_named = !key.is_empty() && !error.inner().is_eof();
        Error { line, problem: if is_named { format!("{key}: {problem}") } else { problem } }
    })
}

fn key(path: &serde_path_to_error::Path) -> String {
    let mut key = String::new();
    for segment in path {
        match segment {
            Segment::Seq { .. } => key += &segment.to_string(),
            Segment::Unknown => break,
            _ => key += &format!(".{segment}"),
        }
    }
    key.trim_start_matches('.').to_owned()
}

impl Error {
    /// `error` came of reading `text`.
    pub fn new(error: &serde_json::Error, text: &str) -> Self {
        let (line, column) = (error.line(), error.column());
        let message = error.to_string();
        let message = message.trim_end_matches(&format!(" at line {line} column {column}"));
        let line_start: usize = text.split_inclusive('\n').take(line.saturating_sub(1)).map(str::len).sum();
        let end = line_start + column;
        let nearby = hint_around(text, end.saturating_sub(1)..end);
        let problem = match error.classify() {
            Category::Eof => "it is cut short".to_owned(),
            Category::Syntax | Category::Io => {
                format!("it is not valid JSON: {}{nearby}", message.replace("ident", "true, false or null"))
            }
            Category::Data => plain(message) + &misspelt(message, text).unwrap_or(nearby),
        };
        Self { line: line.max(1), problem }
    }
}

/// A key that is missing may be there with a character in it that does not show.
fn misspelt(message: &str, text: &str) -> Option<String> {
    let missing = message.strip_prefix("missing field `")?.strip_suffix('`')?;
    let looks_the_same = |written: &&str| written.chars().filter(char::is_ascii_graphic).eq(missing.chars());
    text.split('"').filter(looks_the_same).map(hint).find(|hint| !hint.is_empty())
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {}", self.line, self.problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, serde::Deserialize)]
    #[expect(dead_code, reason = "only its errors are looked at")]
    struct Sample {
        port: std::num::NonZeroU16,
        share: Option<f64>,
        pairs: Option<Vec<(String, u32)>>,
        inner: Option<Box<Sample>>,
    }

    fn error(text: &str) -> String {
        object::<Sample>(text).unwrap_err().to_string()
    }

    #[test]
    fn an_error_has_the_line_the_key_and_what_is_wanted_but_not_the_value() {
        for (text, expected) in [
            ("{\n\"port\": 0}", "line 2: port: expected a whole number from 1 to 65535"),
            (r#"{"share": "a prompt, expected u8"}"#, "line 1: share: expected a number, not text in quotes"),
            (r#"{"pairs": 7}"#, "line 1: pairs: expected a list, in [brackets], not a number"),
            (r#"{"pairs": [["a"]]}"#, "line 1: pairs[0]: expected a list of 2 items"),
            (r#"{"inner": true}"#, "line 1: inner: expected keys with values, as in {…}, not true or false"),
            (r#"{"inner": {}}"#, "line 1: inner: missing key `port`"),
            (r#"{"port": 1,}"#, "line 1: it is not valid JSON: trailing comma"),
            ("{\"port\":\n1", "line 2: it is cut short"),
            ("\n[1]", "line 2: expected one JSON object, in {braces}"),
        ] {
            assert_eq!(error(text), expected);
        }
    }

    #[test]
    fn a_character_that_does_not_show_is_named_wherever_it_breaks_the_text() {
        let text = "{\n \"port\": 10,\n \"share\": 0.5\n}";
        let optional_key = text.find("share").unwrap()..=text.find("share").unwrap() + 5;
        for at in (0..=text.len()).filter(|at| !optional_key.contains(at)) {
            let error = error(&format!("{}\u{a0}{}", &text[..at], &text[at..]));
            assert!(error.contains("a non-breaking space (U+00A0)"), "at {at}: {error}");
        }
        assert!(error("{“port”: 1}").contains("a curly quote"));
    }
}
