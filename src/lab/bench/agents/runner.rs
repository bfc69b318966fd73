//! One closed-loop run: each user sends a turn, waits for the whole answer, pauses, and sends the next.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use hdrhistogram::Histogram;
use indicatif::ProgressBar;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::lab::bench::report::Errors;
use crate::lab::bench::runner::{gap_histogram, progress_bar};
use crate::lab::bench::sample::{Failure, RequestSample, Served};
use crate::lab::bench::sender::Sender;
use crate::lab::workload::sessions::{Rules, Turn, User};

/// The least time, in the workload's own, before a failed turn is sent again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A run is held in memory, at about 200 bytes a turn. One with more turns is an error.
const MAX_TURNS: usize = 2_000_000;

/// Where turns are sent.
pub(super) trait Endpoint: Send + Sync + 'static {
    /// Tries a turn once, and waits for its first token for as long as that takes.
    fn try_turn(
        &self,
        turn: &Turn,
        salt: u64,
        on_first_token: impl FnOnce() + Send,
        on_gap: impl FnMut(Duration) + Send,
    ) -> impl Future<Output = Result<Served, Failure>> + Send;
}

/// Times are in the workload's own time, whatever `--speed` is.
pub(super) struct Recording {
    /// The turns with a whole answer, by their first tries, warm-up included. Times count from the first try.
    pub answered: Vec<RequestSample>,
    /// The turns that were under way when the run ended.
    pub unfinished: Vec<Unfinished>,
    /// The tries that failed after the warm-up.
    pub errors: BTreeMap<String, Errors>,
    /// Microseconds between events, after the warm-up.
    pub gaps: Histogram<u64>,
}

pub(super) struct Unfinished {
    pub prompt_tokens: u32,
    /// From the first try to the first token or, with no token yet, to the end of the run.
    pub wait: Duration,
    pub has_token: bool,
}

/// Plays the users until the run's time is up, and then drops whatever is under way.
pub(super) async fn run<E: Endpoint>(
    endpoint: &Arc<E>,
    users: impl Iterator<Item = User>,
    rules: &Rules,
    speed: f64,
    title: &str,
) -> anyhow::Result<Recording> {
    let recording = Recording {
        answered: Vec::new(),
        unfinished: Vec::new(),
        errors: BTreeMap::new(),
        gaps: gap_histogram()?,
    };
    let run = Arc::new(Shared {
        endpoint: endpoint.clone(),
        rules: *rules,
        speed,
        // New text for every run, so that none finds its prompts already cached.
        salt: fastrand::u64(..),
        start: Instant::now(),
        recording: Mutex::new(recording),
        bar: progress_bar(rules.duration.as_secs(), "{pos}/{len} s", title)?,
    });
    let mut playing = JoinSet::new();
    for user in users {
        let run = run.clone();
        playing.spawn(async move { run.play(user).await });
    }
    while let Some(played) = playing.join_next().await {
        played??;
    }
    run.bar.finish_and_clear();
    let Some(run) = Arc::into_inner(run) else { anyhow::bail!("a user outlived the run") };
    let mut recording = run.recording.into_inner();
    recording.answered.sort_by_key(|sample| sample.arrival);
    Ok(recording)
}

/// What all the users of a run share.
struct Shared<E> {
    endpoint: Arc<E>,
    rules: Rules,
    speed: f64,
    salt: u64,
    start: Instant,
    recording: Mutex<Recording>,
    bar: ProgressBar,
}

impl<E: Endpoint> Shared<E> {
    async fn play(&self, mut user: User) -> anyhow::Result<()> {
        let end = self.rules.duration;
        let mut free_at = user.joins_at();
        loop {
            let turn = user.next_turn();
            let due = free_at.saturating_add(turn.pause).min(end);
            sleep_until(self.instant(due)).await;
            let first_try = self.now();
            if due == end || first_try >= end {
                return Ok(());
            }
            let prompt_tokens = turn.request.prompt_tokens();
            let mut first_token = None;
            let answered =
                timeout_at(self.instant(end), self.send_until_answered(&turn, &mut first_token)).await;
            let wait = first_token.unwrap_or(end).saturating_sub(first_try);
            free_at = self.now();

            let mut recording = self.recording.lock();
            let Ok(served) = answered else {
                recording.unfinished.push(Unfinished {
                    prompt_tokens,
                    wait,
                    has_token: first_token.is_some(),
                });
                return Ok(());
            };
            ensure!(
                recording.answered.len() < MAX_TURNS,
                "a run may have {MAX_TURNS} turns; shorten --duration"
            );
            recording.answered.push(RequestSample {
                arrival: first_try,
                lag: first_try.saturating_sub(due),
                prompt_tokens,
                outcome: Ok(Served { ttft: wait, total: free_at.saturating_sub(first_try), ..served }),
            });
            self.bar.set_position(free_at.as_secs());
            self.bar.set_message(format!("{} turns", recording.answered.len()));
        }
    }

    /// `first_token` is that of the latest try, so it is right whenever this is cancelled.
    async fn send_until_answered(&self, turn: &Turn, first_token: &mut Option<Duration>) -> Served {
        loop {
            let on_first_token = || *first_token = Some(self.now());
            let on_gap = |gap: Duration| {
                if self.is_counting() {
                    self.recording.lock().gaps.saturating_record(gap.as_micros() as u64);
                }
            };
            let failure = match self.endpoint.try_turn(turn, self.salt, on_first_token, on_gap).await {
                Ok(served) => return served,
                Err(failure) => failure,
            };
            *first_token = None;
            if self.is_counting() {
                failure.count_in(&mut self.recording.lock().errors);
            }
            // A server asks for a time on its own clock, which `--speed` does not change.
            sleep(failure.retry_after.unwrap_or_default().max(RETRY_PAUSE.div_f64(self.speed))).await;
        }
    }

    fn is_counting(&self) -> bool {
        self.now() >= self.rules.warm_up
    }

    fn now(&self) -> Duration {
        self.start.elapsed().mul_f64(self.speed)
    }

    fn instant(&self, time: Duration) -> Instant {
        self.start + time.div_f64(self.speed)
    }
}

impl Endpoint for Sender {
    async fn try_turn(
        &self,
        turn: &Turn,
        salt: u64,
        on_first_token: impl FnOnce() + Send,
        on_gap: impl FnMut(Duration) + Send,
    ) -> Result<Served, Failure> {
        let stream = self.first_token(&turn.request, salt, Some(turn.session)).await?;
        on_first_token();
        self.within_timeout(self.rest(stream, on_gap)).await
    }
}
