//! Edits to a request body's top-level fields. Everything else stays byte for byte as it came.

use std::borrow::Cow;

use super::json::Json;
use super::scan::is_usage_key;
use super::{Field, Scan};

/// Fields to set or remove. A later edit of a field replaces an earlier one.
#[derive(Clone, Debug, Default)]
pub struct Edits(Vec<(Field, Option<String>)>);

impl Edits {
    /// Sets `field` to the JSON text `value`: in place if the body has it, or else at the end.
    pub fn set(&mut self, field: Field, value: impl Into<String>) {
        self.0.retain(|(edited, _)| *edited != field);
        self.0.push((field, Some(value.into())));
    }

    pub fn set_text(&mut self, field: Field, text: &str) {
        self.set(field, serde_json::Value::from(text).to_string());
    }

    pub fn remove(&mut self, field: Field) {
        self.0.retain(|(edited, _)| *edited != field);
        self.0.push((field, None));
    }

    /// Takes back any edit of `field`.
    pub fn keep(&mut self, field: Field) {
        self.0.retain(|(edited, _)| *edited != field);
    }

    /// Asks for a stream's usage, and keeps the client's other stream options.
    pub fn include_usage(&mut self, scan: &Scan) {
        let mut options = String::from("{");
        scan.get(Field::StreamOptions).unwrap_or(Json(b"{}")).members(|key, value| {
            if !is_usage_key(key) {
                let key = serde_json::Value::from(String::from_utf8_lossy(key));
                options += &format!("{key}:{},", String::from_utf8_lossy(value.0));
            }
        });
        self.set(Field::StreamOptions, options + r#""include_usage":true}"#);
    }

    /// Holds each choice to `cap` output tokens, whichever field states the maximum and if none does.
    pub fn cap_output(&mut self, scan: &Scan, cap: u32) {
        let most = scan.max_output().map_or(cap, |stated| stated.min(cap));
        // Not every engine knows the newer fields, so the first is always stated.
        let Some(&first) = scan.output_fields().first() else { return };
        if scan.get(first).is_none() {
            self.set(first, most.to_string());
        }
        // llama.cpp obeys each of these on every route, and takes a number in quotes for no maximum at all.
        for field in [
            Field::MaxTokens,
            Field::MaxCompletionTokens,
            Field::MaxOutputTokens,
            Field::Control("n_predict"),
        ] {
            let Some(value) = scan.get(field) else { continue };
            let within = value.count().filter(|tokens| (1..=cap).contains(tokens));
            if within.is_none() || !value.0.iter().all(u8::is_ascii_digit) {
                self.set(field, within.unwrap_or(most).to_string());
            }
        }
    }

    /// The edited body, as pieces to write one after another.
    pub fn apply<'a>(&'a self, scan: &'a Scan) -> Vec<Cow<'a, [u8]>> {
        let body = scan.body();
        let mut pieces = Vec::with_capacity(4);
        let mut copied = 0;
        // The end of the members that were removed from the front. What follows must lose its comma.
        let mut front = scan.inner.start;
        for member in &scan.members {
            let edit = self.0.iter().find(|(field, _)| *field == member.field).map(|(_, value)| value);
            if let Some(Some(value)) = edit {
                pieces.extend([Cow::Borrowed(&body[copied..member.value.start]), value.as_bytes().into()]);
                copied = member.value.end;
            } else if edit.is_some() || member.field == Field::Shadow {
                pieces.push(body[copied..member.lead.max(copied)].into());
                copied = member.value.end;
                if member.lead == front {
                    front = member.value.end;
                    copied +=
                        memchr::memchr(b',', &body[copied..scan.inner.end]).map_or(0, |comma| comma + 1);
                }
            }
        }
        let mut added = Vec::new();
        for (field, value) in &self.0 {
            if let Some(value) =
                value.as_ref().filter(|_| scan.members.iter().all(|member| member.field != *field))
            {
                let comma = if added.is_empty() && front == scan.inner.end { "" } else { "," };
                added.extend([comma, "\"", field.name(), "\":", value].iter().flat_map(|text| text.bytes()));
            }
        }
        if !added.is_empty() {
            pieces.extend([Cow::Borrowed(&body[copied..scan.inner.end]), added.into()]);
            copied = scan.inner.end;
        }
        pieces.push(body[copied..].into());
        pieces
    }
}
