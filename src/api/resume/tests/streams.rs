//! Seams, endings, and the streams that cannot be continued.

use super::*;

#[test]
fn the_first_replicas_bytes_pass_unchanged() {
    let sent = b": hi\r\n\r\ndata:{\"choices\": [{\"delta\":{\"content\":\"\\u0041\"}}]}\r\n\r\n".to_vec();
    let (mut transcript, mut passed) = (Transcript::new(Chat), sent.clone());
    transcript.pass(&mut passed).unwrap();
    assert_eq!((passed, &*transcript.prefix(true).text), (sent, "A"));
}

#[test]
fn white_space_at_the_seam_is_neither_lost_nor_repeated() {
    for (had, may_trim, given, written, whole) in [
        (&["a", "\n\n"][..], true, "a", &["\n", "\n", "b"][..], "a\n\nb"),
        (&["a", "\n"], true, "a", &["\n\n", "b"], "a\n\nb"),
        (&["a:\n", "  "], true, "a:", &["\n    b"], "a:\n    b"),
        (&["a", "\n"], true, "a", &["b", "\n"], "a\nb\n"),
        (&["a", " "], true, "a ", &[" ", "1"], "a 1"),
        (&["a", " "], true, "a ", &["1", " b"], "a 1 b"),
        (&["\n"], true, "", &["\n", "a"], "\na"),
        (&["a", "\u{3000}"], true, "a\u{3000}", &["\u{3001}"], "a\u{3000}\u{3001}"),
        (&["a", "\n"], false, "a\n", &["\n", "b"], "a\n\nb"),
    ] {
        for api in [Chat, Messages, Responses] {
            let mut client = Client::after(api, had);
            assert_eq!(client.resume(may_trim), given, "{had:?}");
            client.pass(&second(api).answer(written, 10)).unwrap();
            assert_eq!(client.text(), whole, "{api:?} {had:?} {written:?}");
        }
    }
    assert_eq!(Client::after(Completions, &["a", "\n"]).resume(true), "a\n", "no template is applied");
}

#[test]
fn a_tokenizer_is_needed_only_where_an_event_may_hold_several_tokens() {
    for (piece, expected) in [(" word", false), ("\n\n", false), (" two words", true), ("日本語", true)] {
        assert_eq!(
            Client::after(Chat, &[piece]).transcript.prefix(true).needs_tokenizer,
            expected,
            "{piece}"
        );
    }
}

#[test]
fn the_prefix_counts_as_output_and_never_as_a_cached_prompt() {
    let mut client = Client::after(Chat, &["a", " b", " c"]);
    client.resume(true);
    let usage = |prompt: u32, output: u32| json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output, "prompt_tokens_details": {"cached_tokens": prompt}});
    client.pass(&[json!({"choices": [], "usage": usage(13, 4)})]).unwrap();
    assert_eq!(client.last()["usage"], usage(10, 7));
}

