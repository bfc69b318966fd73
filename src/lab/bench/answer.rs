//! Reads a streamed chat answer and decides whether it was whole.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::sample::Failure;
use crate::lab::client::printable_error;

/// The longest line that is held while waiting for its end. A longer one fails the request.
const MAX_LINE: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Answer {
    /// Events that carried output. Each has one token or more.
    pub events: u32,
    pub usage: Usage,
    ended: bool,
    partial_line: Vec<u8>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Usage {
    pub prompt_tokens: Option<u32>,
    pub completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
}

impl Usage {
    pub fn cached_tokens(&self) -> Option<u32> {
        self.prompt_tokens_details?.cached_tokens
    }
}

impl Answer {
    /// Takes the next bytes of the body, cut anywhere.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) {
            if self.partial_line.is_empty() {
                self.line(&bytes[..end])?;
            } else {
                let mut line = std::mem::take(&mut self.partial_line);
                line.extend_from_slice(&bytes[..end]);
                self.line(&line)?;
            }
            bytes = &bytes[end + 1..];
        }
        if self.partial_line.len() + bytes.len() > MAX_LINE {
            return Err(Failure::new("bad_event", "an event is longer than 4 MiB"));
        }
        self.partial_line.extend_from_slice(bytes);
        Ok(())
    }

    /// Called at the end of the body. SDKs take a stream that just stops for a success; it is not one.
    pub fn finish(&mut self) -> Result<(), Failure> {
        self.feed(b"\n")?;
        match (self.events, self.ended) {
            (0, _) => Err(Failure::new("empty", "the response held no streamed output")),
            (_, false) => {
                Err(Failure::new("cut_short", "the stream ended with no finish_reason and no [DONE]"))
            }
            _ => Ok(()),
        }
    }

    fn line(&mut self, line: &[u8]) -> Result<(), Failure> {
        if let Some(error) = line.strip_prefix(b"error:") {
            return Err(Failure::new("error_event", printable_error(error)));
        }
        let data = match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
            None | Some(b"") => return Ok(()),
            Some(b"[DONE]") => {
                self.ended = true;
                return Ok(());
            }
            Some(data) => data,
        };
        let chunk: Chunk = serde_json::from_slice(data)
            .map_err(|_| Failure::new("bad_event", "an event is not a chat completion chunk"))?;
        if chunk.error.is_some() || chunk.object.is_some_and(|object| object.get() == r#""error""#) {
            return Err(Failure::new("error_event", printable_error(data)));
        }
        self.usage = chunk.usage.unwrap_or(self.usage);
        let Some(choice) = chunk.choices.as_deref().and_then(<[_]>::first) else { return Ok(()) };
        let reason = choice.finish_reason.map(RawValue::get).filter(|reason| *reason != r#""""#);
        if let Some(reason @ (r#""abort""# | r#""error""#)) = reason {
            return Err(Failure::new("aborted", format!("finish_reason was {reason}")));
        }
        self.ended |= reason.is_some();
        // A model may stop at once, and then its ending is all the output there is.
        if choice.delta.as_ref().is_some_and(Delta::has_output) || (reason.is_some() && self.events == 0) {
            self.events = self.events.saturating_add(1);
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    object: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    tool_calls: Option<&'a RawValue>,
}

impl Delta<'_> {
    /// Two bytes are an empty string or an empty list.
    fn has_output(&self) -> bool {
        let fields = [self.content, self.reasoning, self.reasoning_content, self.tool_calls];
        fields.into_iter().flatten().any(|value| value.get().len() > 2)
    }
}

#[derive(Clone, Copy, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROLE: &str = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
    const TOKEN: &str =
        "data:{\"choices\":[{\"delta\":{\"content\":\"error\"},\"finish_reason\":null}]}\r\n\r\n";
    const STOP: &str = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}],\"usage\":null}\n\n";
    const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":7,\
                         \"prompt_tokens_details\":{\"cached_tokens\":4}}}\n\n";
    const DONE: &str = ": server-timing a;dur=1\n\ndata: [DONE]";

    fn failure(events: &[&str]) -> Option<String> {
        let mut answer = Answer::default();
        answer
            .feed(events.concat().as_bytes())
            .and_then(|()| answer.finish())
            .err()
            .map(|failure| failure.kind)
    }

    #[test]
    fn a_stream_reads_the_same_wherever_it_is_cut() {
        let stream = [ROLE, TOKEN, TOKEN, STOP, USAGE, DONE].concat();
        for size in 1..=stream.len() {
            let mut answer = Answer::default();
            for piece in stream.as_bytes().chunks(size) {
                answer.feed(piece).unwrap();
            }
            answer.finish().unwrap();
            assert_eq!((answer.events, answer.usage.completion_tokens), (2, Some(7)));
            assert_eq!(answer.usage.cached_tokens(), Some(4));
        }
    }

    #[test]
    fn either_kind_of_ending_makes_an_answer_whole() {
        assert_eq!(failure(&[TOKEN, STOP]), None);
        assert_eq!(failure(&[TOKEN, DONE]), None);
        assert_eq!(failure(&[ROLE, STOP, DONE]), None);
    }

    #[test]
    fn every_other_ending_is_a_failure() {
        let error = "data: {\"error\":{\"message\":\"no\"}}\n\n";
        let flat = "data: {\"object\":\"error\",\"message\":\"no\"}\n\n";
        for (events, kind) in [
            (&[TOKEN][..], "cut_short"),
            (&[TOKEN, error, DONE], "error_event"),
            (&[flat, DONE], "error_event"),
            (&[TOKEN, &STOP.replace("stop", "abort"), DONE], "aborted"),
            (&[TOKEN, "data: {\"choi"], "bad_event"),
            (&[ROLE, DONE], "empty"),
            (&["<html>"], "empty"),
            (&[&"x".repeat(MAX_LINE + 1)], "bad_event"),
        ] {
            assert_eq!(failure(events).as_deref(), Some(kind));
        }
    }
}
