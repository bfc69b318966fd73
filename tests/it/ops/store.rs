//! Several gateways on a real Valkey.

use std::process::Command;
use std::time::Instant;

use futures_util::future::join_all;
use hopwise::lab::sim;

use super::*;

pub(super) struct Valkey {
    command: Command,
    port: Port,
    process: Option<Process>,
}

impl Valkey {
    pub async fn start() -> Option<Self> {
        let (mut command, port) = (Command::new(tool("valkey-server")?), Port::reserve());
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.address.port().to_string()]);
        let mut valkey = Self { command, port, process: None };
        valkey.revive().await;
        Some(valkey)
    }

    /// It comes back empty.
    pub async fn revive(&mut self) {
        self.process.insert(Process::spawn(&mut self.command)).line("Ready to accept").await;
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    fn signal(&self, name: &str) {
        self.process.as_ref().unwrap().signal(name);
    }

    /// The timeout is far above the default, so that a busy machine is not taken for an outage.
    pub fn config(&self) -> String {
        format!("store = {{ url = 'valkey://{}', timeout = '2s' }}\nserver.secret = 's'\n", self.port.address)
    }

    async fn gateways<const N: usize>(&self, config: &str) -> [Gateway; N] {
        let config = self.config() + config;
        let gateways = join_all([(); N].map(|()| Gateway::ready(&config))).await;
        await_store(&gateways, true).await;
        gateways.try_into().ok().unwrap()
    }
}

pub(super) async fn await_store(gateways: &[Gateway], up: bool) {
    for gateway in gateways {
        gateway.await_metric("store_up", &[], u8::from(up).into()).await;
    }
}

fn tenant(replica: &Mock, limits: &str) -> String {
    pool("main", &[replica]) + &format!("tenants.a = {{ keys = ['a'], {limits} }}\n")
}

/// Sends through every gateway at once until each has refused, and counts the answers.
async fn exhaust(gateways: &[Gateway], request: &Request, limit: &str) -> u32 {
    let client = |gateway: Endpoints| async move {
        let mut answered = 0;
        loop {
            let response = gateway.send(request).await;
            if response.status != 200 {
                assert!(response.error(429, "rate_limit_exceeded").contains(limit));
                return answered;
            }
            answered += 1;
        }
    };
    join_all(gateways.iter().chain(gateways).map(|gateway| client(**gateway))).await.into_iter().sum()
}

#[tokio::test]
async fn gateways_hold_a_shared_request_limit_within_5_percent() {
    let (Some(valkey), replica) = (Valkey::start().await, Mock::start()) else { return };
    let gateways: [_; 2] =
        valkey.gateways(&tenant(&replica, "requests_per_minute = 300, request_burst = 100")).await;
    let (request, start) = (Request::chat("Hi").key("a"), Instant::now());
    gateways[0].send(&request).await.ok();
    let first_answer = start.elapsed();
    let mut answered = 1 + exhaust(&gateways, &request, "requests_per_minute").await;
    pause(2000).await;
    let last_round = start.elapsed();
    answered += exhaust(&gateways, &request, "requests_per_minute").await;
    let [least, most] =
        [last_round - first_answer, start.elapsed()].map(|time| 100.0 + 5.0 * time.as_secs_f64());
    assert!((0.95 * least..=1.05 * most).contains(&answered.into()), "{answered}, of {least} to {most}");
}

#[tokio::test]
async fn gateways_hold_a_shared_token_limit_within_5_percent() {
    let (Some(valkey), replica) = (Valkey::start().await, Mock::start()) else { return };
    replica.answer(|seen| seen.answer("Hello", 50, 10));
    let gateways: [_; 2] =
        valkey.gateways(&tenant(&replica, "tokens_per_minute = 60, token_burst = 6000")).await;
    // Each reserves more than it uses, so the limit is reached only if refunds are shared too.
    let request = Request::stream(&prose(1, 200)).set("max_tokens", 30).key("a");
    let mut answered = exhaust(&gateways, &request, "tokens_per_minute").await;
    answered += exhaust(&gateways, &request, "tokens_per_minute").await;
    assert!((5700..=6300).contains(&(60 * answered)), "{} tokens", 60 * answered);
}

