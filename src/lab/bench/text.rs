//! A report in words and rows, for the terminal and for the page.

use std::collections::BTreeMap;
use std::io::Write;

use super::metric::{METRICS, Unit, number};
use super::report::{BenchReport, Capacity, Point};

pub(super) fn render(report: &BenchReport) -> String {
    let mut text = format!("\n{}\n\n", table(&rows(report)).trim_end());
    for line in
        errors(report).into_iter().chain(spread(report)).chain([yardstick(report)]).chain(capacity(report))
    {
        text += &line;
        text.push('\n');
    }
    text
}

/// A reader who has gone, as after `| head`, is no error.
pub(crate) fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// A heading row, then a row for each figure that any level of load has.
pub(super) fn rows(report: &BenchReport) -> Vec<Vec<String>> {
    let row = |label: &str, cell: &dyn Fn(&Point) -> String| {
        [label.to_owned()].into_iter().chain(report.points.iter().map(cell)).collect()
    };
    let mut rows = vec![
        row(level_label(report), &|point| number(point.level.value())),
        row(if report.is_closed_loop() { "Turns counted" } else { "Requests counted" }, &|point| {
            point.runs.iter().map(|run| run.requests).sum::<usize>().to_string()
        }),
    ];
    for metric in
        METRICS.iter().filter(|m| report.points.iter().any(|point| point.summary.contains_key(m.key)))
    {
        let show = |value| metric.unit.show(value);
        rows.push(row(metric.label, &|point| match point.summary.get(metric.key) {
            None => "-".into(),
            Some(spread) if show(spread.min) == show(spread.max) => show(spread.median),
            Some(spread) => {
                let farthest = (spread.max - spread.median).max(spread.median - spread.min);
                format!("{} ±{}", show(spread.median), show(farthest))
            }
        }));
    }
    rows
}

pub(super) fn level_label(report: &BenchReport) -> &'static str {
    if report.is_closed_loop() { "Users" } else { "Requests a second" }
}

pub(crate) fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("{text:<0$}", width(0)),
        _ => format!("   {text:>0$}", width(column)),
    };
    rows.iter()
        .map(|row| row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n")
        .collect()
}

pub(super) fn errors(report: &BenchReport) -> Vec<String> {
    let mut lines = Vec::new();
    for point in &report.points {
        let mut kinds = BTreeMap::new();
        for (kind, errors) in point.runs.iter().flat_map(|run| &run.errors) {
            let (count, _) = kinds.entry(kind).or_insert((0, &errors.example));
            *count += errors.count;
        }
        for (kind, (count, example)) in kinds {
            lines.push(format!("At {}, {count} failed ({kind}): {example}", point.level));
        }
    }
    lines
}

pub(super) fn yardstick(report: &BenchReport) -> String {
    let settings = &report.settings;
    let prefill = if settings.prefill_us_per_token > 0.0 { " plus an allowance for prefill" } else { "" };
    let mut text = format!(
        "On time: the first token within {}{prefill}, then {} a token.",
        Unit::Millis.show(settings.ttft_ms),
        Unit::Millis.show(settings.tpot_ms),
    );
    if report.is_closed_loop() {
        text += " A turn that fails is sent again, and its wait counts from the first try.";
    }
    if settings.speed != 1.0 {
        text += &format!(" Times are simulated, at {} times the clock.", number(settings.speed));
    }
    text
}

pub(super) fn spread(report: &BenchReport) -> Option<String> {
    let repeats = report.points.first().map(|point| point.runs.len()).filter(|repeats| *repeats > 1)?;
    Some(format!("Each figure is the median of {repeats} runs, ± the distance to the farthest."))
}

pub(super) fn capacity(report: &BenchReport) -> Option<String> {
    let Capacity { met, missed } = report.capacity?;
    let found = match (met.map(number), missed.map(number)) {
        (Some(met), Some(missed)) => format!("{met} requests/s ({missed} missed)"),
        (Some(met), None) => format!("at least {met} requests/s"),
        (None, missed) => format!("below {} requests/s", missed?),
    };
    Some(format!("Capacity at {}% on time: {found}", number(report.settings.objective * 100.0)))
}
