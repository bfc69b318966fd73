//! A plan in words and rows, for the terminal and for the page.

use super::report::{Choice, Estimate, Report};
use crate::lab::bench::metric::{Unit, number};
use crate::lab::bench::text::table;

pub(super) fn render(report: &Report) -> String {
    let mut text = format!("\n{}\n", headline(report));
    text.extend(findings(report).into_iter().map(|line| line + "\n"));
    text += &format!("\n{}\n", table(&rows(report)));
    text.extend(notes(report).into_iter().map(|line| line + "\n"));
    text.extend(report.warnings.iter().map(|warning| format!("warning: {warning}\n")));
    text
}

pub(super) fn headline(report: &Report) -> String {
    let settings = &report.settings;
    format!(
        "{}{} for {} {}, with {} on time",
        replicas(report.replicas.value as u32),
        range(report.replicas),
        number(settings.planned_load),
        settings.unit,
        Unit::Share.show(settings.objective).replace(".0%", "%"),
    )
}

pub(super) fn findings(report: &Report) -> Vec<String> {
    let (settings, fleet) = (&report.settings, replicas(report.capacity.replicas));
    let mut lines = vec![match report.capacity.load {
        Some(load) => format!(
            "The capacity of {fleet} is {} {}{}, which is {:.2} times the present load.",
            number(load.value),
            settings.unit,
            range(load),
            load.value / settings.present_load
        ),
        None => format!("The capacity of {fleet} is too far from this load to be found."),
    }];
    let gains = report.limits.iter().filter_map(|limit| Some((limit.resource.name(), limit.gain?)));
    let gains: Vec<_> = gains.map(|(name, gain)| format!("{name} {:+.0}%", gain * 100.0)).collect();
    if !gains.is_empty() {
        let verdict = match report.limit {
            Some(resource) => format!("The limit is {}.", resource.name()),
            None => "No one resource is the limit.".into(),
        };
        lines.push(format!("{verdict} Doubling each changes capacity by: {}.", gains.join(", ")));
    }
    lines
}

pub(super) fn rows(report: &Report) -> Vec<Vec<String>> {
    let capacity = format!("Capacity, {}", report.settings.unit);
    let heading = ["Fleet", "Replicas", "On time", "Cached", &capacity, "Cost of 1,000 on time"];
    let mut rows = vec![heading.map(String::from).to_vec()];
    rows.extend(report.options.iter().map(row));
    let columns = heading.len() - usize::from(report.settings.replica_hour_price.is_none());
    for row in &mut rows {
        row.resize(columns, "-".into());
    }
    rows
}

fn row(choice: &Choice) -> Vec<String> {
    let label = choice.change.label().to_owned();
    let Some(fleet) = &choice.fleet else { return vec![label, "none found".into()] };
    let replicas = match fleet.prefill_replicas {
        0 => fleet.replicas.to_string(),
        prefill => format!("{prefill} prefill + {}", fleet.replicas - prefill),
    };
    vec![
        label,
        replicas,
        Unit::Share.show(fleet.score.on_time),
        Unit::Share.show(fleet.score.hit_rate),
        fleet.capacity.map_or("-".into(), number),
        fleet.cost_per_request.map_or("-".into(), |cost| number(cost * 1000.0)),
    ]
}

pub(super) fn notes(report: &Report) -> Vec<String> {
    let settings = &report.settings;
    let seeds = if settings.seeds == 1 { "1 seed".into() } else { format!("{} seeds", settings.seeds) };
    let doubt = if settings.profile_doubt > 0.0 {
        format!("and speeds {:.0}% either side of the profile's", settings.profile_doubt * 100.0)
    } else {
        "and take the profile as exact".into()
    };
    vec![
        format!(
            "Simulated: {}, with a growth of {}, on {}.",
            settings.traffic, settings.growth, settings.profile
        ),
        format!(
            "On time is {}a first token within {} plus a cold prefill, and then {} a token.",
            if settings.recorded_targets { "a request's recorded targets, or else " } else { "" },
            Unit::Millis.show(settings.ttft_ms),
            Unit::Millis.show(settings.tpot_ms)
        ),
        format!("Ranges cover {seeds}, {doubt}. The table is of one seed."),
    ]
}

fn replicas(count: u32) -> String {
    if count == 1 { "1 replica".into() } else { format!("{count} replicas") }
}

fn range(estimate: Estimate) -> String {
    match (estimate.low, estimate.high) {
        (Some(low), Some(high)) if low == high => String::new(),
        (Some(low), Some(high)) => format!(" ({} to {})", number(low), number(high)),
        (Some(low), None) => format!(" (from {}, with no upper end found)", number(low)),
        (None, Some(high)) => format!(" (up to {}, with no lower end found)", number(high)),
        (None, None) => " (with no range found)".into(),
    }
}
