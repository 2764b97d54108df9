//! Options in messages, spelled as the caller writes them.
//!
//! A name is spelled when its message is made, so the text around it, such as a key, is never
//! rewritten. The choice holds for the process, because warnings come from any of its threads.

use std::sync::atomic::{AtomicU8, Ordering};

/// Who reads this process's messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// `.on_late(OnLate::Wait)`
    Rust,
    /// `--on-late wait`
    Command,
    /// `on_late="wait"`
    Python,
}

static CALLER: AtomicU8 = AtomicU8::new(Caller::Rust as u8);

impl Caller {
    /// Spells options for this caller from now on.
    pub fn address(self) {
        CALLER.store(self as u8, Ordering::Relaxed);
    }

    fn current() -> Self {
        [Self::Rust, Self::Command, Self::Python][usize::from(CALLER.load(Ordering::Relaxed))]
    }
}

/// The option that Python calls `keyword`, to be shown in a message.
pub(crate) fn option(keyword: &'static str) -> OptionName {
    OptionName { keyword, caller: Caller::current() }
}

/// What makes every rank a writer of a checkpoint.
pub(crate) fn distributed() -> String {
    match Caller::current() {
        Caller::Python => option("distributed").on(),
        _ => format!("{} and {}", option("rank"), option("attempt")),
    }
}

#[derive(Clone, Copy, derive_more::Display)]
#[display("{}", self.with(""))]
pub(crate) struct OptionName {
    keyword: &'static str,
    caller: Caller,
}

impl OptionName {
    /// A switch, turned on.
    pub fn on(self) -> String {
        match self.caller {
            Caller::Rust => self.with("true"),
            Caller::Command => self.with(""),
            Caller::Python => self.with("True"),
        }
    }

    /// With one of its choices, which in Rust is a variant of the enum that is named as it is.
    pub fn choice(self, choice: &str) -> String {
        match (self.caller, self.keyword, choice) {
            (Caller::Command, ..) => self.with(choice),
            (Caller::Python, ..) | (_, "split", _) => self.with(&format!("{choice:?}")),
            (.., "jsonl") => self.with("Format::JsonLines"),
            _ => self.with(&format!("{}::{}", camel_case(self.keyword), camel_case(choice))),
        }
    }

    pub fn number(self, number: u64) -> String {
        self.with(&number.to_string())
    }

    fn with(self, value: &str) -> String {
        match (self.caller, self.keyword) {
            (Caller::Command, name) => {
                format!("--{} {value}", name.replace('_', "-")).trim_end().to_owned()
            }
            (Caller::Python, name) => format!("{name}={value}"),
            (Caller::Rust, "cache_dir") => format!("Cache::builder({value})"),
            (Caller::Rust, "cache_size") => format!(".capacity({value})"),
            (Caller::Rust, "trust_mirror") => format!(".trusted({value})"),
            (Caller::Rust, name) => format!(".{name}({value})"),
        }
    }
}

fn camel_case(name: &str) -> String {
    let words = name.split('_').filter_map(|word| word.split_at_checked(1));
    words.map(|(first, rest)| first.to_uppercase() + rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_caller_reads_an_option_as_it_would_write_it() {
        let spelled = |keyword, spell: fn(OptionName) -> String| {
            let callers = [Caller::Rust, Caller::Command, Caller::Python];
            callers.map(|caller| spell(OptionName { keyword, caller }))
        };
        assert_eq!(
            spelled("cache_size", |it| it.to_string()),
            [".capacity()", "--cache-size", "cache_size="]
        );
        assert_eq!(
            spelled("drop_last", OptionName::on),
            [".drop_last(true)", "--drop-last", "drop_last=True"]
        );
        assert_eq!(spelled("span", |it| it.number(9)), [".span(9)", "--span 9", "span=9"]);
        assert_eq!(
            spelled("on_late", |it| it.choice("wait")),
            [".on_late(OnLate::Wait)", "--on-late wait", "on_late=\"wait\""]
        );
    }
}
