//! A usage report as a table, as CSV or as JSON.

use crate::ledger::{Dimension, Query, Report, Usage};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    Json,
}

const FIGURES: [&str; 5] = ["requests", "prompt_tokens", "cached_tokens", "output_tokens", "cost"];

impl Format {
    pub fn render(self, report: &Report, query: &Query) -> anyhow::Result<String> {
        match self {
            Self::Table => Ok(table(report, query)),
            Self::Csv => csv(report),
            Self::Json => Ok(serde_json::to_string_pretty(&serde_json::json!({"rows": report}))? + "\n"),
        }
    }
}

/// RFC 3339, for Unix seconds.
pub(super) fn time(seconds: i64) -> String {
    jiff::Timestamp::from_second(seconds).unwrap_or_default().to_string()
}

/// Text that cannot steer a terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn header(report: &Report) -> Vec<String> {
    report.by.iter().map(|dimension| dimension.name()).chain(FIGURES).map(str::to_owned).collect()
}

fn counts(usage: Usage) -> [u64; 4] {
    [usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens]
}

fn csv(report: &Report) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header(report))?;
    for (names, usage) in report.rows() {
        let figures =
            counts(usage).map(|count| count.to_string()).into_iter().chain([usage.cost.to_string()]);
        let cells = report.by.iter().zip(names).map(|(dimension, name)| match dimension {
            Dimension::Month | Dimension::Day | Dimension::Hour => name.clone(),
            _ => spreadsheet_text(name),
        });
        writer.write_record(cells.chain(figures))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Puts an apostrophe before a name that a spreadsheet would run as a formula or turn into a number.
fn spreadsheet_text(name: &str) -> String {
    let name = printable(name);
    let is_formula = name.trim_start().starts_with(['=', '+', '-', '@']);
    // Numbers, sums of money, percentages and dates have many spellings, but few of them have a word.
    let has_word = name.contains(|letter: char| letter.is_alphabetic() && !"eE".contains(letter));
    let is_number = !has_word && name.contains(|letter: char| letter.is_ascii_digit())
        || ["true", "false"].iter().any(|word| name.trim().eq_ignore_ascii_case(word));
    // Where the list separator is a semicolon, one inside a name starts a new cell.
    let name = [";=", ";+", ";-", ";@"]
        .iter()
        .fold(name, |name, start| name.replace(start, &start.replace(';', ";'")));
    if is_formula || is_number { format!("'{name}") } else { name }
}

fn table(report: &Report, query: &Query) -> String {
    let span = match (query.since.map(time), query.until.map(time)) {
        (Some(since), Some(until)) => format!("from {since} until {until}"),
        (Some(since), None) => format!("since {since}"),
        (None, Some(until)) => format!("until {until}"),
        (None, None) => "for all time".into(),
    };
    if report.rows().next().is_none() {
        let whose =
            query.tenant.as_ref().map(|tenant| format!(" for the tenant {tenant:?}")).unwrap_or_default();
        return format!("No usage is recorded{whose} {span}.\n");
    }
    let (names, decimals) = (report.by.len(), cost_decimals(report));
    let line = |names: Vec<String>, usage: Usage| {
        [names, counts(usage).map(grouped).into(), vec![format!("{:.decimals$}", usage.cost)]].concat()
    };
    let shown = |name: &String| if name.is_empty() { "-".into() } else { printable(name) };
    let mut lines = vec![header(report)];
    lines.extend(report.rows().map(|(names, usage)| line(names.iter().map(shown).collect(), usage)));
    let mut total = vec!["total".to_owned()];
    total.resize(names, String::new());
    lines.push(line(total, report.total()));

    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..names + FIGURES.len()).map(width).collect();
    let mut text = format!("Usage {span}\n\n");
    for line in &lines {
        let cells = line.iter().zip(&widths).enumerate().map(|(column, (cell, width))| {
            if column < names { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        text += &cells.collect::<Vec<_>>().join("  ");
        text.push('\n');
    }
    text
}

/// Two, or enough that the smallest cost shows two digits and does not read as nothing.
fn cost_decimals(report: &Report) -> usize {
    let least = report.rows().map(|(_, usage)| usage.cost).filter(|cost| *cost > 0.0).fold(1.0, f64::min);
    ((1.0 - least.log10().floor()) as usize).clamp(2, 12)
}

/// With commas between the thousands.
fn grouped(count: u64) -> String {
    match count / 1000 {
        0 => count.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), count % 1000),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(format: Format, rows: &[(&str, f64)]) -> String {
        let row = |(key, cost): &(&str, f64)| json!({"key": key, "requests": 1, "prompt_tokens": 1_002_003, "cached_tokens": 0, "output_tokens": 4, "cost": cost});
        let query = Query::parse("2026-03-02", "2026-03-09", "key", "").unwrap();
        let report = Report::from_json(query.by.clone(), &rows.iter().map(row).collect::<Vec<_>>()).unwrap();
        format.render(&report, &query).unwrap()
    }

    #[test]
    fn names_in_csv_stay_text_in_a_spreadsheet() {
        for (name, cell) in [
            ("=1+1", "'=1+1"),
            ("50%", "'50%"),
            ("3-4", "'3-4"),
            ("TRUE", "'TRUE"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("-ops", "'-ops"),
            ("+1", "'+1"),
            ("\t=A1", "\u{fffd}=A1"),
            ("a;=A1", "a;'=A1"),
            ("007", "'007"),
            ("12e45678", "'12e45678"),
            ("a,\"b\"", "a,\"b\""),
            ("inf", "inf"),
            ("2026-03-01", "'2026-03-01"),
        ] {
            let text = render(Format::Csv, &[(name, 0.0000002)]);
            let row = csv::Reader::from_reader(text.as_bytes()).records().next().unwrap().unwrap();
            assert_eq!(row, vec![cell, "1", "1002003", "0", "4", "0.0000002"]);
        }
    }

    #[test]
    fn a_table_has_a_total_and_shows_small_costs() {
        let expected = "\
Usage from 2026-03-02T00:00:00Z until 2026-03-09T00:00:00Z

key    requests  prompt_tokens  cached_tokens  output_tokens     cost
-             1      1,002,003              0              4  12.5000
ci            1      1,002,003              0              4   0.0020
total         2      2,004,006              0              8  12.5020
";
        assert_eq!(render(Format::Table, &[("ci", 0.002), ("", 12.5)]), expected);
    }
}
