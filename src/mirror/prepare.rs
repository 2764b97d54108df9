//! Makes sure that a store may be written over, and marks it as one primary's mirror.

use std::path::Component;

use crate::{
    Error, Request, Result,
    format::stored::{
        manifest::Manifest,
        mirror_record::{KEY, Record},
    },
    message::spelling::option,
    source::Location,
    source::names::split_name,
    store::{StoreClient, URGENT, Uploader, read_record},
};

/// A folder that is yet to be made, with the links on the way to it resolved.
pub(super) fn resolve(location: Location) -> Result<Location> {
    let Some(path) = location.as_path() else { return Ok(location) };
    let mut real = std::path::PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = real.pop(),
            name => real.push(name),
        }
        real = real.canonicalize().unwrap_or(real);
    }
    real.to_str().map_or(Ok(location.clone()), Location::parse)
}

/// The mirror's record, which is an empty one if it had none. A store without one may hold none of
/// the keys of `protected`, since it could be the real primary.
pub(super) async fn check_and_mark(
    primary: &StoreClient,
    mirror: &StoreClient,
    uploader: &Uploader,
    protected: Option<&Manifest>,
) -> Result<Record> {
    let refuse = |why: &str| {
        let (mirror, primary) = (mirror.name(), primary.name());
        Err(Error::invalid(format_args!("{mirror} cannot be a mirror of {primary}: {why}")))
    };
    let ((from, from_endpoint), (to, to_endpoint)) =
        (split_name(primary.name()), split_name(mirror.name()));
    let inside = below(from, to);
    if from_endpoint == to_endpoint && (inside.is_some() || below(to, from).is_some()) {
        return refuse(match inside.as_deref() {
            Some("") => "it is the primary itself; name another store",
            Some(_) => "it lies in the primary; name a folder outside it",
            None => "the primary lies in it; name a folder beside it",
        });
    }
    if copied_from(primary, KEY).await.is_some_and(|origin| origin == mirror.name()) {
        return refuse("it is the other's primary; name the primary first");
    }
    let record = match read_record(mirror).await? {
        Some(record) => record,
        None => {
            if let Some(manifest) = protected
                && let held = uploader.list("").await?
                && let Some(object) = held.iter().find(|it| manifest.find_object(&it.key).is_some())
                // Another refresh may have begun meanwhile.
                && read_record(mirror).await?.is_none()
            {
                return refuse(&format!(
                    "it holds {} already, which tailcut did not copy there; name the primary first, or allow it to be overwritten with {}",
                    object.key,
                    option("overwrite").on()
                ));
            }
            let empty = Record::new(primary.name(), [].iter());
            let created = uploader.create(KEY, empty.bytes().clone()).await?;
            // Two endpoints, or two mounts, may lead to one store.
            let seen = copied_from(primary, &(inside.unwrap_or_default() + KEY)).await;
            if seen.is_some_and(|origin| origin == primary.name()) {
                uploader.delete(&[KEY.to_owned()]).await?;
                return refuse(
                    "it is the primary, or lies in it, by another name; name another store",
                );
            }
            if created { empty } else { read_record(mirror).await?.unwrap_or(empty) }
        }
    };
    if record.primary() != primary.name() {
        return refuse(&format!(
            "it mirrors {}; name another folder, or delete its {KEY} to start over",
            record.primary()
        ));
    }
    Ok(record)
}

/// The way from a folder to one that lies in it: empty, or ending in `/`.
fn below(top: &str, folder: &str) -> Option<String> {
    let [top, folder] = [top, folder].map(|name| format!("{}/", name.trim_end_matches('/')));
    folder.strip_prefix(&top).map(str::to_owned)
}

/// The primary that the record under this key names, if there is such a record.
async fn copied_from(store: &StoreClient, key: &str) -> Option<String> {
    let bytes = store.read_primary(Request::new(key), URGENT).await.ok()?.bytes;
    Some(Record::parse(bytes).ok()?.primary().to_owned())
}
