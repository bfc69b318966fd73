//! Line plots as inline SVG.

use super::metric::{Unit, number};

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 260.0;
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 42.0;

/// Every label is the program's own text, so none needs escaping.
pub(crate) struct Plot {
    pub title: &'static str,
    pub x_label: &'static str,
    pub unit: Unit,
    pub lines: Vec<Line>,
}

pub(crate) struct Line {
    pub name: &'static str,
    pub points: Vec<(f64, f64)>,
}

impl Plot {
    /// Nothing if there are no points.
    pub fn render(&self) -> String {
        let points = || self.lines.iter().flat_map(|line| &line.points);
        if points().next().is_none() {
            return String::new();
        }
        let xs = ticks(points().map(|(x, _)| *x).fold(0.0, f64::max));
        let ys =
            ticks(if self.unit == Unit::Share { 1.0 } else { points().map(|(_, y)| *y).fold(0.0, f64::max) });
        let x = |value: f64| LEFT + (RIGHT - LEFT) * value / xs[xs.len() - 1];
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * value / ys[ys.len() - 1];

        let mut svg = String::new();
        for &tick in &ys {
            let (y, label) = (y(tick), self.unit.show(tick).replace(".0%", "%"));
            svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
            svg +=
                &format!(r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#, LEFT - 8.0, y + 4.0);
        }
        for &tick in &xs {
            svg += &format!(r#"<text x="{:.1}" y="{}">{}</text>"#, x(tick), BOTTOM + 17.0, number(tick));
        }
        svg += &format!(r#"<text x="{}" y="{}">{}</text>"#, LEFT.midpoint(RIGHT), HEIGHT - 6.0, self.x_label);
        let mut legend = String::new();
        for (index, line) in self.lines.iter().enumerate() {
            legend += &format!(r#" <span class="line{index}">{}</span>"#, line.name);
            let path: String =
                line.points.iter().map(|(a, b)| format!("{:.1},{:.1} ", x(*a), y(*b))).collect();
            svg += &format!(r#"<g class="line{index}"><polyline points="{path}"/>"#);
            let radius = if line.points.len() > 20 { 1.5 } else { 3.0 };
            for &(a, b) in &line.points {
                let (x, y, hint) = (x(a), y(b), format!("{} at {}", self.unit.show(b), number(a)));
                svg += &format!(
                    r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}"><title>{hint}</title></circle>"#
                );
            }
            svg += "</g>";
        }
        let (title, legend) = (self.title, if self.lines.len() > 1 { &legend } else { "" });
        format!(
            r#"<figure><figcaption><b>{title}</b>{legend}</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}" text-anchor="middle">{svg}</svg></figure>"#
        )
    }
}

/// Round values from zero to `max` or a little above.
fn ticks(max: f64) -> Vec<f64> {
    let max = if max > 0.0 { max } else { 1.0 };
    let power = 10_f64.powf((max / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|step| max / step <= 6.0);
    let step = step.unwrap_or(10.0 * power);
    (0..=(max / step - 1e-9).ceil() as u32).map(|index| f64::from(index) * step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_cover_the_data() {
        assert_eq!(ticks(17.0), [0.0, 5.0, 10.0, 15.0, 20.0]);
        assert_eq!(ticks(400.0), [0.0, 100.0, 200.0, 300.0, 400.0]);
        assert_eq!(ticks(0.0).last(), Some(&1.0));
    }
}
