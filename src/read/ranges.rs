//! Reads an object in ranges, several at a time: for shards, downloads and mirrors alike.

use std::{ops::Range, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};

use super::through_group::{GroupRead, Received};
use crate::{
    Request, Result,
    store::{StoreClient, Watch},
    sys::{Task, runtime},
};

/// Where the ranges may come from.
pub(crate) enum ReadFrom {
    Primary,
    WithMirrors,
    WithGroup(GroupRead),
}

pub(crate) struct RangeReader {
    pub store: Arc<StoreClient>,
    /// For the whole object.
    pub request: Request,
    pub needed_at: Duration,
    /// Of the samples that the ranges are for, if any.
    pub watch: Option<Arc<Watch>>,
    pub copies: ReadFrom,
}

impl RangeReader {
    /// One range, or the whole object, in a task that starts now and ends when this is dropped.
    pub fn read(
        self: Arc<Self>,
        range: Option<Range<u64>>,
    ) -> impl Future<Output = Result<Received>> {
        let read = async move {
            let (Self { store, needed_at, .. }, mut request) = (&*self, self.request.clone());
            request.range = range;
            let content = match &self.copies {
                ReadFrom::Primary => store.read_primary(request, *needed_at).await?,
                ReadFrom::WithMirrors => store.read_in_turn(request, *needed_at).await?,
                ReadFrom::WithGroup(grouping) => {
                    let mut permit = store.permit(&request, *needed_at).await;
                    permit.watch = self.watch.clone();
                    return store
                        .read_grouped(&permit, &request, request.range_len(), grouping)
                        .await;
                }
            };
            Ok(Received { content, from_group: false })
        };
        let task = runtime().map(|runtime| Task(runtime.spawn(read)));
        async move { task?.join().await? }
    }

    /// These in their order, with up to `ahead` of them under way.
    pub fn read_all(
        self,
        ranges: impl Iterator<Item = Option<Range<u64>>> + Send,
        ahead: usize,
    ) -> impl Stream<Item = Result<Received>> + Send {
        let reader = Arc::new(self);
        stream::iter(ranges).map(move |range| reader.clone().read(range)).buffered(ahead)
    }
}
