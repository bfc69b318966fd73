//! A new config in a running process.

use super::*;

async fn await_reloads(gateway: &Endpoints, result: &str, count: u32) {
    gateway.await_metric("reloads_total", &[("result", result)], count.into()).await;
}

async fn status(gateway: &Endpoints, key: &str) -> u16 {
    gateway.send(&Request::chat("Hi").key(key)).await.status
}

#[tokio::test]
async fn a_changed_file_reloads_tenants_keys_limits_classes_and_pools() {
    let [old, new] = Mock::several();
    let gateway = Served::start(&(pool("main", &[&old]) + "tenants.a.keys = ['old']")).await;
    gateway.await_all_up().await;
    let in_class = Request::chat("Hi").header("x-hopwise-class", "fast");
    assert_ne!(gateway.send(&in_class.clone().key("old")).await.status, 200);

    let rest = "classes.fast.priority = 1
        tenants.a.keys = ['new']
        tenants.b = { keys = ['b'], requests_per_minute = 1 }";
    replace(&gateway.config_file(), pool("other", &[&new]) + rest);
    await_reloads(&gateway, "ok", 1).await;
    await_replicas(&gateway, [new.name()]).await;
    assert_eq!(gateway.send(&in_class.key("new")).await.ok().header("x-hopwise-replica"), new.name());
    assert_eq!(status(&gateway, "old").await, 401);
    assert_eq!([status(&gateway, "b").await, status(&gateway, "b").await], [200, 429]);
}

#[tokio::test]
async fn sighup_reloads_a_file_whose_change_does_not_show() {
    let replica = Mock::start();
    let config = |key| pool("main", &[&replica]) + &format!("tenants.a.keys = ['{key}']");
    let gateway = Served::start(&config("old")).await;
    gateway.await_all_up().await;
    let modified = gateway.config_file().metadata().unwrap().modified().unwrap();
    std::fs::write(gateway.config_file(), config("new")).unwrap();
    std::fs::File::open(gateway.config_file()).unwrap().set_modified(modified).unwrap();
    gateway.process.signal("HUP");
    await_reloads(&gateway, "ok", 1).await;
    assert_eq!([status(&gateway, "old").await, status(&gateway, "new").await], [401, 200]);
}

#[tokio::test]
async fn files_that_the_config_names_are_watched_even_before_they_exist() {
    let replica = Mock::start();
    let gateway = Served::start(&pool("main", &[&replica])).await;
    gateway.await_all_up().await;
    replace(&gateway.config_file(), pool("main", &[&replica]) + "tenants.a.keys = ['file:keys']");
    await_reloads(&gateway, "error", 1).await;

    // As Kubernetes updates a volume: a new file, and a link that is swapped.
    let folder = gateway.folder.path();
    for (version, key) in [(1, "one"), (2, "two")] {
        std::fs::write(folder.join(key), key).unwrap();
        std::os::unix::fs::symlink(key, folder.join("link")).unwrap();
        std::fs::rename(folder.join("link"), folder.join("keys")).unwrap();
        await_reloads(&gateway, "ok", version).await;
    }
    assert_eq!([status(&gateway, "one").await, status(&gateway, "two").await], [401, 200]);
    await_reloads(&gateway, "error", 1).await;
}

#[tokio::test]
async fn streams_queues_and_counts_carry_over_a_reload() {
    let (replica, gate) = (Mock::start(), Gate::new());
    replica.always(held(&gate));
    let config = |rate: u32| {
        pool("main", &[&replica])
            + "pools.main.max_in_flight = 1\n"
            + &format!(
                "[tenants.a]\nkeys = ['a']\nmax_concurrent = 2\nrequest_burst = 3\nrequests_per_minute = {rate}"
            )
    };
    let (gateway, request) = (Served::start(&config(2)).await, Request::stream("Hi").key("a"));
    gateway.await_all_up().await;
    let stream = begin(&gateway, &request).await;
    let queued = gateway.open(&request).await;
    gateway.await_queued(1).await;

    replace(&gateway.config_file(), config(1));
    await_reloads(&gateway, "ok", 1).await;
    assert_eq!(gateway.metric("queue_requests", &[]).await, 1.0);
    assert!(gateway.send(&request).await.error(429, "rate_limit_exceeded").contains("max_concurrent"));
    gate.open();
    assert_ends_whole(stream).await;
    assert_ends_whole(queued).await;
    gateway.send(&request).await.ok();
    assert!(
        gateway.send(&request).await.error(429, "rate_limit_exceeded").contains("requests_per_minute = 1")
    );
    assert_eq!(gateway.metric("tenant_requests_total", &[]).await, 3.0);
    gateway.assert_idle().await;
}

#[tokio::test]
async fn learned_state_and_cached_answers_carry_over_a_reload() {
    let mocks: [Mock; 4] = Mock::several();
    mocks.iter().for_each(|mock| _ = mock.answer(|seen| seen.answer("Hello", 2000, 2)));
    let config = pool("main", &mocks.each_ref()) + "cache = {}\n";
    let gateway = Gateway::ready(&config).await;
    let home = async |seed| {
        gateway.send(&Request::stream(&prose(seed, 8000))).await.ok().header("x-hopwise-replica").to_owned()
    };
    let mut homes = Vec::new();
    for seed in 0..8 {
        homes.push((seed, home(seed).await));
    }
    let cacheable = Request::chat("Hi").set("temperature", 0);
    gateway.send(&cacheable).await.ok();
    let samples =
        async || replicas(&gateway).await.iter().map(|it| it["samples"].as_u64().unwrap()).sum::<u64>();
    let learned = samples().await;

    gateway.reload(&(config + "pools.main.max_queue = 7")).unwrap();
    assert!(learned > 0 && samples().await == learned);
    assert!(gateway.send(&cacheable).await.ok().cache_says("hit"));
    for (seed, replica) in homes.into_iter().rev() {
        assert_eq!(home(seed).await, replica);
    }
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_is_reported() {
    let [replica, other] = Mock::several();
    let good = pool("main", &[&replica]) + "tenants.a.keys = ['old']";
    let mut gateway = Served::start(&good).await;
    gateway.await_all_up().await;
    let changed = pool("main", &[&other]) + "tenants.a.keys = ['new']\n";
    let bad = [
        (changed.clone() + "tenants.a.max_concurent = 1", "max_concurrent"),
        // This one parses, and fails only as it is applied.
        (changed.clone() + "pools.main.ca_file = 'hopwise.toml'", "ca_file"),
        (String::new(), "no pool"),
        (pool("main", &[&other]), "last tenant"),
    ];
    for ((text, report), count) in bad.into_iter().zip(1..) {
        replace(&gateway.config_file(), text);
        await_reloads(&gateway, "error", count).await;
        gateway.process.line(report).await;
        assert!(gateway.api("/api/status").await["reload_error"].as_str().unwrap().contains(report));
        assert_eq!(gateway.metric("config_valid", &[]).await, 0.0);
        assert_eq!([status(&gateway, "old").await, status(&gateway, "new").await], [200, 401]);
        assert_eq!(replica_names(&gateway).await, [replica.name()]);
    }
    replace(&gateway.config_file(), good);
    gateway.await_metric("config_valid", &[], 1.0).await;
}
