//! What running jobs teach: first tokens, token gaps and usage.

use std::time::Duration;

use super::index::Belief;
use super::pace::Stretch;
use super::prefill::{PrefillModel, Sample, Span};
use super::{Finish, Job, JobId, ReplicaId, Scheduler, Stage, blend};

#[derive(Debug)]
pub(super) struct Running {
    pub id: JobId,
    pub job: Job,
    pub replica: ReplicaId,
    pub sent_at: f64,
    /// Seconds from then to its first token.
    pub predicted: f64,
    /// How far its replica had got then, if it is not watched.
    pub mark: Span,
    /// Whether its first token will be seen, if only as its end.
    pub watched: bool,
    pub belief: Belief,
    pub context_bytes: u64,
    /// The work that its tenant has paid for so far.
    pub charged: f64,
    /// Once tokens are arriving: when it last reported, and its events by then.
    pub stream: Option<(f64, u32)>,
}

/// Running means over the whole pool.
#[derive(Debug)]
pub(super) struct Usual {
    pub model: PrefillModel,
    /// The prefill in a job.
    pub span: Span,
    pub bytes_per_token: f64,
    output_tokens: f64,
    tokens_per_event: f64,
    /// Recent sums of prompt bytes and of the tokens reported for them.
    text: (f64, f64),
    /// The same for output tokens and their events.
    events: (f64, f64),
}

/// In fair shares, an output token counts as this many prompt tokens, and a request as this many.
const OUTPUT_COST: f64 = 4.0;
const REQUEST_COST: f64 = 16.0;
/// A report outside this range of bytes per token is garbage, or counts something besides the text.
const BYTES_PER_TOKEN: (f64, f64) = (0.5, 16.0);
/// An answer is overdue after this many times its expected time, and this many seconds more.
const OVERDUE: (f64, f64) = (4.0, 0.1);
const MAX_TOKENS_PER_EVENT: u32 = 256;
const MAX_OUTPUT_TOKENS: u32 = 1 << 18;

impl Default for Usual {
    fn default() -> Self {
        Self {
            model: PrefillModel::default(),
            span: Span::new(0.0, 4096.0),
            bytes_per_token: 4.0,
            output_tokens: 128.0,
            tokens_per_event: 1.0,
            text: (1024.0, 256.0),
            events: (0.0, 0.0),
        }
    }
}

impl Usual {
    pub fn expected_output(&self, job: &Job) -> f64 {
        job.max_output.map_or(self.output_tokens, |most| self.output_tokens.min(f64::from(most)))
    }

    /// A job's work for fair shares, in prompt tokens.
    pub fn charge(&self, stage: Stage, fresh_bytes: f64, output_tokens: f64) -> f64 {
        let prompt = if stage == Stage::Decode { 0.0 } else { fresh_bytes / self.bytes_per_token };
        let output = if stage == Stage::Prefill { 0.0 } else { OUTPUT_COST * output_tokens };
        REQUEST_COST + prompt + output
    }

    /// Returns the reported prompt tokens if they are believable.
    fn learn_text(&mut self, job: &Job, finish: &Finish) -> Option<f64> {
        let (bytes, tokens) = (job.prompt.bytes() as f64, f64::from(finish.prompt_tokens?));
        if !job.prompt.is_text() || !(BYTES_PER_TOKEN.0..=BYTES_PER_TOKEN.1).contains(&(bytes / tokens)) {
            return None;
        }
        self.text = (self.text.0 * 0.98 + bytes, self.text.1 * 0.98 + tokens);
        self.bytes_per_token = self.text.0 / self.text.1;
        Some(tokens)
    }

    /// Returns the job's output tokens, as reported if that is believable.
    fn learn_output(&mut self, job: &Job, finish: &Finish) -> f64 {
        let most = match finish.events {
            events if job.streamed => events.max(1).saturating_mul(MAX_TOKENS_PER_EVENT),
            _ => MAX_OUTPUT_TOKENS,
        };
        let reported = finish.output_tokens.filter(|&tokens| tokens <= most).map(f64::from);
        if let Some(tokens) = reported.filter(|_| job.streamed && finish.completed && finish.events >= 4) {
            // The first event has one token, however many the others have.
            self.events =
                (self.events.0 * 0.9 + tokens - 1.0, self.events.1 * 0.9 + f64::from(finish.events - 1));
            self.tokens_per_event = (self.events.0 / self.events.1).max(0.5);
        }
        let tokens = reported.unwrap_or(match finish.events {
            _ if !job.streamed && !finish.rejected => self.expected_output(job),
            events => f64::from(events) * self.tokens_per_event,
        });
        if finish.completed && tokens > 0.0 {
            blend(&mut self.output_tokens, tokens, 32.0);
        }
        tokens
    }
}

