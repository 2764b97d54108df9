//! Long listings, whose pages are asked for side by side.

use std::time::Duration;

use crate::{
    assert_fails, list, open, samples,
    support::{
        minio::Minio,
        proxy::{Action, Faults, Proxy, Rule},
        store::Store,
    },
};

/// Sorted: in folders, numbered, and with characters that a request must escape.
fn keys(each: usize) -> Vec<String> {
    let of = |n: usize| {
        let odd = ["é", "猫", "a b", "a+b", "a&b=", "%41", "😀"][n % 7];
        [format!("class{}/{n}", n % 9), format!("img_{n:08}.jpg"), format!("{odd}{n}")]
    };
    let mut keys: Vec<_> = (0..each).flat_map(of).collect();
    keys.sort();
    keys
}

/// With pages of 20, and neighbours on either side.
fn store_of(keys: &[String]) -> (Store, Proxy) {
    let store = Store::start();
    keys.iter().for_each(|key| store.put(format!("train/{key}"), ""));
    ["train", "train.txt", "train0/a", "val/a"].into_iter().for_each(|key| store.put(key, ""));
    store.change(|switches| switches.page_size = Some(20));
    let proxy = Proxy::start(store.address(), 0, Faults::default());
    (store, proxy)
}

#[tokio::test]
async fn each_cloud_gives_each_key_once_whatever_it_makes_of_a_place_to_start() {
    let keys = keys(300);
    for (scheme, parameter) in [("s3", "start-after"), ("gs", "start-after"), ("az", "startFrom")] {
        let (store, proxy) = store_of(&keys);
        let source = open(&format!("{scheme}://bucket/train"), proxy.variables());
        assert_eq!(samples(&*source).await, keys, "{scheme}");
        assert!(proxy.reset().listings < 3 * 45, "{scheme}");

        store.change(|switches| switches.ignore_start_after = true);
        assert_eq!(samples(&*source).await, keys, "{scheme}");
        let refusal =
            proxy.add(Rule::new("GET", parameter, Action::Refuse(400, "InvalidArgument")));
        assert_eq!(samples(&*source).await, keys, "{scheme}");
        assert!((1..10).contains(&refusal.caught()), "{scheme}");
    }
}

#[tokio::test]
async fn later_keys_are_listed_while_a_page_hangs() {
    let keys: Vec<_> = (0..1000).map(|n| format!("class{}/{n:04}", n / 100)).collect();
    for ignores in [false, true] {
        let (store, proxy) = store_of(&keys);
        store.change(|switches| switches.ignore_start_after = ignores);
        // The sixth page, in a listing of one page after another.
        let held =
            proxy.add(Rule::new("GET", "token=train%2Fclass0%2F0099", Action::Hold).times(1));
        let source = open("s3://bucket/train", proxy.variables());
        let mut listing = source.list();
        let last_folder = async {
            use futures::TryStreamExt;
            while !listing.try_next().await.unwrap().unwrap().key.starts_with("class9/") {}
        };
        tokio::time::timeout(Duration::from_secs(14), last_folder).await.unwrap();
        proxy.lift(&held);
    }
}

#[tokio::test]
async fn failed_pages_cost_no_key_and_a_refused_one_fails_the_listing() {
    let keys = keys(100);
    let (_store, proxy) = store_of(&keys);
    let source = open("s3://bucket/train", proxy.variables());
    proxy.change(|faults| faults.fail_every_nth_listing = Some(4));
    assert_eq!(samples(&*source).await, keys);

    // More failures in a row than a store that has not answered yet is allowed.
    proxy.set(Faults::default());
    let busy = proxy.add(Rule::new("GET", "token", Action::Refuse(503, "SlowDown")).times(4));
    assert_eq!((samples(&*source).await, busy.caught()), (keys, 4));

    proxy.add(Rule::new("GET", "token", Action::Refuse(403, "AccessDenied")));
    assert_fails!(list(&*source).await, PermissionDenied, "s3://bucket/train");
}

#[tokio::test]
#[ignore = "needs MinIO; run scripts/test"]
async fn minio_gives_each_key_once() {
    let (minio, keys) = (Minio::start(), keys(1400));
    std::thread::scope(|scope| {
        for part in keys.chunks(keys.len() / 4) {
            let minio = &minio;
            scope.spawn(move || {
                part.iter().for_each(|key| minio.put(format!("train/{key}"), vec![]))
            });
        }
    });
    let proxy = Proxy::start(minio.address(), 0, Faults::default());
    assert_eq!(samples(&*open("s3://bucket/train", proxy.variables())).await, keys);
    assert!(proxy.listings() > 5, "nothing was asked for beside the plain pages");
}
