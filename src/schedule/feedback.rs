//! What running jobs teach: first tokens, token gaps and usage.

use std::time::Duration;

use super::estimate::averages::charge;
use super::estimate::capacity::Counts;
use super::estimate::pace::PaceSample;
use super::estimate::prefill::{PrefillSample, Span};
use super::estimate::profiler::{Batch, Interruption, LonePrefill, ONE_STEP_TOKENS};
use super::residency::MoveIn;
use super::tuning::*;
use super::worker::{ROUTES, WorkerId};
use super::{Decision, Finish, Job, JobId, Mechanism, Outcome, Scheduler, Stage, blend};

#[derive(Debug)]
pub(super) struct Running {
    pub id: JobId,
    pub job: Job,
    pub worker: WorkerId,
    pub moved: MoveIn,
    /// The prefill that it was expected to need.
    pub span: Span,
    pub fresh_tokens: f64,
    /// That prefill has a cost which its length does not show, so its time teaches nothing of text.
    pub is_opaque: bool,
    /// What it counts for, if it has more sequences than its worker's cap.
    pub oversized_slots: Option<u32>,
    /// It went past the cap on sequences, to see whether that is still there.
    pub tests_cap: bool,
    pub sent_at: f64,
    /// Seconds from then to its first token.
    pub predicted: f64,
    /// How far its worker had got then, if it is not watched.
    pub mark: Span,
    /// Whether its first token will be seen, if only as its end.
    pub watched: bool,
    /// Whether the engine had its prefix, if the time to its first token leaves no doubt.
    pub timed_hit: Option<bool>,
    /// If it had the worker's prefill to itself: how long that took, and what was being decoded.
    pub lone_prefill: Option<(f64, Batch)>,
    /// The work that its tenant has paid for so far.
    pub charged: f64,
    /// Once tokens are arriving.
    pub stream: Option<Progress>,
}

/// When a stream last reported, and its events by then.
#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    at: f64,
    events: u32,
    /// Those that its worker's `streamed_events` has.
    counted: u32,
}

/// A longer prompt is a garbage count.
const MAX_PROMPT_TOKENS: u32 = 1 << 22;

impl Scheduler {
    pub fn first_token(&mut self, now: Duration, job: JobId) {
        let now = self.advance(now);
        let Some(mut running) = self.running.remove(&job) else { return };
        if running.stream.is_none() {
            running.stream = Some(Progress { at: now, events: 1, counted: 0 });
            if let Some(at) = self.position(running.worker) {
                self.workers[at].streams += 1;
                if !running.is_opaque && self.workers[at].sequences == self.workers[at].in_flight {
                    self.learn_sequence_cap(now, at, job);
                }
                self.learn_first_token(now, at, &mut running);
            }
            self.review_at = Duration::ZERO;
        }
        self.running.insert(job, running);
    }

    /// `events` is the stream's total so far.
    pub fn progress(&mut self, now: Duration, job: JobId, events: u32) {
        let now = self.advance(now);
        let Some(Running { worker, stream: Some(last), job, .. }) = self.running.get_mut(&job) else {
            return;
        };
        // The events of several sequences would pass for a quicker pace than the engine has.
        if events <= last.events || job.sequences() > 1 {
            return;
        }
        let (id, before) = (*worker, std::mem::replace(last, Progress { at: now, events, counted: events }));
        let Some(at) = self.position(id) else { return };
        let worker = &mut self.workers[at];
        worker.streamed_events =
            (worker.streamed_events + u64::from(events)).saturating_sub(before.counted.into());
        let debts = worker.pace.debts();
        let sample = PaceSample {
            seconds: now - before.at,
            events: f64::from(events - before.events),
            tokens_per_event: self.averages.tokens_per_event,
            quiet: worker.backlog.quiet_since(before.at, now, &worker.curve),
        };
        worker.pace.observe(now, sample, worker.streams, worker.curve.unit());
        if worker.pace.debts() < debts {
            self.review_at = Duration::ZERO;
        }
        // Not all of a stream's first events are tokens.
        if before.counted > 0 {
            self.profile_stream(now, at, sample);
        }
    }

    /// As [`Scheduler::progress`], after a time in which the stream's own client has held it up.
    pub fn skip_progress(&mut self, now: Duration, job: JobId, events: u32) {
        let at = self.advance(now);
        if let Some(Running { stream: Some(last), .. }) = self.running.get_mut(&job) {
            *last = Progress { at, events, ..*last };
        }
    }

