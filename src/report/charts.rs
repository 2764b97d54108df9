//! The page's charts, as inline SVG of a bounded size. No user's text goes into them.

use super::{
    reads::{BARS, Bar},
    step_stats::{Interval, StepStats},
};
use crate::message::words::{number, time};

/// The plot's edges in every chart of the run, so that their steps line up.
const LEFT: f64 = 76.0;
const RIGHT: f64 = 1000.0;
const TOP: f64 = 10.0;
/// The multiples of the typical own time at which each shade but the first begins.
pub(super) const SHADES: [f64; 5] = [1.15, 1.4, 2.0, 3.0, 5.0];
const MAX_OUTLINES: usize = 64;

type Plotted = fn(&Interval) -> Option<f64>;

fn svg(title: &str, width: f64, height: f64, body: &str) -> String {
    format!(r#"<svg viewBox="0 0 {width} {height}" role="img" aria-label="{title}">{body}</svg>"#)
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

fn path(class: &str, outline: &str) -> String {
    if outline.is_empty() {
        String::new()
    } else {
        format!(r#"<path class="{class}" d="{outline}"/>"#)
    }
}

fn rectangle(x: f64, y: f64, width: f64, height: f64) -> String {
    format!("M{x:.1} {y:.1}h{width:.1}v{height:.1}h-{width:.1}z")
}

/// A line across the plot, with its value.
fn level(left: f64, right: f64, y: f64, label: &str) -> String {
    path("grid", &format!("M{left} {y:.1}H{right}")) + &text(left - 8.0, y + 4.0, "end", label)
}

/// The least of 1, 2, 5, 10, 20 and so on, or of their tenths, that is `least` or more.
fn round_up(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    power * [1.0, 2.0, 5.0].into_iter().find(|times| times * power >= least).unwrap_or(10.0)
}

impl StepStats {
    fn x(&self, step: u64) -> f64 {
        LEFT + (RIGHT - LEFT) * step as f64 / self.layout.steps.max(1) as f64
    }

    /// Marks where epochs begin, or steps if there is only one.
    fn axis(&self, bottom: f64) -> String {
        let marks: Vec<(u64, String)> = match &self.layout.passes[..] {
            [_] => {
                let every = round_up((self.layout.steps as f64 / 8.0).max(1.0)) as usize;
                let steps = (0..self.layout.steps).step_by(every);
                steps.map(|step| (step, format!("step {}", number(step)))).collect()
            }
            passes => passes.iter().map(|(at, epoch)| (*at, format!("epoch {epoch}"))).collect(),
        };
        let (mut axis, mut free) = (String::new(), 0.0);
        for (x, label) in marks.iter().map(|(step, label)| (self.x(*step), label)) {
            if (free..RIGHT - 60.0).contains(&x) {
                axis += &path("tick", &format!("M{x:.1} {bottom}v16"));
                axis += &text(x + 5.0, bottom + 16.0, "start", label);
                free = x + 90.0;
            }
        }
        axis
    }

    /// A line for each class, from zero up.
    fn lines(
        &self,
        title: &str,
        height: f64,
        lines: &[(&str, Plotted)],
        least: f64,
        label: fn(f64) -> String,
    ) -> String {
        let values = lines.iter().flat_map(|(_, of)| self.parts.iter().filter_map(of));
        let most = values.fold(least, f64::max);
        let every = round_up(most / 4.0);
        let levels = (most / every).ceil();
        let y = |value: f64| TOP + height * (1.0 - value / (levels * every));
        let mut body: String = (0..=levels as u32)
            .map(|nth| f64::from(nth) * every)
            .map(|value| level(LEFT, RIGHT, y(value), &label(value)))
            .collect();
        for (class, of) in lines {
            let (mut outline, mut pen) = (String::new(), 'M');
            for part in &self.parts {
                let (from, to) = (self.x(part.steps.start), self.x(part.steps.end));
                let value = of(part);
                outline.extend(value.map(|at| format!("{pen}{from:.1} {:.1}H{to:.1}", y(at))));
                pen = if value.is_some() { 'L' } else { 'M' };
            }
            body += &path(&format!("line {class}"), &outline);
        }
        svg(title, RIGHT, TOP + height + 22.0, &(body + &self.axis(TOP + height)))
    }

    pub(super) fn iterations(&self) -> String {
        fn timed(seconds: f64) -> Option<f64> {
            (seconds > 0.0).then_some(seconds)
        }
        self.lines(
            "Iteration time over the run",
            120.0,
            &[
                ("whole", |part| timed(part.iteration)),
                ("slowest", |part| timed(part.slowest)),
                ("typical", |part| timed(part.typical)),
            ],
            0.001,
            |seconds| if seconds == 0.0 { "0".to_owned() } else { time(seconds) },
        )
    }

    pub(super) fn variation(&self) -> String {
        let title = "Coefficient of variation across ranks";
        self.lines(title, 70.0, &[("cv", |part| part.cv)], 0.2, |cv| format!("{cv:.2}"))
    }

    /// Ranks down, time across, with an outline around each straggler.
    pub(super) fn ranks_over_time(&self) -> String {
        let ranks = &self.layout.ranks;
        let bands = ranks.len().div_ceil(self.band);
        let height = (256.0 / bands as f64).floor().clamp(4.0, 20.0);
        let y = |band: usize| TOP + height * band as f64;
        let (mut shades, mut labels) = (vec![String::new(); SHADES.len() + 1], String::new());
        let gap = if height >= 8.0 { 2.0 } else { 0.0 };
        for band in 0..bands {
            let shade = |part: &Interval| {
                part.bands[band].map(|times| SHADES.partition_point(|&from| from <= times))
            };
            for run in self.parts.chunk_by(|a, b| shade(a) == shade(b)) {
                let from = self.x(run[0].steps.start).round();
                let to = self.x(run[run.len() - 1].steps.end).round();
                if let Some(shade) = shade(&run[0]) {
                    shades[shade] += &rectangle(from, y(band), to - from, height - gap);
                }
            }
            if band.is_multiple_of((15.0 / height).ceil() as usize) {
                let label = format!("rank {}", ranks[band * self.band]);
                labels += &text(LEFT - 8.0, y(band) + height / 2.0 + 3.0, "end", &label);
            }
        }
        let outlines = self.stragglers.iter().take(MAX_OUTLINES).map(|it| {
            let (from, to) = (self.x(it.steps.start), self.x(it.steps.end));
            rectangle(from, y(it.found.row / self.band), (to - from).max(2.0), height - gap)
        });
        let shades = shades.iter().enumerate().map(|(nth, cells)| path(&format!("s{nth}"), cells));
        let body = shades.collect::<String>() + &path("outline", &outlines.collect::<String>());
        let body = body + &labels + &self.axis(y(bands));
        svg("Each rank's own time over the run", RIGHT + 1.0, y(bands) + 22.0, &body)
    }
}

/// Both axes are logarithmic, since the tail is a few reads in thousands.
pub(super) fn latencies(bars: &[Bar], hedged: bool) -> String {
    let (left, right, height) = (56.0, 480.0, 130.0);
    let most = bars.iter().map(|bar| bar.with_hedges).max().unwrap_or(1);
    let decades = (most as f64).log10().ceil().max(1.0);
    // A single read is half a decade high.
    let y = |count: f64| TOP + height * (decades - count.max(0.3).log10()) / (decades + 0.52);
    let mut body: String = (0..=decades as i32)
        .step_by((decades / 6.0).ceil() as usize)
        .map(|decade| 10f64.powi(decade))
        .map(|count| level(left, right, y(count), &number(count as u64)))
        .collect();
    let width = (right - left) / bars.len().max(8) as f64;
    let every = if bars.len() > 20 { BARS } else { 4.0 };
    for (x, bar) in (0..).map(|nth| left + width * f64::from(nth)).zip(bars) {
        let sides: &[(&str, u64)] = match hedged {
            true => &[("known", bar.with_hedges)],
            false => &[("known", bar.without_hedges), ("bound", bar.without_hedges_at_least)],
        };
        // Side by side, as stacking would mislead on this scale.
        let sides: Vec<_> = sides.iter().filter(|(_, count)| *count > 0).collect();
        let each = width * 0.88 / sides.len().max(1) as f64;
        for (nth, (class, count)) in sides.into_iter().enumerate() {
            let top = y(*count as f64);
            let outline = rectangle(x + each * nth as f64, top, each, TOP + height - top);
            let (count, from) = (number(*count), time(bar.from_seconds));
            body +=
                &format!(r#"<g><title>{count} from {from}</title>{}</g>"#, path(class, &outline));
        }
        if bars.len() < 4 || (bar.from_seconds.log10() * BARS).round() % every == 0.0 {
            let label = match bar.from_seconds {
                seconds @ ..0.0005 => format!("{:.0} µs", seconds * 1e6),
                seconds => time(seconds),
            };
            body += &path("tick", &format!("M{x:.1} {}v5", TOP + height));
            body += &text(x, TOP + height + 18.0, "middle", &label);
        }
    }
    body += &path("tick", &format!("M{left} {}H{right}", TOP + height));
    let title = if hedged { "Read latency with hedges" } else { "Read latency without hedges" };
    svg(title, right + 14.0, TOP + height + 24.0, &body)
}
