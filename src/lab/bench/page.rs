//! The HTML report: one file, with no script and nothing to fetch.

use super::metric::{Unit, number};
use super::plot::{Line, Plot};
use super::report::{BenchReport, Level, Point, Run, Slice};
use super::text;

pub(super) fn render(report: &BenchReport) -> String {
    let BenchReport { url, model, started, settings, .. } = report;
    let mut body = paragraph("note", &format!("{model} at {url}, {started}"));
    let deadlines =
        if report.deadlines_sent { "Deadlines were sent as headers" } else { "No deadlines were sent" };
    let session_ids = if report.session_ids_sent { " Session ids were sent." } else { "" };
    body += &paragraph(
        "note",
        &format!(
            "Workload: {}, with {} arrivals. {deadlines}.{session_ids}",
            settings.workload, settings.arrivals
        ),
    );
    body += &paragraph("note", &text::yardstick(report));
    body += &paragraph("headline", &headline(report));
    for point in &report.points {
        for warning in point.runs.iter().flat_map(|run| &run.warnings) {
            body += &paragraph("warning", &format!("At {}, {warning}.", point.level));
        }
    }
    match report.points.as_slice() {
        [only] => body += &one_run(only),
        _ => body += &against_load(report),
    }
    body += &format!("<h2>Figures</h2>{}", table(&text::rows(report)));
    body.extend(text::spread(report).map(|note| paragraph("note", &note)));
    let errors = text::errors(report);
    if !errors.is_empty() {
        body += "<h2>Errors</h2>";
        body.extend(errors.iter().map(|line| paragraph("error", line)));
    }
    for point in report.points.iter().filter(|_| report.points.len() > 1) {
        body += &format!("<h2>At {}</h2>{}", point.level, one_run(point));
    }
    document("bench", &format!("{} {}", report.format, report.version), &settings.workload, &body)
}

/// The page of a `command`, around a `body` that is already HTML.
pub(crate) fn document(command: &str, generator: &str, subject: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <meta name=\"generator\" content=\"{generator}\"><title>hopwise {command}: {}</title>\n<style>\n{}</style></head>\n\
         <body><h1>hopwise {command}</h1>\n{body}</body></html>\n",
        escape(subject),
        include_str!("page.css"),
    )
}

fn headline(report: &BenchReport) -> String {
    let first = || {
        let point = report.points.first()?;
        Some(format!("{} on time at {}", Unit::Share.show(point.median("on_time")?), point.level))
    };
    text::capacity(report).or_else(|| most_turns(&report.points)).or_else(first).unwrap_or_default()
}

fn most_turns(points: &[Point]) -> Option<String> {
    let turns =
        points.iter().filter_map(|point| Some((point.median("turns_on_time_per_minute")?, point.level)));
    let (most, level) = turns.max_by(|(a, _), (b, _)| a.total_cmp(b))?;
    let opening = if points.len() > 1 { "At most " } else { "" };
    Some(format!("{opening}{} turns on time a minute, with {level}", number(most)))
}

fn against_load(report: &BenchReport) -> String {
    let line = |&(name, key): &(&'static str, &str)| Line {
        name,
        points: report
            .points
            .iter()
            .filter_map(|point| Some((point.level.value(), point.median(key)?)))
            .collect(),
    };
    let plot = |title, unit, lines: &[_]| Plot {
        title,
        x_label: text::level_label(report),
        unit,
        lines: lines.iter().map(line).collect(),
    };
    if report.is_closed_loop() {
        return plots(&[
            plot(
                "Turns a minute",
                Unit::Number,
                &[("on time", "turns_on_time_per_minute"), ("all", "turns_per_minute")],
            ),
            plot("Prompt tokens cached", Unit::Share, &[("", "hit_rate")]),
            plot(
                "First token",
                Unit::Millis,
                &[("p50", "ttft_p50"), ("p95", "ttft_p95"), ("longest", "ttft_max")],
            ),
        ]);
    }
    plots(&[
        plot("On time", Unit::Share, &[("requests", "on_time"), ("prompt tokens", "tokens_on_time")]),
        plot("First token", Unit::Millis, &[("p50", "ttft_p50"), ("p95", "ttft_p95"), ("p99", "ttft_p99")]),
        plot(
            "Time per token",
            Unit::Millis,
            &[("p50", "tpot_p50"), ("p95", "tpot_p95"), ("p99", "tpot_p99")],
        ),
    ])
}

/// Plots the repeat whose share on time is in the middle.
fn one_run(point: &Point) -> String {
    let mut runs: Vec<&Run> = point.runs.iter().collect();
    let on_time = |run: &Run| run.metrics.get("on_time").copied().unwrap_or(0.0);
    runs.sort_by(|a, b| on_time(a).total_cmp(&on_time(b)));
    let Some(run) = runs.get(runs.len() / 2) else { return String::new() };
    let line = |name, value: fn(&Slice) -> Option<f64>| Line {
        name,
        points: run.timeline.iter().filter_map(|slice| Some((slice.second, value(slice)?))).collect(),
    };
    let x_label = "Seconds into the run, warm-up included";
    let mut shares = vec![line("on time", |slice| Some(slice.on_time as f64 / slice.requests as f64))];
    let title = match point.level {
        Level::Rate(_) => {
            shares.push(line("served", |slice| Some(slice.served as f64 / slice.requests as f64)));
            "Requests"
        }
        Level::Users(_) => "Answered turns on time",
    };
    let waits = vec![line("p50", |slice| slice.ttft_p50), line("p95", |slice| slice.ttft_p95)];
    let curve =
        Line { name: "", points: (0..).map(f64::from).zip(run.ttft_percentiles.iter().copied()).collect() };
    plots(&[
        Plot { title, x_label, unit: Unit::Share, lines: shares },
        Plot { title: "First token", x_label, unit: Unit::Millis, lines: waits },
        Plot {
            title: "First token by percentile",
            x_label: "Percentile",
            unit: Unit::Millis,
            lines: vec![curve],
        },
    ])
}

pub(crate) fn plots(plots: &[Plot]) -> String {
    format!("<div class=\"plots\">{}</div>\n", plots.iter().map(Plot::render).collect::<String>())
}

pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(cell))).collect::<String>()
        )
    };
    format!(
        "<div class=\"scroll\"><table>\n{}</table></div>\n",
        rows.iter().enumerate().map(row).collect::<String>()
    )
}

pub(crate) fn paragraph(class: &str, text: &str) -> String {
    format!("<p class=\"{class}\">{}</p>\n", escape(text))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::super::report::Errors;
    use super::*;

    #[test]
    fn text_from_outside_stays_text() {
        let markup = || "</title><script>".to_owned();
        let mut report = BenchReport { model: markup(), url: markup(), ..BenchReport::default() };
        report.settings.workload = markup();
        report.add(Point::of(1.0, "on_time", &[0.5]));
        report.points[0].runs[0].errors.insert("500".into(), Errors { count: 1, example: markup() });
        let page = render(&report);
        assert!(!page.contains("<script"));
        assert_eq!(page.matches("&lt;script&gt;").count(), 5);
    }
}