impl Scheduler {
    pub fn first_token(&mut self, now: Duration, job: JobId) {
        let now = self.advance(now);
        let Some(running) = self.running.get_mut(&job).filter(|running| running.stream.is_none()) else {
            return;
        };
        running.stream = Some((now, 1));
        let (id, belief, bytes) = (running.replica, running.belief, running.job.prompt.bytes());
        if let Some(at) = self.position(id) {
            self.replicas[at].streams += 1;
            self.learn_first_token(now, at, job, &belief, bytes);
        }
        self.review_at = Duration::ZERO;
    }

    /// `events` is the stream's total so far.
    pub fn progress(&mut self, now: Duration, job: JobId, events: u32) {
        let now = self.advance(now);
        let Some(Running { replica, stream: Some(last), .. }) = self.running.get_mut(&job) else { return };
        if events <= last.1 {
            return;
        }
        let (id, (since, before)) = (*replica, std::mem::replace(last, (now, events)));
        let Some(at) = self.position(id) else { return };
        let replica = &mut self.replicas[at];
        let strained = replica.strained(now);
        let (events, tokens_per_event) = (f64::from(events - before), self.usual.tokens_per_event);
        let quiet = replica.backlog.quiet_since(since, now, &replica.curve);
        replica.pace.observe(
            now,
            Stretch { seconds: now - since, events, tokens_per_event, quiet },
            replica.streams,
            replica.curve.unit(),
        );
        if strained && !replica.strained(now) {
            self.review_at = Duration::ZERO;
        }
    }

    /// Ends a job, queued or running. Call it once for every submitted job.
    pub fn finish(&mut self, now: Duration, job: JobId, finish: Finish) {
        let now = self.advance(now);
        self.decisions.retain(|decision| !matches!(decision, super::Decision::Dispatch(id, _) if *id == job));
        if let Some(waiting) = self.unqueue(job) {
            self.queue.leave(&waiting);
        }
        let Some(running) = self.running.remove(&job) else { return };
        let output = self.usual.learn_output(&running.job, &finish);
        let bytes = running.job.prompt.bytes() as f64;
        let fresh = if finish.rejected { 0.0 } else { bytes - running.belief.held.bytes };
        self.queue
            .charge(&running.job, self.usual.charge(self.limits.stage, fresh, output) - running.charged);
        self.queue.leave(&running.job);
        if let Some(at) = self.position(running.replica) {
            self.release(now, at, &running, &finish);
            if !finish.rejected {
                self.learn_usage(now, at, &running, &finish, output);
            }
        }
        self.review_at = Duration::ZERO;
    }

    fn release(&mut self, now: f64, at: usize, running: &Running, finish: &Finish) {
        let Running { id, job, belief, .. } = running;
        let turned_away = finish.overloaded || self.was_let_down(now, running, finish);
        let replica = &mut self.replicas[at];
        replica.in_flight -= 1;
        replica.context_bytes -= running.context_bytes;
        if let Some(target) = job.tpot {
            replica.pace.remove_target(target);
        }
        if finish.rejected {
            replica.index.retract(&job.prompt, belief);
        }
        if turned_away {
            replica.turned_away(now);
        } else if finish.completed {
            replica.full.1 /= 2.0;
        }
        if running.stream.is_some() {
            replica.streams -= 1;
        } else if finish.completed && running.watched {
            self.learn_first_token(now, at, *id, belief, job.prompt.bytes());
        } else {
            replica.backlog.remove(now, id.0, &replica.curve);
        }
    }

