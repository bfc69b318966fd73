//! Traces that a gateway has recorded, as requests or as sessions to play again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::file::{check_format, read_text};
use super::sessions::Session;
use super::trace::MAX_TOKENS;
use super::{Request, Segment};
use crate::input::json;
use crate::observe::recording::{Header, Line};

/// The length of an answer in a recording that has no whole one.
const USUAL_OUTPUT_TOKENS: u32 = 256;
/// About thirty years.
const LONGEST_MS: f64 = 1e12;

#[derive(Clone, Debug)]
pub struct Recording {
    pub header: Header,
    /// Every request, in order of arrival.
    pub lines: Vec<Line>,
}

/// One request that wanted a replica's work.
#[derive(Clone, Debug)]
pub struct Demand<'a> {
    /// Its `arrival` counts from the first, and its `tenant` is numbered in order of appearance.
    pub request: Request,
    /// Its class, targets, session and outcome.
    pub line: &'a Line,
}

#[derive(serde::Deserialize)]
struct Named {
    format: String,
}

impl Recording {
    /// Reads a file, however it was saved. An error names the file.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let recording = read_text(path).and_then(|text| Self::parse(&text));
        recording.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Whether a text claims to be in one of hopwise's own formats.
    pub fn has_header(text: &str) -> bool {
        let first = serde_json::Deserializer::from_str(text).into_iter::<Named>().next();
        first.is_some_and(|first| first.is_ok_and(|first| first.format.starts_with("hopwise-")))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        check_format(text, Header::FORMAT, Header::VERSION)?;
        let mut rows = (1..).zip(text.lines()).filter(|(_, row)| !row.trim().is_empty());
        let (line, first) = rows.next().unwrap_or_default();
        let header: Header = json::object(first).map_err(|error| json::Error { line, ..error })?;
        ensure!(header.block_bytes > 0, "its header has no block_bytes");
        let read =
            |(number, row): (usize, &str)| read_line(row, &header).with_context(|| format!("line {number}"));
        let mut lines = rows.map(read).collect::<anyhow::Result<Vec<_>>>()?;
        lines.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
        Ok(Self { header, lines })
    }

    pub fn duration(&self) -> Duration {
        let last = self.lines.last().map_or(0.0, |line| line.timestamp);
        milliseconds(self.header.duration_ms.max(last))
    }

    /// What the replicas were asked for, refused or not. Retries, stored answers and bad requests are left out.
    /// A request that was never read or answered takes its lengths from one that was.
    pub fn demand(&self) -> Vec<Demand<'_>> {
        let lines: Vec<_> = self.lines.iter().filter(|line| is_demand(line)).collect();
        let inputs: Vec<_> = lines.iter().filter_map(|line| line.input_length).collect();
        let outputs: Vec<_> = self.lines.iter().filter_map(whole_output).collect();
        let retries = self.lines.iter().filter(|line| line.retry);
        let retried: HashMap<_, _> = retries
            .filter_map(|line| Some(((line.session, line.input_bytes), whole_output(line)?)))
            .collect();
        let start = lines.first().map_or(0.0, |line| line.timestamp);
        let mut prompts = Prompts::new(&lines, self.header.block_bytes);
        let mut tenants = HashMap::new();
        let mut demand = Vec::with_capacity(lines.len());
        for (index, line) in lines.into_iter().enumerate() {
            let nearby = |lengths: &[u32]| lengths.get(index % lengths.len().max(1)).copied();
            let Some(input) = line.input_length.or(nearby(&inputs)) else { continue };
            let on_retry = retried.get(&(line.session, line.input_bytes)).copied();
            let output = line.output_length.or(on_retry).or(nearby(&outputs));
            let next_tenant = tenants.len() as u32;
            let request = Request {
                arrival: milliseconds(line.timestamp - start),
                prompt: prompts.segments(index, line, input.max(1)),
                // Engines refuse to generate nothing.
                output_tokens: output.unwrap_or(USUAL_OUTPUT_TOKENS).max(1),
                tenant: *tenants.entry(&line.tenant).or_insert(next_tenant),
            };
            demand.push(Demand { request, line });
        }
        demand
    }

    /// The demand, for an open loop.
    pub fn requests(&self) -> Vec<Request> {
        self.demand().into_iter().map(|demand| demand.request).collect()
    }

    /// The demand as conversations with their think times, for a closed loop. A lone request is one of a single turn.
    pub fn sessions(&self) -> Vec<Session> {
        let demand = self.demand();
        let mut sessions = BTreeMap::<_, Vec<_>>::new();
        for (index, Demand { request, line }) in demand.iter().enumerate() {
            let pause = line.think_ms.map(milliseconds);
            sessions.entry(line.session.ok_or(index)).or_default().push((pause, request));
        }
        let mut users = HashMap::<u64, u32>::new();
        for segment in sessions.values().flat_map(|turns| &turns[0].1.prompt) {
            *users.entry(segment.id).or_default() += 1;
        }
        // The pause before a first turn was not seen, so it is taken to be like the others.
        let pauses: Vec<_> = sessions.values().flatten().filter_map(|(pause, _)| *pause).collect();
        let session = |(index, turns): (usize, &Vec<(Option<Duration>, &Request)>)| {
            let common = turns[0].1.prompt.iter().take_while(|segment| users[&segment.id] > 1);
            let first_pause = pauses.get(index % pauses.len().max(1)).copied().unwrap_or_default();
            let turns = turns.iter().map(|(pause, request)| (pause.unwrap_or(first_pause), *request));
            Session::from_requests(turns, common.map(|segment| segment.tokens).sum())
        };
        sessions.values().enumerate().map(session).collect()
    }
}

