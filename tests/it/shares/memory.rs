//! One budget for bodies, answers and the cache, of which each tenant can always have its share.

use super::*;

#[tokio::test]
async fn uploads_may_use_what_is_free_and_give_way_to_a_tenant_inside_its_share() {
    for (limit, size) in [("max_memory", 300_000), ("max_memory", 2_000_000), ("max_body_memory", 300_000)] {
        let config = format!("server.{limit} = '16MiB'\nserver.max_body = '8MiB'");
        let (_replica, gateway) = two_tenants("", &config).await;
        let (upload, mut uploads) = (padded(size).by("a"), Vec::new());
        let refused = loop {
            match offer(&gateway, &upload).await {
                Ok(client) => uploads.push(client),
                Err(refused) => break refused,
            }
        };
        assert!(refused.error(503, "queue_full").contains(limit));
        assert!(uploads.len() * size > 9 << 20, "only {} of {size} were let in", uploads.len());

        let request = padded(7 << 20).by("b");
        let mut innocent = offer(&gateway, &request).await.unwrap();
        assert!(offer(&gateway, &padded(4 << 20).by("a")).await.is_err(), "a must not take it back");
        innocent.write(&request.body).await;
        innocent.response().await.ok();
        let evicted = uploads.last_mut().unwrap().response().await.error(503, "queue_full");
        assert!(evicted.contains("its share") && evicted.contains(limit), "{evicted}");
        uploads[0].write(&upload.body).await;
        uploads[0].response().await.ok();
    }
}

#[tokio::test]
async fn readers_that_never_read_stay_within_the_budget_and_give_way() {
    for cache in ["", "cache = {}"] {
        let (replica, gateway) = two_tenants("", &format!("server.max_memory = '8MiB'\n{cache}")).await;
        replica.always(embedding(1_500_000));
        let mut unread = Vec::new();
        while let (200, client) = leave_unread(&gateway, &embed(unread.len()).by("a")).await {
            unread.push(client);
            assert!(unread.len() < 200, "nothing stops them");
        }
        assert!(unread.len() > 10, "long answers must pass in pieces once memory is short");
        assert!(gateway.metric("memory_bytes", &[]).await < f64::from(9 << 20));
        replica.always(Script::completion("Hello", 1, 1));
        gateway.send(&padded(2 << 20).by("b")).await.ok();
        assert!(gateway.metric("evictions_total", &[("cause", "over_share")]).await > 0.0);
        drop(unread);
        gateway.await_metric("tenant_memory_bytes", &[], 0.0).await;
    }
}

#[tokio::test]
async fn an_answer_or_an_event_with_no_room_to_be_held_still_arrives_whole_and_is_charged() {
    let (replica, gateway) = two_tenants("", "server.max_memory = '512KiB'\ncache = {}").await;
    replica.next(embedding(2_000_000));
    assert!(gateway.send(&embed(0).by("a")).await.ok().body.len() > 2_000_000);
    assert_eq!(gateway.charged("a").await, (7, 0));
    let long = "x".repeat(900_000);
    replica.always(Script::stream().token(&long).token("-").token(&long).finish());
    for request in [Request::stream("Hi"), Request::stream("Hi").set("seed", 1)] {
        assert_eq!(gateway.send(&request.by("a")).await.ok().content().len(), 1_800_001);
    }
    assert_eq!(gateway.metric("cache_entries", &[]).await, 0.0);
    assert!(gateway.send(&padded(600_000).by("a")).await.error(413, "body_too_large").contains("max_memory"));
}

#[tokio::test]
async fn the_cache_shrinks_for_an_upload() {
    let (replica, gateway) = two_tenants("", "server.max_memory = '8MiB'\ncache = {}").await;
    replica.always(embedding(200_000));
    for seed in 0..30 {
        gateway.send(&embed(seed).by("a")).await.ok();
    }
    let full = gateway.metric("cache_bytes", &[]).await;
    assert!((3.5e6..=f64::from(4 << 20)).contains(&full), "{full}");
    gateway.send(&padded(5 << 20).by("a")).await.ok();
    assert!(gateway.metric("cache_bytes", &[]).await <= f64::from(3 << 20));
}

#[tokio::test]
async fn unfinished_heads_count_and_give_way() {
    let (_replica, gateway) = two_tenants("", "server.max_memory = '16MiB'").await;
    let mut heads = Vec::new();
    for _ in 0..150 {
        heads.push(gateway.connect().await);
        heads.last_mut().unwrap().write(format!("POST / HTTP/1.1\r\nx: {}", "x".repeat(60_000))).await;
    }
    assert!(heads[0].response().await.error(503, "queue_full").contains("max_memory"));
    gateway.send(&padded(2 << 20).by("b")).await.ok();
}

#[tokio::test]
async fn under_a_data_limit_the_defaults_survive_uploads_and_give_memory_back() {
    let (Some(prlimit), replica) = (tool("prlimit"), Mock::start()) else { return };
    let mut command = std::process::Command::new(prlimit);
    command.arg(format!("--data={}", 256 << 20)).arg(hopwise(&[]).get_program());
    command.args(["serve", "--replica", &replica.url()]).args(Endpoints::FREE_PORTS);
    let mut process = Process::spawn(&mut command);
    let gateway = Endpoints::of(&mut process).await;
    assert!(gateway.metric("memory_limit_bytes", &[]).await <= f64::from(96 << 20));
    let resident = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
        let kibibytes = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<usize>().unwrap() << 10
    };
    let (before, request, mut uploads) = (resident(), padded(20 << 20), Vec::new());
    for _ in 0..19 {
        match offer(&gateway, &request).await {
            Ok(mut client) => {
                assert!(client.write(&request.body[1..]).await);
                uploads.push(client);
            }
            Err(refused) => assert!(refused.error(503, "queue_full").contains("max_memory")),
        }
    }
    eventually("the uploads to be in memory", async || resident() > before + (60 << 20)).await;
    drop(uploads);
    eventually("memory to go back", async || resident() < before + (15 << 20)).await;
    gateway.send(&Request::chat("Hi")).await.ok();
}
