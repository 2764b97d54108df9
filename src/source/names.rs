//! What stores' names say of each other.

/// Those under which a key is a path. A store of the user's own may mean anything by its name.
const OF_FOLDERS: [&str; 7] = ["/", "s3://", "gs://", "az://", "hf://", "http://", "https://"];

/// The path or URL in a source's name, and its endpoint if that is not the cloud's own.
pub(crate) fn split_name(name: &str) -> (&str, &str) {
    name.rsplit_once(" at ").filter(|_| !name.starts_with('/')).unwrap_or((name, ""))
}

/// The name of each folder that a store lies in, with the way down from it, which ends in a slash.
pub(crate) fn folders_above(name: &str) -> impl Iterator<Item = (String, String)> {
    let path = split_name(name).0;
    let top = OF_FOLDERS.iter().find(|start| path.starts_with(**start)).map(|start| start.len());
    let slashes = path.match_indices('/').filter(move |(at, _)| top.is_some_and(|top| *at >= top));
    slashes.map(move |(at, _)| {
        (format!("{}{}", &path[..at], &name[path.len()..]), format!("{}/", &path[at + 1..]))
    })
}

/// The way down from one store to another that lies in it.
pub(crate) fn way_down(above: &str, below: &str) -> Option<String> {
    below.strip_prefix(split_name(above).0)?.strip_prefix('/')?;
    folders_above(below).find(|(name, _)| name == above).map(|(_, way)| way)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_lies_in_the_folders_above_it_at_the_same_endpoint() {
        let way = |above, below| way_down(above, below);
        assert_eq!(way("s3://b", "s3://b/img/train").as_deref(), Some("img/train/"));
        assert_eq!(way("s3://b/i at http://e", "s3://b/i/t at http://e").as_deref(), Some("t/"));
        assert_eq!(way("/data", "/data/a at b").as_deref(), Some("a at b/"));
        for (above, below) in [
            ("s3://b/img", "s3://b/img"),
            ("s3://b/img", "s3://b/img2/train"),
            ("s3://b/i", "s3://b/i/t at http://e"),
            ("s3://b/i at http://e", "s3://b/i/t at http://f"),
            ("own", "own/other"),
        ] {
            assert_eq!(way(above, below), None, "{below}");
        }
    }
}
