use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{damaged, seeded};
use crate::api::json::Json;
use crate::api::{Code, Endpoint, Report, Usage, Watcher};

const TOKEN: &str = r#"{"choices":[{"delta":{"content":"error"},"finish_reason": null}],"usage":null}"#;
const LAST: &str = r#"{"choices":[{"delta":{"content":"\"usage\":1"},"finish_reason":"stop"}]}"#;
const USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":4,"prompt_tokens_details":{"cached_tokens":3}}}"#;

/// What the client gets before the terminator, and the watcher afterwards.
fn watch<'a>(
    endpoint: Endpoint,
    hide_usage: bool,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<u8>, Watcher) {
    let (mut watcher, mut out) = (Watcher::new(endpoint, hide_usage), Vec::new());
    reads.into_iter().for_each(|read| watcher.feed(read, &mut out));
    (out, watcher)
}

fn split<'a>(stream: &'a [u8], cuts: &[Index]) -> Vec<&'a [u8]> {
    let mut cuts: Vec<_> =
        cuts.iter().map(|cut| cut.index(stream.len() + 1)).chain([0, stream.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| &stream[pair[0]..pair[1]]).collect()
}

fn chat(tokens: usize, end: &str, space: &str) -> Vec<String> {
    let data = std::iter::repeat_n(TOKEN, tokens).chain([LAST, USAGE, "[DONE]"]);
    [format!(": hello{end}{end}")]
        .into_iter()
        .chain(data.map(|data| format!("data:{space}{data}{end}{end}")))
        .collect()
}

fn any_chat() -> impl Strategy<Value = Vec<String>> {
    (0..4usize, select(&["\n", "\r\n", "\r"][..]), select(&["", " "][..]))
        .prop_map(|(tokens, end, space)| chat(tokens, end, space))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_split_of_a_stream_gives_the_same_bytes_and_charge(
        mut events in any_chat(),
        cuts in prop::collection::vec(any::<Index>(), 0..40),
        hide_usage in any::<bool>(),
    ) {
        let (stream, count) = (events.concat(), events.len());
        let (out, watcher) = watch(Endpoint::Chat, hide_usage, split(stream.as_bytes(), &cuts));
        prop_assert_eq!(watcher.terminator, events.pop().map(String::into_bytes));
        events.truncate(events.len() - usize::from(hide_usage));
        prop_assert_eq!(out, events.concat().into_bytes());
        prop_assert_eq!(watcher.report.usage, Usage { prompt: Some(9), cached: Some(3), output: Some(4) });
        prop_assert_eq!((watcher.events as usize, watcher.report.finished), (count - 3, 1));
    }

    #[test]
    fn a_damaged_stream_is_passed_on_unchanged_however_it_is_split(
        stream in damaged(any_chat().prop_map(|events| events.concat().into_bytes())),
        cuts in prop::collection::vec(any::<Index>(), 0..20),
        endpoint in select(&[Endpoint::Chat, Endpoint::Responses, Endpoint::Messages][..]),
    ) {
        let ((out, whole), (pieces, cut)) = (watch(endpoint, false, [&stream[..]]), watch(endpoint, false, split(&stream, &cuts)));
        prop_assert!(stream.starts_with(&out));
        prop_assert_eq!((out, whole.report, whole.events, whole.terminator), (pieces, cut.report, cut.events, cut.terminator));
    }
}

#[test]
fn each_event_leaves_with_its_last_byte() {
    for end in ["\n", "\r\n", "\r"] {
        let (mut watcher, mut out, events) =
            (Watcher::new(Endpoint::Chat, false), Vec::new(), chat(2, end, " "));
        for count in 1..events.len() {
            events[count - 1].bytes().for_each(|byte| watcher.feed(&[byte], &mut out));
            assert_eq!(out, events[..count].concat().as_bytes());
        }
    }
}

#[test]
fn a_last_event_without_its_blank_line_counts_only_if_it_is_whole() {
    for (cut, expected) in [(0, format!("data: {LAST}\n\n")), (1, String::new())] {
        let (mut out, mut watcher) =
            watch(Endpoint::Chat, false, [format!("data: {}\n", &LAST[..LAST.len() - cut]).as_bytes()]);
        watcher.close(&mut out);
        assert_eq!((out, watcher.report.finished), (expected.into_bytes(), 1 - cut as u32));
    }
}

#[test]
fn a_choice_finishes_once() {
    let stream = [0, 0, 1]
        .map(|index| format!("data: {{\"choices\":[{{\"index\":{index},\"finish_reason\":\"stop\"}}]}}\n\n"));
    assert_eq!(watch(Endpoint::Chat, false, stream.iter().map(String::as_bytes)).1.report.finished, 2);
}

