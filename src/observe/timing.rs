//! A record as `server-timing` and `x-hopwise-timestamps`, and the timing headers that come in.

use std::time::Duration;

use super::{Phase, Record};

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
        timed("inbound", self.inbound(), Some("estimate: includes clock skew"));
        timed("client-tls", self.client_link.handshake, None);
        timed("client-rtt", self.client_link.rtt, None);
        timed("replica-rtt", self.replica_link.rtt, None);
        for (attempt, number) in self.failed.iter().zip(1..) {
            let description = format!("{} {}", attempt.replica, attempt.cause);
            timed(&format!("attempt-{number}"), Some(attempt.took), Some(&description));
        }
        if let (Some(hop), Some(route)) = (&self.prefill_hop, &self.route) {
            let decode = self.timeline.spent(Phase::Replica).map(|both| both.saturating_sub(hop.took));
            timed("prefill-hop", Some(hop.took), Some(&hop.replica));
            timed("decode-hop", decode, Some(&route.chosen.replica));
        }
        timed("engine-queue", self.engine.queue, None);
        timed("engine-prefill", self.engine.prefill, None);
        timed("engine-decode", self.engine.decode, None);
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
        for entry in members(&self.upstream_timing) {
            out.extend_from_slice(b", up-");
            out.extend_from_slice(entry.as_bytes());
        }
    }

    /// Appends the value of `x-hopwise-timestamps`: the hops in `earlier`, this gateway, then those behind it.
    pub fn write_stamps(&self, earlier: &str, name: &str, out: &mut Vec<u8>) {
        for hop in members(earlier) {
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
        for hop in members(&self.upstream_stamps) {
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
fn members(list: &str) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped, mut room) = (false, false, MAX_UPSTREAM_BYTES);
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
