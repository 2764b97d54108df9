//! Which objects under a root the user means.

use globset::{GlobBuilder, GlobSet};

use crate::{Error, Result, format::braces::expand_braces};

/// The user's globs.
#[derive(Debug, Clone, Default)]
pub(crate) struct Patterns {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

/// The serialised fields name a saved listing. Those of the first release keep their bytes.
#[derive(Clone, Default, serde::Serialize)]
pub(crate) struct Selection {
    include: Vec<String>,
    /// The part of the dataset's own name that is a pattern.
    within: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    exclude: Vec<String>,
    /// A key must match one glob of each.
    #[serde(skip)]
    wanted: Vec<GlobSet>,
    #[serde(skip)]
    unwanted: GlobSet,
    /// The cache folder, where it lies inside the dataset's.
    #[serde(skip)]
    own_prefix: Option<String>,
}

impl Selection {
    pub fn new(patterns: &Patterns, own_prefix: Option<String>) -> Result<Self> {
        let Patterns { include, exclude } = patterns.clone();
        let wanted = if include.is_empty() { Vec::new() } else { vec![compile(&include, false)?] };
        // As in a .gitignore, the name of a folder stands for all that is in it.
        let and_below = |glob: &String| {
            let glob = glob.trim_start_matches("./").trim_end_matches('/');
            [glob.to_owned(), format!("{glob}/*")]
        };
        let unwanted = compile(&Vec::from_iter(exclude.iter().flat_map(and_below)), false)?;
        Ok(Self { include, within: None, exclude, wanted, unwanted, own_prefix })
    }

    /// Narrows it to a pattern as a shell reads it, where `*` stops at `/`.
    pub fn within(mut self, pattern: &str) -> Result<Self> {
        self.wanted.push(compile(&[pattern.to_owned()], true)?);
        Ok(Self { within: Some(pattern.to_owned()), ..self })
    }

    /// Whether it has this key, be that a sample's or not.
    pub fn takes(&self, key: &str) -> bool {
        !self.is_the_caches(key) && self.includes(key) && !self.excludes(key)
    }

    pub(super) fn is_the_caches(&self, key: &str) -> bool {
        self.own_prefix.as_ref().is_some_and(|prefix| key.starts_with(prefix))
    }

    pub(super) fn includes(&self, key: &str) -> bool {
        self.wanted.iter().all(|globs| globs.is_match(key))
    }

    pub(super) fn excludes(&self, key: &str) -> bool {
        self.unwanted.is_match(key)
    }

    pub(super) fn is_everything(&self) -> bool {
        self.wanted.is_empty() && self.exclude.is_empty()
    }

    /// Whether the user said that only a part is meant.
    pub(super) fn is_a_part(&self) -> bool {
        !self.include.is_empty()
    }

    /// Whether a pattern spells out the start of a hidden name, as a shell wants it.
    pub(super) fn shows_hidden(&self) -> bool {
        let parts = self.include.iter().chain(&self.within).flat_map(|glob| glob.split('/'));
        parts.into_iter().any(crate::format::folder::names::is_hidden)
    }

    /// Follows "none of them".
    pub(super) fn in_words(&self) -> String {
        let wanted = self.within.clone().unwrap_or_else(|| self.include.join(" or "));
        match (wanted.is_empty(), self.exclude.join(" or ")) {
            (false, unwanted) if unwanted.is_empty() => format!("matches {wanted}"),
            (false, unwanted) => format!("matches {wanted} and not {unwanted}"),
            (true, unwanted) => format!("is left without {unwanted}"),
        }
    }
}

fn compile(patterns: &[String], as_a_shell: bool) -> Result<GlobSet> {
    let wrong = |error: globset::Error| {
        Error::invalid(format_args!("an exclude or include pattern is wrong: {error}"))
    };
    let mut globs = GlobSet::builder();
    for pattern in patterns {
        let expanded = expand_braces(pattern)?;
        if expanded.len() > MAX_GLOBS {
            return Err(Error::invalid(format_args!(
                "{pattern} stands for more than {MAX_GLOBS} patterns; use a wildcard"
            )));
        }
        for glob in expanded {
            globs
                .add(GlobBuilder::new(&glob).literal_separator(as_a_shell).build().map_err(wrong)?);
        }
    }
    globs.build().map_err(wrong)
}

/// Each takes a few KiB once it is compiled.
const MAX_GLOBS: usize = 1 << 17;
