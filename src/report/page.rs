//! The report as one page. All text reaches it through `escape`, and it has no script.

use super::{
    Report,
    charts::{self, SHADES},
    epochs::EpochRow,
    sources::SourceRow,
    summary::{CANCELLED, at_least, name},
};
use crate::message::words::{count, number, time};

/// The most rows of a table.
const ROWS: usize = 32;

impl Report {
    /// One page that needs no other file, no script and no network.
    pub fn to_html(&self) -> String {
        let notes: String = self.notes.iter().map(|note| tag("li", note)).collect();
        let verdict = escape(&self.verdict());
        format!(
            r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>tailcut report: {verdict}</title>
<style>
{style}</style>
</head>
<body>
<header><p>tailcut report · {extent}</p><h1>{verdict}</h1></header>
<main>
<ul id="notes">{notes}</ul>
{figures}
{stragglers}{epochs}{steps}{sources}{reads}<div class="pair">{slowest}{replacements}</div>
{lost}</main>
</body>
</html>
"#,
            style = include_str!("page.css"),
            extent = escape(&self.extent()),
            figures = figures(self),
            stragglers = stragglers(self),
            epochs = epochs(self),
            steps = steps(self),
            sources = sources(self),
            reads = reads(self),
            slowest = slowest(self),
            replacements = replacements(self),
            lost = lost(self),
        )
    }
}

