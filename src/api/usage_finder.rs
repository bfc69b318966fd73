//! Finds `usage` in a JSON document that is too long to hold, wherever it stands and however the document is cut.

use super::Usage;
use super::json::Json;
use super::report::MAX_TOKENS;

#[derive(Debug, Default)]
pub struct UsageFinder {
    depth: u32,
    in_string: bool,
    escaped: bool,
    /// The start of the latest string. Before a brace it is that value's key.
    key: Vec<u8>,
    /// The value at depth 2 wraps the whole answer, as in an event of the Responses or Messages API.
    in_envelope: bool,
    /// The usage object so far, and the depth at which it ends. One over `MAX_USAGE` is given up.
    found: Option<(Vec<u8>, u32)>,
    /// The digits so far of one of Ollama's counts, which stand at the top level.
    count: Option<u32>,
}

const MAX_KEY: usize = 20;
const MAX_USAGE: usize = 16 << 10;

impl UsageFinder {
    /// Takes the next bytes, and reads into `usage` an object that ends within them.
    pub fn feed(&mut self, mut bytes: &[u8], usage: &mut Usage) {
        while !bytes.is_empty() {
            let (passed, rest) = bytes.split_at(self.run_length(bytes));
            bytes = rest;
            self.found.take_if(|(object, _)| object.len() + passed.len() > MAX_USAGE);
            if let Some((object, _)) = &mut self.found {
                object.extend_from_slice(passed);
            }
            if self.in_string {
                self.pass_text(passed);
            } else {
                self.pass_structure(passed, usage);
            }
        }
    }

    /// How many bytes there are up to the next that means something, with that one.
    fn run_length(&self, bytes: &[u8]) -> usize {
        let at = if self.escaped {
            Some(0)
        } else if self.in_string {
            memchr::memchr2(b'"', b'\\', bytes)
        } else {
            bytes.iter().position(|byte| b"\"{}[]".contains(byte))
        };
        at.map_or(bytes.len(), |at| at + 1)
    }

    fn pass_text(&mut self, run: &[u8]) {
        if !std::mem::take(&mut self.escaped) {
            self.escaped = run.ends_with(b"\\");
            self.in_string = !run.ends_with(b"\"");
        }
        self.key.extend(run.iter().take(MAX_KEY - self.key.len()));
    }

    fn pass_count(&mut self, run: &[u8], usage: &mut Usage) {
        let counted = match (self.depth, &self.key[..]) {
            (1, b"prompt_eval_count\"") => &mut usage.prompt,
            (1, b"eval_count\"") => &mut usage.output,
            _ => return,
        };
        for digit in run.iter().filter(|byte| byte.is_ascii_digit()) {
            self.count =
                Some(self.count.unwrap_or(0).saturating_mul(10).saturating_add(u32::from(digit - b'0')));
        }
        if matches!(run.last(), Some(b'"' | b'}')) {
            *counted = self.count.take().filter(|count| *count <= MAX_TOKENS).or(*counted);
        }
    }

    fn pass_structure(&mut self, run: &[u8], usage: &mut Usage) {
        self.pass_count(run, usage);
        match run.last() {
            Some(b'"') => self.in_string = true,
            Some(&opening @ (b'{' | b'[')) => {
                let is_top = self.depth == 1 || (self.depth == 2 && self.in_envelope);
                if is_top && opening == b'{' && self.key == b"usage\"" {
                    self.found = Some((b"{".to_vec(), self.depth));
                }
                if self.depth == 1 {
                    self.in_envelope = matches!(&self.key[..], b"response\"" | b"message\"");
                }
                self.depth = self.depth.saturating_add(1);
            }
            Some(b'}' | b']') => {
                self.depth = self.depth.saturating_sub(1);
                if let Some((object, _)) = self.found.take_if(|(_, depth)| *depth == self.depth) {
                    usage.read(Json(&object));
                }
            }
            _ => return,
        }
        self.key.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_found_wherever_it_stands_and_nothing_else_is_taken_for_it() {
        let usage = r#""usage" : {"prompt_tokens":30,"note":"}","completion_tokens":5,"prompt_tokens_details":{"cached_tokens":2}}"#;
        let decoys = r#""choices":[{"text":"\"usage\":{\"prompt_tokens\":91}\\","usage":{"prompt_tokens":92}}],
            "logprobs":{"usage":{"prompt_tokens":93}},"tags":["usage",{"prompt_tokens":94}],"a\"usage":{"prompt_tokens":95}"#;
        for document in [
            format!("{{{usage},{decoys}}}"),
            format!("{{{decoys},{usage}}}"),
            format!("event: response.completed\ndata: {{\"response\":{{{decoys},{usage},{decoys}}}}}\n\n"),
        ] {
            for size in 1..=document.len() {
                let (mut finder, mut found) = (UsageFinder::default(), Usage::default());
                for piece in document.as_bytes().chunks(size) {
                    finder.feed(piece, &mut found);
                }
                assert_eq!(
                    found,
                    Usage { prompt: Some(30), cached: Some(2), output: Some(5) },
                    "{size} {document}"
                );
            }
        }
    }
}