    /// Ends a job, queued or running. Call it once for every submitted job.
    pub fn finish(&mut self, now: Duration, job: JobId, finish: Finish) {
        let now = self.advance(now);
        self.decisions.retain(
            |decision| !matches!(decision, Decision::Dispatch(id, _) | Decision::Hold(id) | Decision::AwaitReplica(id) if *id == job),
        );
        self.dequeue(job);
        let Some(mut running) = self.running.remove(&job) else { return };
        let output =
            self.averages.learn_output(&running.job, &finish, self.tenants.expected_output(&running.job));
        let was_accepted = finish.outcome.was_accepted();
        let fresh_tokens = if was_accepted { self.count_tokens(now, &running, &finish, output) } else { 0.0 };
        let work = charge(self.limits.stage, fresh_tokens, output);
        self.shares.finish(now, &running.job, &mut self.workers, &self.limits);
        self.queue.charge(&running.job, work - running.charged);
        self.queue.leave(&running.job);
        let at = self.position(running.worker);
        if let Some(at) = at {
            self.release(now, at, &mut running, finish.outcome);
        }
        if was_accepted {
            if let Some(session) = running.moved.session {
                self.sessions.end_turn(now, session);
            }
            if let Some(at) = at {
                if self.limits.stage != Stage::Decode {
                    self.workers[at]
                        .index
                        .release(&running.job.prompt, output * self.averages.bytes_per_token);
                }
                self.learn_usage(now, at, &running, &finish, output);
                if let Some((seconds, beside)) = running.lone_prefill {
                    let counted = finish.prompt_tokens.filter(|tokens| *tokens <= MAX_PROMPT_TOKENS);
                    let prompt_tokens =
                        counted.map_or(running.job.prompt.tokens(), f64::from).max(fresh_tokens);
                    self.profiler.prefilled(LonePrefill { seconds, beside, prompt_tokens, fresh_tokens });
                }
            }
        } else {
            if let Some(at) = at {
                self.workers[at].unsend(running.span);
                self.workers[at]
                    .unwrite(running.job.prompt.bytes() as f64 - running.moved.predicted_hit.held.bytes);
            }
            self.undo_move_in(now, at, &running.job.prompt, running.moved);
        }
        self.review_at = Duration::ZERO;
    }

    /// Learns from a job's usage what its tenant's jobs are like, and returns the prompt tokens that were computed.
    fn count_tokens(&mut self, now: f64, running: &Running, finish: &Finish, output: f64) -> f64 {
        let job = &running.job;
        let estimate = self.tenants.entry(now, job, self.averages.bytes_per_token);
        estimate.knows_media |= finish.outcome == Outcome::Completed && job.prompt.media() > 0;
        if finish.outcome == Outcome::Completed && output > 0.0 {
            estimate.learn_output(output / f64::from(job.sequences()));
        }
        let Some(tokens) = finish.prompt_tokens.filter(|tokens| *tokens <= MAX_PROMPT_TOKENS) else {
            return running.fresh_tokens;
        };
        estimate.learn_prompt(&job.prompt, tokens.into());
        match finish.cached_tokens.and_then(|cached| tokens.checked_sub(cached)) {
            Some(fresh) => fresh.into(),
            None if running.is_opaque => {
                f64::from(tokens) - (job.prompt.tokens() - running.fresh_tokens).min(tokens.into())
            }
            None => f64::from(tokens) * running.fresh_tokens / job.prompt.tokens().max(1.0),
        }
    }

    fn learn_from_job(&mut self, now: f64, at: usize, job: &Job, sample: PrefillSample) {
        if !sample.is_opaque && self.workers[at].teachers.has_other(job.tenant) {
            self.tenants.entry(now, job, self.averages.bytes_per_token).prefill.learn(now, sample);
        }
        self.learn(now, at, job.tenant, sample);
    }

    pub(super) fn learn(&mut self, now: f64, at: usize, tenant: u64, sample: PrefillSample) {
        let worker = &mut self.workers[at];
        if sample.is_opaque {
            if self.averages.model.calibrated() {
                return;
            }
            self.averages.opaque_model.learn(now, sample);
        } else if worker.teachers.accept(now, tenant, worker.model.is_surprised_by(&sample)) {
            worker.learn(now, sample);
            self.averages.model.learn(now, sample);
        }
        let pool = self.averages.presumed();
        // Until a worker has samples enough of its own, it is presumed to be like the rest.
        let all = pool.samples < 32 || pool.samples.is_multiple_of(16);
        for worker in if all { &mut self.workers[..] } else { &mut self.workers[at..=at] } {
            worker.presume(pool);
        }
    }

