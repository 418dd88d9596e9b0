//! The chart in the docs: cost against size, and for each target a bar beside its peer's.

use super::cpu::Point;
use super::report::{Row, Table, Target, figure};

const WIDTH: f64 = 860.0;
const BARS_START: f64 = 290.0;
const LONGEST_BAR: f64 = 330.0;
const BAR: f64 = 13.0;
const OURS: &str = "#1f6feb";
const THEIRS: &str = "#adb5bd";
/// The corners of the plot.
const LEFT: f64 = 60.0;
const RIGHT: f64 = WIDTH - 80.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 320.0;
/// The instructions from one rule of the plot to the next.
const RULE: usize = 200;

pub(super) fn draw(sizes: &[Point], tables: &[Table]) -> String {
    let (mut body, mut y) = (plot(sizes), BOTTOM + 26.0);
    for table in tables.iter().filter(|table| table.charted) {
        y += 30.0;
        body += &format!(r#"<text x="12" y="{y}" font-weight="bold">{}</text>"#, table.title);
        body += "\n";
        y += 10.0;
        for row in table.rows.iter().filter(|row| row.is_met().is_some()) {
            body += &bars(row, y);
            y += 2.0 * BAR + 10.0;
        }
    }
    let height = y + 6.0;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
{body}</svg>
"##
    )
}

/// Instructions against bytes, which are on a logarithmic scale.
fn plot(sizes: &[Point]) -> String {
    let longest = sizes.last().map_or(2, |point| point.bytes);
    let dearest = sizes.iter().map(|point| point.ours.max(point.ucx)).fold(1.0, f64::max);
    let x = |bytes: usize| LEFT + (RIGHT - LEFT) * (bytes as f64).log(longest as f64);
    let y = |cost: f64| BOTTOM - (BOTTOM - TOP) * cost / dearest;
    let title = "Instructions for one message at both ends, by its length, on the mlx5 model";
    let mut lines = vec![format!(r#"<text x="12" y="24" font-weight="bold">{title}</text>"#)];
    for cost in (0..=dearest as usize).step_by(RULE) {
        let (y, x) = (y(cost as f64), LEFT - 8.0);
        lines.push(format!(
            r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e9ecef"/><text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{cost}</text>"##
        ));
    }
    for bytes in (0..=longest.ilog2()).map(|power| 1 << power) {
        let (x, y) = (x(bytes), BOTTOM + 18.0);
        lines.push(format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{bytes} B</text>"#));
    }
    let mut curve = |label, colour, row: f64, cost: fn(&Point) -> f64| {
        let points = sizes.iter().map(|it| format!("{:.1},{:.1} ", x(it.bytes), y(cost(it))));
        let (points, x, y) = (points.collect::<String>(), LEFT + 12.0, TOP + 18.0 * row);
        lines.push(format!(
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/><path d="M{x} {y}h24" stroke="{colour}" stroke-width="2"/><text x="{x}" y="{y}" dx="30" dy="4">{label}</text>"#
        ));
    };
    curve("UCX", THEIRS, 1.0, |point| point.ucx);
    curve("immring", OURS, 2.0, |point| point.ours);
    lines.join("\n") + "\n"
}

fn bars(row: &Row, y: f64) -> String {
    let ratio = row.ratio();
    let better = if let Target::AtLeast(_) = row.target { "more" } else { "less" };
    let bar = |y: f64, value: f64, colour, label: &str| {
        let width = (LONGEST_BAR * value / ratio.max(1.0)).max(1.0);
        let (x, baseline) = (BARS_START + width + 6.0, y + BAR - 3.0);
        format!(
            r#"<rect x="{BARS_START}" y="{y}" width="{width:.0}" height="{}" fill="{colour}"/><text x="{x:.0}" y="{baseline}" font-size="11">{label}</text>"#,
            BAR - 1.0
        )
    };
    format!(
        "<text x=\"12\" y=\"{}\">{}</text>\n{}\n{}\n",
        y + BAR + 3.0,
        row.work,
        bar(y, ratio, OURS, &format!("immring {}× ({better} is better)", figure(ratio))),
        bar(y + BAR, 1.0, THEIRS, &row.peer),
    )
}
