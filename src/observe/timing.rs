//! A record as `server-timing` and `x-hopwise-timestamps`, and the timing headers that come in.

use std::time::Duration;

use super::estimate::ENGINE_PHASES;
use super::{Phase, Record, ResumeResult};

/// One entry of `server-timing`.
pub struct Entry<'a> {
    pub name: &'a str,
    pub duration: Option<Duration>,
    pub description: Option<&'a str>,
}

/// A longer `inbound` is taken for a wrong clock, and left out.
const MAX_INBOUND: Duration = Duration::from_secs(60);

/// What is kept of an upstream's timing headers. Proxies in front refuse heads of a few KiB.
const MAX_UPSTREAM_BYTES: usize = 1024;

/// A replica counts as cold for this long after it starts, and as slow at this ratio to its siblings.
pub const COLD_FOR: Duration = Duration::from_secs(120);
pub const SLOW_RATIO: f32 = 1.5;

/// A KV cache that is this full may force preemption.
const KV_PRESSURE: f32 = 0.8;

/// After this long at a replica, it is worth saying even that its queue was empty.
const LONG_WAIT: Duration = Duration::from_millis(100);

impl Record {
    /// Visits everything that was measured so far: first the phases, which sum to `ttft`.
    pub fn entries(&self, mut visit: impl FnMut(Entry<'_>)) {
        let mut timed = |name: &str, duration: Option<Duration>, description: Option<&str>| {
            if duration.is_some() {
                visit(Entry { name, duration, description });
            }
        };
        for phase in Phase::ALL {
            timed(phase.name(), self.timeline.spent(phase), None);
        }
        timed("ttft", self.timeline.first_token, None);
        timed("held", self.held(), None);
        timed("inbound", self.inbound(), Some("estimate: includes clock skew"));
        timed("client-tls", self.client_link.handshake, None);
        timed("client-rtt", self.client_link.rtt, None);
        timed("replica-rtt", self.replica_link.rtt, None);
        for (attempt, number) in self.failed.iter().zip(1..) {
            let description = format!("{} {}", attempt.replica, attempt.cause);
            timed(&format!("attempt-{number}"), Some(attempt.took), Some(&description));
        }
        for (resume, number) in self.resumes.iter().zip(1..) {
            if let ResumeResult::Resumed { to, gap } = &resume.result {
                let description = format!("{} {} {to}", resume.from, resume.cause);
                timed(&format!("resume-{number}"), Some(*gap), Some(&description));
            }
        }
        if let (Some(hop), Some(route)) = (&self.prefill_hop, &self.route) {
            let decode = self.timeline.spent(Phase::Replica).map(|both| both.saturating_sub(hop.took));
            timed("prefill-hop", Some(hop.took), Some(&hop.replica));
            timed("decode-hop", decode, Some(&route.chosen.replica));
        }
        for (name, time) in ENGINE_PHASES.into_iter().zip(self.engine_times()) {
            if let Some(time) = time {
                timed(name, Some(time.time), time.estimate.then_some("estimate"));
            }
        }
        timed("total", self.timeline.total, None);
        timed("tpot", self.tpot(), None);
        timed("stall", self.stall, None);
        timed("blocked", self.blocked, None);
        for (name, link) in
            [("client-retransmits", self.client_link), ("replica-retransmits", self.replica_link)]
        {
            if link.retransmits > 0 {
                visit(Entry { name, duration: None, description: Some(&link.retransmits.to_string()) });
            }
        }
        if let Some(space) = self.hold.and_then(|hold| hold.space) {
            for (name, tokens) in
                [("working-set", Some(space.working_set_tokens)), ("cache-capacity", space.capacity_tokens)]
            {
                if let Some(tokens) = tokens {
                    visit(Entry { name, duration: None, description: Some(&tokens.to_string()) });
                }
            }
        }
        self.condition_entries(visit);
    }

    /// Only what is out of the ordinary, so that a healthy request's header stays short.
    fn condition_entries(&self, mut visit: impl FnMut(Entry<'_>)) {
        let (conditions, start) = (&self.conditions, self.timeline.start);
        let age = conditions.started_at.map(|started| start.saturating_duration_since(started));
        if let Some(age) = age.filter(|age| *age < COLD_FOR) {
            visit(Entry { name: "replica-age", duration: Some(age), description: None });
        }
        let mut note = |name: &str, value: Option<String>| {
            if let Some(value) = value {
                visit(Entry { name, duration: None, description: Some(&value) });
            }
        };
        let is_long = self.timeline.spent(Phase::Replica) >= Some(LONG_WAIT);
        note(
            "replica-waiting",
            conditions.waiting.filter(|count| *count > 0 || is_long).map(|count| count.to_string()),
        );
        note(
            "replica-kv",
            conditions.kv_usage.filter(|usage| *usage >= KV_PRESSURE).map(|usage| format!("{usage:.2}")),
        );
        note("replica-preempted", conditions.preempted_at.filter(|at| *at >= start).map(|_| "yes".into()));
        note(
            "replica-slow",
            conditions.slowness.filter(|ratio| *ratio >= SLOW_RATIO).map(|ratio| format!("{ratio:.1}")),
        );
        note("replica-gpu", conditions.gpu.words());
    }

    /// Cuts what the replica sent down to what is shown of it, before the record is kept.
    pub(super) fn trim(&mut self) {
        for list in [&mut self.upstream_timing, &mut self.upstream_stamps] {
            if list.capacity() > 2 * MAX_UPSTREAM_BYTES {
                *list = members(list, MAX_UPSTREAM_BYTES).collect::<Vec<_>>().join(",");
            }
        }
    }

    /// Appends the value of `server-timing`.
    pub fn write_timing(&self, out: &mut Vec<u8>) {
        let mut separator: &[u8] = b"";
        self.entries(|entry| {
            out.extend_from_slice(std::mem::replace(&mut separator, b", "));
            out.extend_from_slice(entry.name.as_bytes());
            if let Some(duration) = entry.duration {
                out.extend_from_slice(b";dur=");
                write_millis(out, duration.as_micros() as u64);
            }
            if let Some(description) = entry.description {
                out.extend_from_slice(b";desc=\"");
                out.extend(description.bytes().filter(|byte| !b"\"\\,;".contains(byte)));
                out.push(b'"');
            }
        });
        for entry in members(&self.upstream_timing, MAX_UPSTREAM_BYTES) {
            out.extend_from_slice(b", up-");
            out.extend_from_slice(entry.as_bytes());
        }
    }

    /// Appends the value of `x-hopwise-timestamps`: the hops in `earlier`, this gateway, then those behind it.
    pub fn write_stamps(&self, earlier: &str, name: &str, out: &mut Vec<u8>) {
        for hop in members(earlier, MAX_UPSTREAM_BYTES) {
            out.extend_from_slice(hop.as_bytes());
            out.extend_from_slice(b", ");
        }
        out.extend_from_slice(name.as_bytes());
        let timeline = &self.timeline;
        let at = |offset: Option<Duration>| offset.map(|offset| timeline.epoch + offset.as_micros() as u64);
        for (key, stamp) in [
            (";client=", self.client_start),
            (";received=", Some(timeline.epoch)),
            (";dispatched=", at(timeline.dispatched)),
            (";sent=", at(timeline.sent)),
            (";first-token=", at(timeline.first_token)),
        ] {
            if let Some(stamp) = stamp {
                out.extend_from_slice(key.as_bytes());
                write_millis(out, stamp);
            }
        }
        for hop in members(&self.upstream_stamps, MAX_UPSTREAM_BYTES) {
            out.extend_from_slice(b", ");
            out.extend_from_slice(hop.as_bytes());
        }
    }

    /// Appends the `x-request-start` of a request that leaves `elapsed` after this one came.
    pub fn write_request_start(&self, elapsed: Duration, out: &mut Vec<u8>) {
        out.extend_from_slice(b"t=");
        out.extend_from_slice(
            itoa::Buffer::new().format(self.timeline.epoch + elapsed.as_micros() as u64).as_bytes(),
        );
    }

    /// From the sender's clock to ours. It cannot be told from skew, so it is never called network time.
    pub fn inbound(&self) -> Option<Duration> {
        let micros = self.timeline.epoch.checked_sub(self.client_start?)?;
        Some(Duration::from_micros(micros)).filter(|inbound| *inbound <= MAX_INBOUND)
    }
}

/// Reads `x-request-start` as epoch microseconds. Its unit, from seconds to nanoseconds, shows in its size.
pub fn parse_request_start(value: &str) -> Option<u64> {
    let value = value.split([',', ';', ' ']).find(|part| !part.is_empty())?;
    let number: f64 = value.strip_prefix("t=").unwrap_or(value).parse().ok()?;
    let in_micros = [1e6, 1e3, 1.0, 1e-3].map(|scale| (number * scale).round());
    in_micros.into_iter().find(|micros| (1e15..1e16).contains(micros)).map(|micros| micros as u64)
}

/// Appends microseconds as milliseconds with three decimals.
pub(super) fn write_millis(out: &mut Vec<u8>, micros: u64) {
    out.extend_from_slice(itoa::Buffer::new().format(micros / 1000).as_bytes());
    let digit = |unit: u64| b'0' + (micros / unit % 10) as u8;
    out.extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
}

/// The well-formed members of someone else's comma-separated list: a token, then parameters.
/// They end when they have filled `room` bytes.
pub(super) fn members(list: &str, mut room: usize) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    let split = list.split(move |next: char| {
        quoted ^= next == '"' && !escaped;
        escaped = quoted && next == '\\' && !escaped;
        next == ',' && !quoted
    });
    let well_formed = |member: &&str| {
        let name = member.split(';').next().unwrap_or("").trim_end();
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && member.bytes().all(|byte| (b' '..=b'~').contains(&byte))
            && member.replace("\\\\", "").replace("\\\"", "").matches('"').count().is_multiple_of(2)
    };
    split.map(str::trim).filter(well_formed).take_while(move |member| {
        room = room.saturating_sub(member.len() + 5);
        room > 0
    })
}
