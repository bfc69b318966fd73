//! An account as parts that follow one another, and sum to the whole.

use serde::Serialize;

use super::Account;
use crate::observe::Phase;

#[derive(Clone, Debug, Serialize)]
pub struct Part {
    /// With `up-` before it for each gateway in front of the one that measured it.
    pub name: String,
    pub place: Place,
    pub start_ms: f64,
    pub ms: f64,
    pub estimate: bool,
}

/// Whose part it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Client,
    Gateway,
    Link,
    Engine,
    Stream,
}

impl Part {
    /// Its name whichever gateway measured it.
    pub fn kind(&self) -> &str {
        self.name.trim_start_matches("up-")
    }
}

impl Account {
    /// A phase that was entered twice, as the queue is after a retry, is one part.
    pub fn waterfall(&self) -> Vec<Part> {
        let mut parts = Parts::default();
        if let Some(client) = self.client {
            for (name, ms) in
                [("dns", client.dns_ms), ("tcp", Some(client.tcp_ms)), ("handshake", client.tls_ms)]
            {
                parts.push(name, Place::Client, ms, false);
            }
        }
        match self.client {
            Some(client) if !self.has_gateway() => {
                let rtt = client.tcp_ms.min(client.first_token_ms);
                parts.push("transit", Place::Client, Some(rtt), true);
                self.engine(client.first_token_ms - rtt, "server", &mut parts);
                let rest = client.total_ms - client.first_token_ms;
                parts.push("decode", Place::Stream, Some(rest).filter(|rest| *rest > 0.0), false);
            }
            _ => self.gateways(&mut parts),
        }
        parts.0
    }

    fn gateways(&self, parts: &mut Parts) {
        let timing = &self.timing;
        let until_answer = |prefix: &str| -> f64 {
            Phase::ALL.iter().filter_map(|phase| timing.ms(&format!("{prefix}{}", phase.name()))).sum()
        };
        let outside = self.client.map(|client| (client.first_token_ms - until_answer("")).max(0.0));
        let buffered = self.buffered().zip(outside).map(|(buffered, outside)| buffered.min(outside));
        parts.push("transit", Place::Client, outside.map(|outside| outside - buffered.unwrap_or(0.0)), false);

        let mut hops = self.hops().peekable();
        while let Some(prefix) = hops.next() {
            let named = |name: &str| format!("{prefix}{name}");
            for phase in &Phase::ALL[..Phase::Replica as usize] {
                let place = match phase {
                    Phase::Upload if prefix.is_empty() => Place::Client,
                    Phase::Gateway | Phase::Queue | Phase::Retry => Place::Gateway,
                    _ => Place::Link,
                };
                let Some(ms) = timing.ms(&named(phase.name())) else { continue };
                let held =
                    timing.ms(&named("held")).filter(|_| *phase == Phase::Queue).map(|held| held.min(ms));
                parts.push(&named(phase.name()), place, Some(ms - held.unwrap_or(0.0)), false);
                parts.push(&named("held"), place, held, false);
            }
            let Some(replica) = timing.ms(&named("replica")) else { break };
            if let Some(next) = hops.peek() {
                parts.push(&named("link"), Place::Link, Some((replica - until_answer(next)).max(0.0)), false);
                continue;
            }
            // The kernel's figure is for the connection, not for this request's own round trip.
            let rtt = timing.ms(&named("replica-rtt")).map(|rtt| rtt.min(replica));
            parts.push(&named("link"), Place::Link, rtt, true);
            self.engine(replica - rtt.unwrap_or(0.0), "engine", parts);
        }
        parts.push("buffered", Place::Client, buffered, false);

        let rest = match self.client {
            Some(client) => client.total_ms - client.first_token_ms,
            None => timing.ms("total").map_or(0.0, |total| total - until_answer("")),
        };
        // Printed phases are whole microseconds, so anything less is rounding.
        if rest > 0.0005 {
            let blocked =
                timing.ms("blocked").filter(|blocked| *blocked > 0.0).map(|blocked| blocked.min(rest));
            let name = if self.streamed { "decode" } else { "download" };
            parts.push(name, Place::Stream, Some(rest - blocked.unwrap_or(0.0)), false);
            parts.push("blocked", Place::Client, blocked, false);
        }
    }

    /// Splits the `left` that the engine had a request for. It stays `whole` if nothing is known of it.
    fn engine(&self, mut left: f64, whole: &str, parts: &mut Parts) {
        let time = |name: &str| {
            let measure = self.innermost(name)?;
            Some((measure.ms?, measure.desc.is_some()))
        };
        // TensorRT-LLM's own `Server-Timing`, whose first-token time includes the queue.
        let own = |name: &str| self.innermost(&format!("up-{name}")).or(self.timing.find(name))?.ms;
        let own = own("server_queue").zip(own("server_ttft"));
        let (queue, prefill) = match own {
            Some((queue, first)) => (Some((queue, false)), Some(((first - queue).max(0.0), false))),
            None => (time("engine-queue"), time("engine-prefill")),
        };
        let times = match self.innermost("prefill-hop").and_then(|hop| hop.ms) {
            Some(hop) => vec![("prefill-hop", Some((hop, false))), ("decode-hop", Some((left, false)))],
            None => vec![
                ("engine-queue", queue),
                ("engine-prefill", prefill),
                ("engine-decode", time("engine-decode").filter(|_| !self.streamed)),
            ],
        };
        let mut rest = whole;
        for (name, (ms, estimate)) in times.into_iter().filter_map(|(name, time)| Some((name, time?))) {
            let place = if name == "engine-decode" { Place::Stream } else { Place::Engine };
            parts.push(name, place, Some(ms.min(left)), estimate);
            left -= ms.min(left);
            rest = "engine-other";
        }
        parts.push(rest, Place::Engine, Some(left).filter(|left| rest == whole || *left > 0.0025), false);
    }
}

#[derive(Default)]
struct Parts(Vec<Part>);

impl Parts {
    fn push(&mut self, name: &str, place: Place, ms: Option<f64>, estimate: bool) {
        let to_micros = |ms: f64| (ms * 1e3).round() / 1e3;
        let start_ms = self.0.last().map_or(0.0, |last| to_micros(last.start_ms + last.ms));
        self.0.extend(ms.map(|ms| Part {
            name: name.to_owned(),
            place,
            start_ms,
            ms: to_micros(ms),
            estimate,
        }));
    }
}