#[tokio::test]
async fn gateways_hold_a_shared_concurrency_limit() {
    let (Some(valkey), replica, gate) = (Valkey::start().await, Mock::start(), Gate::new()) else { return };
    replica.always(held(&gate));
    let gateways: [_; 2] = valkey.gateways(&tenant(&replica, "max_concurrent = 10")).await;
    let request = Request::stream("Hi").key("a");
    let mut streams = join_all((0..20).map(|turn| gateways[turn % 2].open(&request))).await;
    let statuses = join_all(streams.iter_mut().map(|stream| async { stream.head().await.status })).await;
    assert_eq!([200, 429].map(|code| statuses.iter().filter(|status| **status == code).count()), [10, 10]);
    drop(streams);
    gate.open();
    for gateway in &gateways {
        gateway.await_idle().await;
        eventually("a free slot", async || gateway.send(&request).await.status == 200).await;
    }
}

#[tokio::test]
async fn a_purge_reaches_every_gateway_even_across_an_outage() {
    let (Some(mut valkey), replica) = (Valkey::start().await, Mock::start()) else { return };
    let config = pool("main", &[&replica]) + "cache = {}\ntenants = { a.keys = ['a'], b.keys = ['b'] }";
    let gateways: [_; 2] = valkey.gateways(&config).await;
    let [here, there] = &gateways;
    let is_cached = async |key| {
        there.send(&Request::chat("Hi").set("temperature", 0).key(key)).await.ok().cache_says("hit")
    };
    let purge = async |tenant: &str| {
        here.admin(&Request::post("/api/cache/purge", json!({"tenant": tenant}))).await.ok().json()["shared"]
            == true
    };
    assert!(!is_cached("a").await && !is_cached("b").await && is_cached("a").await);
    assert!(purge("a").await);
    eventually("the purge", async || !is_cached("a").await).await;
    assert!(is_cached("b").await);

    valkey.kill();
    await_store(&gateways, false).await;
    assert!(!purge("b").await && is_cached("b").await);
    valkey.revive().await;
    eventually("the late purge", async || !is_cached("b").await).await;
    assert!(is_cached("a").await);
}

#[tokio::test]
async fn gateways_agree_on_where_a_prefix_lives() {
    let (Some(valkey), mocks) = (Valkey::start().await, Mock::several::<4>()) else { return };
    for mock in &mocks {
        mock.answer(|seen| seen.answer("Hello", 2000, 2));
    }
    let [first, second] = valkey.gateways(&pool("main", &mocks.each_ref())).await;
    let mut homes = Vec::new();
    for seed in 0..12 {
        let before: Vec<_> = replicas(&second).await;
        let request = Request::stream(&prose(seed, 8000));
        let home = first.send(&request).await.ok().header("x-hopwise-replica").to_owned();
        let indexed =
            |listed: &[Value]| listed.iter().find(|it| it["name"] == home).unwrap()["indexed_tokens"].clone();
        eventually("news of it", async || indexed(&replicas(&second).await) != indexed(&before)).await;
        homes.push((request, home));
    }
    assert!(homes.iter().any(|(_, home)| *home != homes[0].1), "new prefixes must spread");
    for (request, home) in homes.iter().rev() {
        let response = second.send(request).await.ok();
        assert_eq!(response.header("x-hopwise-replica"), home);
    }
}

#[tokio::test]
async fn every_gateway_finds_a_stored_response_even_one_that_starts_later() {
    let Some(valkey) = Valkey::start().await else { return };
    let options = sim::Options { replicas: 4, model: MODEL.into(), output_tokens: 1, ..Default::default() };
    let fleet = sim::spawn(options).await.unwrap();
    let config = format!(
        "pools.main.replicas = {}\ntenants = {{ a.keys = ['a'], b.keys = ['b'] }}",
        json!(fleet.urls())
    );
    let [first, second] = valkey.gateways(&config).await;
    let create = Request::post("/v1/responses", json!({"model": MODEL, "input": "Hi"})).key("a");
    let stored = first.send(&create).await.ok();
    let id = stored.json()["id"].as_str().unwrap().to_owned();
    let fetch = Request::get(&format!("/v1/responses/{id}"));
    let check = async |gateway: &Gateway| {
        eventually("word of it", async || gateway.send(&fetch.clone().key("a")).await.status == 200).await;
        let next = gateway.send(&create.clone().set("previous_response_id", &*id)).await.ok();
        assert_eq!(next.header("x-hopwise-replica"), stored.header("x-hopwise-replica"));
        gateway.send(&fetch.clone().key("b")).await.error(404, "not_found");
    };
    check(&second).await;
    drop((first, second));
    let [later] = valkey.gateways(&config).await;
    check(&later).await;
}

