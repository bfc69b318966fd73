//! One recording: its bounds, and its lines so far.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::outline::{BLOCK_BYTES, Outline};
use super::structure::{Structure, Times};
use super::{Bounds, Header, Line, Progress};
use crate::observe::{CacheResult, Record};

pub(super) struct Tape {
    bounds: Bounds,
    started: Instant,
    started_at: jiff::Timestamp,
    /// When it stopped or will stop, and why.
    ends: Instant,
    stopped_by: &'static str,
    /// `None` once no more lines can come.
    structure: Option<Structure>,
    /// Each request that is still to be added holds a clone.
    unfinished: Arc<()>,
    /// Full pieces are shared with downloads, which then copy almost nothing under the lock.
    pieces: Vec<Bytes>,
    last_piece: Vec<u8>,
    bytes: usize,
    requests: u64,
    /// The prompts that engines have counted, which give the length of those that none saw.
    counted_bytes: f64,
    counted_tokens: f64,
}

const PIECE_BYTES: usize = 64 << 10;

impl Tape {
    pub fn new(bounds: Bounds) -> Self {
        let started = Instant::now();
        Self {
            started,
            started_at: jiff::Timestamp::now(),
            ends: started + bounds.duration,
            stopped_by: "duration",
            bounds,
            structure: Some(Structure::default()),
            unfinished: Arc::default(),
            pieces: Vec::new(),
            last_piece: Vec::new(),
            bytes: 0,
            requests: 0,
            counted_bytes: 4.0,
            counted_tokens: 1.0,
        }
    }

    pub fn takes(&self, arrived: Instant) -> bool {
        self.structure.is_some() && (self.started..self.ends).contains(&arrived)
    }

    pub fn expect(&self, arrived: Instant) -> Option<Arc<()>> {
        self.takes(arrived).then(|| self.unfinished.clone())
    }

    pub fn stop(&mut self) {
        self.stop_for("request");
    }

    /// Hands over what it no longer needs, once no more lines can come.
    pub fn close_if_done(&mut self) -> Option<Structure> {
        if self.memory() >= self.bounds.max_bytes {
            self.stop_for("size");
        } else if Instant::now() < self.ends || Arc::strong_count(&self.unfinished) > 1 {
            return None;
        }
        self.structure.take()
    }

    pub fn progress(&self) -> Progress {
        let unfinished = if self.structure.is_some() { Arc::strong_count(&self.unfinished) - 1 } else { 0 };
        Progress { header: self.header(), bytes: self.bytes, unfinished }
    }

    pub fn trace(&self) -> Vec<Bytes> {
        let header = serde_json::to_string(&self.header()).unwrap_or_default() + "\n";
        let pieces = self.pieces.iter().cloned();
        [header.into()].into_iter().chain(pieces).chain([self.last_piece.clone().into()]).collect()
    }

    pub fn add(&mut self, record: &Record, prompt: Option<&Outline>) {
        let pool = record.left.first().map(|left| &*left.pool).or(record.pool.as_deref());
        // Strangers must not be able to fill a recording.
        let is_traffic = record.tenant.is_some() && record.endpoint.is_some_and(|route| !route.only_counts());
        let is_wanted = self.bounds.pool.as_deref().is_none_or(|wanted| pool == Some(wanted));
        if !is_traffic || !is_wanted || !self.takes(record.timeline.start) {
            return;
        }
        let mut line = Line { pool: pool.map(str::to_owned), ..self.line(record) };
        if let Some(prompt) = prompt {
            self.describe_prompt(&mut line, record, prompt);
        }
        let Ok(text) = serde_json::to_vec(&line) else { return };
        self.last_piece.extend_from_slice(&text);
        self.last_piece.push(b'\n');
        self.bytes += text.len() + 1;
        self.requests += 1;
        if self.last_piece.len() >= PIECE_BYTES {
            self.pieces.push(Bytes::copy_from_slice(&self.last_piece));
            self.last_piece.clear();
        }
    }

    fn line(&self, record: &Record) -> Line {
        let is_stored = matches!(record.cache, Some(CacheResult::Hit { .. } | CacheResult::Joined));
        Line {
            timestamp: milliseconds(record.timeline.start - self.started),
            output_length: record.usage.output.or((record.events > 0).then_some(record.events)).or_else(
                || {
                    // Embeddings and the like have no output.
                    (record.outcome.is_ok() && record.usage.prompt.is_some()).then_some(0)
                },
            ),
            tenant: record.tenant.as_deref().map(str::to_owned),
            class: record.class.clone(),
            ttft_target_ms: record.ttft_target.map(milliseconds),
            tpot_target_ms: record.tpot_target.map(milliseconds),
            streamed: record.streamed,
            outcome: if is_stored { "cache_hit" } else { record.outcome.code }.into(),
            status: record.outcome.status,
            cached_tokens: record.usage.cached,
            ttft_ms: record.judged_first_token().map(milliseconds),
            tpot_ms: record.tpot().map(milliseconds),
            total_ms: milliseconds(record.timeline.total.unwrap_or_default()),
            ..Line::default()
        }
    }

    fn describe_prompt(&mut self, line: &mut Line, record: &Record, prompt: &Outline) {
        line.input_bytes = prompt.bytes();
        if let Some(tokens) = record.usage.prompt {
            self.counted_bytes += prompt.bytes() as f64;
            self.counted_tokens += f64::from(tokens);
        }
        let estimate = (prompt.bytes() as f64 * self.counted_tokens / self.counted_bytes).ceil() as u32;
        line.input_length = Some(record.usage.prompt.unwrap_or(estimate));
        // A stored answer leaves nothing in a replica's cache.
        let Some(structure) = self.structure.as_mut().filter(|_| line.outcome != "cache_hit") else { return };
        let times = Times { arrived: line.timestamp, ended: line.timestamp + line.total_ms };
        let place = structure.add(prompt, times, line.output_length.is_some() || record.outcome.is_ok());
        line.prefix = place.prefix;
        line.session = Some(place.session);
        line.think_ms = place.think_ms.map(f64::round);
        line.retry = place.is_retry;
    }

    fn stop_for(&mut self, reason: &'static str) {
        let now = Instant::now();
        if now < self.ends {
            self.ends = now;
            self.stopped_by = reason;
        }
    }

    fn memory(&self) -> usize {
        self.bytes + self.structure.as_ref().map_or(0, Structure::memory)
    }

    fn header(&self) -> Header {
        let now = Instant::now();
        Header {
            format: Header::FORMAT.into(),
            version: Header::VERSION,
            started: self.started_at.to_string(),
            duration_ms: milliseconds(now.min(self.ends) - self.started),
            block_bytes: BLOCK_BYTES as u32,
            requests: self.requests,
            stopped_by: if now < self.ends { "running" } else { self.stopped_by }.into(),
        }
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}
