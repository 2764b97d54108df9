//! Paths, URLs and the entries of key lists.

use std::{fs, os::unix::fs::symlink};

use tailcut::internal::{Location, Settings};

use crate::assert_fails;

fn parse(text: &str) -> Location {
    Location::parse(text).unwrap()
}

#[test]
fn a_folder_has_one_name_however_it_is_reached() {
    let temporary = tempfile::tempdir().unwrap();
    let top = temporary.path().canonicalize().unwrap().to_str().unwrap().to_owned();
    fs::create_dir(format!("{top}/my data")).unwrap();
    symlink("my data", format!("{top}/link")).unwrap();
    symlink("my data", format!("{top}/other")).unwrap();
    for text in
        [format!("{top}/./my data/"), format!("{top}/link"), format!("file://{top}/my%20data")]
    {
        assert_eq!(parse(&text).as_str(), format!("{top}/my data"));
    }
    assert!(parse("not/there").as_path().unwrap().is_absolute());

    let root = parse(&format!("{top}/link"));
    for line in ["a/1", "./a/1", "TOP/link/a/1", "TOP/other/a/1", "file://TOP/my%20data/a/1"] {
        assert_eq!(root.key_of(&line.replace("TOP", &top)).unwrap(), "a/1");
    }
    for line in
        ["../a", "a/../../b", "TOP/my data2/a", "TOP/link/../a", "s3://bucket/a", "a//b", ""]
    {
        assert_fails!(root.key_of(&line.replace("TOP", &top)), InvalidInput);
    }
}

#[test]
fn a_link_to_a_file_keeps_its_name() {
    let top = tempfile::tempdir().unwrap();
    fs::write(top.path().join("0a1b"), "").unwrap();
    symlink("0a1b", top.path().join("train.tar")).unwrap();
    let (parent, name) =
        parse(top.path().join("train.tar").to_str().unwrap()).split_last().unwrap();
    assert_eq!(
        (parent.as_path(), &*name),
        (Some(&*top.path().canonicalize().unwrap()), "train.tar")
    );
    assert!(parse("/").split_last().is_none());
}

#[test]
fn a_wrong_url_is_refused_without_its_secrets() {
    for text in [
        "",
        "s3://",
        "s3:///train",
        "s3:/bucket",
        "s3://my bucket",
        "s3://bucket//train",
        "gs://bucket/../other",
        "ftp://me:hunter2@host/a",
        "s3://key:hunter2/x@bucket/a",
        "s3://bucket/a?X-Amz-Signature=hunter2",
        "http://",
        "http:///a/b",
        "http://me:hunter2@host:port/a?token=hunter2",
        "http://host:port/a?mail=a@b&token=hunter2",
        "file://relative/path",
    ] {
        assert!(!assert_fails!(Location::parse(text), InvalidInput).contains("hunter2"), "{text}");
    }
}

#[test]
fn settings_do_not_show_their_values() {
    let options = [("aws_secret_access_key".into(), "hunter2".into())].into();
    assert!(!format!("{:?}", Settings { options, ..Settings::default() }).contains("hunter2"));
}

#[cfg(not(feature = "cloud"))]
#[test]
fn a_bucket_needs_the_cloud_feature() {
    assert_fails!(Location::parse("s3://bucket"), InvalidInput, "cargo feature");
}

#[cfg(feature = "cloud")]
#[test]
fn a_url_is_shown_one_way_without_credentials_and_parses_back() {
    for (text, shown) in [
        ("S3://bucket/train/", "s3://bucket/train"),
        ("gs://bucket/", "gs://bucket"),
        ("s3://bucket/100% #1?", "s3://bucket/100% #1?"),
        ("az://box/a?sv=1&sig=hunter2", "az://box/a"),
        ("https://me:hunter2@HOST:443/a b/?token=hunter2#top", "https://host/a%20b"),
        ("http://host:81/", "http://host:81"),
    ] {
        assert_eq!(parse(text).to_string(), shown);
        assert_eq!(parse(shown).as_str(), shown);
        assert!(!format!("{:?}", parse(text)).contains("hunter2"));
    }
}

