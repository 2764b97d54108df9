//! A store of your own behind the cache: here a table in memory, whose first answer for some rows
//! stalls and for others fails. tailcut hedges the former and retries the latter.
//!
//! `cargo run --example source`

use std::{
    collections::{BTreeMap, HashSet},
    sync::Mutex,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt};
use tailcut::{
    BoxFuture, BoxStream, Bytes, Content, Error, ErrorKind, Object, Request, Result, Source,
    blocking::Cache,
};

struct Table {
    rows: BTreeMap<String, Bytes>,
    asked: Mutex<HashSet<String>>,
}

impl Source for Table {
    /// The cache tells stores apart by this name.
    fn name(&self) -> &str {
        "table://example/squares"
    }

    /// Rows that can change would each need a version, such as a revision number.
    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let objects = self.rows.iter().map(|(key, row)| Ok(Object::new(key, row.len() as u64, "")));
        futures::stream::iter(objects).boxed()
    }

    /// One attempt, which must not block its thread. It is dropped if a hedge wins.
    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        async move {
            let Request { key, range, .. } = request;
            let error = |kind, what| Error::new(kind, format_args!("{key} in the table {what}"));
            let first = self.asked.lock().unwrap().insert(key.clone());
            if first && key.ends_with("13") {
                return Err(error(ErrorKind::Unavailable, "is locked"));
            }
            let millis = if first && key.ends_with("42") { 30_000 } else { 10 };
            tokio::time::sleep(Duration::from_millis(millis)).await;

            let row =
                self.rows.get(&key).ok_or_else(|| error(ErrorKind::NotFound, "is missing"))?;
            match range {
                None => Ok(Content::new(row.clone())),
                Some(range) if range.start <= range.end && range.end <= row.len() as u64 => {
                    Ok(Content::new(row.slice(range.start as usize..range.end as usize)))
                }
                Some(_) => Err(error(ErrorKind::Changed, "is shorter than it was")),
            }
        }
        .boxed()
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rows = (0..1000_u64).map(|n| (format!("{n:03}"), (n * n).to_string().into())).collect();
    let scratch = tempfile::tempdir()?;
    let cache = Cache::builder(scratch.path()).capacity(64 << 20).open()?;
    let data = cache.dataset_from(Table { rows, asked: Mutex::default() }).open()?;
    println!("row 012 holds {:?}", data.get("012")?.data());

    let mut loader = data.loader().seed(7).batch_size(50).epochs(2).build()?;
    for epoch in 0..2 {
        let began = Instant::now();
        loader.epoch(epoch).try_for_each(|batch| batch.map(drop))?;
        println!("epoch {epoch} took {:.0?}: {:?}", began.elapsed(), loader.stats());
    }
    cache.close();
    Ok(())
}
