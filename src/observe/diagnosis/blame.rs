//! Puts each part of a waterfall down to a cause, or to several where the evidence fits them all.

use super::Cause::{self, *};
use super::{Account, Part, spoken};

/// Time that is put down to one cause, or to any one of a few.
#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub causes: Vec<Cause>,
    pub ms: f64,
    /// The part of it that is beyond the ordinary, by which findings are ranked.
    pub excess: f64,
    /// The evidence, as a clause. May be empty.
    pub detail: String,
}

/// Tokens that come faster than this outrun any reader, so with no target they are not called slow.
const FAIR_TOKEN_GAP: f64 = 40.0;

/// A gap is a stall if it is this long, and `STALL_RATIO` times the stream's other gaps.
const STALL: f64 = 100.0;
const STALL_RATIO: f64 = 5.0;

/// Fewer uncached tokens than this cannot be trusted to explain a long wait.
const LONG_PROMPT: u32 = 1024;

/// A link whose round trip is no longer than this, and which lost nothing, is not a suspect.
const FAST_RTT: f64 = 20.0;

pub(super) fn findings(account: &Account, parts: &[Part]) -> Vec<Finding> {
    let mut builder = FindingsBuilder { account, parts, findings: Vec::new() };
    builder.client_side();
    builder.gateway();
    builder.engine();
    builder.stream();
    builder.findings.sort_by(|a, b| b.excess.total_cmp(&a.excess));
    builder.findings
}

struct FindingsBuilder<'a> {
    account: &'a Account,
    parts: &'a [Part],
    findings: Vec<Finding>,
}

