use std::time::Duration;

use clap::Parser;
use serde_json::{Value, json};

use super::change::{Change, Resource};
use super::demand::{Demand, busiest};
use super::*;
use crate::lab::workload::{Builtin, Request};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: Args,
}

fn args(flags: &str) -> Args {
    Command::try_parse_from(["plan", "--seeds", "1"].into_iter().chain(flags.split_whitespace()))
        .unwrap()
        .args
}

fn error(flags: &str) -> String {
    format!("{:#}", plan(&args(flags)).unwrap_err())
}

/// Writes a recording of `count` short requests, 100 ms apart, to which `fields` adds.
fn recording(count: u32, fields: impl Fn(u32) -> Value) -> (tempfile::TempDir, String) {
    let mut text = json!({"format": "hopwise-trace", "version": 1, "block_bytes": 256}).to_string();
    for index in 0..count {
        let mut line = json!({"timestamp": index * 100, "input_length": 500, "output_length": 3,
            "outcome": "ok", "status": 200, "total_ms": 100});
        line.as_object_mut().unwrap().extend(fields(index).as_object().unwrap().clone());
        text += &format!("\n{line}");
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("<b>.jsonl");
    std::fs::write(&path, text).unwrap();
    (folder, format!("--trace {}", path.display()))
}

#[test]
fn long_prompts_with_short_answers_are_limited_by_prefill() {
    // Each takes 0.33 s of prefill, and ten come in a second.
    let (_folder, trace) = recording(200, |_| json!({"input_length": 1900}));
    let flags = "--profile qwen-32b-rtx6000 --ttft 1s --tpot 1s --gpu-price 1.8 --gpus-per-replica 2";
    let report = plan(&args(&format!("{trace} {flags}"))).unwrap();
    assert!((3.0..=4.0).contains(&report.replicas.value), "{report:?}");
    assert_eq!(report.limit, Some(Resource::Prefill));
    let smaller = report.by_replicas.iter().rfind(|point| f64::from(point.replicas) < report.replicas.value);
    assert!(smaller.unwrap().score.on_time < 0.9);

    let fleet = |change| report.options.iter().find(|option| option.change == change).unwrap().fleet.as_ref();
    let present = fleet(Change::None).unwrap();
    assert!(present.score.on_time >= 0.9 && present.capacity.unwrap() >= report.settings.planned_load);
    let cost = present.cost_per_request.unwrap() / report.replicas.value;
    assert!((0.95e-4..1.15e-4).contains(&cost), "a replica costs 0.001 a second, for ten requests: {cost}");
    assert_eq!(fleet(Change::MoreCache).unwrap().replicas, present.replicas);
    assert!(fleet(Change::Split).unwrap().prefill_replicas > 0);

    let page = page::render(&report);
    assert_eq!(page.matches("<svg").count(), 3);
    assert!(page.contains("&lt;b&gt;.jsonl") && page.contains("The limit is prefill."));
}

#[test]
fn growth_needs_more_replicas() {
    let (_folder, trace) = recording(200, |_| json!({"input_length": 1000}));
    let needed = |growth| {
        let flags =
            format!("{trace} --profile qwen-32b-rtx6000 --ttft 1s --tpot 1s --quick --growth {growth}");
        study(&args(&flags), Source::read(&args(&flags)).unwrap(), args(&flags).engine).unwrap()
    };
    let [present, grown] = [1, 3].map(needed).map(|study| study.planner.needed(study.base).unwrap());
    assert!(present <= 2 && grown >= 4, "{present} and {grown}");
}

#[test]
fn recorded_targets_count_unless_a_flag_replaces_them() {
    let (_folder, trace) =
        recording(200, |index| json!({"ttft_target_ms": if index % 2 == 0 { 1 } else { 900 }}));
    let on_time = |flags: &str| {
        let args = args(&format!("{trace} {flags}"));
        let study = study(&args, Source::read(&args).unwrap(), args.engine).unwrap();
        study.planner.play(study.base, 1.0).on_time
    };
    assert_eq!(on_time(""), 0.5);
    assert_eq!(on_time("--ttft 1s"), 1.0);
}

#[test]
fn users_who_wait_for_answers_are_a_closed_loop() {
    let turn =
        |index| json!({"session": index % 8, "total_ms": 500, "think_ms": (index >= 8).then_some(300)});
    let (_folder, trace) = recording(400, turn);
    let demand = |flags: &str| Source::read(&args(&format!("{trace} {flags}"))).unwrap().demand;
    assert!(matches!(demand(""), Demand::Agents { users, .. } if users.round() == 8.0));
    assert!(matches!(demand("--loop open"), Demand::Requests { rate, .. } if rate.round() == 10.0));
}

#[test]
fn too_little_is_refused() {
    let (_folder, trace) = recording(199, |_| json!({}));
    assert!(error(&trace).contains("199 requests, where 200 are needed"));
    let (_folder, trace) = recording(0, |_| json!({}));
    assert!(error(&trace).contains("0 requests"));
    let (_folder, trace) = recording(200, |_| json!({"timestamp": 5}));
    assert!(error(&trace).contains("the same time"));
    let (folder, trace) = recording(200, |_| json!({"total_ms": 9000}));
    assert!(error(&trace).contains("one answer takes 9 s"));

    let mut profile = crate::schedule::HardwareProfile::default();
    (profile.prefill.samples, profile.prefill.chunk_tokens, profile.decode.samples) = (12, 2048, 500);
    let path = folder.path().join("profile.json");
    std::fs::write(&path, json!(crate::schedule::ProfileFile::new("main", profile)).to_string()).unwrap();
    assert!(error(&format!("--rate 5 --profile {}", path.display())).contains("12 prefill and 500 decode"));
}

#[test]
fn what_no_fleet_can_do_is_refused_with_its_reason() {
    assert!(error("--rate 5 --tpot 5ms").contains("100.0% miss --tpot"));
    assert!(error("--users 5 --cache-tokens 2000").contains("100.0% of requests do not fit"));
    assert!(error("--rate 5 --growth 1000").contains("lower --growth"));
    let (_folder, trace) = recording(200, |_| json!({"input_length": 20_000}));
    assert!(error(&format!("{trace} --max-replicas 1")).contains("raise --max-replicas"));
}

#[test]
fn a_recording_of_several_pools_needs_one_chosen() {
    let (_folder, trace) = recording(600, |index| json!({"pool": if index % 2 == 0 { "a" } else { "b" }}));
    assert!(error(&trace).contains("choose one with --pool: a, b"));
    assert!(error(&format!("{trace} --pool c")).contains("no pool c"));
    assert_eq!(Source::read(&args(&format!("{trace} --pool b"))).unwrap().demand.load().round(), 5.0);
}

#[test]
fn a_long_trace_gives_its_busiest_stretch() {
    let request = Builtin::Unique.requests(1, 1).remove(0);
    let at = |second| (Request { arrival: Duration::from_secs(second), ..request.clone() }, second);
    let peak = busiest([0, 20, 40, 41, 43, 60, 61].map(at).to_vec(), Duration::from_secs(5));
    let times: Vec<_> = peak.iter().map(|(request, second)| (request.arrival.as_secs(), *second)).collect();
    assert_eq!(times, [(0, 40), (1, 41), (3, 43)]);
}

#[test]
fn a_plan_warns_of_what_its_user_may_have_missed() {
    let turn =
        |index| json!({"session": index % 8, "total_ms": 500, "think_ms": (index >= 8).then_some(300)});
    let (folder, trace) = recording(400, turn);
    let path = folder.path().join("<b>.jsonl");
    let text = std::fs::read_to_string(&path).unwrap().replacen('{', r#"{"requests":500,"#, 1);
    std::fs::write(&path, text).unwrap();
    let warnings = Source::read(&args(&trace)).unwrap().warnings.join("\n");
    for words in ["about 8 users", "had 500 requests", "give --profile"] {
        assert!(warnings.contains(words), "{warnings}");
    }
    std::fs::write(&path, "{\n  \"format\": \"hopwise-profile\"\n}").unwrap();
    assert!(error(&trace).contains("it is a hopwise-profile file"));
}
