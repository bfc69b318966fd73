//! What a process has learned, in the one that follows it.

use std::path::PathBuf;

use super::upgrade::Site;
use super::*;

const STATE_DIR: &str = "server.state_dir = 'state'\n";
const HEADER: &str = "hopwise-state 1\n";

fn engines<const N: usize>() -> [Mock; N] {
    std::array::from_fn(|_| {
        let mock = Mock::serving("vllm", &[MODEL]);
        mock.answer(|seen| seen.answer("Hello", 2000, 2));
        say_started(&mock, 1_790_000_000.13);
        mock
    })
}

fn say_started(mock: &Mock, at: f64) {
    mock.page("/metrics", Script::response(200, "", format!("process_start_time_seconds {at}\n")));
}

async fn home(gateway: &Endpoints, text: u64) -> String {
    let response = gateway.send(&Request::stream(&prose(text, 8000))).await.ok();
    response.header("x-hopwise-replica").to_owned()
}

/// Starts conversations until every replica has taught the gateway something, and has been scraped since.
async fn teach(gateway: &Endpoints, mocks: &[Mock]) -> Vec<String> {
    let mut homes = Vec::new();
    while homes.len() < 12 || !mocks.iter().all(|mock| homes.contains(&mock.name())) {
        homes.push(home(gateway, homes.len() as u64).await);
    }
    for mock in mocks {
        let scrapes = || mock.probes().iter().filter(|seen| seen.path == "/metrics").count();
        let goal = scrapes() + 2;
        eventually("two scrapes", async || scrapes() >= goal).await;
    }
    homes
}

/// Each replica's samples of its speed, and the tokens that it is believed to hold.
async fn learned(gateway: &Endpoints, mocks: &[Mock]) -> Vec<(u64, u64)> {
    let mut learned = Vec::new();
    for mock in mocks {
        let replica = gateway.replica(mock).await;
        learned.push((replica["samples"].as_u64().unwrap(), replica["indexed_tokens"].as_u64().unwrap()));
    }
    learned
}

async fn assert_goes_home(gateway: &Endpoints, homes: &[String]) {
    for (text, replica) in homes.iter().enumerate().rev() {
        assert_eq!(&home(gateway, text as u64).await, replica);
    }
}

async fn stop(mut process: Process) {
    process.signal("TERM");
    assert!(process.exit().await.success());
}

fn file(site: &Site) -> PathBuf {
    site.folder.path().join("state/learned.state")
}

fn json_of(file: &[u8]) -> Value {
    serde_json::from_slice(&zstd::decode_all(file.strip_prefix(HEADER.as_bytes()).unwrap()).unwrap()).unwrap()
}

/// A site whose gateway has learned, saved and stopped.
async fn saved_site<const N: usize>(mocks: &[Mock; N]) -> (Site, Vec<String>, Vec<(u64, u64)>) {
    let site = Site::with(&(pool("main", &mocks.each_ref()) + STATE_DIR));
    let process = site.serve(&[]).await;
    let homes = teach(&site.endpoints(), mocks).await;
    let before = learned(&site.endpoints(), mocks).await;
    assert!(before.iter().all(|&(samples, tokens)| samples > 0 && tokens > 0), "{before:?}");
    stop(process).await;
    (site, homes, before)
}

#[tokio::test]
async fn an_upgrade_keeps_speeds_and_prefixes() {
    let mocks: [Mock; 4] = engines();
    let site = Site::with(&pool("main", &mocks.each_ref()));
    let (mut old, gateway) = (site.serve(&[]).await, site.endpoints());
    let homes = teach(&gateway, &mocks).await;
    let before = learned(&gateway, &mocks).await;
    let _new = site.serve(&["--upgrade"]).await;
    assert!(old.exit().await.success());
    assert_eq!(learned(&gateway, &mocks).await, before);
    assert_goes_home(&gateway, &homes).await;
}

#[tokio::test]
async fn a_restart_with_a_state_dir_keeps_speeds_and_prefixes() {
    let mocks: [Mock; 4] = engines();
    let (site, homes, before) = saved_site(&mocks).await;
    let stored = json_of(&std::fs::read(file(&site)).unwrap()).to_string();
    assert!(!stored.contains(&prose(0, 8000)[..16]) && !stored.contains("Hello"));

    // One that is out of reach at the start gets its part when it is back.
    mocks[0].kill().await;
    let mut process = site.spawn(&mut hopwise(&["serve", "--config", "good.toml"]));
    let gateway = Endpoints::of(&mut process).await;
    mocks[0].revive();
    gateway.await_all_up().await;
    assert_eq!(learned(&gateway, &mocks).await, before);
    assert_goes_home(&gateway, &homes).await;
}

#[tokio::test]
async fn what_was_saved_of_a_restarted_or_changed_replica_is_dropped() {
    let mocks: [Mock; 3] = engines();
    let (site, _, before) = saved_site(&mocks).await;
    say_started(&mocks[1], 1_790_000_500.0);
    mocks[2].models(json!([{"id": "another", "object": "model", "owned_by": "vllm"}]));
    let _process = site.serve(&[]).await;
    let expected = [before[0], (before[1].0, 0), (0, 0)];
    eventually("the restart to show", async || learned(&site.endpoints(), &mocks).await == expected).await;
}

#[tokio::test]
async fn a_new_secret_or_old_age_drops_prefixes_before_speeds() {
    let mocks: [Mock; 1] = engines();
    let (site, _, before) = saved_site(&mocks).await;
    let (saved, samples) = (json_of(&std::fs::read(file(&site)).unwrap()), before[0].0);
    let cases = [
        (0, "", before[0]),
        (0, "server.secret = 'a new secret of some length'", (samples, 0)),
        (2, "", (samples, 0)),
        (8 * 24, "", (0, 0)),
    ];
    for (hours, more, expected) in cases {
        let mut aged = saved.clone();
        let seconds = &mut aged["saved_at"]["secs_since_epoch"];
        *seconds = (seconds.as_u64().unwrap() - 3600 * hours).into();
        let frame = zstd::encode_all(aged.to_string().as_bytes(), 1).unwrap();
        std::fs::write(file(&site), [HEADER.as_bytes(), &frame].concat()).unwrap();
        site.write("good.toml", &(pool("main", &mocks.each_ref()) + STATE_DIR + more));
        let process = site.serve(&[]).await;
        assert_eq!(learned(&site.endpoints(), &mocks).await, [expected], "after {hours} h with {more:?}");
        stop(process).await;
    }
}

#[tokio::test]
async fn a_damaged_or_newer_file_is_reported_and_ignored() {
    let mocks: [Mock; 1] = engines();
    let (site, ..) = saved_site(&mocks).await;
    let good = std::fs::read(file(&site)).unwrap();
    let mut bad_checksum = good.clone();
    *bad_checksum.last_mut().unwrap() ^= 1;
    let cases = [
        (Vec::new(), "not a saved state"),
        (good[..good.len() / 2].to_vec(), "damaged"),
        (bad_checksum, "damaged"),
        ([b"hopwise-state 2\n", &good[HEADER.len()..]].concat(), "version 2"),
    ];
    for (bytes, report) in cases {
        std::fs::write(file(&site), bytes).unwrap();
        let mut process = site.serve(&[]).await;
        assert!(process.line("learned.state is ignored").await.contains(report));
        assert_eq!(learned(&site.endpoints(), &mocks).await, [(0, 0)]);
        site.endpoints().send(&Request::chat("Hi")).await.ok();
        stop(process).await;
        assert!(json_of(&std::fs::read(file(&site)).unwrap())["pools"]["main"].is_object());
    }
}
