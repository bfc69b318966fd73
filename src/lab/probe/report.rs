//! What the trials come to. This is also the shape of `--json`.

use serde::Serialize;

use super::trial::Trial;
use crate::api::Usage;
use crate::lab::client::printable;
use crate::observe::{Account, ClientView, Part, Timing, Verdict};

#[derive(Serialize)]
pub(super) struct ProbeReport {
    format: &'static str,
    version: u32,
    pub url: String,
    pub model: String,
    /// Whether the server told its own phases.
    pub gateway: bool,
    /// The verdict on `requests[slowest]`. A request that failed counts as slower than any that did not.
    pub verdict: Option<Verdict>,
    pub slowest: usize,
    /// `None` where only a gateway's own times could tell.
    pub buffering: Option<bool>,
    pub clock: Option<Clock>,
    pub requests: Vec<Request>,
}

#[derive(Serialize)]
pub(super) struct Request {
    pub id: Option<String>,
    pub status: Option<u16>,
    pub error: Option<String>,
    pub replica: Option<String>,
    pub route: Option<String>,
    pub tokens: Usage,
    /// These two count from the start of the DNS look-up.
    pub ttft_ms: Option<f64>,
    pub total_ms: f64,
    pub tpot_ms: Option<f64>,
    pub client: ClientView,
    pub verdict: Verdict,
    pub waterfall: Vec<Part>,
    pub timing: Timing,
}

/// How far the gateway's clock is ahead of this machine's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Clock {
    pub offset_ms: f64,
    /// The way there and the way back may differ, so it is known only to half their sum.
    pub error_ms: f64,
}

const FORMAT: &str = "hopwise-probe";
const VERSION: u32 = 1;

/// What `--json` gives when no request could be sent.
pub(super) fn failure(error: &str) -> serde_json::Value {
    serde_json::json!({"format": FORMAT, "version": VERSION, "error": error})
}

impl ProbeReport {
    pub fn new(url: &str, model: &str, trials: Vec<Trial>) -> Self {
        let accounts: Vec<_> = trials.iter().map(account).collect();
        let pairs = || trials.iter().zip(&accounts);
        let requests: Vec<_> = pairs().map(|(trial, account)| request(trial, account)).collect();
        let slowness = |at: &usize| (requests[*at].error.is_some(), (requests[*at].total_ms * 1e3) as u64);
        let slowest = (0..requests.len()).max_by_key(slowness).unwrap_or(0);
        Self {
            format: FORMAT,
            version: VERSION,
            url: url.to_owned(),
            model: printable(model),
            gateway: accounts.iter().any(Account::has_gateway),
            verdict: requests.get(slowest).map(|request| request.verdict.clone()),
            slowest,
            buffering: accounts.iter().filter_map(Account::is_buffered).max(),
            clock: pairs()
                .filter_map(|(trial, account)| clock(trial, account))
                .min_by(|a, b| a.error_ms.total_cmp(&b.error_ms)),
            requests,
        }
    }
}

fn account(trial: &Trial) -> Account {
    // Another server's entries may have the same names and mean something else.
    let is_hopwise = trial.headers.contains_key("x-hopwise-timestamps");
    let mut timing =
        if is_hopwise { Timing::parse(&trial.header("server-timing")) } else { Timing::default() };
    // Without the header, the comment is from a gateway behind one that hides its timing.
    if let (Some(comment), Some(_)) = (&trial.comment, timing.ms("upload")) {
        timing = Timing::parse(comment);
    }
    // A probe that gave up on a held request has only its early head. For all it knows, the hold went on.
    let is_still_held =
        trial.header("x-hopwise-route") == "held" && trial.comment.is_none() && trial.view.events == 0;
    if let Some(queue) = timing.ms("queue").filter(|_| is_still_held) {
        let whole = trial.view.total_ms.max(queue);
        let held = whole - queue + timing.ms("held").unwrap_or(0.0);
        timing =
            Timing::parse(&format!("queue;dur={whole}, held;dur={held}, {}", trial.header("server-timing")));
    }
    let engine = trial.report.engine;
    for (name, time) in
        [("engine-queue", engine.queue), ("engine-prefill", engine.prefill), ("engine-decode", engine.decode)]
    {
        if let Some(time) = time {
            timing.supply(name, time.as_secs_f64() * 1e3);
        }
    }
    Account {
        timing,
        usage: trial.report.usage,
        streamed: trial.streamed || trial.status.is_none(),
        failure: trial.failure.as_ref().map(|failure| failure.code.clone()),
        joined: trial.header("cache-status").contains("collapsed"),
        unanswered: trial.status.is_none(),
        client: Some(trial.view),
        ..Account::default()
    }
}

