//! Opening a dataset of 100,000 objects whose store takes 50 ms for each page of 1,000.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use crate::{
    support::{
        BUCKET,
        proxy::{Faults, Proxy},
        store::Store,
    },
    table::{Goal, Row, Unit},
    workload::{self, each_seed},
};

const OBJECTS: u64 = 100_000;
const PAGE: Duration = Duration::from_millis(50);
const PLAIN: &str = "one page after another";

type Layout = fn(u64) -> String;

const LAYOUTS: [(&str, Layout); 6] = [
    ("100 folders", |n| format!("class_{:03}/img_{:04}.jpg", n % 100, n / 100)),
    ("100 folders, named as ImageNet's", |n| {
        let synset = 1_440_764 + (n % 100).pow(3) * 7_919 % 13_634_377;
        format!("n{synset:08}/n{synset:08}_{}.JPEG", n * 3 / 5)
    }),
    ("3 folders, named as COCO's", |n| {
        format!(
            "{}2017/{:012}.jpg",
            ["test", "train", "train", "train", "val"][n as usize % 5],
            n * 6
        )
    }),
    ("flat hashes", |n| format!("{:.32}.jpg", blake3::hash(&n.to_le_bytes()).to_hex().as_str())),
    ("flat numbers", |n| format!("COCO_train2017_{n:012}.jpg")),
    ("flat Cyrillic", |n| {
        let hash = blake3::hash(&n.to_le_bytes());
        let letter = |byte: &u8| char::from_u32('а' as u32 + u32::from(byte % 32));
        hash.as_bytes()[..12].iter().filter_map(letter).collect()
    }),
];

/// Seconds and requests.
type Cost = (f64, f64);

pub fn run(seeds: u64) -> Vec<Row> {
    let of_layout = |(name, layout): (&str, Layout)| {
        let store = Store::start();
        (0..OBJECTS).for_each(|n| store.put(format!("train/{}", layout(n)), ""));
        let faults = Faults { page_latency: PAGE, ..Faults::default() };
        let proxy = Proxy::start(store.address(), 0, faults);
        let runs = each_seed(seeds, 1, |_| (open(&proxy), page_by_page(&proxy)));
        let row = |measure, unit, figure: fn(Cost) -> f64| {
            Row::new(format!("{name}: {measure}"), unit, Goal::None, &runs, |run| figure(run.0))
                .beside(PLAIN, &runs, |run| figure(run.1))
        };
        let speedup = format!("{name}: times as fast as {PLAIN}");
        [
            Row::new(speedup, Unit::Ratio, Goal::AtLeast(5.0), &runs, |(own, plain)| {
                plain.0 / own.0
            }),
            row("time", Unit::Seconds, |cost| cost.0),
            row("requests", Unit::Count, |cost| cost.1),
        ]
    };
    LAYOUTS.into_iter().flat_map(of_layout).collect()
}

/// With a cold cache, until the manifest is made and saved.
fn open(proxy: &Proxy) -> Cost {
    let scratch = TempDir::new().unwrap();
    let cache = workload::cache_at(scratch.path(), &proxy.endpoint()).open().unwrap();
    let began = Instant::now();
    let data = cache.dataset(workload::root()).open().unwrap();
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!(data.len(), OBJECTS);
    cache.close();
    (seconds, proxy.reset().listings as f64)
}

/// The least that such a listing can take: on one connection, and with nothing parsed but the token.
fn page_by_page(proxy: &Proxy) -> Cost {
    let mut connection = BufReader::new(TcpStream::connect(proxy.address()).unwrap());
    let (began, mut token) = (Instant::now(), None::<String>);
    for pages in 1.. {
        let mut query =
            url::form_urlencoded::Serializer::new("list-type=2&prefix=train/".to_owned());
        query.extend_pairs(token.iter().map(|token| ("continuation-token", token)));
        let request = format!("GET /{BUCKET}?{} HTTP/1.1\r\nHost: store\r\n\r\n", query.finish());
        connection.get_mut().write_all(request.as_bytes()).unwrap();
        let head =
            connection.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let length =
            head.filter_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok()).last();
        let mut body = vec![0; length.unwrap()];
        connection.read_exact(&mut body).unwrap();
        let body = String::from_utf8(body).unwrap();
        let rest = body.rsplit_once("<NextContinuationToken>").map(|(_, rest)| rest);
        token = rest.and_then(|rest| Some(rest.split_once('<')?.0.to_owned()));
        if token.is_none() {
            assert_eq!(pages, OBJECTS / 1000);
            break;
        }
    }
    (began.elapsed().as_secs_f64(), proxy.reset().listings as f64)
}
