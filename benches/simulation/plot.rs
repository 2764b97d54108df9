//! The sweeps as an SVG picture: a panel of utilisation for each, and one of the share replaced.

use crate::{RANKS, RUNGS, Sweep, percent_replaced};

/// Okabe and Ito's, which stay apart for colour-blind readers.
const COLOURS: [&str; RUNGS.len()] = ["#999999", "#e69f00", "#56b4e9", "#009e73", "#000000"];
/// Lines often coincide, so each is thinner than the one that it covers.
const WIDTHS: [f64; RUNGS.len()] = [2.0, 7.0, 5.0, 3.0, 1.2];
const PANEL: (f64, f64) = (240.0, 200.0);
const MARGIN: f64 = 65.0;
const TOP: f64 = 55.0;

/// The `nth` from the left, whose axis goes up to `most`.
struct Panel {
    nth: usize,
    most: f64,
}

pub fn draw(sweeps: &[Sweep]) -> String {
    let (width, legend) =
        (Panel { nth: sweeps.len() + 1, most: 1.0 }.left() - 35.0, TOP + PANEL.1 + 65.0);
    let mut parts = vec![format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {}" font-family="sans-serif" font-size="11"><rect width="100%" height="100%" fill="#fff"/>"##,
        legend + 20.0
    )];
    for (nth, sweep) in sweeps.iter().enumerate() {
        let panel = Panel { nth, most: 1.0 };
        parts.extend(panel.frame(["Utilisation when", sweep.title], |value| format!("{value:.2}")));
        for rung in 0..RUNGS.len() {
            parts.push(panel.line(sweep.rows.iter().map(|row| row[rung].utilisation), rung));
        }
    }
    let (panel, top) = (Panel { nth: sweeps.len(), most: 0.01 }, RUNGS.len() - 1);
    if let Some(sweep) = sweeps.last() {
        let title = ["Replaced, of an allowance of 0.01%, when", sweep.title];
        parts.extend(panel.frame(title, |value| format!("{value:.4}%")));
        parts.push(panel.line(sweep.rows.iter().map(|row| percent_replaced(&row[top])), top));
    }
    for (rung, name) in RUNGS.into_iter().enumerate() {
        let x = MARGIN + 130.0 * rung as f64;
        parts.push(stroke(
            &format!("{x},{legend} {},{legend}", x + 24.0),
            COLOURS[rung],
            WIDTHS[rung],
        ));
        parts.push(text(x + 30.0, legend + 4.0, "start", name));
    }
    parts.join("\n") + "\n</svg>\n"
}

impl Panel {
    fn left(&self) -> f64 {
        MARGIN + (PANEL.0 + MARGIN + 10.0) * self.nth as f64
    }

    fn x(&self, ranks: u64) -> f64 {
        self.left() + PANEL.0 * (ranks as f64).log(RANKS[RANKS.len() - 1] as f64)
    }

    fn y(&self, value: f64) -> f64 {
        TOP + PANEL.1 * (1.0 - value / self.most)
    }

    fn frame(&self, title: [&str; 2], label: impl Fn(f64) -> String) -> Vec<String> {
        let (left, middle, bottom) = (self.left(), self.left() + PANEL.0 / 2.0, self.y(0.0));
        let mut parts = vec![
            text(middle, TOP - 32.0, "middle", title[0]),
            text(middle, TOP - 17.0, "middle", title[1]),
            text(middle, bottom + 34.0, "middle", "ranks"),
        ];
        for value in (0..=4).map(|quarter| self.most * f64::from(quarter) / 4.0) {
            let y = self.y(value);
            parts.push(stroke(&format!("{left},{y:.1} {},{y:.1}", left + PANEL.0), "#dddddd", 1.0));
            parts.push(text(left - 7.0, y + 4.0, "end", &label(value)));
        }
        parts.extend(RANKS.map(|n| text(self.x(n), bottom + 17.0, "middle", &n.to_string())));
        parts
    }

    fn line(&self, values: impl Iterator<Item = f64>, rung: usize) -> String {
        let point = |(ranks, value)| format!("{:.1},{:.1}", self.x(ranks), self.y(value));
        let points: Vec<String> = RANKS.into_iter().zip(values).map(point).collect();
        stroke(&points.join(" "), COLOURS[rung], WIDTHS[rung])
    }
}

fn stroke(points: &str, colour: &str, width: f64) -> String {
    format!(
        r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"/>"#
    )
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}
