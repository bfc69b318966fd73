use proptest::prelude::*;
use serde_json::{Map, Value, json};

use super::{damaged, seeded};
use crate::api::{Edits, Endpoint, Field, PromptSink, Scan};

impl PromptSink for Vec<u8> {
    fn text(&mut self, text: &[u8]) {
        self.extend_from_slice(text);
    }

    fn media(&mut self, data: &[u8]) {
        self.extend(format!("<{}>", data.len()).bytes());
    }
}

fn scan(body: &str) -> Scan {
    Scan::new(Endpoint::Chat, body.to_owned().into()).unwrap()
}

fn prompt(scan: &Scan) -> Vec<u8> {
    let mut text = Vec::new();
    scan.prompt(&mut text);
    text
}

fn edited(body: &str, edit: impl FnOnce(&mut Edits, &Scan)) -> String {
    let (scan, mut edits) = (scan(body), Edits::default());
    edit(&mut edits, &scan);
    String::from_utf8(edits.apply(&scan).concat()).unwrap()
}

fn key() -> impl Strategy<Value = String> {
    let known = [
        "model",
        "messages",
        "prompt",
        "tools",
        "content",
        "role",
        "text",
        "n",
        "priority",
        "stream_options",
    ];
    prop_oneof![3 => prop::sample::select(known.to_vec()).prop_map(str::to_owned), 1 => "x.{0,4}"]
}

fn object() -> impl Strategy<Value = Map<String, Value>> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        (-999..999).prop_map(|eighths| Value::from(f64::from(eighths) / 8.0)),
        "(?s).{0,12}".prop_map(Value::from),
        // Long enough for the reader's blocks, with escapes on their edges.
        r#"([an ]{0,20}[\n\t"]){0,12}[\\/\x01é]?(\n[a"]{30,34})?"#.prop_map(Value::from),
        prop::collection::vec(0..200u32, 0..6).prop_map(Value::from),
    ];
    let value = leaf.prop_recursive(3, 16, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((key(), inner), 0..4).prop_map(Value::from_iter),
        ]
    });
    prop::collection::vec((key(), value), 0..6).prop_map(Map::from_iter)
}

fn body() -> impl Strategy<Value = String> {
    (object(), any::<bool>()).prop_map(|(object, pretty)| match pretty {
        true => format!(" {:#}\n", Value::from(object)),
        false => Value::from(object).to_string(),
    })
}

