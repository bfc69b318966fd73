//! Traces in Mooncake's format: one JSON object a line.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Number;

use super::{Recording, Request, Segment};
use crate::input::json::{self, Error};

/// The tokens that one of Mooncake's `hash_ids` stands for.
pub const BLOCK_TOKENS: u32 = 512;

/// The longest prompt or answer. A prompt is built in memory, so this holds one to 40 MB.
pub(super) const MAX_TOKENS: f64 = 1e7;

/// Reads a trace or a [`Recording`], gzipped or not, that has at least one request. An error names the file.
pub fn read(path: &Path, block_tokens: u32) -> anyhow::Result<Vec<Request>> {
    let failed = || format!("cannot read {}", path.display());
    let text = super::file::read_text(path).with_context(failed)?;
    let requests = if Recording::has_header(&text) {
        Recording::parse(&text).with_context(failed)?.requests()
    } else {
        parse(&text, block_tokens).with_context(failed)?
    };
    ensure!(!requests.is_empty(), "{}: it has no requests", failed());
    Ok(requests)
}

/// Parses a whole trace. Requests come back in order of arrival, the first at zero.
pub fn parse(text: &str, block_tokens: u32) -> Result<Vec<Request>, Error> {
    let mut timed = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        // Joining files leaves byte order marks in the middle too.
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let read = read_line(line, number, block_tokens.max(1));
            timed.push(read.map_err(|problem| Error { line: number, problem })?);
        }
    }
    timed.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(spread(&timed))
}

/// The rate, in requests a second, at which recorded arrivals keep the times that these requests have.
pub fn pace(requests: &[Request]) -> anyhow::Result<f64> {
    let span = requests.last().map_or(0.0, |last| last.arrival.as_secs_f64());
    ensure!(span > 0.0, "the trace has only one timestamp, and so no pace of its own; give --rate");
    Ok(requests.len() as f64 / span)
}

#[derive(Deserialize)]
struct Line {
    timestamp: f64,
    input_length: f64,
    output_length: f64,
    hash_ids: Option<Vec<Number>>,
}

fn read_line(text: &str, number: usize, block_tokens: u32) -> Result<(f64, Request), String> {
    let line: Line = json::object(text).map_err(|error| error.problem)?;
    if !(0.0..1e15).contains(&line.timestamp) {
        return Err(format!("timestamp must be milliseconds from 0 up, not {}", line.timestamp));
    }
    let input = count("input_length", line.input_length, 1.0)?;
    let output = count("output_length", line.output_length, 0.0)?;
    let ids = line.hash_ids.unwrap_or_default();
    if ids.len() > input.div_ceil(block_tokens) as usize {
        return Err(format!(
            "{} hash_ids are too many for {input} tokens in blocks of {block_tokens}; is the block size smaller?",
            ids.len()
        ));
    }
    let mut left = input;
    let mut prompt = Vec::with_capacity(ids.len());
    for id in ids {
        let tokens = left.min(block_tokens);
        prompt.push(Segment { id: block_id(&id), tokens });
        left -= tokens;
    }
    if left > 0 {
        // What no id covers is this line's alone.
        prompt.push(Segment { id: (1 << 63) | number as u64, tokens: left });
    }
    // Engines refuse to generate nothing.
    Ok((line.timestamp, Request { arrival: Duration::ZERO, prompt, output_tokens: output.max(1), tenant: 0 }))
}

/// Data frames write 7 as 7.0, and hashes may be negative or wider than 64 bits.
pub(super) fn block_id(id: &Number) -> u64 {
    let float = id.as_f64().unwrap_or_default();
    let small = float.fract() == 0.0 && float.abs() < 9e15;
    id.as_i128().map_or(if small { float as i64 as u64 } else { float.to_bits() }, |id| id as u64)
}

