use super::*;

fn gateway(replicas: usize) -> Rig {
    Rig::with(replicas, Limits { share: true, ..Limits::default() }, ReplicaFacts::default())
}

/// By way of JSON, as it really travels.
fn deliver(from: &mut Rig, to: &mut Rig) {
    let text = serde_json::to_string(&from.scheduler.take_peer_events()).unwrap();
    for event in serde_json::from_str::<Vec<PeerEvent>>(&text).unwrap() {
        to.scheduler.apply_peer_event(to.now, 1, event);
        to.drain();
    }
}

#[test]
fn gateways_agree_on_where_a_prefix_lives() {
    let (mut first, mut second) = (gateway(4), gateway(4));
    for chat in 0..12 {
        let (home, _) = first.visit(first.job(&[(chat, 4 * K)]));
        deliver(&mut first, &mut second);
        second.pass(ms(1000));
        assert_eq!(second.visit(second.job(&[(chat, 5 * K)])).0, home);
    }
}

#[test]
fn a_peers_load_counts_until_it_falls_silent() {
    let (mut first, mut second) = (gateway(2), gateway(2));
    for _ in 0..20 {
        let job = first.fresh_on(0, 100);
        first.submit(job);
    }
    deliver(&mut first, &mut second);
    let mut visits = |after| {
        second.pass(ms(after));
        (0..10).filter(|&name| second.visit(second.job(&[(after + name, K)])).0 == 0).count()
    };
    assert_eq!(visits(2000), 0);
    assert!(visits(5000) >= 4);
}

#[test]
fn a_gateway_yields_briefly_to_a_peers_better_waiter() {
    let (mut first, _) = Rig::single_file(Limits { share: true, ..Limits::default() });
    first.submit_fresh(K);
    let mut second = gateway(1);
    deliver(&mut first, &mut second);
    let long = second.submit(second.job(&[(1, 20 * K)]));
    assert_eq!(second.replica_of(long), None);
    second.pass(ms(100));
    assert_eq!(second.replica_of(long), Some(0));
}

#[test]
fn peer_events_are_bounded_and_nonsense_is_ignored() {
    let mut rig = gateway(1);
    for _ in 0..5000 {
        rig.visit(rig.job(&[]));
    }
    assert!(rig.scheduler.take_peer_events().len() <= 4096 + 1);
    let nonsense = r#"[
        {"placed": {"replica": 0, "job": 1, "watched": true, "blocks": [1], "bytes": 18446744073709551615}},
        {"placed": {"replica": 9, "job": 1, "watched": true, "blocks": [], "bytes": 0}},
        {"started": {"replica": 0, "job": 5}},
        {"load": {"replica": 0, "load": {"in_flight": 4294967295, "context_bytes": 18446744073709551615}}},
        {"next": {"priority": -1, "tenant": 0, "rank": -1e308}}
    ]"#;
    for event in serde_json::from_str::<Vec<PeerEvent>>(nonsense).unwrap() {
        rig.scheduler.apply_peer_event(rig.now, 1, event);
    }
    assert_eq!(rig.visit(rig.job(&[(1, K)])).1.chosen.backlog, Duration::ZERO);
    assert!(Rig::taught(1).scheduler.take_peer_events().is_empty());
}

#[test]
fn events_keep_their_form_on_the_wire() {
    let text = concat!(
        r#"[{"placed":{"replica":0,"job":1,"watched":true,"blocks":[1],"bytes":2,"#,
        r#""owner":{"priority":1,"tenant":2,"weight":1.0},"held":false}},{"started":{"replica":0,"job":1}},"#,
        r#"{"load":{"replica":0,"load":{"in_flight":1,"context_bytes":2},"ended":[1]}},"#,
        r#"{"next":{"priority":1,"tenant":2,"rank":0.5}}]"#,
    );
    let events: Vec<PeerEvent> = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::to_string(&events).unwrap(), text);
}
