//! Replicas that come and go by a file and by DNS.

use hopwise::lab::sim;
use tempfile::TempDir;

use super::*;

#[tokio::test]
async fn a_watched_file_adds_and_removes_replicas() {
    let ([old, new], gate, folder) = (Mock::several(), Gate::new(), TempDir::new().unwrap());
    let file = folder.path().join("replicas");
    let gateway = Gateway::from_toml(&format!("pools.main.replicas_file = {}", json!(file))).await;
    assert_eq!(gateway.admin(&Request::get("/readyz")).await.status, 503);

    replace(&file, format!("# the first\n\n{}\n", old.url()));
    await_replicas(&gateway, [old.name()]).await;
    old.next(held(&gate));
    let stream = begin(&gateway, &Request::stream("Hi")).await;
    replace(&file, new.url());
    await_replicas(&gateway, [new.name()]).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-replica"), new.name());
    gate.open();
    assert_ends_whole(stream).await;
}

#[tokio::test]
async fn an_empty_bad_or_missing_file_keeps_the_last_good_set() {
    let replica = Mock::start();
    let mut gateway = Served::start("pools.main.replicas_file = 'replicas'").await;
    let file = gateway.folder.path().join("replicas");
    replace(&file, replica.url());
    await_replicas(&gateway, [replica.name()]).await;
    let long = "#".repeat(2 << 20);
    for (text, report) in [("", "lists no replica"), ("nonsense", "line 1"), (&long, "longer than 1 MiB")] {
        replace(&file, text);
        gateway.process.line(report).await;
        gateway.send(&Request::chat("Hi")).await.ok();
    }
    let reports = || gateway.process.stderr().matches("keeps its replicas").count();
    let before = reports();
    std::fs::remove_file(&file).unwrap();
    eventually("a report of the missing file", async || reports() > before).await;
    gateway.send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn dns_gives_every_address_of_a_name_and_a_failed_answer_keeps_the_last_good_set() {
    let Some(mut command) = unshare(&["--mount"]) else { return };
    let (reserved, folder) = (Port::reserve(), TempDir::new().unwrap());
    let port = reserved.address.port();
    let mut fleets = Vec::new();
    for last in 2..=4 {
        let host = [127, 0, 0, last].into();
        let options = sim::Options { replicas: 1, host, port, model: MODEL.into(), ..Default::default() };
        fleets.push(sim::spawn(options).await.unwrap());
    }
    let name = |last: u8| format!("127.0.0.{last}:{port}");
    // Written in place, since a bind mount keeps its file.
    let resolve_to = |lasts: &[u8]| {
        let lines: String = lasts.iter().map(|last| format!("127.0.0.{last} fleet.test\n")).collect();
        std::fs::write(folder.path().join("hosts"), lines).unwrap();
    };
    resolve_to(&[2, 3]);
    // With no `dns` here, no query leaves the machine.
    std::fs::write(folder.path().join("nsswitch.conf"), "hosts: files\n").unwrap();
    let script =
        r#"mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$@""#;
    command.args(["sh", "-c", script, "sh", env!("CARGO_BIN_EXE_hopwise"), "serve", "--replica"]);
    command.arg(format!("dns+http://fleet.test:{port}")).args(Endpoints::FREE_PORTS);
    command.env("RESOLV_MULTI", "on").env_remove("HOPWISE_LOG").env_remove("HOPWISE_ADMIN_TOKEN");
    let mut process = Process::spawn(command.env("TMPDIR", folder.path()).current_dir(folder.path()));
    let gateway = Endpoints::of(&mut process).await;
    await_replicas(&gateway, [name(2), name(3)]).await;

    resolve_to(&[]);
    process.line("keeps its replicas: fleet.test").await;
    assert_eq!(replica_names(&gateway).await, [name(2), name(3)]);
    gateway.send(&Request::chat("Hi").set("max_tokens", 1)).await.ok();

    resolve_to(&[3, 4]);
    await_replicas(&gateway, [name(3), name(4)]).await;
}

#[tokio::test]
async fn a_new_replica_warms_up_gradually() {
    let ([old, new], [old_gate, new_gate]) = (Mock::several(), [Gate::new(), Gate::new()]);
    let gateway = Gateway::start(&[&old], "").await;
    let request = || Request::stream(&prose(fastrand::u64(..), 200));
    gateway.send(&request()).await.ok();
    old.always(held(&old_gate));
    new.always(held(&new_gate));
    let mut streams = Vec::new();
    for _ in 0..12 {
        streams.push(begin(&gateway, &request()).await);
    }

    gateway.reload(&pool("main", &[&old, &new])).unwrap();
    await_replicas(&gateway, [old.name(), new.name()]).await;
    let warming = async || {
        let listed = replicas(&gateway).await;
        listed.iter().filter(|it| it["warming"] == true).map(|it| it["name"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(warming().await, [json!(new.name())]);
    for _ in 0..10 {
        streams.push(begin(&gateway, &request()).await);
    }
    // By load alone it would get all ten.
    assert!((1..=5).contains(&new.deliveries()), "it got {}", new.deliveries());

    new_gate.open();
    old.always(Script::stream().token("first").finish());
    eventually("the warm-up to end", async || {
        gateway.send(&request()).await.ok();
        warming().await.is_empty()
    })
    .await;
}
