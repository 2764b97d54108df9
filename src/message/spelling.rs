//! Options in messages, spelled as the caller writes them.
//!
//! A name is spelled when its message is made, so the text around it, such as a key, is never
//! rewritten. The choice holds for the process, because warnings come from any of its threads.

use std::{
    fmt,
    sync::atomic::{AtomicU8, Ordering},
};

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
    OptionName { keyword, value: Value::Any }
}

/// What makes every rank a writer of a checkpoint.
pub(crate) fn distributed() -> String {
    match Caller::current() {
        Caller::Python => option("distributed").on().to_string(),
        _ => format!("{} and {}", option("rank"), option("attempt")),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct OptionName {
    keyword: &'static str,
    value: Value,
}

#[derive(Clone, Copy)]
enum Value {
    Any,
    On,
    Choice(&'static str),
    Number(u64),
}

impl OptionName {
    /// A switch, turned on.
    pub fn on(self) -> Self {
        Self { value: Value::On, ..self }
    }

    /// With one of its choices, which in Rust is a variant of the enum that is named as it is.
    pub fn choice(self, choice: &'static str) -> Self {
        Self { value: Value::Choice(choice), ..self }
    }

    pub fn number(self, number: u64) -> Self {
        Self { value: Value::Number(number), ..self }
    }

    fn spelled(self, caller: Caller) -> String {
        let Self { keyword, value } = self;
        let flag = keyword.replace('_', "-");
        let method = match keyword {
            "cache_dir" => "Cache::builder".to_owned(),
            "cache_size" => ".capacity".to_owned(),
            "trust_mirror" => ".trusted".to_owned(),
            _ => format!(".{keyword}"),
        };
        match (caller, value) {
            (Caller::Command, Value::Any | Value::On) => format!("--{flag}"),
            (Caller::Command, Value::Choice(choice)) => format!("--{flag} {choice}"),
            (Caller::Command, Value::Number(number)) => format!("--{flag} {number}"),
            (Caller::Python, Value::Any) => format!("{keyword}="),
            (Caller::Python, Value::On) => format!("{keyword}=True"),
            (Caller::Python, Value::Choice(choice)) => format!("{keyword}=\"{choice}\""),
            (Caller::Python, Value::Number(number)) => format!("{keyword}={number}"),
            (Caller::Rust, Value::Any) => format!("{method}()"),
            (Caller::Rust, Value::On) => format!("{method}(true)"),
            (Caller::Rust, Value::Choice(choice)) if keyword == "split" => {
                format!("{method}({choice:?})")
            }
            (Caller::Rust, Value::Choice("jsonl")) => format!("{method}(Format::JsonLines)"),
            (Caller::Rust, Value::Choice(choice)) => {
                format!("{method}({}::{})", camel_case(keyword), camel_case(choice))
            }
            (Caller::Rust, Value::Number(number)) => format!("{method}({number})"),
        }
    }
}

impl fmt::Display for OptionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled(Caller::current()))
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
        let cases = [
            (option("cache_size"), [".capacity()", "--cache-size", "cache_size="]),
            (option("drop_last").on(), [".drop_last(true)", "--drop-last", "drop_last=True"]),
            (option("span").number(9), [".span(9)", "--span 9", "span=9"]),
            (
                option("on_late").choice("wait"),
                [".on_late(OnLate::Wait)", "--on-late wait", "on_late=\"wait\""],
            ),
        ];
        for (option, spelled) in cases {
            let callers = [Caller::Rust, Caller::Command, Caller::Python];
            assert_eq!(callers.map(|caller| option.spelled(caller)), spelled);
        }
    }
}