#[test]
fn the_prompt_is_the_first_replicas_where_it_has_said() {
    let mut client = Client::after(Messages, &["a", " b"]);
    let prefix = client.transcript.prefix(false);
    client.transcript.join(prefix, Usage { prompt: Some(10), cached: Some(4), output: Some(2) });
    let usage = json!({"input_tokens": 13, "cache_read_input_tokens": 0, "output_tokens": 5});
    client.pass(&[json!({"type": "message_delta", "usage": usage})]).unwrap();
    assert_eq!(
        client.last()["usage"],
        json!({"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 7})
    );
}

#[test]
fn usage_beside_an_empty_choice_is_kept() {
    let mut client = Client::after(Chat, &["a"]);
    client.resume(true);
    let mut events = second(Chat).answer(&[" b"], 11);
    events.last_mut().unwrap()["choices"] = json!([{"index": 0, "delta": {}}]);
    client.pass(&events).unwrap();
    assert_eq!(client.last()["usage"]["completion_tokens"], 2);
}

#[test]
fn more_than_text_is_not_continued() {
    let chat = |delta| (Chat, first(Chat).delta(delta));
    for (api, event) in [
        chat(json!({"tool_calls": [{"index": 0}]})),
        chat(json!({"refusal": "No"})),
        chat(json!({"reasoning": "Wait"})),
        chat(json!({"content": [{"type": "image"}]})),
        (Completions, json!("not an object")),
        (Messages, json!({"type": "content_block_start", "content_block": {"type": "tool_use"}})),
        (Messages, json!({"type": "content_block_delta", "delta": {"type": "citations_delta"}})),
        (Responses, json!({"type": "response.output_item.added", "item": {"type": "function_call"}})),
        (Responses, json!({"type": "response.content_part.added"})),
    ] {
        let mut client = Client::after(api, &["a"]);
        assert!(client.transcript.is_plain_text());
        client.pass(std::slice::from_ref(&event)).unwrap();
        assert!(!client.transcript.is_plain_text(), "{event}");
    }
}

#[test]
fn events_with_ids_and_endless_text_are_not_continued() {
    let mut transcript = Transcript::new(Chat);
    transcript.pass(&mut b"id: 1\ndata: {}\n\n".to_vec()).unwrap();
    assert!(!transcript.is_plain_text());
    let piece = "a".repeat(1 << 20);
    let long = Client::after(Completions, &[&*piece; 5]).transcript;
    assert!(!long.is_plain_text() && long.bytes() <= 4 << 20);
}

#[test]
fn reasoning_goes_along_once_the_text_has_begun() {
    let (mut client, replica) = (Client::new(Chat), first(Chat));
    client.pass(&[replica.delta(json!({"reasoning": "Hm", "reasoning_content": "Hm"}))]).unwrap();
    client.pass(&[replica.delta(json!({"content": "\n"}))]).unwrap();
    assert!(!client.transcript.is_plain_text());
    client.pass(&[replica.delta(json!({"content": "Yes"}))]).unwrap();
    let prefix = client.transcript.prefix(true);
    assert!(client.transcript.is_plain_text());
    assert_eq!((prefix.reasoning, prefix.tokens), (Some(("reasoning", "Hm".into())), 3));
}

#[test]
fn a_continuation_that_begins_to_reason_is_withheld() {
    for (api, event) in [
        (Chat, second(Chat).delta(json!({"reasoning_content": "Hm"}))),
        (Messages, json!({"type": "content_block_start", "content_block": {"type": "thinking"}})),
        (Responses, json!({"type": "response.output_item.added", "item": {"type": "reasoning"}})),
    ] {
        let mut client = Client::after(api, &["a"]);
        client.resume(true);
        assert_eq!(client.pass(&[event]), Err(Diverged));
        assert_eq!(client.events, first(api).start(&["a"]));
    }
}

#[test]
fn a_tool_call_at_the_seam_closes_the_text_and_takes_the_next_index() {
    let mut client = Client::after(Messages, &["a"]);
    client.resume(false);
    let call =
        |index| json!({"type": "content_block_start", "index": index, "content_block": {"type": "tool_use"}});
    let stop = |index| json!({"type": "content_block_stop", "index": index});
    client.pass(&[call(0), stop(0)]).unwrap();
    assert_eq!(client.events[3..], [stop(0), call(1), stop(1)]);

    let mut client = Client::after(Responses, &["a"]);
    client.resume(false);
    let call = json!({"id": "call", "type": "function_call"});
    client.pass(&[json!({"type": "response.output_item.added", "output_index": 0, "item": call})]).unwrap();
    assert_eq!(
        (&client.events[6]["item"]["id"], &client.last()["output_index"]),
        (&json!("first"), &json!(1))
    );
    client.pass(&[json!({"type": "response.completed", "response": {"output": [call]}})]).unwrap();
    let output = &client.last()["response"]["output"];
    assert_eq!((&output[0]["content"][0]["text"], &output[1]), (&json!("a"), &call));
}

#[test]
fn a_tool_call_beside_the_open_message_keeps_its_own_id() {
    let mut client = Client::after(Responses, &["a"]);
    client.resume(false);
    client.pass(&second(Responses).start(&[" b"])).unwrap();
    let added =
        json!({"type": "response.output_item.added", "item": {"id": "call", "type": "function_call"}});
    client.pass(&[added]).unwrap();
    assert_eq!(client.last()["item"]["id"], "call");
    client.pass(&[json!({"type": "response.function_call_arguments.delta", "item_id": "call"})]).unwrap();
    assert_eq!(client.last()["item_id"], "call");
}

#[test]
fn the_events_that_close_the_text_wait_for_the_next() {
    for (api, closing) in [(Messages, 1), (Responses, 2)] {
        let (mut unbroken, mut broken) = (Client::after(api, &["a"]), Client::after(api, &["a"]));
        let end = first(api).end("a", 10, 1);
        for event in end.chunks(1) {
            unbroken.pass(event).unwrap();
        }
        assert_eq!(unbroken.events, first(api).answer(&["a"], 10));

        broken.pass(&end[..closing]).unwrap();
        assert!(broken.transcript.is_plain_text());
        broken.resume(false);
        broken.pass(&second(api).answer(&[" b"], 11)).unwrap();
        assert_eq!(broken.events, first(api).answer(&["a", " b"], 10));
    }
}

#[test]
fn an_answer_at_its_limit_is_given_its_ending() {
    for (api, reason_at, reason, output_at, terminator) in [
        (Chat, "/choices/0/finish_reason", "length", "/usage/completion_tokens", "data: [DONE]"),
        (Completions, "/choices/0/finish_reason", "length", "/usage/completion_tokens", "data: [DONE]"),
        (Messages, "/delta/stop_reason", "max_tokens", "/usage/output_tokens", "event: message_stop"),
        (
            Responses,
            "/response/status",
            "incomplete",
            "/response/usage/output_tokens",
            "event: response.incomplete",
        ),
    ] {
        let mut out = Vec::new();
        let last = Client::after(api, &["a", " b"]).transcript.ending(10, 2, true, &mut out);
        assert!(last.starts_with(terminator.as_bytes()), "{api:?}");
        let events = decode(&[out, last].concat());
        let found = |at| events.iter().find_map(|event| event.pointer(at));
        assert_eq!((found(reason_at), found(output_at)), (Some(&json!(reason)), Some(&json!(2))), "{api:?}");
    }
}

#[test]
fn an_ending_repeats_nothing_that_the_client_has() {
    let (mut client, mut out) = (Client::new(Chat), Vec::new());
    client.pass(&first(Chat).answer(&["a"], 10)).unwrap();
    assert!(client.transcript.is_finished());
    client.transcript.ending(10, 1, true, &mut out);
    assert_eq!(out, b"");
}