fn read_line(row: &str, header: &Header) -> anyhow::Result<Line> {
    ensure!(
        !row.contains("\"format\"") || !Recording::has_header(row),
        "a second recording starts here, and recordings cannot be joined"
    );
    let line: Line = json::object(row).map_err(|error| anyhow::anyhow!(error.problem))?;
    for (name, time) in [("timestamp", line.timestamp), ("think_ms", line.think_ms.unwrap_or(0.0))] {
        ensure!((0.0..LONGEST_MS).contains(&time), "{name} must be milliseconds from 0 up, not {time}");
    }
    for (name, length) in [("input_length", line.input_length), ("output_length", line.output_length)] {
        let length = f64::from(length.unwrap_or(0));
        ensure!(length <= MAX_TOKENS, "{name} may be up to {MAX_TOKENS} tokens, not {length}");
    }
    let blocks: u64 = line.prefix.iter().map(|(_, blocks)| u64::from(*blocks)).sum();
    ensure!(
        blocks <= line.input_bytes / u64::from(header.block_bytes),
        "its prefix of {blocks} blocks is longer than its input_bytes"
    );
    Ok(line)
}

fn is_demand(line: &Line) -> bool {
    let is_bad = (400..499).contains(&line.status) && line.status != 429;
    !line.retry && !is_bad && line.outcome != "cache_hit"
}

fn whole_output(line: &Line) -> Option<u32> {
    line.output_length.filter(|_| line.outcome == "ok")
}

fn milliseconds(time: f64) -> Duration {
    Duration::try_from_secs_f64(time / 1e3).unwrap_or_default()
}

/// Cuts each stretch wherever some prompt leaves it, so that prompts share whole segments.
struct Prompts<'a> {
    block_bytes: f64,
    cuts: HashMap<&'a str, BTreeSet<u32>>,
    /// Blocks are counted in bytes. A segment has the tokens that its first prompt gives it.
    tokens: HashMap<u64, u32>,
}

