//! Random interleavings of requests, departures, failures, purges and reloads through the whole gateway.
//! No answer, hit or prefix match may cross scopes, and every reservation is settled exactly once.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;

use crate::support::*;

/// Each tenant, and the group whose prefixes it shares.
const TENANTS: [(&str, &str); 4] = [("a", "a"), ("b", "b"), ("c", "shared"), ("d", "shared")];
const BURST: u64 = 1_000_000;
const USED: (u64, u64) = (500, 7);

/// A request on its way.
struct Sent {
    client: Connection,
    tenant: &'static str,
    /// The prefix scope and the prompt.
    prefix: (String, u64),
}

struct World {
    replicas: [Mock; 2],
    gateway: Gateway,
    gate: Gate,
    open: Vec<Sent>,
    /// How many requests have had each prefix scope and prompt.
    prefixes: HashMap<(String, u64), usize>,
    /// By tenant: the requests sent, and the whole answers that came straight from a replica.
    counts: HashMap<&'static str, (u64, u64)>,
    /// What has been seen at least once, so that the test cannot pass by never getting there.
    seen: HashSet<&'static str>,
}

fn config(replicas: &[Mock; 2], queue: usize) -> String {
    let limits = format!("max_concurrent = 6, tokens_per_minute = 1, token_burst = {BURST}");
    let tenants = TENANTS.map(|(name, group)| tenant(name, &format!("{limits}, prefix_group = '{group}'")));
    let pool = pool("main", &replicas.each_ref());
    format!(
        "{pool}pools.main.max_in_flight = 3\npools.main.max_queue = {queue}\ncache = {{}}\n{}",
        tenants.concat()
    )
}

/// Says whose request it was, which only a header tells it: the bodies of all tenants are the same.
fn answer(seen: &Seen, gate: &Gate) -> Script {
    let whole = seen.answer(seen.header("x-test-tenant").unwrap(), USED.0, USED.1);
    match seen.header("x-test-fate").unwrap() {
        "0" => Script::error(400),
        "1" => Script::new().wait(gate).then(Script::error(503)),
        "2" if seen.json()["stream"] == true => Script::stream().token("").wait(gate).close(),
        "3" | "4" | "5" => Script::new().wait(gate).then(whole),
        _ => whole,
    }
}

impl World {
    async fn new() -> Self {
        let (replicas, gate) = (Mock::several(), Gate::new());
        for replica in &replicas {
            let gate = gate.clone();
            replica.answer(move |seen| answer(seen, &gate));
        }
        let gateway = Gateway::ready(&config(&replicas, 4)).await;
        Self {
            replicas,
            gateway,
            gate,
            open: Vec::new(),
            prefixes: HashMap::new(),
            counts: HashMap::new(),
            seen: HashSet::new(),
        }
    }

    async fn send(&mut self, random: &mut Rng, step: u64) {
        let (tenant, group) = TENANTS[random.usize(..4)];
        // Prompts change as the run goes on, so that there are always some that a scope has not sent.
        let prompt = step / 40 * 2 + u64::from(random.u8(..4) == 0);
        let salt = (random.u8(..6) == 0).then_some("own");
        let prefix = (format!("{group} {salt:?}"), prompt);
        let request = Request::chat(&prose(prompt, 2000))
            .set("stream", prompt % 4 < 2)
            .set("temperature", u8::from(random.u8(..4) == 0))
            .set("cache_salt", salt)
            .header("x-test-tenant", tenant)
            .header("x-test-scope", &prefix.0)
            .header("x-test-fate", random.u8(..10));
        *self.prefixes.entry(prefix.clone()).or_default() += 1;
        self.counts.entry(tenant).or_default().0 += 1;
        self.open.push(Sent { client: self.gateway.open(&request.by(tenant)).await, tenant, prefix });
    }