#[tokio::test]
async fn a_frozen_store_stops_no_request_and_leaves_no_slot_taken() {
    let (Some(valkey), replica) = (Valkey::start().await, Mock::start()) else { return };
    let gateways: [_; 2] = valkey.gateways(&tenant(&replica, "max_concurrent = 2")).await;
    let ([here, there], request, gate) = (&gateways, Request::stream("Hi").key("a"), Gate::new());
    replica.next(held(&gate));
    let stream = begin(here, &request).await;

    valkey.signal("STOP");
    here.send(&request).await.ok();
    assert_eq!(here.metric("store_fallbacks_total", &[]).await, 1.0);
    gate.open();
    assert_ends_whole(stream).await;
    await_store(&gateways, false).await;
    valkey.signal("CONT");
    await_store(&gateways, true).await;

    replica.always(held(&Gate::new()));
    let _both_slots = [begin(there, &request).await, begin(there, &request).await];
    here.send(&request).await.error(429, "rate_limit_exceeded");
}

#[tokio::test]
async fn limits_are_local_while_the_store_is_dead_and_shared_when_it_is_back() {
    let (Some(mut valkey), replica) = (Valkey::start().await, Mock::start()) else { return };
    let config = tenant(&replica, "requests_per_minute = 1, request_burst = 10");
    let mut gateways = Vec::from(valkey.gateways::<1>(&config).await);
    let request = Request::chat("Hi").key("a");

    valkey.kill();
    gateways.push(Gateway::ready(&(valkey.config() + &config)).await);
    await_store(&gateways, false).await;
    assert_eq!(exhaust(&gateways, &request, "requests_per_minute").await, 20);
    assert_eq!(gateways[0].metric("store_fallbacks_total", &[]).await, 12.0);

    valkey.revive().await;
    await_store(&gateways, true).await;
    assert_eq!(exhaust(&gateways, &request, "requests_per_minute").await, 10);
}

#[tokio::test]
async fn shared_limits_are_checked_before_the_upload_which_holds_a_shared_seat() {
    let (Some(valkey), replica) = (Valkey::start().await, Mock::start()) else { return };
    let [first, second] =
        valkey.gateways(&tenant(&replica, "max_concurrent = 1, requests_per_minute = 1")).await;
    let request = Request::chat("Hi").key("a").header("expect", "100-continue");
    let offer = async |gateway: &Gateway| {
        let mut client = gateway.connect().await;
        client.write(request.head()).await;
        (client.response().await, client)
    };
    let (invitation, mut upload) = offer(&first).await;
    assert_eq!(invitation.status, 100);
    assert!(offer(&second).await.0.error(429, "rate_limit_exceeded").contains("max_concurrent"));
    upload.write(&request.body).await;
    upload.response().await.ok();
    eventually("the request rate to be what refuses", async || {
        offer(&second).await.0.error(429, "rate_limit_exceeded").contains("requests_per_minute")
    })
    .await;
}

#[tokio::test]
async fn the_store_is_reached_over_tls_only_if_its_issuer_is_trusted() {
    let (Some(program), replica, port) = (tool("valkey-server"), Mock::start(), Port::reserve()) else {
        return;
    };
    let (certs, strangers) = (tls::Certs::new("127.0.0.1").await, tls::Certs::new("127.0.0.1").await);
    let mut command = Command::new(program);
    command.args(["--bind", "127.0.0.1", "--save", "", "--port", "0", "--tls-auth-clients", "no"]);
    command.args(["--tls-port", &port.address.port().to_string()]);
    command.arg("--tls-cert-file").arg(certs.path("server.pem"));
    command.arg("--tls-key-file").arg(certs.path("server-key.pem"));
    let mut valkey = Process::spawn(&mut command);
    valkey.line("Ready to accept").await;
    let start = async |certs: &tls::Certs| {
        let (address, ca) = (port.address, json!(certs.path("ca.pem")));
        let store = format!("store = {{ url = 'rediss://{address}', ca_file = {ca}, timeout = '2s' }}\n");
        Gateway::ready(&(store + &tenant(&replica, "requests_per_minute = 1"))).await
    };
    let gateways = [start(&certs).await, start(&certs).await];
    await_store(&gateways, true).await;
    let request = Request::chat("Hi").key("a");
    gateways[0].send(&request).await.ok();
    gateways[1].send(&request).await.error(429, "rate_limit_exceeded");

    let distrustful = start(&strangers).await;
    distrustful.send(&request).await.ok();
    assert_eq!(distrustful.metric("store_up", &[]).await, 0.0);
}
