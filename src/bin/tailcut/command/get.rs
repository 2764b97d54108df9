//! `tailcut get`.

use std::time::Duration;

use tailcut::{
    Format, Refresh, Value,
    blocking::{Cache, Dataset},
    internal::{Location, parse_time},
};

use super::{
    failure::{Failure, Outcome},
    options::{Options, Samples},
    output, words,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    samples: Samples,
    /// The sample's key, as "tailcut ls" prints it, or its full path or URL
    #[arg(required_unless_present = "index", conflicts_with = "index")]
    key: Option<String>,
    /// The sample's number, from 0
    #[arg(long, value_name = "N")]
    index: Option<u64>,
    /// The field to write; image.bytes reaches into a struct [default: data, or else all as JSON]
    #[arg(long, value_name = "NAME")]
    field: Option<String>,
    /// Fail if the sample has not arrived in this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    deadline: Option<Duration>,
}

pub fn run(arguments: &Arguments, options: &Options) -> Outcome {
    let cache = options.cache()?;
    let location = arguments.samples.dataset.to_str().and_then(|text| Location::parse(text).ok());
    let data = open(&cache, location.as_ref(), arguments, options)?;
    let index = arguments.index.unwrap_or_default();
    let key = match &arguments.key {
        Some(text) => Some(key_of(text, &data, location)),
        None => data.key(index),
    };
    let sample = match (key, arguments.deadline) {
        (Some(key), Some(deadline)) => data.get_within(&key, deadline)?,
        (Some(key), None) => data.get(&key)?,
        (None, _) => data.get_index(index)?,
    };
    let field = arguments.field.as_deref().unwrap_or("data");
    if arguments.field.is_none() && sample.value(field).is_none() {
        let fields = sample.values().map(|(name, value)| (name.to_owned(), value.clone()));
        return output::bytes((Value::Struct(fields.collect()).to_json() + "\n").as_bytes());
    }
    let bytes = sample.field(field).ok_or_else(|| {
        let names: Vec<_> = sample.values().map(|(name, _)| name).collect();
        Failure::usage(format_args!(
            "{} has no field \"{}\"; its fields are: {}",
            sample.key(),
            field,
            names.join(", ")
        ))
    })?;
    // An array that is not the sample itself is one column among others, and so is shown as JSON.
    match sample.value(field) {
        Some(array @ Value::Array { .. })
            if !matches!(data.format(), Format::Npy | Format::Tokens) =>
        {
            output::bytes(array.to_json().as_bytes())
        }
        _ => output::bytes(&bytes),
    }
}

/// A web server has no listing, but one key is all the list that this command needs.
fn open(
    cache: &Cache,
    location: Option<&Location>,
    Arguments { samples, key, .. }: &Arguments,
    options: &Options,
) -> Outcome<Dataset> {
    let on_the_web = location.is_some_and(|location| location.as_str().starts_with("http"));
    // A key names its shard, and so its split.
    match (options.dataset(cache, samples, key.is_some()), key) {
        (Err(failure), Some(key)) if failure.is_usage() && on_the_web && samples.keys.is_none() => {
            let open = |object: &str| {
                let keys = Some(vec![object.to_owned()]);
                options.open(cache.dataset(&samples.dataset), keys, Refresh::Auto)
            };
            // A '#' may belong to a file's name, or follow a shard's.
            let shard = key.split_once('#').and_then(|(shard, _)| open(shard).ok());
            shard.filter(|data| data.format() != Format::Files).map_or_else(|| open(key), Ok)
        }
        (opened, _) => opened,
    }
}

/// What names no sample comes back fit for an error message.
fn key_of(text: &str, data: &Dataset, location: Option<Location>) -> String {
    if data.index_of(text).is_some() {
        return text.to_owned();
    }
    // A manifest's keys are below its store, not below the manifest. A store's name may go on
    // with its endpoint.
    let stores = [data.name(), data.name().split(' ').next().unwrap_or_default()];
    (location.into_iter())
        .chain(stores.into_iter().filter_map(|name| Location::parse(name).ok()))
        .find_map(|root| match text.split_once('#').filter(|_| data.format() != Format::Files) {
            // In a web address, the row would be dropped as a fragment.
            Some((shard, row)) => Some(format!("{}#{row}", root.key_of(shard).ok()?)),
            None => root.key_of(text).ok(),
        })
        .unwrap_or_else(|| words::without_secrets(text))
}
