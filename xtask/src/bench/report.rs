//! Ratios, their targets, and the tables that show them.

use std::fmt;

/// Prints as Markdown.
pub(super) struct Table {
    pub(super) title: String,
    /// What the rows' `peer` and `baseline` are.
    pub(super) against: &'static str,
    pub(super) charted: bool,
    pub(super) rows: Vec<Row>,
}

pub(super) struct Row {
    pub(super) work: String,
    pub(super) peer: String,
    pub(super) unit: &'static str,
    pub(super) target: Target,
    /// Our figure and the peer's, from each round.
    pub(super) pairs: Vec<(f64, f64)>,
}

/// A bound on our figure divided by the peer's.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// The row is only for comparison.
    None,
    AtMost(f64),
    AtLeast(f64),
    Below(f64),
    /// This far from 1, either way.
    Within(f64),
}

impl Row {
    pub(super) fn once(
        work: &str,
        ours: f64,
        peer: &str,
        theirs: f64,
        unit: &'static str,
        target: Target,
    ) -> Self {
        Self { work: work.into(), peer: peer.into(), unit, target, pairs: vec![(ours, theirs)] }
    }

    fn ratios(&self) -> impl Iterator<Item = f64> {
        self.pairs.iter().map(|(ours, theirs)| ours / theirs)
    }

    pub(super) fn ratio(&self) -> f64 {
        median(self.ratios())
    }

    pub(super) fn is_met(&self) -> Option<bool> {
        let ratio = self.ratio();
        match self.target {
            Target::None => None,
            Target::AtMost(bound) => Some(ratio <= bound),
            Target::AtLeast(bound) => Some(ratio >= bound),
            Target::Below(bound) => Some(ratio < bound),
            Target::Within(margin) => Some((ratio - 1.0).abs() <= margin),
        }
    }
}

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Three significant digits, or all before the point.
pub(super) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

/// A Markdown table that also lines up as plain text. The first line is the heading.
pub(super) fn grid(lines: &[Vec<String>]) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..lines[0].len()).filter_map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    let draw = |line: &Vec<String>| {
        let cells = line.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    [&lines[0], &rule].into_iter().chain(&lines[1..]).map(draw).collect()
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::AtMost(bound) => write!(f, "≤ {bound}"),
            Self::AtLeast(bound) => write!(f, "≥ {bound}"),
            Self::Below(bound) => write!(f, "< {bound}"),
            Self::Within(margin) => write!(f, "1 ± {margin}"),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heading = ["Work", "immring", self.against, "", "Ratio", "Target", ""];
        let mut lines = vec![heading.map(String::from).to_vec()];
        for row in &self.rows {
            let (ours, theirs): (Vec<_>, Vec<_>) = row.pairs.iter().copied().unzip();
            let amount = |values| format!("{} {}", figure(median(values)), row.unit).trim().into();
            let mut ratio = figure(row.ratio());
            if row.pairs.len() > 1 {
                let low = figure(row.ratios().fold(f64::INFINITY, f64::min));
                ratio += &format!(" ({low} to {})", figure(row.ratios().fold(0.0, f64::max)));
            }
            let verdict = row.is_met().map_or("", |met| if met { "met" } else { "MISSED" });
            lines.push(vec![
                row.work.clone(),
                amount(ours),
                row.peer.clone(),
                amount(theirs),
                ratio,
                row.target.to_string(),
                verdict.into(),
            ]);
        }
        write!(f, "## {}\n\n{}", self.title, grid(&lines))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_the_ratios_decides() {
        // The medians of the two sides are equal, but two rounds in three were lost.
        let pairs = vec![(1.0, 2.0), (2.0, 4.0), (8.0, 1.0)];
        let verdict = |target| {
            Row { pairs: pairs.clone(), ..Row::once("", 0.0, "", 0.0, "", target) }.is_met()
        };
        assert_eq!(verdict(Target::AtLeast(0.9)), Some(false));
        assert_eq!(verdict(Target::AtLeast(0.5)), Some(true));
        assert_eq!(verdict(Target::AtMost(0.5)), Some(true));
        assert_eq!(verdict(Target::AtMost(0.4)), Some(false));
        assert_eq!(verdict(Target::Below(0.5)), Some(false));
        assert_eq!(verdict(Target::Within(0.1)), Some(false));
        assert_eq!(verdict(Target::None), None);
    }
}
