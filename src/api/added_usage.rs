//! Hiding a usage event that only the gateway asked for. Engines put other members on a stream's last chunk, such as
//! llama.cpp's `timings`, so those go back to the chunk that would have been last.

use super::Endpoint;
use super::json::Json;
use super::sse::Event;

#[derive(Debug, Default)]
pub(super) struct AddedUsage {
    /// A chunk with a finish reason, which waits to see whether the usage event is next.
    held: Vec<u8>,
}

/// A longer chunk is passed on at once.
const MAX_HELD: usize = 16 << 10;

/// What every chunk repeats.
const ENVELOPE: [&[u8]; 4] = [b"id", b"object", b"created", b"model"];

type Members<'a> = Vec<(Vec<u8>, Json<'a>)>;

impl AddedUsage {
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Keeps an event with a finish reason back, if its `data` is one line at its end. Says whether it did.
    pub fn hold(&mut self, event: &[u8], data: &[u8]) -> bool {
        let can_edit = event.len() <= MAX_HELD && event.trim_ascii_end().ends_with(data);
        if can_edit {
            self.held = event.to_vec();
        }
        can_edit
    }

    pub fn release(&mut self, out: &mut Vec<u8>) {
        if self.is_holding() {
            out.extend(std::mem::take(&mut self.held));
        }
    }

    /// Takes the usage event's `data`, and appends to `out` all that the client should see of it.
    pub fn hide(&mut self, data: Json<'_>, endpoint: Endpoint, out: &mut Vec<u8>) {
        let held = std::mem::take(&mut self.held);
        let last = Event::parse(&held).data.unwrap_or_default();
        let mut others = members(data, |key, value| {
            !ENVELOPE.contains(&key) && !matches!(key, b"usage" | b"choices") && value.present().is_some()
        });
        // Most chunks do not even have the names, and need not be parsed.
        let is_new = |(key, _): &(Vec<u8>, _)| memchr::memmem::find(&last, key).is_none();
        let can_append = last.ends_with(b"}") && others.iter().all(is_new);
        let mut merged = if can_append { Vec::new() } else { members(Json(&last), |_, _| true) };
        others.retain(|(key, value)| !merged.iter().any(|(known, same)| known == key && same.0 == value.0));
        let end = held.trim_ascii_end().len();
        if others.is_empty() {
            out.extend_from_slice(&held);
        } else if held.is_empty() {
            // Clients that did not ask for usage count on a choice in every chunk.
            let choices: &[u8] = match endpoint {
                Endpoint::Completions => br#"[{"index":0,"text":"","finish_reason":null}]"#,
                _ => br#"[{"index":0,"delta":{},"finish_reason":null}]"#,
            };
            let envelope = members(data, |key, _| ENVELOPE.contains(&key));
            out.extend_from_slice(b"data: ");
            end_object(b'{', &[envelope, vec![(b"choices".into(), Json(choices))], others].concat(), out);
            out.extend_from_slice(b"\n\n");
        } else if can_append {
            out.extend_from_slice(&held[..end - 1]);
            end_object(b',', &others, out);
            out.extend_from_slice(&held[end..]);
        } else {
            merged.retain(|(key, _)| others.iter().all(|(other, _)| other != key));
            merged.extend(others);
            out.extend_from_slice(&held[..end.saturating_sub(last.len())]);
            end_object(b'{', &merged, out);
            out.extend_from_slice(&held[end..]);
        }
    }
}

/// No engine's chunk has nearly this many, and they are compared pair by pair.
const MAX_MEMBERS: usize = 256;

fn members<'a>(object: Json<'a>, is_wanted: impl Fn(&[u8], Json<'a>) -> bool) -> Members<'a> {
    let mut members = Vec::new();
    object.members(|key, value| {
        if members.len() < MAX_MEMBERS && is_wanted(key, value) {
            members.push((key.to_vec(), value));
        }
    });
    members
}

/// Writes an object's last members on one line. `lead` is its opening brace, or a comma if it has begun.
fn end_object(lead: u8, members: &[(Vec<u8>, Json<'_>)], out: &mut Vec<u8>) {
    for (place, (key, value)) in members.iter().enumerate() {
        out.push(if place == 0 { lead } else { b',' });
        // Writing to memory cannot fail.
        let _ = serde_json::to_writer(&mut *out, &String::from_utf8_lossy(key));
        out.push(b':');
        for line in value.0.split(|byte| *byte == b'\n') {
            out.extend_from_slice(line);
        }
    }
    out.push(b'}');
}
