//! A `multipart/form-data` body. Engines' parsers differ on odd forms, so a form is always written anew from what
//! was read here: the replica then finds the `model` that was authorised, and no other.

use std::borrow::Cow;
use std::convert::Infallible;

use bytes::Bytes;
use futures_util::FutureExt;
use serde_json::{Map, Value};

use super::{ApiError, Code, Field};

#[derive(Debug)]
pub struct Form {
    boundary: String,
    /// At most `MAX_PARTS`; a body with more is refused.
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    name: String,
    is_file: bool,
    /// Its header lines, each ending in CRLF.
    head: Vec<u8>,
    data: Bytes,
}

const MAX_PARTS: usize = 1000;

/// From RFC 2046.
const MAX_BOUNDARY: usize = 70;

impl Form {
    pub fn is_announced_by(content_type: &str) -> bool {
        let kind = content_type.split(';').next().unwrap_or_default();
        kind.trim().eq_ignore_ascii_case("multipart/form-data")
    }

    pub fn parse(content_type: &str, body: Bytes) -> Result<Self, ApiError> {
        // The whole body is there, so nothing waits.
        let read = read(content_type, body).now_or_never().unwrap_or_else(|| Err("it is incomplete".into()));
        read.map_err(|why| Code::InvalidRequest.because(format!("The multipart body is malformed: {why}.")))
    }

    pub fn content_type(&self) -> String {
        let is_token =
            self.boundary.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        let quote = if is_token { "" } else { "\"" };
        format!("multipart/form-data; boundary={quote}{}{quote}", self.boundary)
    }

    pub fn files(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().filter(|part| part.is_file).map(|part| &part.data[..])
    }

    /// The fields that the gateway knows, as a JSON object, so that they are read and edited as any request's are.
    pub(super) fn known_fields(&self) -> Bytes {
        let fields = self.parts.iter().filter(|part| part.is_known());
        let fields = fields.map(|part| (part.name.clone(), String::from_utf8_lossy(&part.data).into()));
        Value::Object(fields.collect()).to_string().into()
    }

    /// The body, as pieces to write one after another, given what edits have made of [`Self::known_fields`].
    pub fn encode(&self, edited: &[u8]) -> Vec<Cow<'_, [u8]>> {
        let mut fields: Map<String, Value> = serde_json::from_slice(edited).unwrap_or_default();
        let mut pieces = Vec::new();
        let opening =
            |head: &[u8]| Cow::Owned([b"--", self.boundary.as_bytes(), b"\r\n", head, b"\r\n"].concat());
        let end = || Cow::Borrowed(&b"\r\n"[..]);
        for part in &self.parts {
            if part.is_text() {
                // Repeating a field is how a form sends a list.
                fields.shift_remove(&part.name);
            } else if part.is_known() {
                // A repeated field is written once, with the value that was checked.
                let Some(value) = fields.shift_remove(&part.name) else { continue };
                if value.as_str() != Some(&String::from_utf8_lossy(&part.data)) || part.name == "model" {
                    pieces.extend([opening(&disposition(&part.name, None)), text(value), end()]);
                    continue;
                }
            }
            pieces.extend([opening(&part.head), Cow::Borrowed(&part.data[..]), end()]);
        }
        for (name, value) in fields {
            pieces.extend([opening(&disposition(&name, None)), text(value), end()]);
        }
        pieces.push(format!("--{}--\r\n", self.boundary).into_bytes().into());
        pieces
    }
}

impl Part {
    /// Whether it is, in any spelling, a field with the request's own content, which is never edited.
    fn is_text(&self) -> bool {
        Field::of(self.name.to_lowercase().as_bytes()).is_some_and(Field::is_prompt)
    }

    fn is_known(&self) -> bool {
        match Field::of(self.name.as_bytes()) {
            Some(Field::Model | Field::Control(_) | Field::Shadow) => true,
            field => field.is_some() && !self.is_file,
        }
    }
}

async fn read(content_type: &str, body: Bytes) -> Result<Form, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"'()+_,-./:=? ".contains(&byte);
    let boundary = multer::parse_boundary(content_type)
        .ok()
        .filter(|boundary| (1..=MAX_BOUNDARY).contains(&boundary.len()) && boundary.bytes().all(is_allowed))
        .ok_or("its Content-Type has no valid boundary")?;
    let body = futures_util::stream::iter([Ok::<_, Infallible>(body)]);
    let mut reader = multer::Multipart::new(body, &boundary);
    let mut parts = Vec::new();
    while let Some(mut field) = reader.next_field().await.map_err(explain)? {
        if parts.len() == MAX_PARTS {
            return Err(format!("it has over {MAX_PARTS} parts"));
        }
        let name = field.name().filter(|name| is_plain(name)).ok_or("a part has no plain name")?.to_owned();
        let file_name = field.file_name().map(str::to_owned).or_else(|| encoded_file_name(field.headers()));
        let mut head = disposition(&name, file_name.as_deref());
        for (header, value) in field.headers() {
            let header = match header.as_str() {
                "content-disposition" => continue,
                "content-type" => "Content-Type",
                other => other,
            };
            head.extend([header.as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        let mut data = Bytes::new();
        while let Some(more) = field.chunk().await.map_err(explain)? {
            data = if data.is_empty() { more } else { [data, more].concat().into() };
        }
        if has_delimiter(&data, &boundary) || has_delimiter(&head, &boundary) {
            return Err("a part contains the boundary".into());
        }
        parts.push(Part { name, is_file: file_name.is_some(), head, data });
    }
    Ok(Form { boundary, parts })
}

/// A name that is given only as `filename*=UTF-8''…`, as .NET and old Python clients do.
fn encoded_file_name(headers: &http::HeaderMap) -> Option<String> {
    let (_, rest) =
        headers.get(http::header::CONTENT_DISPOSITION)?.to_str().ok()?.split_once("filename*=")?;
    let encoded = rest.split(';').next()?.rsplit('\'').next()?;
    Some(percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().replace(char::is_control, ""))
}

/// The parser's own messages may quote the body.
fn explain(error: multer::Error) -> String {
    match error {
        multer::Error::IncompleteStream | multer::Error::IncompleteFieldData { .. } => {
            "it ends before its closing boundary".into()
        }
        _ => "a part's headers cannot be read".into(),
    }
}

fn is_plain(name: &str) -> bool {
    let is_odd = |letter: char| letter.is_control() || "\"\\;%".contains(letter);
    (1..=256).contains(&name.len()) && name.trim() == name && !name.contains(is_odd)
}

/// Some parsers take a boundary after half a line ending for the start of another part.
fn has_delimiter(data: &[u8], boundary: &str) -> bool {
    let delimiter = format!("--{boundary}");
    let mut places = memchr::memmem::find_iter(data, &delimiter);
    places.any(|at| matches!(data[..at], [] | [.., b'\r' | b'\n']))
}

fn disposition(name: &str, file_name: Option<&str>) -> Vec<u8> {
    let escape = |name: &str| name.replace('"', "%22").replace('\\', "%5C").replace(';', "%3B");
    let file = file_name.map(|name| format!("; filename=\"{}\"", escape(name))).unwrap_or_default();
    format!("Content-Disposition: form-data; name=\"{name}\"{file}\r\n").into_bytes()
}

fn text(value: Value) -> Cow<'static, [u8]> {
    match value {
        Value::String(text) => text.into_bytes().into(),
        other => other.to_string().into_bytes().into(),
    }
}