    fn release(&mut self, now: f64, at: usize, running: &mut Running, outcome: Outcome) {
        let (worker, job) = (&mut self.workers[at], &running.job);
        worker.in_flight -= 1;
        worker.context_bytes -= job.prompt.bytes();
        worker.sequences -= job.sequences();
        worker.slots -= running.oversized_slots.unwrap_or(job.sequences());
        if running.oversized_slots.is_some() {
            worker.oversized = None;
        }
        worker.pace.remove_job(job);
        match outcome {
            Outcome::Completed => worker.backoff /= 2.0,
            Outcome::Overloaded => worker.turned_away(now),
            Outcome::Rejected => worker.sequence_cap.unsend(running.tests_cap),
            Outcome::Interrupted => {}
        }
        if let Some(stream) = running.stream {
            worker.streamed_events = worker.streamed_events.saturating_sub(stream.counted.into());
            // Several may end in one step.
            if now - worker.stream_ended_at > MIN_WINDOW {
                worker.streams_before = 0;
            }
            worker.streams_before = worker.streams_before.max(worker.streams);
            worker.stream_ended_at = now;
            worker.streams -= 1;
        } else if outcome == Outcome::Completed && running.watched {
            self.learn_first_token(now, at, running);
        } else {
            worker.backlog.remove(now, running.id.0, &worker.curve);
        }
        self.count_replica_jobs(at);
        self.emit_ended(at, running.id);
    }

    /// A first token that comes soon after another stream's end, and long after its own turn, had waited for that end.
    fn learn_sequence_cap(&mut self, now: f64, at: usize, job: JobId) {
        let worker = &mut self.workers[at];
        worker.sequence_cap.ran(worker.streams);
        let Some(due) = worker.backlog.head_due(job.0, &worker.curve) else { return };
        let (waited, took) = (worker.stream_ended_at - due, now - worker.stream_ended_at);
        if waited > took + TIMING_NOISE && worker.streams <= worker.streams_before {
            worker.note_engine_wait(worker.streams_before);
            if worker.sequence_cap.known().is_some() {
                worker.backlog.restart_head(worker.stream_ended_at);
            }
        }
    }

    fn learn_first_token(&mut self, now: f64, at: usize, running: &mut Running) {
        // A decode job is placed before its prefill runs, so its time says nothing of its own worker.
        if self.limits.stage == Stage::Decode {
            return;
        }
        self.emit_started(at, running.id);
        let mut beside = self.batch(now, at);
        beside.sequences = (beside.sequences - 1.0).max(0.0);
        beside.context_tokens = (beside.context_tokens - running.job.prompt.tokens()).max(0.0);
        let worker = &mut self.workers[at];
        let curve = worker.curve;
        let (trial, bytes) = (running.moved.predicted_hit.trial, running.job.prompt.bytes() as f64);
        let elapsed = now - running.sent_at;
        if !running.is_opaque && bytes - trial.end >= TELLING_BYTES.max(trial.end - trial.start) {
            let rate = elapsed / (bytes - trial.end);
            worker.best_rate = Some(worker.best_rate.map_or(rate, |best| rate.min(best * BEST_RATE_CREEP)));
        }
        let quiet_from = worker.backlog.freed_at();
        let Some(mut sample) = worker.backlog.first_token(now, running.id.0, &curve) else { return };
        if sample.alone && !sample.is_opaque && worker.backlog.len() == 0 && running.job.sequences() == 1 {
            running.lone_prefill = Some((sample.seconds, beside));
            let prefill = Interruption { quiet_from, sent_at: running.sent_at, ended_at: now };
            worker.interruption = (running.fresh_tokens <= ONE_STEP_TOKENS).then_some(prefill);
        }

        // Where a hit and a miss would take very different times, the time says which it was.
        let (warm, cold) = (running.job.prompt.span(trial.end), running.job.prompt.span(trial.start));
        let warm_time = curve.latency + curve.work(warm) + worker.window();
        if !sample.is_opaque
            && worker.model.support(cold) == 1.0
            && curve.work(cold) > TIMED_CONTRAST * warm_time
            && worker.mechanisms.has(Mechanism::TimedHits)
        {
            let believed = running.moved.predicted_hit.held.bytes > trial.start.midpoint(trial.end);
            if sample.seconds > TIMED_MISS * curve.work(cold) {
                running.timed_hit = Some(false);
                if believed {
                    sample.span = cold;
                }
            } else if worker
                .best_rate
                .is_some_and(|rate| elapsed * TIMED_CONTRAST < rate * (bytes - trial.start))
            {
                // Timed from dispatch, as a miss may end in the same step as the job before it.
                running.timed_hit = Some(true);
                if !believed {
                    sample.span = warm;
                }
            }
        }
        self.learn_from_job(now, at, &running.job, sample);
    }