#[test]
fn a_bare_role_is_a_first_token_unless_text_is_awaited() {
    for (awaits_text, expected) in [(false, [1, 2]), (true, [0, 1])] {
        let mut watcher = Watcher::new(Endpoint::Chat, false);
        watcher.awaits_text = awaits_text;
        let seen = [r#"{"choices":[{"delta":{"role":"assistant","content":""}}]}"#, TOKEN].map(|data| {
            watcher.feed(format!("data: {data}\n\n").as_bytes(), &mut Vec::new());
            watcher.events
        });
        assert_eq!(seen, expected);
    }
}

#[test]
fn an_endless_event_is_passed_on_rather_than_gathered() {
    let stream = format!("data: {}\n\ndata: [DONE]\n\n", "x".repeat(3 << 20));
    let (mut watcher, mut out) = (Watcher::new(Endpoint::Chat, false), Vec::new());
    for (read, count) in stream.as_bytes().chunks(1 << 16).zip(1..) {
        watcher.feed(read, &mut out);
        assert!((count << 16) - out.len() <= (1 << 20) + (1 << 16));
    }
    assert_eq!([out, watcher.terminator.unwrap()].concat(), stream.as_bytes());
}

#[test]
fn the_prelude_of_a_typed_stream_is_not_its_first_token() {
    let responses = [
        r#"data: {"type":"response.created","response":{"id":"r1","object":"response","status":"in_progress","error":null}}"#,
        "event: response.output_text.delta\ndata: {}",
        r#"event: response.completed
data: {"response":{"id":"r1","object":"response","status":"completed","usage":{"input_tokens":9,"output_tokens":4,"input_tokens_details":{"cached_tokens":3}}}}"#,
    ];
    let messages = [
        r#"data: {"type":"message_start","message":{"stop_reason":null,"usage":{"input_tokens":6,"cache_read_input_tokens":3,"output_tokens":1}}}"#,
        "event: content_block_delta\ndata: {}",
        "event: message_delta\ndata: {\"delta\":{\"stop_reason\":\"end_turn\"},\"usage\":{\"output_tokens\":4}}\n\nevent: message_stop\ndata: {}",
    ];
    for (endpoint, events) in [(Endpoint::Responses, responses), (Endpoint::Messages, messages)] {
        let mut watcher = Watcher::new(endpoint, false);
        let seen = events.map(|event| {
            watcher.feed(format!("{event}\n\n").as_bytes(), &mut Vec::new());
            (watcher.events, watcher.terminator.is_some())
        });
        assert_eq!(seen, [(0, false), (1, false), (1, true)]);
        assert_eq!(watcher.report.usage, Usage { prompt: Some(9), cached: Some(3), output: Some(4) });
        assert_eq!(watcher.report.finished, 1);
        assert_eq!(watcher.report.response_id.as_deref(), (endpoint == Endpoint::Responses).then_some("r1"));
    }
}

#[test]
fn errors_are_seen_in_every_shape_the_gateways_own_included() {
    for (data, status) in [
        (r#"{"error":{"message":"full","code":503}}"#, 503),
        (r#"{"object":"error","message":"long","code":400}"#, 400),
        (r#"{"error":"broken"}"#, 500),
        (r#"{"type":"error","error":{"type":"overloaded_error"}}"#, 529),
    ] {
        let (out, watcher) =
            watch(Endpoint::Chat, false, [format!("data: {data}\n\ndata: [DONE]\n\n").as_bytes()]);
        assert_eq!((out.len(), watcher.events, watcher.report.error.unwrap().status), (0, 0, status));
    }
    for endpoint in [Endpoint::Chat, Endpoint::Responses, Endpoint::Messages] {
        assert!(
            watch(endpoint, false, [&Code::Timeout.because("a\nb").event(endpoint)[..]])
                .1
                .report
                .error
                .is_some()
        );
    }
}

#[test]
fn engines_own_times_are_read_and_garbage_is_not() {
    let read = |body: &str| {
        let mut report = Report::default();
        report.read(Json(body.as_bytes()));
        report
    };
    let times = |body: &str| [read(body).engine.queue, read(body).engine.prefill, read(body).engine.decode];
    let [one, two, three] = [1, 2, 3].map(|ms| Some(Duration::from_millis(ms)));
    assert_eq!(
        times(r#"{"metrics":{"queue_time_ms":1,"time_to_first_token_ms":2,"generation_time_ms":3}}"#),
        [one, two, three]
    );
    assert_eq!(times(r#"{"timings":{"prompt_ms":2.0,"predicted_ms":3}}"#), [None, two, three]);
    assert_eq!(
        times(r#"{"nvext":{"timing":{"prefill_wait_time_ms":1,"prefill_time_ms":2}}}"#),
        [one, two, None]
    );
    assert_eq!(times(r#"{"timings":{"prompt_ms":-1,"predicted_ms":1e999}}"#), [None; 3]);
    assert_eq!(
        read(r#"{"usage":{"prompt_tokens":-5,"completion_tokens":1e18,"prompt_tokens_details":7}}"#).usage,
        Usage::default()
    );
}