impl<'a> Prompts<'a> {
    fn new(lines: &[&'a Line], block_bytes: u32) -> Self {
        let mut cuts = HashMap::<_, BTreeSet<_>>::new();
        for (hash, blocks) in lines.iter().flat_map(|line| &line.prefix) {
            cuts.entry(hash.as_str()).or_default().insert(*blocks);
        }
        Self { block_bytes: block_bytes.into(), cuts, tokens: HashMap::new() }
    }

    fn segments(&mut self, index: usize, line: &Line, input: u32) -> Vec<Segment> {
        let mut segments = Vec::new();
        let (mut tokens_left, mut bytes_left) = (input, line.input_bytes as f64);
        for (hash, blocks) in &line.prefix {
            let mut from = 0;
            for &to in self.cuts[hash.as_str()].range(..=blocks) {
                let id = xxh3_64_with_seed(hash.as_bytes(), from.into());
                let bytes = f64::from(to - from) * self.block_bytes;
                let share = (f64::from(tokens_left) * bytes / bytes_left.max(1.0)).round() as u32;
                let tokens = (*self.tokens.entry(id).or_insert(share)).min(tokens_left);
                segments.push(Segment { id, tokens });
                tokens_left -= tokens;
                bytes_left -= bytes;
                from = to;
            }
        }
        // What no block covers is this prompt's alone.
        segments.push(Segment { id: xxh3_64_with_seed(&[], index as u64), tokens: tokens_left });
        segments.retain(|segment| segment.tokens > 0);
        segments
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::workload::sessions::{Rules, User};

    const TRACE: &str = r#"{"format":"hopwise-trace","version":1,"block_bytes":256,"duration_ms":9000}
        {"timestamp":3000,"input_length":1300,"output_length":7,"input_bytes":5200,"prefix":[["a",20]],"session":0,"think_ms":1500,"outcome":"ok"}
        {"timestamp":1000,"input_length":650,"output_length":7,"input_bytes":2600,"prefix":[["a",10]],"session":0,"outcome":"ok"}
        {"timestamp":4000,"input_length":650,"input_bytes":2600,"prefix":[["a",4],["b",6]],"session":1,"status":429,"tenant":"t"}
        {"timestamp":5000,"input_length":650,"input_bytes":2600,"prefix":[["a",4],["b",6]],"session":1,"retry":true,"outcome":"ok","output_length":9}
        {"timestamp":6000,"input_length":9,"outcome":"cache_hit"}
        {"timestamp":7000,"status":400}
        {"timestamp":8000,"status":429}"#;

    fn shared(a: &Request, b: &Request) -> u32 {
        a.prompt.iter().zip(&b.prompt).take_while(|(a, b)| a == b).map(|(a, _)| a.tokens).sum()
    }

    #[test]
    fn demand_keeps_sharing_and_refusals_but_not_retries() {
        let requests = Recording::parse(TRACE).unwrap().requests();
        let shape = |r: &Request| (r.arrival.as_secs(), r.prompt_tokens(), r.output_tokens, r.tenant);
        let shapes: Vec<_> = requests.iter().map(shape).collect();
        assert_eq!(shapes, [(0, 650, 7, 0), (2, 1300, 7, 0), (3, 650, 9, 1), (7, 650, 7, 0)]);
        assert_eq!([1, 2, 3].map(|other| shared(&requests[0], &requests[other])), [640, 256, 0]);
    }

    #[test]
    fn sessions_keep_their_think_times_and_their_growing_context() {
        let sessions = Recording::parse(TRACE).unwrap().sessions();
        assert_eq!(sessions.len(), 3);
        let mut user = User::new(sessions[..1].into(), 0, 1, 1, &Rules::default());
        while user.next_turn().request.prompt_tokens() != 1300 {}
        let (first, second) = (user.next_turn(), user.next_turn());
        assert_eq!((second.pause.as_millis(), shared(&first.request, &second.request)), (1500, 640));
    }

    #[test]
    fn a_bad_trace_says_what_is_wrong() {
        for (text, problem) in [
            (TRACE.replace(r#""version":1"#, r#""version":2"#), "newer hopwise"),
            (TRACE[..TRACE.len() - 5].into(), "line 8: it is cut short"),
            (format!("{TRACE}\n{TRACE}"), "line 9: a second recording"),
            (TRACE.replace(r#""a",20"#, r#""a",21"#), "line 2: its prefix of 21 blocks"),
            (TRACE.replace("8000", "-1"), "line 8: timestamp must be"),
            (TRACE.replace("400}", "-4}"), "line 7: status: expected a whole number from 0 to 65535"),
            (TRACE.replace("256", "true"), "line 1: block_bytes: expected a whole number"),
        ] {
            let error = format!("{:#}", Recording::parse(&text).unwrap_err());
            assert!(error.contains(problem), "{error}");
        }
    }
}
