//! A store in memory, for the fuzz targets.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt,
    future::{self, BoxFuture},
    stream::{self, BoxStream},
};

use crate::{Content, Object, Request, Result, Source};

pub(super) struct Memory {
    pub name: String,
    pub objects: BTreeMap<String, Bytes>,
}

impl Source for Memory {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let object = |(key, bytes): (&String, &Bytes)| {
            Ok(Object::new(key, bytes.len() as u64, blake3::hash(bytes).to_string()))
        };
        stream::iter(self.objects.iter().map(object).collect::<Vec<_>>()).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        let bytes = &self.objects[&request.key];
        let range = request.range.unwrap_or(0..bytes.len() as u64);
        future::ok(Content::new(bytes.slice(range.start as usize..range.end as usize))).boxed()
    }
}