fn request(trial: &Trial, account: &Account) -> Request {
    let header = |name| Some(printable(&trial.header(name))).filter(|value| !value.is_empty());
    let view = trial.view;
    let connecting = view.dns_ms.unwrap_or(0.0) + view.tcp_ms + view.tls_ms.unwrap_or(0.0);
    let later_tokens = account.usage.output.unwrap_or(view.events).saturating_sub(1);
    let seen_pace = || (view.total_ms - view.first_token_ms) / f64::from(later_tokens.max(1));
    Request {
        id: header("x-request-id"),
        status: trial.status,
        error: trial.failure.as_ref().map(|failure| failure.message.clone()),
        replica: header("x-hopwise-replica"),
        route: header("x-hopwise-route"),
        tokens: account.usage,
        ttft_ms: (view.events > 0).then(|| round(connecting + view.first_token_ms)),
        total_ms: round(connecting + view.total_ms),
        tpot_ms: account.timing.ms("tpot").or((view.events > 1).then(|| round(seen_pace()))),
        client: view,
        verdict: account.verdict(),
        waterfall: account.waterfall(),
        timing: account.timing.clone(),
    }
}

/// As NTP does it: the request's way there is taken to be half of the time that the gateway did not have it.
fn clock(trial: &Trial, account: &Account) -> Option<Clock> {
    let stamps = trial.header("x-hopwise-timestamps");
    let received = stamps.split(',').next()?.split(';').find_map(|pair| pair.strip_prefix("received="))?;
    let received = received.parse().ok().filter(|received: &f64| received.is_finite())?;
    let outside = |name, seen: f64| Some(seen - account.timing.ms(name)?);
    let ends = [outside("ttft", trial.view.first_token_ms), outside("total", trial.view.total_ms)];
    let half = ends.into_iter().flatten().reduce(f64::min)?.max(0.0) / 2.0;
    Some(Clock { offset_ms: round(received - trial.sent_at - half), error_ms: round(half) })
}

fn round(ms: f64) -> f64 {
    (ms * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::probe::trial::TrialFailure;

    /// 40 ms each way, to a gateway whose clock is `ahead_ms` ahead.
    fn trial(ahead_ms: f64, total_ms: f64) -> Trial {
        let stamps =
            format!("edge;client=1000000.000;received={}, inner;received=5.000", 1_000_040.0 + ahead_ms);
        let headers = [
            ("server-timing", "upload;dur=1, replica;dur=49, ttft;dur=50"),
            ("x-hopwise-timestamps", &stamps),
        ];
        Trial {
            view: ClientView {
                tcp_ms: 80.0,
                first_token_ms: 130.0,
                total_ms,
                events: 20,
                bunches: 20,
                ..Default::default()
            },
            sent_at: 1_000_000.0,
            status: Some(200),
            streamed: true,
            headers: headers
                .into_iter()
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .collect(),
            ..Trial::default()
        }
    }

    #[test]
    fn skew_shows_as_a_clock_offset_and_never_as_network_time() {
        for ahead_ms in [-30_000.0, 0.0, 5000.0] {
            let report = ProbeReport::new("url", "model", vec![trial(ahead_ms, 200.0)]);
            assert_eq!(report.clock, Some(Clock { offset_ms: ahead_ms, error_ms: 40.0 }));
            let transit = report.requests[0].waterfall.iter().find(|part| part.name == "transit");
            assert_eq!(transit.unwrap().ms, 80.0);
        }
    }

    #[test]
    fn a_probe_that_gives_up_on_a_held_request_blames_the_hold() {
        let mut held = trial(0.0, 120_000.0);
        held.view = ClientView { first_token_ms: 120_000.0, total_ms: 120_000.0, ..ClientView::default() };
        held.headers.insert("x-hopwise-route", "held".parse().unwrap());
        held.headers
            .insert("server-timing", "upload;dur=1, queue;dur=50000, held;dur=49000".parse().unwrap());
        let verdict = ProbeReport::new("url", "model", vec![held]).verdict.unwrap();
        assert_eq!(verdict.causes, [crate::observe::Cause::HeldForCacheSpace]);
    }

    #[test]
    fn the_verdict_is_on_a_failed_request_or_else_the_slowest() {
        let trials = || vec![trial(0.0, 200.0), trial(0.0, 900.0), trial(0.0, 300.0)];
        assert_eq!(ProbeReport::new("url", "model", trials()).slowest, 1);
        let mut failing = trials();
        failing[2].failure = Some(TrialFailure { code: "timeout".into(), message: "message".into() });
        assert!(
            ProbeReport::new("url", "model", failing)
                .verdict
                .unwrap()
                .sentence
                .starts_with("It ended with timeout")
        );
    }
}