    /// Whether its client gave up on a job that should long have been answered. A wedged replica
    /// that passes its probes shows in no other way.
    fn was_let_down(&self, now: f64, running: &Running, finish: &Finish) -> bool {
        let usual = || self.replicas.iter().map(|replica| replica.hold_time).fold(0.0, f64::max);
        let expected = || running.predicted + if running.watched { 0.0 } else { usual() };
        !finish.completed
            && !finish.rejected
            && running.stream.is_none()
            && now - running.sent_at > OVERDUE.0 * expected() + OVERDUE.1
    }

    fn learn_first_token(&mut self, now: f64, at: usize, job: JobId, belief: &Belief, bytes: u64) {
        self.tell_started(at, job);
        let replica = &mut self.replicas[at];
        let curve = replica.curve;
        let Some(mut sample) = replica.backlog.first_token(now, job.0, &curve) else { return };

        // Where a hit and a miss would take very different times, the time says which it was.
        let cold = Span::new(0.0, bytes as f64);
        let warm_time = curve.latency + curve.work(sample.span) + replica.window();
        if replica.model.support(cold) == 1.0 && belief.held.bytes > 0.0 && curve.work(cold) > 2.0 * warm_time
        {
            let missed = sample.seconds > 0.75 * curve.work(cold);
            if replica.hits.1 == 0.0 {
                replica.index.correct(belief, if missed { 0.0 } else { belief.held.bytes });
            }
            if missed {
                sample.span = cold;
            }
        }
        self.learn(now, at, sample);
    }

    pub(super) fn learn(&mut self, now: f64, at: usize, sample: Sample) {
        self.replicas[at].learn(now, sample);
        let pool = &mut self.usual.model;
        pool.learn(now, sample);
        // Until a replica has samples enough of its own, it is presumed to be like the rest.
        let all = pool.samples < 32 || pool.samples.is_multiple_of(16);
        for replica in if all { &mut self.replicas[..] } else { &mut self.replicas[at..=at] } {
            replica.presume(pool);
        }
    }

    fn learn_usage(&mut self, now: f64, at: usize, running: &Running, finish: &Finish, output: f64) {
        let Running { job, belief, .. } = running;
        let tokens = self.usual.learn_text(job, finish);
        let replica = &mut self.replicas[at];
        replica.size_index(self.usual.bytes_per_token);
        replica.index.displace(output * self.usual.bytes_per_token);
        if let Some((tokens, cached)) = tokens.zip(finish.cached_tokens.map(f64::from))
            && cached <= tokens
        {
            replica.hits = (replica.hits.0 * 0.99 + cached, replica.hits.1 * 0.99 + tokens);
            replica.index.correct(belief, job.prompt.bytes() as f64 * cached / tokens);
        }
        if !finish.completed {
            return;
        }
        let held = now - running.sent_at;
        let memory = if replica.hold_time > 0.0 { 8.0 } else { 1.0 };
        blend(&mut replica.hold_time, held, memory);
        if let Some((_, answers)) = &mut replica.joined {
            *answers = answers.saturating_add(1);
        }
        let seen_at = replica.backlog.seen_at();
        let blind = !running.watched && (seen_at == 0.0 || now - seen_at > 4.0 * held);
        if blind && self.limits.stage == Stage::Mixed && finish.output_tokens.is_some() {
            self.learn_whole_response(now, at, running, output);
        }
    }

    /// All the prefill that the replica did meanwhile is part of a whole response's time. That is a
    /// rough measure, for use only where no first tokens are to be had.
    fn learn_whole_response(&mut self, now: f64, at: usize, running: &Running, output: f64) {
        let (replica, held) = (&mut self.replicas[at], now - running.sent_at);
        let span = replica.backlog.since(running.mark, now, &replica.curve);
        if output > 1.0 {
            let (seconds, tokens_per_event) =
                ((held - running.predicted).max(0.0), self.usual.tokens_per_event);
            let quiet = replica.curve.work(span) < running.predicted + seconds / 4.0;
            let stretch = Stretch { seconds, events: output / tokens_per_event, tokens_per_event, quiet };
            replica.pace.observe(now, stretch, replica.in_flight, replica.curve.unit());
        }
        self.learn(now, at, Sample { span, seconds: held, from_dispatch: true, alone: false, output });
    }
}
