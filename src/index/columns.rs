//! Whether the shards of a table agree on its columns.

use std::collections::BTreeMap;

use crate::{
    format::shard::Column,
    message::{spelling::option, words::some_of},
};

/// What differs between shards, which come with their keys, in words that follow the folder's name.
/// `partitions` may be in any shard or none.
pub(super) fn difference(shards: &[(&str, Vec<Column>)], partitions: &[String]) -> Option<String> {
    let by_name = |columns: &'_ [Column]| -> BTreeMap<String, Option<String>> {
        let own = columns.iter().filter(|column| !partitions.contains(&column.name));
        own.map(|column| (column.name.clone(), column.kind.clone())).collect()
    };
    let ((first, columns), rest) = shards.split_first()?;
    let mut known: BTreeMap<_, _> =
        by_name(columns).into_iter().map(|(name, kind)| (name, (*first, kind))).collect();
    let select =
        format!("select shards that agree with {} or {}", option("include"), option("exclude"));
    for (key, columns) in rest {
        let columns = by_name(columns);
        let lacks: Vec<_> = known.keys().filter(|name| !columns.contains_key(*name)).collect();
        let adds: Vec<_> = columns.keys().filter(|name| !known.contains_key(*name)).collect();
        if !lacks.is_empty() || !adds.is_empty() {
            let parts =
                [("lacks", lacks), ("adds", adds)].into_iter().filter(|(_, it)| !it.is_empty());
            let parts =
                Vec::from_iter(parts.map(|(what, names)| format!("{what} {}", some_of(names, 8))));
            return Some(format!(
                "holds shards whose columns differ: against {first}, {key} {}; name the columns \
                 that all have with {}, or {select}",
                parts.join(" and "),
                option("columns")
            ));
        }
        for (name, kind) in columns {
            match (known.get_mut(&name)?, kind) {
                ((other, Some(theirs)), Some(own)) if *theirs != own => {
                    return Some(format!(
                        "holds shards whose columns differ: {name} has {theirs} in {other} and \
                         {own} in {key}; {select}"
                    ));
                }
                (entry @ (_, None), own) => *entry = (*key, own),
                _ => {}
            }
        }
    }
    None
}