/// Token ids of every length, and a body that has them as its prompt.
fn token_ids() -> impl Strategy<Value = (Vec<u32>, String)> {
    let id = (any::<u32>(), 0..32u32).prop_map(|(id, shift)| id >> shift);
    (prop::collection::vec(id, 0..90), prop::sample::select(&[",", ", ", " ,\n  "][..])).prop_map(
        |(ids, comma)| {
            let list = ids.iter().map(u32::to_string).collect::<Vec<_>>().join(comma);
            (ids, format!(r#"{{"prompt":[{list}]}}"#))
        },
    )
}

/// As Python's `json.dumps` writes it.
fn ascii_only(json: &str) -> String {
    json.encode_utf16()
        .map(|unit| if unit < 127 { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") })
        .collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_scanner_accepts_what_serde_json_does(text in damaged(body().prop_map(|body| ascii_only(&body).into_bytes()))) {
        // Ignoring values, serde_json checks the grammar but lets lone surrogates and huge numbers by, as engines do.
        let expected = std::str::from_utf8(&text).is_ok_and(|text| {
            text.trim_start().starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
        });
        let scanned = Scan::new(Endpoint::Chat, text.into());
        prop_assert_eq!(scanned.is_ok(), expected);
        if let Ok(scan) = scanned {
            scan.opening(&mut prompt(&scan));
            prop_assert!(scan.sequences() >= 1);
        }
    }

    #[test]
    fn token_ids_read_as_four_bytes_each((ids, body) in token_ids()) {
        prop_assert_eq!(prompt(&scan(&body)), ids.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    }

    #[test]
    fn a_flaw_among_token_ids_is_found(text in damaged(token_ids().prop_map(|(_, body)| body.into_bytes()))) {
        let expected = std::str::from_utf8(&text).is_ok_and(|text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok());
        prop_assert_eq!(Scan::new(Endpoint::Chat, text.into()).is_ok(), expected);
    }

    #[test]
    fn fields_read_as_serde_json_reads_them(body in body()) {
        let (scan, parsed) = (scan(&body), serde_json::from_str::<Value>(&body).unwrap());
        let model = scan.get(Field::Model);
        prop_assert_eq!(model.map_or(Value::Null, |model| serde_json::from_slice(model.0).unwrap()), parsed["model"].clone());
        let text = model.and_then(|model| model.text());
        prop_assert_eq!(text.as_deref(), parsed["model"].as_str());
    }

    #[test]
    fn every_spelling_of_a_prompt_reads_the_same(object in object()) {
        let value = Value::from(object);
        prop_assert_eq!(prompt(&scan(&value.to_string())), prompt(&scan(&ascii_only(&format!("{value:#}")))));
    }

    #[test]
    fn escaping_every_character_changes_nothing(text in r#"([an ]{0,20}[\n\t\r"\\/\x08é😀]){0,12}"#) {
        let escaped: String = text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
        let (plain, escaped) = (json!({"prompt": text}).to_string(), format!(r#"{{"prompt":"{escaped}"}}"#));
        prop_assert_eq!(prompt(&scan(&plain)), prompt(&scan(&escaped)));
    }

    #[test]
    fn edits_change_their_fields_and_nothing_else(body in body(), plan in prop::array::uniform4(0..3u8)) {
        let mut expected: Map<String, Value> = serde_json::from_str(&body).unwrap();
        let fields = [Field::Model, Field::Choices, Field::Control("priority"), Field::Tools];
        let result = edited(&body, |edits, _| {
            for (field, action) in fields.into_iter().zip(plan) {
                match action {
                    0 => (edits.remove(field), drop(expected.shift_remove(field.name()))).0,
                    1 => (edits.set_text(field, "a\"b"), drop(expected.insert(field.name().into(), "a\"b".into()))).0,
                    _ => (),
                }
            }
        });
        // As text, so that the order of keys counts.
        prop_assert_eq!(serde_json::from_str::<Value>(&result).unwrap().to_string(), Value::from(expected).to_string());
        prop_assert_eq!(edited(&body, |_, _| ()), body);
    }
}

#[test]
fn nesting_is_allowed_to_128_levels() {
    let nested =
        |depth: usize| format!(r#"{{"messages":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    assert!(prompt(&scan(&nested(128))).is_empty());
    for depth in [129, 1_000_000] {
        assert!(
            Scan::new(Endpoint::Chat, nested(depth).into())
                .unwrap_err()
                .message
                .contains("nesting deeper than 128")
        );
    }
}

#[test]
fn raw_control_characters_and_bad_utf8_are_refused() {
    for body in [&b"{\"a\":\"x\ny\"}"[..], b"{\"a\":\"\xff\"}", b"", b"[]", b"{} {}"] {
        assert_eq!(Scan::new(Endpoint::Chat, body.into()).unwrap_err().code.status(), 400);
    }
}

#[test]
fn every_prompt_shape_has_text() {
    let text = |body: Value| prompt(&scan(&body.to_string()));
    assert_eq!(text(json!({"prompt": ["ab", "cd"]})), b"abcd");
    assert_eq!(text(json!({"prompt": [1, 258]})), [1, 0, 0, 0, 2, 1, 0, 0]);
    assert_eq!(text(json!({"input": [[1, 258]]})), text(json!({"prompt": [1, 258]})));
    assert_eq!(text(json!({"documents": ["b", {"text": "c"}], "query": "a"})), b"abc");
    let parts = json!([{"type": "text", "text": "h", "cache_control": {"type": "ephemeral"}}, {"text": "i", "type": "text"}]);
    assert_eq!(
        text(
            json!({"messages": [{"content": parts, "role": "user"}], "system": "s", "tools": [{"name": "t"}]})
        ),
        text(
            json!({"tools": [{"name": "t"}], "system": "s", "messages": [{"role": "user", "content": "hi"}]})
        ),
    );
    assert_eq!(text(json!({"messages": [{"content": [{"image_url": {"url": "data:AAAA"}}]}]})), b"<19>");
}

#[test]
fn a_later_turn_extends_the_prompt_and_keeps_its_opening() {
    let mut messages =
        vec![json!({"role": "system", "content": "s"}), json!({"role": "user", "content": "q"})];
    let first = scan(&json!({"messages": messages}).to_string());
    messages.extend([
        json!({"role": "assistant", "content": null, "tool_calls": [{"id": "1"}]}),
        json!({"role": "user", "content": "r"}),
    ]);
    let second = scan(&json!({"messages": messages}).to_string());
    assert!(prompt(&second).starts_with(&prompt(&first)) && prompt(&second).len() > prompt(&first).len());
    let mut opening = Vec::new();
    second.opening(&mut opening);
    assert_eq!(opening, prompt(&first));
}

#[test]
fn a_prompt_with_no_turns_is_its_own_opening() {
    for body in [r#"{"prompt":[1,2,3]}"#, r#"{"prompt":"a b"}"#, r#"{"input":["a","b"]}"#] {
        let mut opening = Vec::new();
        scan(body).opening(&mut opening);
        assert_eq!(opening, prompt(&scan(body)));
    }
}

#[test]
fn a_field_cannot_hide_behind_a_copy_an_escape_or_capitals() {
    let body = r#"{"model":"a","MODEL":"b","pri\u006frity":1,"max_to\u212Aens":9,"model":"c"}"#;
    assert_eq!(scan(body).get(Field::Model).unwrap().0, b"\"c\"");
    assert_eq!(
        edited(body, |edits, scan| scan.controls().for_each(|name| edits.remove(Field::Control(name)))),
        r#"{"model":"c"}"#
    );
}

#[test]
fn the_output_cap_holds_however_the_maximum_is_stated() {
    for (body, expected) in [
        ("{}", r#"{"max_tokens":50}"#),
        (r#"{"max_tokens":7}"#, r#"{"max_tokens":7}"#),
        (r#"{"max_tokens":-1}"#, r#"{"max_tokens":50}"#),
        (r#"{"max_tokens":null}"#, r#"{"max_tokens":50}"#),
        (r#"{"max_tokens":"900"}"#, r#"{"max_tokens":50}"#),
        (r#"{"max_completion_tokens":7}"#, r#"{"max_completion_tokens":7,"max_tokens":7}"#),
        (r#"{"max_tokens":7,"max_completion_tokens":1e9}"#, r#"{"max_tokens":7,"max_completion_tokens":50}"#),
    ] {
        assert_eq!(edited(body, |edits, scan| edits.cap_output(scan, 50)), expected);
    }
}

#[test]
fn asking_for_usage_keeps_other_stream_options() {
    let body = r#"{"stream_options":{"include_usage":false,"x":[1]},"z":1}"#;
    assert_eq!(
        edited(body, Edits::include_usage),
        r#"{"stream_options":{"x":[1],"include_usage":true},"z":1}"#
    );
}

#[test]
fn media_are_media_wherever_they_stand_and_text_is_text() {
    let (image, document) = ("A".repeat(3000), "word ".repeat(600));
    let length = |item: Value| prompt(&scan(&json!({"input": [item]}).to_string())).len();
    let part = json!({"type": "input_image", "image_url": image});
    let block = json!({"type": "image", "source": {"type": "base64", "data": image}});
    for item in [
        json!({"type": "function_call_output", "output": [part]}),
        json!({"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": image}}),
        json!({"type": "image_generation_call", "result": image}),
        json!({"role": "user", "content": [{"type": "tool_result", "content": [block]}]}),
        json!({"role": "user", "content": [{"type": "input_file", "file_data": image}]}),
        json!({"role": "user", "content": [{"input_audio": {"data": image}}, {"image": image}]}),
        json!({"role": "user", "content": "", "images": [image]}),
    ] {
        assert!((1..50).contains(&length(item.clone())), "{:.80}", item.to_string());
    }
    for item in [
        json!({"type": "function_call_output", "output": document}),
        json!({"type": "function_call_output", "output": [{"type": "input_text", "text": document}]}),
        json!({"content": [{"type": "document", "source": {"type": "text", "data": document}}]}),
        json!({"content": [{"type": "tool_use", "input": {"file": document}}]}),
        json!({"role": "assistant", "content": "", "reasoning_content": document}),
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": document, "signature": image}]}),
        json!({"type": "reasoning", "summary": [{"text": document}], "encrypted_content": image}),
    ] {
        assert!((3000..3050).contains(&length(item.clone())), "{:.80}", item.to_string());
    }
}

#[test]
fn long_text_counts_wherever_it_stands() {
    let text = "word ".repeat(200);
    for body in [
        serde_json::json!({"prompt": "a", "suffix": text}),
        serde_json::json!({"query": "a", "documents": [{"title": text}]}),
        serde_json::json!({"messages": [{"content": [{"type": "refusal", "refusal": text}]}]}),
        serde_json::json!({"messages": [{"Content": text}]}),
        serde_json::json!({"messages": [], "chat_template_kwargs": {"preamble": text}}),
        serde_json::json!({"input": [{"output": {"type": "rows", "rows": [text]}}]}),
    ] {
        assert!(prompt(&scan(&body.to_string())).len() >= text.len(), "{body}");
    }
}

#[test]
fn every_member_of_a_batch_is_a_sequence() {
    for (endpoint, body, sequences) in [
        (Endpoint::Completions, r#"{"prompt": [{"prompt_string": "a"}, "b", "c"]}"#, 3),
        (Endpoint::Completions, r#"{"prompt": [1, 2, 3]}"#, 1),
        (Endpoint::Embeddings, r#"{"input": ["a", "b"]}"#, 2),
        (Endpoint::Embeddings, r#"{"input": "[a"}"#, 1),
        (Endpoint::Rerank, r#"{"query": "a", "documents": [{"text": "b"}, "c"]}"#, 2),
        (Endpoint::Responses, r#"{"input": [{"content": "a"}, {"content": "b"}]}"#, 1),
    ] {
        assert_eq!(Scan::new(endpoint, body.into()).unwrap().sequences(), sequences, "{body}");
    }
}

#[test]
fn claude_codes_billing_line_is_no_part_of_the_prompt() {
    let with = |first: &str| {
        let system = json!([{"type": "text", "text": first}, {"type": "text", "text": "s"}]);
        prompt(&scan(&json!({"system": system, "messages": [{"role": "user", "content": "q"}]}).to_string()))
    };
    assert_eq!(with("x-anthropic-billing-header: cch=1;"), with(""));
    assert_ne!(with("other"), with(""));
    assert!(with(&format!("x-anthropic-billing-header: {}", "x".repeat(1000))).len() > 1000);
}

#[test]
fn codexs_conversations_open_with_their_question() {
    let opening = |texts: &[&str]| {
        let message = |text| json!({"role": "user", "content": [{"type": "input_text", "text": text}]});
        let input: Vec<_> = ["<environment_context>/a"].iter().chain(texts).map(message).collect();
        let mut opening = Vec::new();
        scan(&json!({"input": input}).to_string()).opening(&mut opening);
        opening
    };
    assert_ne!(opening(&["one"]), opening(&["two"]));
    assert_eq!(opening(&["one"]), opening(&["one", "more"]));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn long_texts_read_the_same_wherever_their_escapes_lie(
        pieces in prop::collection::vec((0..700usize, r#"\\n|\\"|\\\\|\\/|\\u0041|"\},\{"content":""#), 0..12),
    ) {
        let written: String = pieces.iter().map(|(length, end)| "x".repeat(*length) + end).collect();
        let body = format!(r#"{{"user":"{0}","messages":[{{"content":"{written}"}}]}}"#, "y".repeat(600));
        let expected = pieces.iter().map(|(length, end)| {
            let end = match end.as_str() {
                r"\/" => "/",
                r"\u0041" => "A",
                common if common.len() == 2 => common,
                _ => "",
            };
            "x".repeat(*length) + end
        });
        prop_assert_eq!(String::from_utf8(prompt(&scan(&body))).unwrap(), expected.collect::<String>());
    }
}
