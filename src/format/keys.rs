//! Key lists as people write them, and the names that are not samples.

use crate::{Error, Result};

/// Folder markers, manifests, and what operating systems and job runners leave lying about.
pub fn is_litter(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key);
    matches!(name, "" | ".DS_Store" | "Thumbs.db" | "_SUCCESS")
        || name.starts_with("._")
        || name.ends_with("_$folder$")
        || name.ends_with(".manifest")
}

/// The entries of a key list: one a line, in UTF-8 or, after a byte order mark, UTF-16.
/// Spaces and tabs around an entry are dropped, unless it starts with `./`: keys may hold them.
pub fn parse_key_list(bytes: &[u8]) -> Result<Vec<String>> {
    let text = super::text::decode(bytes)?;
    if text.contains('\0') {
        return Err(Error::invalid("it holds NUL bytes; give a text file with one key a line"));
    }
    // Lists that were joined with `cat` have a byte order mark at the start of each part.
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}'));
    let entries = lines
        .filter(|line| !line.trim().is_empty())
        .map(|line| if line.starts_with("./") { line } else { line.trim_matches([' ', '\t']) });
    Ok(entries.map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_endings_marks_and_blank_lines_do_not_matter() {
        let plain = "\u{feff}a b\r\n\r\n  \nc/é\rd";
        let utf16: Vec<u8> = plain.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [plain.as_bytes(), &utf16] {
            assert_eq!(parse_key_list(bytes).unwrap(), ["a b", "c/é", "d"]);
        }
    }

    #[test]
    fn stray_spaces_are_dropped_except_after_a_dot_and_a_slash() {
        assert_eq!(parse_key_list(b" a b \t\n./ c ").unwrap(), ["a b", "./ c "]);
    }

    #[test]
    fn a_line_in_another_encoding_is_named() {
        assert!(parse_key_list(b"a\nb\xe9\n").unwrap_err().to_string().contains("line 2"));
    }

    #[test]
    fn litter_is_told_by_the_last_name_alone() {
        for key in [
            "",
            "a/",
            "a/.DS_Store",
            "._1.jpg",
            "a/Thumbs.db",
            "_SUCCESS",
            "a_$folder$",
            "m.manifest",
        ] {
            assert!(is_litter(key), "{key}");
        }
        for key in ["_SUCCESS/a", "a._b", ".hidden", "a/_SUCCESS.txt"] {
            assert!(!is_litter(key), "{key}");
        }
    }
}
