//! What version 0.1.0 promised still holds. The files here were taken from it: add to them at each release,
//! and change nothing that they have.

use std::path::Path;

use hopwise::api::Code;

use crate::support::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/released");

/// Arguments are read in order, so `--help` is reached only if the flag and the value before it are accepted.
#[test]
fn every_command_and_flag_is_accepted() {
    let run = |line: &str| hopwise(&[]).args(line.split(' ')).arg("--help").output().unwrap();
    for line in include_str!("commands.txt").lines() {
        let output = run(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }
    assert!(["sim --no-such-flag", "sim --port x"].iter().all(|line| !run(line).status.success()));
}

#[tokio::test]
async fn the_example_configs_and_every_key_pass_check() {
    let root = tempfile::TempDir::new().unwrap();
    let write = |name: &str, text: &str| {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    for name in ["secrets/admin-token", "secrets/secret", "secrets/api-keys", "config/prompt.txt"] {
        write(name, name);
    }
    write("config/replicas.txt", "http://127.0.0.1:8000");
    assert!(Process::run(&["certs", root.path().join("certs").to_str().unwrap()]).await.0);

    for name in ["minimal", "disaggregated", "rollout", "tenants", "compose", "kubernetes", "every-key"] {
        let name = format!("config/{name}.toml");
        let text = std::fs::read_to_string(Path::new(FOLDER).join(&name)).unwrap();
        write(&name, &text.replace("/run/hopwise/", "../secrets/"));
        let mut command = hopwise(&["check", "--config", &name]);
        let mut check = Process::spawn(command.current_dir(root.path()).env("HOPWISE_SECRET", "s"));
        assert!(check.exit().await.success(), "{}", check.stderr());
    }
}

/// A series exists only once it has a value. One that this gateway lacks is looked up in today's manual,
/// which other tests hold to the code.
#[tokio::test]
async fn every_metric_has_its_type_and_labels() {
    let (replica, store) = (Mock::start(), Port::reserve());
    let config = format!(
        "cache = {{}}\nclasses.default = {{ ttft = '1m', objective = 0.9 }}\nstore.url = 'valkey://{}'\n\
         models.chat = {{ model = '{MODEL}', canary = {{ model = 'next', weight = 0 }} }}",
        store.address
    );
    let gateway = Gateway::start(&[&replica], &config).await;
    for _ in 0..2 {
        gateway.send(&Request::stream("Hi").set("temperature", 0)).await.ok();
    }
    gateway.log(2).await;
    let (scraped, manual) =
        (gateway.metrics().await.families(), Family::listed(include_str!("../../../docs/metrics.md")));
    let released = Family::listed(include_str!("metrics.txt"));
    assert_eq!(released.len(), include_str!("metrics.txt").lines().count());
    for family in released {
        assert_eq!(scraped.iter().chain(&manual).find(|today| today.name == family.name), Some(&family));
    }
}

#[test]
fn every_error_has_its_status_its_code_and_its_proxy_status() {
    for (code, released) in [
        (Code::InvalidRequest, (400, "invalid_request", "http_request_error")),
        (Code::BodyTooLarge, (413, "body_too_large", "http_request_error")),
        (Code::ClientTimeout, (408, "timeout", "http_request_error")),
        (Code::InvalidApiKey, (401, "invalid_api_key", "http_request_denied")),
        (Code::NotAllowed, (403, "not_allowed", "http_request_denied")),
        (Code::ModelNotFound, (404, "model_not_found", "http_request_error")),
        (Code::NotFound, (404, "not_found", "http_request_error")),
        (Code::RateLimitExceeded, (429, "rate_limit_exceeded", "http_request_error")),
        (Code::QueueFull, (503, "queue_full", "connection_limit_reached")),
        (Code::DeadlineUnreachable, (503, "deadline_unreachable", "proxy_internal_response")),
        (Code::NoReplica, (503, "no_replica", "destination_unavailable")),
        (Code::ShuttingDown, (503, "shutting_down", "proxy_internal_response")),
        (Code::ReplicaFailed, (502, "replica_failed", "http_response_incomplete")),
        (Code::Timeout, (504, "timeout", "http_response_timeout")),
        (Code::NotCached, (504, "not_cached", "proxy_internal_response")),
    ] {
        assert_eq!((code.status(), code.name(), code.proxy_error()), released);
    }
}

#[tokio::test]
async fn a_stored_benchmark_result_can_be_compared() {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/src/lab/bench/version-1.json");
    let (passed, compare) = Process::run(&["bench", "compare", stored, stored]).await;
    assert!(passed && compare.stdout().contains("\n0 of "), "{}{}", compare.stdout(), compare.stderr());
}