    fn learn_usage(&mut self, now: f64, at: usize, running: &Running, finish: &Finish, output: f64) {
        let tokens = self.averages.learn_text(&running.job, finish);
        self.averages.learn_context(&running.job);
        self.workers[at].size_index(&self.averages);
        if !running.job.prompt.skips_cache() {
            self.learn_capacity(at, running, tokens, finish.cached_tokens);
        }
        if finish.outcome != Outcome::Completed {
            return;
        }
        let worker = &mut self.workers[at];
        let held = now - running.sent_at;
        let memory = if worker.hold_time > 0.0 { SCALE_MEMORY } else { 1.0 };
        blend(&mut worker.hold_time, held, memory);
        worker.answers = worker.answers.saturating_add(1);
        let seen_at = worker.backlog.seen_at();
        let blind = !running.watched && (seen_at == 0.0 || now - seen_at > BLIND_AFTER * held);
        if blind
            && running.job.sequences() == 1
            && self.limits.stage == Stage::Mixed
            && finish.output_tokens.is_some()
            && self.uses(Mechanism::WholeResponses)
        {
            self.learn_whole_response(now, at, running, output);
        }
    }

    fn learn_capacity(&mut self, at: usize, running: &Running, tokens: Option<f64>, cached: Option<u32>) {
        let (worker, trial) = (&mut self.workers[at], running.moved.predicted_hit.trial);
        let counts = &mut worker.counts[usize::from(running.job.route) % ROUTES];
        // Several engines leave a count of zero out.
        let cached = cached.or((*counts == Counts::Trusted).then_some(0));
        let mut found = None;
        if let Some((tokens, cached)) =
            tokens.zip(cached).filter(|&(tokens, cached)| f64::from(cached) <= tokens)
        {
            let keep = 1.0 - 1.0 / HIT_RATE_MEMORY;
            worker.hits.cached_tokens = worker.hits.cached_tokens * keep + f64::from(cached);
            worker.hits.prompt_tokens = worker.hits.prompt_tokens * keep + tokens;
            let bytes = running.job.prompt.bytes() as f64 * f64::from(cached) / tokens;
            found = counts.check(cached, bytes, trial, worker.index.capacity().reported()).then_some(bytes);
        }
        let found = match (found, running.timed_hit) {
            // No engine computes a prompt in a fraction of the time, whatever it counts.
            (Some(bytes), Some(true)) if bytes < trial.start.midpoint(trial.end) => trial.end,
            (Some(bytes), _) => bytes,
            (None, Some(true)) => trial.end,
            (None, Some(false)) => trial.start,
            (None, None) => return,
        };
        if worker.mechanisms.has(Mechanism::LearnedCapacity) {
            let was_bounded = worker.index.capacity().bound().is_some();
            worker.index.change_capacity(|capacity| capacity.observe(trial, found, running.job.tenant));
            // Every miss is dear, so workers that report the same model and size need not each have their own.
            if let Some(bound) = worker.index.capacity().bound().filter(|_| !was_bounded) {
                let kind = worker.kind();
                for twin in self.workers.iter_mut().filter(|twin| twin.kind() == kind) {
                    twin.index.change_capacity(|capacity| capacity.presume(bound));
                }
            }
        }
    }

    /// All the prefill that the worker did meanwhile is part of a whole response's time. That is a
    /// rough measure, for use only where no first tokens are to be had.
    fn learn_whole_response(&mut self, now: f64, at: usize, running: &Running, output: f64) {
        let mut batch = self.batch(now, at);
        batch.sequences += 1.0;
        batch.context_tokens += running.job.prompt.tokens();
        let (worker, held) = (&mut self.workers[at], now - running.sent_at);
        let span = worker.backlog.since(running.mark, now, &worker.curve);
        if output > 1.0 && !running.is_opaque {
            let (seconds, tokens_per_event) =
                ((held - running.predicted).max(0.0), self.averages.tokens_per_event);
            let quiet = worker.curve.work(span) < running.predicted + QUIET_SHARE * seconds;
            let sample = PaceSample { seconds, events: output / tokens_per_event, tokens_per_event, quiet };
            if quiet {
                self.profiler.decoded(batch, seconds, output - 1.0);
            }
            worker.pace.observe(now, sample, worker.in_flight, worker.curve.unit());
        }
        let sample = PrefillSample {
            span,
            seconds: held,
            from_dispatch: true,
            alone: false,
            output,
            is_opaque: running.is_opaque,
        };
        self.learn_from_job(now, at, &running.job, sample);
    }
}
