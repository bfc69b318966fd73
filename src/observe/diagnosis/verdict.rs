//! One sentence on where a request's time went, and what to try.

use serde::Serialize;

use super::blame::{self, Finding};
use super::{Account, Cause};
use crate::observe::{GpuTrouble, Throttle};

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// The likeliest or largest first. Empty if nothing was slow.
    pub causes: Vec<Cause>,
    /// False if the evidence cannot tell some of the causes apart.
    pub certain: bool,
    pub sentence: String,
    pub advice: Vec<&'static str>,
}

/// People do not notice a shorter delay, so it is no cause unless a target was missed.
const NOTICEABLE: f64 = 100.0;

/// A second finding is named too if it is this share of the first.
const RIVAL: f64 = 0.6;

impl Account {
    pub fn verdict(&self) -> Verdict {
        let parts = self.waterfall();
        let whole = spoken(parts.iter().map(|part| part.ms).sum());
        let mut findings = blame::findings(self, &parts);
        let least = findings.first().map_or(0.0, |first| RIVAL * first.excess);
        let least = least.max(if self.late && self.failure.is_none() { 0.0 } else { NOTICEABLE });
        findings.retain(|finding| finding.excess >= least);
        findings.truncate(2);

        let mut causes: Vec<_> = Vec::new();
        for cause in findings.iter().flat_map(|finding| finding.causes.iter().copied()).chain(self.refuser())
        {
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
        let told: Vec<_> = findings.iter().map(tell).collect();
        let told = told.join(", and ");
        let mut sentence = match (&self.failure, findings.is_empty()) {
            (Some(code), true) => format!("It ended with {code} after {whole}."),
            (Some(code), false) => format!("It ended with {code} after {whole}, of which {told}."),
            (None, false) => format!("Of {whole}, {told}."),
            (None, true) => {
                let largest = parts.iter().max_by(|a, b| a.ms.total_cmp(&b.ms));
                let largest = largest
                    .map(|part| format!(", and the largest part is {} at {}", part.name, spoken(part.ms)));
                format!("Nothing stands out: it took {whole}{}.", largest.unwrap_or_default())
            }
        };
        let mut certain = findings.iter().all(|finding| finding.causes.len() == 1);
        if let Some(words) = self.innermost("replica-gpu").and_then(|entry| entry.desc.as_deref()) {
            let trouble = GpuTrouble::parse(words);
            let blamed = self.gpu_causes(trouble, &causes);
            // On a replica that is slower than its siblings they are the reason. Elsewhere they may be.
            let slow = causes.iter().position(|cause| *cause == Cause::SlowReplica);
            certain &= blamed.is_empty() || slow.is_some();
            let at = slow.unwrap_or(causes.len());
            causes.splice(at..at, blamed);
            if trouble != GpuTrouble::default() {
                sentence = format!("{sentence} {}", trouble.sentence());
            }
        }
        Verdict { certain, advice: causes.iter().map(|cause| cause.advice()).collect(), causes, sentence }
    }

    /// A GPU can be to blame only for time in the engine, or for the replica's failure.
    fn gpu_causes(&self, trouble: GpuTrouble, causes: &[Cause]) -> Vec<Cause> {
        use Cause::{ColdReplica, Decode, EngineQueue, Interference, Prefill, SlowReplica};
        let engine = [EngineQueue, Prefill, Decode, Interference, ColdReplica, SlowReplica];
        let is_engine = causes.iter().any(|cause| engine.contains(cause));
        let is_slow = self.gauge("replica-slow").is_some();
        let is_throttled = trouble.throttles().any(|throttle| throttle != Throttle::PowerCap || is_slow);
        let has_failed = self.failure.as_deref().is_some_and(|code| code.starts_with("replica_"));
        let error = (trouble.xid.is_some() && (is_engine || has_failed)).then_some(Cause::GpuError);
        error.into_iter().chain((is_throttled && is_engine).then_some(Cause::GpuThrottled)).collect()
    }

    /// The cause that an ending names by itself, however little time it took.
    fn refuser(&self) -> Option<Cause> {
        match self.failure.as_deref()? {
            // A replica's own refusal may have the same code, and is no limit of the tenant's.
            "rate_limit_exceeded" | "insufficient_quota" if self.timing.ms("replica").is_none() => {
                Some(Cause::TenantLimit)
            }
            "deadline_unreachable" if self.innermost("held").is_some() => Some(Cause::HeldForCacheSpace),
            "queue_full" | "deadline_unreachable" => Some(Cause::GatewayQueue),
            "client_stalled" => Some(Cause::SlowReader),
            "replica_failed" if self.timing.ms("retry").is_some() => Some(Cause::Retry),
            _ => None,
        }
    }
}

fn tell(finding: &Finding) -> String {
    let phrases: Vec<_> = finding.causes.iter().map(|cause| cause.phrase()).collect();
    let either = if phrases.len() > 1 { "either " } else { "" };
    let detail = if finding.detail.is_empty() { String::new() } else { format!(" ({})", finding.detail) };
    format!("{either}{} cost {}{detail}", phrases.join(" or "), spoken(finding.ms))
}

/// Milliseconds, to about three digits and with a unit.
pub fn spoken(ms: f64) -> String {
    match ms.abs() {
        ..0.995 => format!("{ms:.2} ms"),
        ..9.95 => format!("{ms:.1} ms"),
        ..999.5 => format!("{ms:.0} ms"),
        ..9995.0 => format!("{:.2} s", ms / 1e3),
        _ => format!("{:.1} s", ms / 1e3),
    }
}
