//! Gives the recognition of a folder the side files that it asks for.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};

use super::Objects;
use crate::{
    Error, Format, Request, Result,
    format::{
        folder::{self, FolderPlan, FolderRequest, Halt, Inputs, Need, Unselected},
        stored::manifest::{Entry, Manifest},
    },
    source::is_on_the_web,
    store::{StoreClient, URGENT},
};

const AT_ONCE: usize = 32;

/// The starts of side files, by their keys.
pub(super) type SideFiles = HashMap<String, Bytes>;

impl Objects {
    /// One round. An error names the folder.
    pub(super) fn recognise(
        &self,
        wanted: &FolderRequest,
        is_local: bool,
        read: &SideFiles,
    ) -> Result<FolderPlan, Halt> {
        let selects = |key: &str| self.listing.as_ref().is_some_and(|it| it.selection.takes(key));
        let listing = self.listing.as_ref().map(|listing| Unselected {
            beside: &listing.beside,
            selects: &selects,
            is_a_part: listing.selection.is_a_part(),
            shows_hidden: listing.selection.shows_hidden(),
        });
        let (objects, root) = (&self.selected, &self.selected.about().root);
        let inputs = Inputs {
            objects,
            listing,
            read,
            request: wanted,
            is_local,
            is_on_the_web: is_on_the_web(root),
        };
        folder::recognise(inputs).map_err(|halt| match halt {
            Halt::Refused(error) => {
                Halt::Refused(Error::new(error.kind(), format_args!("{root} {error}")))
            }
            needs => needs,
        })
    }

    /// A selected object, or a side file of the listing.
    pub(super) fn find(&self, key: &str) -> Option<Entry<'_>> {
        let mut manifests =
            [&self.selected].into_iter().chain(self.listing.as_ref().map(|it| &it.beside));
        manifests.find_map(|manifest| manifest.entry(manifest.find_object(key)?))
    }

    /// The dataset of a key list that is plainly one of files, which needs nothing more.
    pub(super) fn as_files(&self, wanted: &FolderRequest) -> Result<Option<Manifest>> {
        match self.recognise(wanted, false, &SideFiles::new()) {
            Ok(plan @ FolderPlan { format: Format::Files, .. }) => {
                wanted.reading(Format::Files, Vec::new())?;
                let is_all = plan.objects.is_none();
                Ok(Some(if is_all { self.selected.clone() } else { self.planned(&plan)? }))
            }
            Err(Halt::Refused(error)) => Err(error),
            _ => Ok(None),
        }
    }
}

/// The plan for these objects, and what was read for it. Call this on tailcut's runtime.
pub(super) async fn plan(
    store: &Arc<StoreClient>,
    objects: &Objects,
    wanted: &FolderRequest,
) -> Result<(FolderPlan, SideFiles)> {
    let (mut read, is_local) = (SideFiles::new(), store.name().starts_with('/'));
    loop {
        let needs = match tokio::task::block_in_place(|| objects.recognise(wanted, is_local, &read))
        {
            Ok(plan) => return Ok((plan, read)),
            Err(Halt::Refused(error)) => return Err(error),
            Err(Halt::Needs(needs)) => needs,
        };
        let request = |Need { key, bytes }| {
            let whole =
                objects.find(&key).map_or_else(|| Request::new(&key), |it| Request::of(&it));
            let request = whole.part(0..bytes);
            async move { Ok::<_, Error>((key, store.read_in_turn(request, URGENT).await?.bytes)) }
        };
        let reads: Vec<_> = needs.into_iter().map(request).collect();
        let answers: SideFiles =
            futures::stream::iter(reads).buffer_unordered(AT_ONCE).try_collect().await?;
        read.extend(answers);
    }
}
