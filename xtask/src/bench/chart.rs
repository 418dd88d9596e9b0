//! The chart in the docs: for each target, a bar for immring and one for its peer.

use super::report::{Row, Table, Target, figure};

const WIDTH: f64 = 860.0;
const BARS_START: f64 = 290.0;
const LONGEST_BAR: f64 = 330.0;
const BAR: f64 = 13.0;

pub(super) fn draw(tables: &[Table]) -> String {
    let (mut body, mut y) = (String::new(), 0.0);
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
        bar(y, ratio, "#1f6feb", &format!("immring {}× ({better} is better)", figure(ratio))),
        bar(y + BAR, 1.0, "#adb5bd", &row.peer),
    )
}
