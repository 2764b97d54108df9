//! Results go to standard output; progress, warnings and errors to standard error.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    path::Path,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tailcut::internal::{Lock, printable, read_start};
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use super::failure::{Failure, Outcome};

/// Draws nothing unless standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// The library's warnings, while they are being held back.
static HELD: Mutex<Option<Vec<String>>> = Mutex::new(None);

pub fn print(text: impl Display) -> Outcome {
    bytes(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl serde::Serialize) -> Outcome {
    print(serde_json::to_string(value).map_err(Failure::new)?)
}

pub fn bytes(bytes: &[u8]) -> Outcome {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(Failure::stdout)
}

/// Refuses to write over a file of the user's: one that is not empty, and does not start as ours do.
pub fn check_is_ours(path: &Path, start: &str, option: &str) -> Outcome {
    let is_stream = ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|it| path.starts_with(it));
    let found = (path.is_file() && !is_stream).then(|| read_start(path, start.len() as u64));
    match start.as_bytes().starts_with(&found.flatten().unwrap_or_default()) {
        true => Ok(()),
        false => Err(Failure::usage(format_args!(
            "{} holds something else, which would be lost; remove it, or give {option} another name",
            path.display()
        ))),
    }
}

pub fn note(text: impl Display) {
    // In one write, so that the lines of ranks that share a log do not mix.
    let line = printable(&text.to_string()) + "\n";
    let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
}

pub fn warning(text: impl Display) {
    note(format_args!("warning: {text}"));
}

pub fn error(text: impl Display) {
    note(format_args!("error: {text}"));
}

/// A bar that counts `unit` up to `length`, and leaves no trace when it is dropped.
pub fn bar(doing: impl Into<String>, length: u64, unit: &str) -> ProgressBar {
    let template = format!("{{msg}} {{wide_bar}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left");
    show(ProgressBar::new(length), doing.into(), &template)
}

/// The same for bytes, whose number is set later.
pub fn bar_of_bytes(doing: impl Into<String>) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
    show(ProgressBar::no_length(), doing.into(), template)
}

/// A count where the end is not known.
pub fn counter(doing: impl Into<String>, unit: &str) -> ProgressBar {
    let template = format!("{{spinner}} {{msg}}: {{human_pos}} {unit} in {{elapsed}}");
    show(ProgressBar::no_length(), doing.into(), &template)
}

/// Shows only that something is under way.
pub fn spinner(doing: impl Into<String>) -> ProgressBar {
    show(ProgressBar::no_length(), doing.into(), "{spinner} {msg}, {elapsed}")
}

fn show(bar: ProgressBar, doing: String, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = BARS.add(bar).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_message(doing);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

/// Hands over the library's warnings from now on, unless the program has a subscriber of its own.
pub fn on_warning(handle: fn(String)) {
    // Other crates' events may quote a request, signature and all.
    let ours = Targets::new().with_target("tailcut", Level::WARN);
    let subscriber = tracing_subscriber::registry().with(ours).with(Warnings(handle));
    let _ = tracing::subscriber::set_global_default(subscriber);
}

pub fn show_or_hold(message: String) {
    match &mut *HELD.locked() {
        Some(held) => held.push(message),
        None => warning(message),
    }
}

/// Prints the warnings of `work` only if it succeeds, as its error would repeat them.
pub fn warn_unless_failed<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    *HELD.locked() = Some(Vec::new());
    let outcome = work();
    let warnings = HELD.locked().take();
    outcome.inspect(|_| warnings.iter().flatten().for_each(warning))
}

struct Warnings(fn(String));

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| message += &format!("{value:?}"));
        (self.0)(message);
    }
}
