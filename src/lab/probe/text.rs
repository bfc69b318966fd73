//! A report for the terminal.

use super::report::{ProbeReport, Request};
use crate::observe::{Part, Place, spoken};

/// Columns of the waterfall's bars, and of wrapped text.
const BARS: usize = 56;
const WIDTH: usize = 88;

pub(super) fn render(report: &ProbeReport, colour: bool) -> String {
    let mut lines = vec![format!("{}, model {}", report.url, report.model), String::new()];
    lines.push(format!(
        "{:>3}  {:>6}  {:>11}  {:>9}  {:>9}  cause",
        "#", "status", "first token", "token gap", "total"
    ));
    lines.extend(report.requests.iter().zip(1..).map(|(request, number)| row(number, request)));
    let Some(request) = report.requests.get(report.slowest) else { return lines.join("\n") };

    let replica = request.replica.as_ref().map(|replica| format!("on {replica}"));
    let about = [Some(format!("Request {}", report.slowest + 1)), request.id.clone(), replica];
    lines.extend([String::new(), about.into_iter().flatten().collect::<Vec<_>>().join(", "), String::new()]);
    lines.extend(request.waterfall.iter().map(|part| bar(part, request.total_ms, colour)));
    if request.waterfall.iter().any(|part| part.estimate) {
        lines.push(format!("  {:<17} ~ is an estimate", ""));
    }
    lines.push(String::new());
    lines.extend(facts(report, request).into_iter().filter_map(|(label, text)| Some(wrap(label, &text?))));
    lines.push(String::new());
    lines.extend(request.error.iter().map(|message| wrap("Error", message)));
    lines.push(wrap("Verdict", &request.verdict.sentence));
    lines.extend(request.verdict.advice.iter().map(|advice| wrap("Try", advice)));
    lines.join("\n") + "\n"
}

fn row(number: usize, request: &Request) -> String {
    let [first, gap, total] =
        [request.ttft_ms, request.tpot_ms, Some(request.total_ms)].map(|ms| ms.map_or("-".into(), spoken));
    let status = request.status.map_or("-".into(), |status| status.to_string());
    let causes: Vec<_> = request.verdict.causes.iter().map(|cause| cause.name()).collect();
    let separator = if request.verdict.certain { ", " } else { " or " };
    let causes = if causes.is_empty() { "-".into() } else { causes.join(separator) };
    format!("{number:>3}  {status:>6}  {first:>11}  {gap:>9}  {total:>9}  {causes}")
}

fn bar(part: &Part, whole_ms: f64, colour: bool) -> String {
    let column = |ms: f64| ((ms / whole_ms * BARS as f64).round() as usize).min(BARS);
    let (from, to) = (column(part.start_ms), column(part.start_ms + part.ms));
    let mut bar = match to.saturating_sub(from) {
        0 => "▏".to_owned(),
        length => if part.estimate { "▒" } else { "█" }.repeat(length),
    };
    if colour {
        let code = match part.place {
            Place::Client => 90,
            Place::Gateway => 33,
            Place::Link => 35,
            Place::Engine => 34,
            Place::Stream => 32,
        };
        bar = format!("\x1b[{code}m{bar}\x1b[0m");
    }
    let time = format!("{}{}", if part.estimate { "~" } else { "" }, spoken(part.ms));
    format!("  {:<17} {time:>9}  {:from$}{bar}", part.name, "")
}

fn facts(report: &ProbeReport, request: &Request) -> [(&'static str, Option<String>); 7] {
    let (timing, tokens, client) = (&request.timing, request.tokens, request.client);
    let prompt = tokens.prompt.map(|prompt| {
        let cached = tokens.cached.map(|cached| format!(" ({cached} cached)")).unwrap_or_default();
        format!("{prompt} in{cached}, {} out", tokens.output.unwrap_or(client.events))
    });
    let links = [("client-rtt", "to its client"), ("replica-rtt", "to the replica")];
    let rtts: Vec<_> =
        links.iter().filter_map(|(name, end)| Some(format!("{} {end}", spoken(timing.ms(name)?)))).collect();
    let buffering = match report.buffering {
        Some(true) => ", and something on the way buffers it",
        Some(false) => ", and nothing on the way buffers it",
        None => "",
    };
    let stream = format!(
        "{} events, with a longest gap of {}{buffering}",
        client.events,
        spoken(client.longest_gap_ms)
    );
    let clock = report.clock.map(|clock| match (clock.offset_ms, spoken(clock.error_ms)) {
        (offset, error) if offset.abs() <= clock.error_ms => {
            format!("the gateway's agrees with this one, ± {error}")
        }
        (offset, error) if offset > 0.0 => format!("the gateway's is {} ahead, ± {error}", spoken(offset)),
        (offset, error) => format!("the gateway's is {} behind, ± {error}", spoken(-offset)),
    });
    let silent = "it told no phases of its own: it is not hopwise, or hides timing from this key";
    [
        ("Tokens", prompt),
        ("Route", request.route.clone()),
        ("Held", timing.ms("held").map(|ms| format!("for cache space, for {}", spoken(ms)))),
        ("RTT", (!rtts.is_empty()).then(|| format!("from the gateway, {}", rtts.join(" and ")))),
        ("Stream", (client.events > 1).then_some(stream)),
        ("Clock", clock),
        ("Server", (!report.gateway && request.status.is_some()).then(|| silent.into())),
    ]
}

fn wrap(label: &str, text: &str) -> String {
    let (mut out, mut column) = (format!("{label:<8}"), 8);
    for word in text.split_whitespace() {
        let length = word.chars().count() + 1;
        if column > 8 && column + length > WIDTH {
            out.push_str("\n        ");
            column = 8;
        }
        out.extend([" ", word]);
        column += length;
    }
    out
}