fn count(name: &str, value: f64, least: f64) -> Result<u32, String> {
    if value.fract() == 0.0 && (least..=MAX_TOKENS).contains(&value) {
        Ok(value as u32)
    } else {
        Err(format!("{name} must be a whole number from {least} to {MAX_TOKENS}, not {value}"))
    }
}

/// Loggers stamp requests in batches. Each batch is spread evenly over the time up to the next, but over no
/// more than the trace's usual tick, so that a burst before a long silence stays a burst.
fn spread(timed: &[(f64, Request)]) -> Vec<Request> {
    let batches: Vec<_> = timed.chunk_by(|a, b| a.0 == b.0).collect();
    let gaps: Vec<f64> = batches.windows(2).map(|pair| pair[1][0].0 - pair[0][0].0).collect();
    let mut sorted = gaps.clone();
    sorted.sort_by(f64::total_cmp);
    let tick = sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
    let start = timed.first().map_or(0.0, |first| first.0);
    let mut requests = Vec::with_capacity(timed.len());
    for (index, batch) in batches.iter().enumerate() {
        let step = gaps.get(index).map_or(tick, |gap| gap.min(tick)) / batch.len() as f64;
        for (place, (stamp, request)) in batch.iter().enumerate() {
            let arrival = Duration::from_secs_f64((stamp - start + step * place as f64) / 1e3);
            requests.push(Request { arrival, ..request.clone() });
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(timestamp: u64, input: u32, ids: &str) -> String {
        format!(r#"{{"timestamp":{timestamp},"input_length":{input},"output_length":5,"hash_ids":{ids}}}"#)
    }

    #[test]
    fn ids_become_blocks_and_the_rest_is_unshared() {
        let requests = parse(&[line(0, 600, "[4,9]"), line(1, 600, "[4.0]")].join("\n"), 512).unwrap();
        assert_eq!(requests[0].prompt, [Segment { id: 4, tokens: 512 }, Segment { id: 9, tokens: 88 }]);
        assert_eq!(requests[1].prompt[0], requests[0].prompt[0]);
        assert_ne!(requests[1].prompt[1], requests[0].prompt[1]);
        assert_eq!(requests[1].prompt_tokens(), 600);
    }

    #[test]
    fn batches_are_sorted_and_spread_over_one_tick() {
        let text = [5000, 2000, 2000, 2000, 8000, 8000, 60_000].map(|at| line(at, 1, "[]")).join("\n");
        let times: Vec<_> = parse(&text, 512).unwrap().iter().map(|r| r.arrival.as_millis()).collect();
        assert_eq!(times, [0, 1000, 2000, 3000, 6000, 7500, 58_000]);
    }

    #[test]
    fn windows_files_read_the_same() {
        let (a, b) = (line(0, 9, "[1]"), line(7, 9, "[2]"));
        let plain = parse(&format!("{a}\n{b}"), 512).unwrap();
        assert_eq!(parse(&format!("\u{feff}{a}\r\n\r\n{b}\r\n"), 512).unwrap(), plain);
    }

    #[test]
    fn a_bad_line_is_an_error_with_its_number() {
        for (bad, problem) in [
            ("[0,1,1,[]]", "one JSON object"),
            (r#"{"timestamp":0,"input_length":1}"#, "missing key `output_length`"),
            (r#"{"timestamp":-1,"input_length":1,"output_length":1}"#, "timestamp"),
            (r#"{"timestamp":0,"input_length":1.5,"output_length":1}"#, "input_length"),
            (&line(0, 1, r#"[1,"a"]"#), "hash_ids[1]: expected a number, not text in quotes"),
            (&line(0, 1, "\u{a0}[]"), "a non-breaking space"),
            (&line(0, 100, "[1,2,3]"), "block size"),
        ] {
            let error = parse(&format!("{}\n\n{bad}\n", line(0, 1, "[]")), 512).unwrap_err();
            assert_eq!(error.line, 3);
            assert!(error.problem.contains(problem), "{error}");
        }
    }
}
