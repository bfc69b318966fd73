//! A plan as one HTML file, in the style of `bench`'s.

use super::report::{Point, Report};
use super::text;
use crate::lab::bench::metric::Unit;
use crate::lab::bench::page::{document, paragraph, plots, table};
use crate::lab::bench::plot::{Line, Plot};

pub(super) fn render(report: &Report) -> String {
    let mut body = paragraph("headline", &text::headline(report));
    body.extend(text::findings(report).iter().map(|line| paragraph("finding", line)));
    body.extend(report.warnings.iter().map(|warning| paragraph("warning", &format!("Warning: {warning}."))));
    body += &format!("<h2>What would change it</h2>{}", table(&text::rows(report)));
    body += &format!("<h2>Around the plan</h2>{}", curves(report));
    body.extend(text::notes(report).iter().map(|note| paragraph("note", note)));
    document("plan", &format!("{} {}", report.format, report.version), &report.settings.traffic, &body)
}

fn curves(report: &Report) -> String {
    let settings = &report.settings;
    let shares = |points: &[Point], x: fn(&Point) -> f64| {
        let line = |name, y: fn(&Point) -> f64| Line {
            name,
            points: points.iter().map(|point| (x(point), y(point))).collect(),
        };
        let ends = points.first().into_iter().chain(points.last());
        let objective =
            Line { name: "objective", points: ends.map(|end| (x(end), settings.objective)).collect() };
        vec![
            line("on time", |point| point.score.on_time),
            objective,
            line("cached", |point| point.score.hit_rate),
        ]
    };
    let cost = |point: &Point| {
        let hourly = settings.replica_hour_price? * f64::from(point.replicas);
        let cost = 1000.0 * hourly / (3600.0 * point.score.on_time_per_second);
        // A fleet that has collapsed would flatten the rest of the curve.
        (point.score.on_time >= 0.25).then_some((point.load, cost))
    };
    let load = if settings.unit == "users" {
        "Users, on the needed fleet"
    } else {
        "Requests a second, on the needed fleet"
    };
    plots(&[
        Plot {
            title: "By fleet",
            x_label: "Replicas, at the planned load",
            unit: Unit::Share,
            lines: shares(&report.by_replicas, |point| point.replicas.into()),
        },
        Plot {
            title: "By load",
            x_label: load,
            unit: Unit::Share,
            lines: shares(&report.by_load, |point| point.load),
        },
        Plot {
            title: "Cost of 1,000 on time",
            x_label: load,
            unit: Unit::Number,
            lines: vec![Line { name: "", points: report.by_load.iter().filter_map(cost).collect() }],
        },
    ])
}
