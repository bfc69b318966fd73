//! What holds wherever a stream is cut, and whatever a replica sends.

use fastrand::Rng;

use super::*;

const TOKENS: [&str; 11] = ["a", " word", ".", " ", "\n", "\n\n", "  ", "é", "日本", "\"", "\\"];

fn random_pieces(random: &mut Rng) -> Vec<&'static str> {
    (0..random.usize(1..10)).map(|_| TOKENS[random.usize(..TOKENS.len())]).collect()
}

#[test]
fn cut_anywhere_and_twice_the_events_are_those_of_an_unbroken_answer() {
    let mut random = Rng::with_seed(1);
    for api in APIS.into_iter().cycle().take(60) {
        let pieces = random_pieces(&mut random);
        for cut in 1..=pieces.len() {
            let again = random.usize(cut..=pieces.len());
            let mut client = Client::after(api, &pieces[..cut]);
            client.resume(false);
            client.pass(&second(api).start(&pieces[cut..again])).unwrap();
            assert_eq!(client.resume(false), pieces[..again].concat());
            client.pass(&Replica { api, name: "third" }.answer(&pieces[again..], 10 + again)).unwrap();
            assert_eq!(client.events, first(api).answer(&pieces, 10), "{api:?} at {cut} and {again}");
        }
    }
}

#[test]
fn a_template_that_trims_changes_no_text_at_any_cut() {
    let mut random = Rng::with_seed(2);
    for api in [Chat, Responses].into_iter().cycle().take(100) {
        let pieces = random_pieces(&mut random);
        let whole = pieces.concat();
        for cut in 1..=pieces.len() {
            let mut client = Client::after(api, &pieces[..cut]);
            let rest = &whole[client.resume(true).trim_end().len()..];
            client
                .pass(&second(api).answer(&rest.split_inclusive(|_| random.bool()).collect::<Vec<_>>(), 20))
                .unwrap();
            assert_eq!(client.text(), whole, "{api:?} {pieces:?} at {cut}");
        }
    }
}

/// Replaces a few of the values in `value`, at any depth, with those of other types.
fn garble(value: &mut Value, random: &mut Rng) {
    match value {
        _ if random.u8(..12) == 0 => {
            let others =
                [json!(null), json!(u64::MAX), json!(-1), json!("\n"), json!([[]]), json!({}), json!(true)];
            *value = random.choice(others).unwrap();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| garble(item, random)),
        Value::Object(members) => members.values_mut().for_each(|member| garble(member, random)),
        _ => (),
    }
}

#[test]
fn no_bytes_cause_a_panic_or_more_than_one_terminator() {
    let mut random = Rng::with_seed(3);
    for api in APIS.into_iter().cycle().take(400) {
        let (events, mut transcript) =
            (first(api).answer(&random_pieces(&mut random), 10), Transcript::new(api));
        for _ in 0..20 {
            let mut event = random.choice(&events).unwrap().clone();
            garble(&mut event, &mut random);
            let (mut bytes, mut out) = (format!("data: {event}\n\n").into_bytes(), Vec::new());
            let at = random.usize(..bytes.len());
            match random.u8(..8) {
                0 => bytes[at] = random.u8(..),
                1 => bytes.truncate(at),
                2 => random.fill(&mut bytes[at..]),
                3 => {
                    let earlier = Usage { output: Some(random.u32(..)), ..Usage::default() };
                    transcript.join(transcript.prefix(random.bool()), earlier);
                }
                _ => (),
            }
            let _ = if random.bool() {
                transcript.pass(&mut bytes)
            } else {
                transcript.pass_last(&bytes, &mut out).map(drop)
            };
        }
        let last = transcript.ending(u32::MAX, u32::MAX, true, &mut Vec::new());
        assert_eq!(memchr::memmem::find(&last, b"\n\n"), Some(last.len() - 2));
    }
}
