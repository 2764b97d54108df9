//! Brace ranges and lists, as a shell expands them.

use crate::{Error, Result, spelling::option};

/// The largest public datasets have a few hundred thousand shards.
const MAX_NAMES: usize = 1 << 22;
const MAX_BYTES: usize = 1 << 30;
/// Bounds the depth of the recursion.
const MAX_BRACES: usize = 64;

/// Every name that `pattern` stands for, in order: `{000..127}`, `{0..100..10}`, `{a,b}`, nested or
/// side by side. Braces around anything else are part of the name.
pub(crate) fn expand_braces(pattern: &str) -> Result<Vec<String>> {
    (pattern.matches('{').count() <= MAX_BRACES).then(|| expand(pattern)).flatten().ok_or_else(
        || {
            Error::invalid(format_args!(
                "{pattern} has more than {MAX_BRACES} braces or stands for more than {MAX_NAMES} \
             names; name the folder and select with {}",
                option("include")
            ))
        },
    )
}

fn fits(names: usize, each: usize) -> Option<()> {
    (names <= MAX_NAMES && names.checked_mul(each)? <= MAX_BYTES).then_some(())
}

fn expand(pattern: &str) -> Option<Vec<String>> {
    for (open, _) in pattern.match_indices('{') {
        let Some((parts, after)) = group(&pattern[open + 1..]) else { continue };
        let mut middles = Vec::new();
        if let [only] = parts[..] {
            let Some(range) = Numbers::parse(only) else { continue };
            middles = range.spell()?;
        } else {
            for part in parts {
                middles.extend(expand(part)?);
                fits(middles.len(), pattern.len())?;
            }
        }
        let (before, ends) = (&pattern[..open], expand(after)?);
        fits(middles.len().checked_mul(ends.len())?, pattern.len())?;
        let names = middles
            .iter()
            .flat_map(|middle| ends.iter().map(move |end| format!("{before}{middle}{end}")));
        return Some(names.collect());
    }
    Some(vec![pattern.to_owned()])
}

/// The parts between commas up to the closing brace, and what follows it.
fn group(text: &str) -> Option<(Vec<&str>, &str)> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'{' => depth += 1,
            b'}' if depth > 0 => depth -= 1,
            b',' | b'}' if depth == 0 => {
                parts.push(&text[start..at]);
                start = at + 1;
                if byte == b'}' {
                    return Some((parts, &text[start..]));
                }
            }
            _ => {}
        }
    }
    None
}

struct Numbers {
    first: u64,
    last: u64,
    step: u64,
    width: usize,
}

impl Numbers {
    fn parse(text: &str) -> Option<Self> {
        let (first, rest) = text.split_once("..")?;
        let (last, step) = rest.split_once("..").unwrap_or((rest, "1"));
        let padded = [first, last].iter().any(|end| end.len() > 1 && end.starts_with('0'));
        Some(Self {
            first: first.parse().ok()?,
            last: last.parse().ok()?,
            step: step.parse::<u64>().ok()?.max(1),
            width: if padded { first.len().max(last.len()) } else { 0 },
        })
    }

    fn spell(self) -> Option<Vec<String>> {
        let Self { first, last, step, width } = self;
        let steps = first.abs_diff(last) / step;
        fits(usize::try_from(steps).ok()?.checked_add(1)?, width)?;
        let nth = |n| if first <= last { first + n * step } else { first - n * step };
        let padded = |digits: String| "0".repeat(width.saturating_sub(digits.len())) + &digits;
        Some((0..=steps).map(|n| padded(nth(n).to_string())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_and_lists_expand_as_in_a_shell() {
        for (pattern, names) in [
            ("t-{008..010}.tar", "t-008.tar t-009.tar t-010.tar"),
            ("{10..8}", "10 9 8"),
            ("{0..10..5}", "0 5 10"),
            ("{a,b{1..2},}/{x,y}", "a/x a/y b1/x b1/y b2/x b2/y /x /y"),
            ("{id}/{}/{1..2}{", "{id}/{}/1{ {id}/{}/2{"),
            ("plain", "plain"),
        ] {
            assert_eq!(expand_braces(pattern).unwrap().join(" "), names);
        }
    }

    #[test]
    fn a_pattern_for_too_many_names_is_refused() {
        for pattern in ["{0..18446744073709551615}", "{0..9999}{0..9999}", &"{".repeat(100)] {
            assert!(expand_braces(pattern).unwrap_err().to_string().contains(".include()"));
        }
    }
}