impl FindingsBuilder<'_> {
    fn client_side(&mut self) {
        let (timing, client) = (&self.account.timing, self.account.client);
        let rtt = self.client_rtt().unwrap_or(0.0);
        let (transit, upload) = (self.spent(&["transit"]), timing.ms("upload").unwrap_or(0.0));
        // A body waits a few round trips for TCP's window to open.
        let (near_transit, near_upload) = (transit.min(1.5 * rtt), upload.min(2.0 * rtt));
        let link = match client {
            Some(_) => self.spent(&["tcp", "handshake"]) + near_transit,
            None => timing.ms("client-tls").unwrap_or(0.0) + rtt,
        };
        self.add(&[Dns], self.spent(&["dns"]), "");
        self.add(&[ClientLink], link + near_upload, format!("a round trip takes {}", spoken(rtt)));
        self.add(&[Upload], upload - near_upload, "");
        self.add(&[Proxy, ClientLink], transit - near_transit, "it passed outside the gateway's sight");

        let is_lossy = timing.find("client-retransmits").is_some();
        let bunches =
            client.map(|client| format!("{} events came in {}", client.events, bunches(client.bunches)));
        let buffering: &[_] = if is_lossy { &[BufferingProxy, ClientLink] } else { &[BufferingProxy] };
        self.add(buffering, self.spent(&["buffered"]), bunches.unwrap_or_default());
        // The probe reads at once, so what holds its stream up is on the way.
        let blocking: &[_] = match client {
            Some(_) => &[ClientLink, Proxy],
            None if is_lossy || rtt > FAST_RTT => &[SlowReader, ClientLink],
            None => &[SlowReader],
        };
        self.add(blocking, self.spent(&["blocked"]), "the gateway could not write meanwhile");
    }

    fn gateway(&mut self) {
        self.add(&[Gateway], self.spent(&["gateway"]), "");
        self.add(&[GatewayQueue], self.spent(&["queue"]), "");
        let space = self.account.gauge("working-set").zip(self.account.gauge("cache-capacity"));
        let space = space.map(|(needed, capacity)| {
            format!("the working set was {needed} tokens, against a capacity of {capacity}")
        });
        self.add(&[HeldForCacheSpace], self.spent(&["held"]), space.unwrap_or_default());
        let attempt = self.account.innermost("attempt-1").and_then(|attempt| attempt.desc.clone());
        self.add(&[Retry], self.spent(&["retry"]), attempt.unwrap_or_default());
        let inner_upload = self.spent(&["upload"]) - self.account.timing.ms("upload").unwrap_or(0.0);
        let link = self.spent(&["connect", "tls", "send", "link"]) + inner_upload;
        let rtts = self.account.hops().filter_map(|hop| self.account.timing.ms(&format!("{hop}replica-rtt")));
        let detail = rtts.reduce(f64::max).map(|rtt| format!("a round trip takes {}", spoken(rtt)));
        self.add(&[ReplicaLink], link, detail.unwrap_or_default());
    }

    fn engine(&mut self) {
        let account = self.account;
        let (queue, prefill) = (self.spent(&["engine-queue"]), self.spent(&["engine-prefill"]));
        let unknown = self.spent(&["engine", "server"]);
        if account.joined {
            return self.add(&[SharedCall], unknown, "");
        }
        if account.unanswered {
            return self.add(&[GatewayQueue, EngineQueue, Prefill], unknown, "not even a response head came");
        }
        // With no gateway on the way, the link to the engine is the client's own.
        let link = if account.has_gateway() { ReplicaLink } else { ClientLink };
        self.add(&[EngineFrontEnd, link], self.spent(&["engine-other"]), "the engine's times leave it out");
        let hop = "the prefill replica's time is known only as a whole";
        self.add(&[EngineQueue, Prefill], self.spent(&["prefill-hop"]), hop);
        let after_prefill = if account.streamed { [KvTransfer, EngineQueue] } else { [KvTransfer, Decode] };
        self.add(&after_prefill, self.spent(&["decode-hop"]), "");

        let uncached = account.usage.prompt.map(|all| all.saturating_sub(account.usage.cached.unwrap_or(0)));
        let tokens =
            uncached.map(|tokens| format!("{tokens} prompt tokens were not cached")).unwrap_or_default();
        let waiting = account.gauge("replica-waiting");
        let line = waiting.filter(|count| *count > 0.0).map(|count| format!("it reported {count} waiting"));
        let is_measured = |kind: &str| self.parts.iter().any(|part| part.kind() == kind && !part.estimate);
        let (whole, is_long) = (queue + prefill + unknown, uncached.map(|tokens| tokens >= LONG_PROMPT));
        if is_measured("engine-prefill") || is_measured("engine-queue") {
            // What is left beside a measured prefill may also have been spent before the queue.
            let is_known = is_measured("engine-queue") || line.is_some();
            let queueing: &[_] = if is_known { &[EngineQueue] } else { &[EngineQueue, EngineFrontEnd] };
            self.add(queueing, queue, line.unwrap_or_default());
            self.add_work(Prefill, prefill, tokens);
        } else if !account.streamed && unknown > 0.0 {
            self.add(&[Prefill, Decode], whole, "a call that is not streamed shows no first token");
        } else if let Some(line) = line.filter(|_| is_long == Some(false)) {
            self.add(&[EngineQueue], whole, line);
        } else if waiting == Some(0.0) && is_long == Some(true) && prefill >= 0.7 * whole {
            self.add_work(Prefill, whole, tokens);
        } else if account.is_one_bunch() {
            self.add(&[BufferingProxy, Prefill], whole, "every token came at once");
        } else if let Some(age) = self.age() {
            self.add(&[ColdReplica, EngineQueue, Prefill], whole, age);
        } else if waiting == Some(0.0) && is_long == Some(false) {
            let detail = "the prompt was short, and the engine reported no queue at its last scrape";
            self.add(&[EngineQueue, Prefill, ReplicaLink], whole, detail);
        } else {
            self.add(&[EngineQueue, Prefill], whole, "the engine does not report its own times");
        }
    }

    fn stream(&mut self) {
        let account = self.account;
        let decode = self.spent(&["decode", "engine-decode"]);
        let events = account.client.map_or(0, |client| client.events);
        let gaps = f64::from(account.usage.output.unwrap_or(events).saturating_sub(1).max(1));
        let seen = account.client.filter(|_| !account.has_gateway()).map(|client| client.longest_gap_ms);
        let longest = account.timing.ms("stall").or(seen).unwrap_or(0.0).min(decode);
        let usual = (decode - longest) / (gaps - 1.0).max(1.0);
        let stall = if gaps > 2.0 && longest > STALL.max(STALL_RATIO * usual) { longest } else { 0.0 };
        let slow = (decode - stall - gaps * account.tpot_target.unwrap_or(FAIR_TOKEN_GAP)).max(0.0);
        let pace = format!("{} a token", spoken((decode - stall) / gaps));

        if stall > 0.0 && account.innermost("replica-preempted").is_some() {
            let detail = format!("the stream stalled for {} while the engine was preempting", spoken(stall));
            return self.add(&[Preemption], stall + slow, detail);
        }
        let (stalling, detail): (&[_], _) = match account.gauge("replica-kv") {
            _ if seen.is_some() => (&[Interference, Preemption, ClientLink], "the stream stalled".into()),
            _ if account.innermost("replica-retransmits").is_some() => {
                (&[ReplicaLink, Interference], "the stream stalled, and packets were lost".into())
            }
            Some(usage) => {
                let detail = format!("the stream stalled with the KV cache {:.0}% full", usage * 100.0);
                (&[Preemption, Interference], detail)
            }
            // The engine's count is read once a second, so it may not show a preemption yet.
            None => (&[Interference, Preemption], "the stream stalled".into()),
        };
        self.add(stalling, stall, detail);
        if slow > 0.0 {
            self.add_work(Decode, decode - stall, pace);
            // Any long answer spends most of its time here, so only a slow pace competes for the blame.
            if let Some(finding) = self.findings.last_mut() {
                finding.excess = slow;
            }
        }
    }

    /// Work that is slower on a replica that is new or slow.
    fn add_work(&mut self, work: Cause, ms: f64, detail: String) {
        let slowness = self.account.gauge("replica-slow");
        let slowness = slowness.map(|ratio| format!("it is {ratio} times as slow as its siblings"));
        let and =
            |more: &str| if detail.is_empty() { more.to_owned() } else { format!("{detail}, and {more}") };
        match (self.age(), slowness) {
            (Some(age), Some(slowness)) => self.add(&[ColdReplica], ms, format!("{age}, and {slowness}")),
            (Some(age), None) if work == Prefill => self.add(&[ColdReplica, work], ms, and(&age)),
            (_, Some(slowness)) => self.add(&[SlowReplica, work], ms, and(&slowness)),
            _ => self.add(&[work], ms, detail),
        }
    }

    fn age(&self) -> Option<String> {
        Some(format!("the replica started {} before", spoken(self.account.innermost("replica-age")?.ms?)))
    }

    fn spent(&self, kinds: &[&str]) -> f64 {
        self.parts.iter().filter(|part| kinds.contains(&part.kind())).map(|part| part.ms).sum()
    }

    fn add(&mut self, causes: &[Cause], ms: f64, detail: impl Into<String>) {
        if ms > 0.0 {
            // A link's own measured time stays its own. It is only as a guess that it can be ruled out.
            let is_possible = |cause: &Cause| causes.len() == 1 || !self.is_cleared(*cause);
            let causes = causes.iter().copied().filter(is_possible).collect();
            self.findings.push(Finding { causes, ms, excess: ms, detail: detail.into() });
        }
    }

    /// Whether `cause` is a link that was measured as fast, and lost no packets.
    fn is_cleared(&self, cause: Cause) -> bool {
        let (rtt, losses) = match cause {
            ClientLink => (self.client_rtt(), self.account.timing.find("client-retransmits")),
            ReplicaLink => (
                self.account.innermost("replica-rtt").and_then(|rtt| rtt.ms),
                self.account.innermost("replica-retransmits"),
            ),
            _ => return false,
        };
        losses.is_none() && rtt.is_some_and(|rtt| rtt <= FAST_RTT)
    }

    /// Behind a proxy, the client and the gateway each see one leg of the way.
    fn client_rtt(&self) -> Option<f64> {
        let seen = self.account.client.map(|client| client.tcp_ms);
        self.account.timing.ms("client-rtt").into_iter().chain(seen).reduce(f64::max)
    }
}

fn bunches(count: u32) -> String {
    if count == 1 { "one bunch".into() } else { format!("{count} bunches") }
}
