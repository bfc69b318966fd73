//! Whole runs against a scripted endpoint, on a paused clock.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::time::sleep;

use super::runner::Endpoint;
use super::*;
use crate::lab::bench::report::{BenchReport, Level, Point};
use crate::lab::bench::sample::{Failure, Served};
use crate::lab::bench::tests::args;
use crate::lab::bench::{page, text};
use crate::lab::workload::Yardstick;
use crate::lab::workload::sessions::Turn;

/// What one try meets. Times are seconds on the clock.
#[derive(Clone, Copy)]
enum Reply {
    Whole { first_token: f64, rest: f64 },
    Refused { retry_after: Option<f64> },
    CutShort,
}

const QUICK: Reply = Reply::Whole { first_token: 1.0, rest: 0.0 };

/// Gives its replies in order, and then repeats the last.
struct Script {
    replies: Vec<Reply>,
    tries: AtomicUsize,
}

impl Endpoint for Script {
    async fn try_turn(
        &self,
        _: &Turn,
        _: u64,
        on_first_token: impl FnOnce() + Send,
        _: impl FnMut(Duration) + Send,
    ) -> Result<Served, Failure> {
        let number = self.tries.fetch_add(1, Ordering::Relaxed);
        match self.replies[number.min(self.replies.len() - 1)] {
            Reply::Whole { first_token, rest } => {
                sleep(Duration::from_secs_f64(first_token)).await;
                on_first_token();
                sleep(Duration::from_secs_f64(rest)).await;
                Ok(Served { prompt_tokens: Some(100), cached_tokens: Some(90), ..Served::default() })
            }
            Reply::Refused { retry_after } => Err(Failure {
                retry_after: retry_after.map(Duration::from_secs_f64),
                ..Failure::new("503", "full")
            }),
            Reply::CutShort => {
                on_first_token();
                Err(Failure::new("cut_short", "broken"))
            }
        }
    }
}

/// One user, who pauses for 9 s before each turn, in a run of 120 s.
async fn play(replies: &[Reply], warm_up: u64, speed: f64) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, r#"{"requests": [{"in": 100, "out": 5, "hash_ids": [1], "think_time": 9}]}"#)
        .unwrap();
    let rules = Rules {
        duration: Duration::from_secs(120),
        warm_up: Duration::from_secs(warm_up),
        ..Rules::default()
    };
    let user = User::new(sessions::read(file.path()).unwrap().into(), 0, 1, 1, &rules);
    let script = Arc::new(Script { replies: replies.to_vec(), tries: AtomicUsize::new(0) });
    let recording = runner::run(&script, [user].into_iter(), &rules, speed, "").await.unwrap();
    measure::measure(&recording, &rules, &Yardstick::default(), None)
}

#[track_caller]
fn assert_figures(run: &Run, expected: &[(&str, f64)]) {
    for &(key, value) in expected {
        assert!((run.metrics[key] - value).abs() <= value * 0.01, "{key} is {}", run.metrics[key]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_follows_the_last_answer_and_its_pause_at_any_speed() {
    for speed in [1.0, 10.0] {
        let run = play(&[Reply::Whole { first_token: 1.0 / speed, rest: 10.0 / speed }], 60, speed).await;
        let expected = [("turns_per_minute", 3.0), ("turns_on_time_per_minute", 3.0), ("ttft_max", 1000.0)];
        assert_figures(&run, &expected);
        assert_figures(&run, &[("hit_rate", 0.9), ("failed", 0.0), ("still_waiting", 0.0)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_turn_is_sent_again_and_waits_from_its_first_try() {
    let refused = |retry_after| Reply::Refused { retry_after };
    let run =
        play(&[refused(Some(7.0)), refused(Some(0.0)), refused(None), Reply::CutShort, QUICK], 0, 1.0).await;
    assert_figures(&run, &[("ttft_max", 11_000.0), ("ttft_p50", 1000.0), ("failed", 4.0 / 15.0)]);
    assert_figures(&run, &[("turns_per_minute", 5.5), ("turns_on_time_per_minute", 5.0)]);
    assert_eq!((run.errors["503"].count, run.errors["cut_short"].count), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn a_turn_still_waiting_at_the_end_is_late_and_sets_the_longest_wait() {
    for stuck in [Reply::Whole { first_token: 1e4, rest: 0.0 }, Reply::Refused { retry_after: Some(1e15) }] {
        let run = play(&[QUICK, Reply::CutShort, stuck], 0, 1.0).await;
        assert_figures(&run, &[("ttft_max", 110_000.0), ("still_waiting", 1.0), ("on_time", 0.5)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_still_streaming_at_the_end_keeps_its_wait() {
    let run = play(&[Reply::Whole { first_token: 50.0, rest: 1e4 }], 0, 1.0).await;
    assert_figures(&run, &[("ttft_max", 50_000.0), ("still_waiting", 0.0), ("turns_per_minute", 0.0)]);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_of_users_is_shown_stored_and_compared() {
    let folder = tempfile::tempdir().unwrap();
    let slow = Reply::Whole { first_token: 3.0, rest: 0.0 };
    let mut report = BenchReport::new(Plan::new(&args("url --users 1")).unwrap().settings());
    for (name, users, reply) in [("good", 8, QUICK), ("bad", 8, slow)] {
        report.points.clear();
        report.add(Point::new(Level::Users(users), vec![play(&[reply], 0, 1.0).await]));
        report.add(Point::new(Level::Users(4), vec![play(&[QUICK], 0, 1.0).await]));
        std::fs::write(folder.path().join(name), serde_json::to_string(&report).unwrap()).unwrap();
    }
    let words = text::render(&report).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.starts_with("Users 4 8 Turns counted 12 10 Turns on time a minute 6 0 "), "{words}");
    assert!(page::render(&report).contains("At most 6 turns on time a minute, with 4 users"));

    let compare = |candidate| {
        let folder = folder.path().display();
        crate::lab::bench::run(args(&format!("compare {folder}/good {folder}/{candidate}"))).unwrap()
    };
    assert_eq!((compare("good"), compare("bad")), (0.into(), 3.into()));
}

#[test]
fn flags_set_the_rules() {
    assert_eq!(rules(&args("url --users 1")).unwrap(), Rules::default());
    let flags = "--duration 60s --warm-up 0.5 --length-scale 0.01 --max-prompt-tokens 900 --max-pause 3s";
    let set = rules(&args(&format!("url --users 1 {flags}"))).unwrap();
    assert_eq!(
        [set.duration, set.warm_up, set.ramp, set.max_pause].map(|time| time.as_secs_f64().round()),
        [60.0, 30.0, 20.0, 3.0]
    );
    assert_eq!((set.max_prompt_tokens, set.max_output_tokens), (90_000, 4000));
    assert!(rules(&args("url --users 1 --duration 0s")).is_err());
    let error = Plan::new(&args("url --users 1 --max-prompt-tokens 900")).err().unwrap();
    assert!(error.to_string().contains("--length-scale"));
}