#[cfg(feature = "cloud")]
#[test]
fn a_url_splits_into_its_parent_and_a_key() {
    for (text, parent, key) in [
        ("s3://bucket/a/b%20c", "s3://bucket/a", "b%20c"),
        ("az://box/a?sig=1", "az://box", "a"),
        ("http://host/a/b%20c?token=1", "http://host/a", "b c"),
        ("http://host/a", "http://host", "a"),
    ] {
        let (found, name) = parse(text).split_last().unwrap();
        assert_eq!((found.as_str(), name.as_str()), (parent, key));
        assert_eq!(found.key_of(text).unwrap(), key);
    }
    assert!(parse("s3://bucket").split_last().is_none());
    assert!(parse("http://host").split_last().is_none());
    for line in ["s3://bucket/train2/a", "s3://bucket2/train/a", "gs://bucket/train/a", "/train/a"]
    {
        assert_fails!(parse("s3://bucket/train").key_of(line), InvalidInput, line);
    }
}

#[cfg(feature = "cloud")]
#[test]
fn a_store_is_named_with_its_endpoint_or_account_and_opened_without_a_request() {
    let store = crate::support::store::Store::start();
    for url in ["s3://bucket/a", "gs://bucket/a", "az://bucket/a"] {
        let name = format!("{url} at {}", store.endpoint());
        assert_eq!(crate::open(url, store.variables()).name(), name);
    }
    assert_eq!(store.requests(), 0);
    let mut options = store.variables();
    options.remove("AWS_ENDPOINT_URL");
    options.insert("aws_endpoint_url".into(), store.address().to_string());
    assert_fails!(crate::try_open("s3://bucket", options), InvalidInput, "AWS_ENDPOINT_URL");
}

#[cfg(feature = "cloud")]
#[test]
fn other_tools_spellings_and_the_hubs_urls_have_one_form_each() {
    let abfss = "abfss://box@lab.dfs.core.windows.net/a";
    for (typed, form, below) in [
        ("s3a://bucket/a/", "s3://bucket/a", "S3A://bucket/a/b"),
        ("gcs://bucket/a", "gs://bucket/a", "gs://bucket/a/b"),
        ("abfs://box/a", "az://box/a", "abfss://box/a/b"),
        ("abfs://box@Lab.dfs.core.windows.net/a?sig=hunter2", abfss, "az://box/a/b"),
        ("wasbs://box@lab.blob.core.windows.net/a", abfss, &format!("{abfss}/b")),
        ("hf://models/o/n.5@main/a/", "hf://o/n.5/a", "hf://o/n.5/a/b"),
        (
            "hf://datasets/o/n@refs/pr/3/a",
            "hf://datasets/o/n@refs%2Fpr%2F3/a",
            "hf://datasets/o/n@refs%2Fpr%2F3/a/b",
        ),
        (
            "hf://datasets/o/n@~parquet",
            "hf://datasets/o/n@refs%2Fconvert%2Fparquet",
            "hf://datasets/o/n@refs/convert/parquet/b",
        ),
    ] {
        let location = Location::parse(typed).unwrap();
        assert_eq!((location.as_str(), Location::parse(form).unwrap().as_str()), (form, form));
        assert_eq!(location.key_of(below).unwrap(), "b");
        assert_fails!(location.key_of("hf://datasets/o/n@other/a/b"), InvalidInput, form);
    }
    assert_fails!(
        Location::parse(abfss).unwrap().key_of("abfss://box@other.dfs.core.windows.net/a/b"),
        InvalidInput
    );
    for wrong in [
        "hf://gpt2",
        "hf://datasets/o",
        "hf://o/n@",
        "hf://o/n@../x",
        "hf://o/n/../x",
        "hf://me:hunter2@o/n",
        "hf://o/n?token=hunter2",
        "abfss://hunter2@elsewhere.example/a",
    ] {
        assert!(
            !assert_fails!(Location::parse(wrong), InvalidInput, "not a valid location")
                .contains("hunter2")
        );
    }
}