fn escape(text: &str) -> String {
    [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&quot;")]
        .iter()
        .fold(text.to_owned(), |text, (plain, escaped)| text.replace(plain, escaped))
}

fn tag(name: &str, text: &str) -> String {
    format!("<{name}>{}</{name}>", escape(text))
}

fn section(id: &str, title: &str, about: &str, body: &str) -> String {
    format!("<section id=\"{id}\">{}{}{body}</section>\n", tag("h2", title), tag("p", about))
}

/// Each column has a title and a class.
fn table<const N: usize>(
    columns: [(&str, &str); N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> String {
    let row = |cell: &str, texts: [String; N]| {
        let cells = columns.iter().zip(texts).map(|((_, class), text)| {
            format!(r#"<{cell} class="{class}">{}</{cell}>"#, escape(&text))
        });
        format!("<tr>{}</tr>\n", cells.collect::<String>())
    };
    let more = match rows.len() {
        0 => return String::new(),
        1..=ROWS => String::new(),
        all => {
            tag("p", &format!("And {} more, which the JSON lists.", number((all - ROWS) as u64)))
        }
    };
    let head = row("th", columns.map(|(title, _)| title.to_owned()));
    let body: String = rows.take(ROWS).map(|texts| row("td", texts)).collect();
    format!("<table>{head}{body}</table>{more}")
}

fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let entry = |(class, text)| format!(r#"<span><i class="{class}"></i>{}</span>"#, escape(text));
    format!(r#"<div class="legend">{}</div>"#, entries.into_iter().map(entry).collect::<String>())
}

fn figures(report: &Report) -> String {
    let Report { timing, reads, replacements, .. } = report;
    let figure = |title, figure: Option<(String, String)>| {
        let (value, about) = figure.unwrap_or(("–".to_owned(), "not recorded".to_owned()));
        format!("<div>{}{}{}</div>", tag("span", title), tag("b", &value), tag("span", &about))
    };
    let lost = (time(timing.time_lost.seconds), format!("{} of the run", report.lost_share()));
    let variation = |(cv, peak)| (format!("{cv:.2}"), format!("{peak:.2} at worst"));
    let p99 = reads.percentiles.iter().find(|at| at.percent == 99.0);
    let p99 = p99.map(|at| (time(at.seconds), format!("of {}", count(reads.count, "read"))));
    let allowed = replacements.allowed.map(|all| format!("of {} allowed", number(all)));
    let figures = [
        figure("Time lost", (timing.steps > 0).then_some(lost)),
        figure("Variation across ranks", timing.cv.zip(timing.peak_cv).map(variation)),
        figure("Read latency, p99", p99),
        figure(
            "Lead over the store",
            report.lead.map(|lead| {
                (
                    time(lead.latest_seconds),
                    format!("at last; usually {}", time(lead.median_seconds)),
                )
            }),
        ),
        figure("Replaced", Some((number(replacements.replaced), allowed.unwrap_or_default()))),
    ];
    format!(r#"<div id="figures">{}</div>"#, figures.concat())
}

fn stragglers(report: &Report) -> String {
    if report.timing.stragglers.is_empty() {
        return String::new();
    }
    let rows = report.timing.stragglers.iter().map(|found| {
        let [kind, cause, slower, lost, when] = found.words();
        [format!("rank {}", found.rank), kind, cause, when, slower, lost]
    });
    let columns = [
        ("Who", "who"),
        ("Kind", ""),
        ("Cause", ""),
        ("When", ""),
        ("Against its peers", "number"),
        ("Time lost", "number"),
    ];
    section("stragglers", "Stragglers", "", &table(columns, rows))
}

fn epochs(report: &Report) -> String {
    let Some((found, why)) = report.bottleneck.as_ref().zip(report.why()) else {
        return String::new();
    };
    let columns = EpochRow::TITLES.map(|title| (title, "number"));
    section(
        "epochs",
        found.cause.headline(),
        &why,
        &table(columns, report.epochs.iter().map(EpochRow::words)),
    )
}

fn steps(report: &Report) -> String {
    let timing = &report.timing;
    if timing.parts.is_empty() {
        return String::new();
    }
    let mut about =
        "An all-reduce makes every rank's iteration equally long, so each rank is shown \
                     by its own time: its wait for data and its compute."
            .to_owned();
    if timing.band > 1 {
        about += &format!(" Each row shows the slowest of {} ranks.", timing.band);
    }
    let shades = SHADES.iter().zip(1..).map(|(from, nth)| (format!("s{nth}"), format!("{from}×")));
    let shades: Vec<_> = shades.collect();
    let shades = shades.iter().map(|(class, text)| (class.as_str(), text.as_str()));
    let mut body = [
        legend(
            [("s0", "like its peers")].into_iter().chain(shades).chain([("outline", "straggler")]),
        ),
        timing.ranks_over_time(),
        legend([
            ("stroke whole", "whole iteration"),
            ("stroke slowest", "slowest rank's own time"),
            ("stroke typical", "typical rank's own time"),
        ]),
        timing.iterations(),
    ]
    .concat();
    if timing.peak_cv.is_some() {
        body += &legend([("stroke cv", "coefficient of variation of own time across ranks")]);
        body += &timing.variation();
    }
    section("steps", "Iteration time by rank", &about, &body)
}

fn sources(report: &Report) -> String {
    if report.sources.is_empty() {
        return String::new();
    }
    let [share, weight, passes, waits, waited] =
        ["Share", "Weight", "Passes", "Waits", "Time waited"].map(|title| (title, "number"));
    let columns = [("Source", "key"), share, weight, passes, waits, waited];
    let about =
        "The share is of the whole run, and the weight is the latest. Waits are all ranks'.";
    section(
        "sources",
        "Sources",
        about,
        &table(columns, report.sources.iter().map(SourceRow::words)),
    )
}

fn reads(report: &Report) -> String {
    let reads = &report.reads;
    let mut about = report.hedging() + ".";
    if reads.count == 0 {
        return section("reads", "Read latency", &about, "");
    }
    if reads.rescued > 0 {
        about += &format!(" {CANCELLED}");
    }
    let side = |hedged: bool, key: String| {
        let percentiles = reads.percentiles.iter().map(|at| {
            let [name, with, without] = at.words();
            format!("<span>{name} {}</span>", tag("b", if hedged { &with } else { &without }))
        });
        let (chart, percentiles) =
            (charts::latencies(&reads.histogram, hedged), percentiles.collect::<String>());
        format!(r#"<div>{key}{chart}<div class="legend">{percentiles}</div></div>"#)
    };
    let with = side(true, legend([("known", "with hedges")]));
    let without =
        side(false, legend([("known", "without hedges"), ("bound", "at least this slow")]));
    section("reads", "Read latency", &about, &format!(r#"<div class="pair">{with}{without}</div>"#))
}

fn slowest(report: &Report) -> String {
    let slowest = &report.slowest_objects;
    let rows = slowest.iter().map(|slow| {
        [name(&slow.key), slow.rank.to_string(), at_least(slow.at_least, slow.seconds)]
    });
    let about = match slowest.len() {
        0 => "No read of the store was recorded.",
        _ => "Each object's slowest read. ≥ marks one that had not ended.",
    };
    let columns = [("Key", "key"), ("Rank", "number"), ("Read", "number")];
    section("slowest", "Slowest objects", about, &table(columns, rows))
}

fn replacements(report: &Report) -> String {
    let all = &report.replacements;
    let mut body = (all.allowed.filter(|&allowed| allowed > 0))
        .map_or_else(String::new, |allowed| meter(all.replaced as f64 / allowed as f64));
    let rows =
        all.by_class.iter().map(|of| [name(&of.class), number(of.missed), number(of.stood_in)]);
    body += &table([("Class", "key"), ("Missed", "number"), ("Stood in", "number")], rows);
    section("replacements", "Replacements", &(report.substitution() + "."), &body)
}

fn lost(report: &Report) -> String {
    if report.timing.steps == 0 {
        return String::new();
    }
    let row = |(lost, how): (f64, &str)| {
        let share = meter(lost / report.timing.seconds.max(1e-9));
        format!("<div>{}{}{share}</div>", tag("b", &time(lost)), tag("span", how))
    };
    let about = format!("Of {} in all.", time(report.timing.seconds));
    section("lost", "Time lost", &about, &report.losses().map(row).concat())
}

fn meter(share: f64) -> String {
    format!(r#"<div class="meter"><div style="width:{:.1}%"></div></div>"#, share.min(1.0) * 100.0)
}
