//! What users type is refused or understood.

use crate::{
    Mirror,
    format::braces::expand_braces,
    internal::{Location, parse_key_list, parse_share, parse_size, parse_time},
};

/// Reads the bytes as a key list, a pattern, a location, mirrors, a size, a time and a share.
pub fn typed_text(bytes: &[u8]) {
    let keys = parse_key_list(bytes).unwrap_or_default();
    assert!(keys.iter().all(|key| !key.is_empty() && !key.contains('\n')));
    let text = String::from_utf8_lossy(bytes);
    let (first, rest) = text.split_once('\n').unwrap_or((&text, ""));
    drop((expand_braces(first), parse_size(first), parse_time(first)));
    assert!(parse_share(first).iter().all(|share| (0.0..=1.0).contains(share)));
    Mirror::list(first).iter().for_each(|mirror| drop(mirror.to_string()));
    // A path would be looked up on this machine's disk.
    if let Some(Ok(location)) = first.contains("://").then(|| Location::parse(first)) {
        drop((location.to_string(), location.key_of(rest), location.split_last()));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_seeds_of_typed_text_pass() {
        let seeds = [
            "\u{feff}a/1.jpg\r\n\r\n./ b\n",
            "s3://bucket/train-{000..127}.{tar,tgz}\ns3://bucket/a",
            "https://user@host:8080/a%20b/?c=d#e\nhttps://host:8080/a%20b/f",
            "az://container/a,trusted,endpoint=http://127.0.0.1:1,gs://bucket/b",
            "1.5TiB",
            "1m 250ms",
            "0.01%",
        ];
        crate::fuzz::seeds::try_seeds("typed_text", seeds.map(Vec::from), super::typed_text);
    }
}
