//! Brace ranges and lists, as a shell expands them.

use crate::{Error, Result, message::spelling::option};

/// The largest public datasets have a few hundred thousand shards.
const MAX_NAMES: usize = 1 << 22;
const MAX_BYTES: usize = 1 << 30;
/// Bounds the depth of the recursion.
const MAX_BRACES: usize = 64;

/// Every name that `pattern` stands for, in order: `{000..127}`, `{0..100..10}`, `{a,b}`, nested or
/// side by side. Braces around anything else are part of the name.
pub fn expand_braces(pattern: &str) -> Result<Vec<String>> {
    let most = MAX_NAMES.min(MAX_BYTES / pattern.len().max(1));
    let names = (pattern.matches('{').count() <= MAX_BRACES).then(|| expand(pattern, most));
    names.flatten().ok_or_else(|| {
        Error::invalid(format_args!(
            "{pattern} has more than {MAX_BRACES} braces or stands for more than {MAX_NAMES} \
             names; name the folder and select with {}",
            option("include")
        ))
    })
}

/// The parts of the first braces that expand, with what comes before and after them.
fn first_choice(pattern: &str) -> Option<(&str, Vec<&str>, &str)> {
    pattern.match_indices('{').find_map(|(open, _)| {
        let (parts, after) = group(&pattern[open + 1..])?;
        let expands = parts.len() > 1 || numbers(parts[0]).is_some();
        expands.then_some((&pattern[..open], parts, after))
    })
}

/// Whether any of its braces expand.
pub(crate) fn has_braces(pattern: &str) -> bool {
    pattern.matches('{').count() > MAX_BRACES || first_choice(pattern).is_some()
}

/// `None` if there are more than `most`.
fn expand(pattern: &str, most: usize) -> Option<Vec<String>> {
    let Some((before, parts, after)) = first_choice(pattern) else {
        return (most > 0).then(|| vec![pattern.to_owned()]);
    };
    let middles = match parts[..] {
        [range] => numbers(range).filter(|all| all.size_hint().0 <= most)?.collect(),
        _ => parts.into_iter().try_fold(Vec::new(), |mut all, part| {
            all.extend(expand(part, most - all.len())?);
            Some(all)
        })?,
    };
    let ends = expand(after, most / middles.len())?;
    let names = |middle| ends.iter().map(move |end| format!("{before}{middle}{end}"));
    Some(middles.iter().flat_map(names).collect())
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

/// What `first..last` or `first..last..step` stands for.
fn numbers(text: &str) -> Option<impl Iterator<Item = String>> {
    let (first, rest) = text.split_once("..")?;
    let (last, step) = rest.split_once("..").unwrap_or((rest, "1"));
    let is_padded = [first, last].iter().any(|end| end.len() > 1 && end.starts_with('0'));
    let width = if is_padded { first.len().max(last.len()) } else { 0 };
    let [first, last, step] = [first, last, step].map(|it| it.parse::<u64>().ok());
    let (first, last, step) = (first?, last?, step?.max(1));
    let nth = move |n: u64| if first <= last { first + n * step } else { first - n * step };
    let padded = move |digits: String| "0".repeat(width.saturating_sub(digits.len())) + &digits;
    Some((0..=first.abs_diff(last) / step).map(move |n| padded(nth(n).to_string())))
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