    async fn read(&mut self, Sent { mut client, tenant, prefix }: Sent) {
        let response = loop {
            tokio::select! {
                response = client.response() => break response,
                () = pause(2) => self.gate.release(1),
            }
        };
        assert!([200, 400, 429, 502, 503].contains(&response.status) && response.complete, "{response:?}");
        let is_whole = response.status == 200 && !response.text().contains("error");
        assert!(!is_whole || response.content() == tenant, "{tenant} got {response:?}");
        let is_shared = ["hit", "collapsed"].into_iter().find(|how| response.cache_says(how));
        self.seen.extend(is_shared);
        self.counts.entry(tenant).or_default().1 += u64::from(is_whole && is_shared.is_none());
        if response.has("x-hopwise-replica") && response.route() != "retry" {
            let matched = response.parameter("x-hopwise-route", "cached-tokens") != Some("0");
            assert!(
                !matched || self.prefixes[&prefix] > 1,
                "{prefix:?} matched another scope's: {response:?}"
            );
            self.seen.insert(if matched { "match" } else { "no match" });
        }
    }

    async fn step(&mut self, random: &mut Rng, step: u64) {
        let any = random.usize(..self.open.len().max(1));
        match random.u8(..20) {
            0..=4 if !self.open.is_empty() => {
                let sent = self.open.swap_remove(any);
                self.read(sent).await;
            }
            5..=6 if !self.open.is_empty() => drop(self.open.swap_remove(any)),
            7 => drop(
                self.gateway.admin(&Request::post("/api/cache/purge", json!({"tenant": "a"}))).await.ok(),
            ),
            8 => self.gateway.reload(&config(&self.replicas, random.usize(..6))).unwrap(),
            _ => self.send(random, step).await,
        }
    }

    fn assert_one_salt_for_each_scope(&self) {
        let requests = self.replicas.iter().flat_map(Mock::requests);
        let pairs: HashSet<_> = requests
            .map(|seen| {
                (seen.header("x-test-scope").unwrap().to_owned(), seen.json()["cache_salt"].to_string())
            })
            .collect();
        let (scopes, salts): (HashSet<_>, HashSet<_>) = pairs.iter().cloned().unzip();
        assert!(scopes.len() == pairs.len() && salts.len() == pairs.len(), "{pairs:?}");
    }

    /// The bucket lacks exactly what the ledger has, so no reservation was kept or refunded twice.
    async fn assert_settled(&self, tenant: &str) {
        let never_fits = Request::chat(&"a".repeat(7 * BURST as usize)).by(tenant);
        let left: u64 =
            self.gateway.send(&never_fits).await.header("x-ratelimit-remaining-tokens").parse().unwrap();
        let ((prompt, output), (sent, served)) = (self.gateway.charged(tenant).await, self.counts[tenant]);
        assert!(
            (left + prompt + output).abs_diff(BURST) <= 2,
            "{tenant}: {left} left after {prompt} and {output}"
        );
        assert!(
            (served * USED.1..=sent * USED.1).contains(&output),
            "{tenant}: {output} for {served} of {sent}"
        );
        let counted = self.gateway.metric("tenant_requests_total", &[("tenant", tenant)]).await as u64;
        assert!((served..=sent).contains(&counted));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_crosses_scopes_and_every_reservation_settles_once() {
    let mut seen = HashSet::new();
    for seed in 0..3 {
        eprintln!("seed {seed}");
        let (mut world, mut random) = (World::new().await, Rng::with_seed(seed));
        for step in 0..200 {
            world.step(&mut random, step).await;
        }
        while let Some(sent) = world.open.pop() {
            world.read(sent).await;
        }
        world.gateway.await_idle().await;
        world.assert_one_salt_for_each_scope();
        for (tenant, _) in TENANTS {
            world.assert_settled(tenant).await;
        }
        seen.extend(world.seen);
    }
    assert_eq!(seen, HashSet::from(["hit", "collapsed", "match", "no match"]));
}
