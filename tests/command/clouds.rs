//! What is particular to each cloud's objects and URLs.

use std::io::Write;

use crate::{
    checkpoints::{listed, load, state, state_in},
    support::{
        bytes_of,
        minio::Minio,
        programs::Azurite,
        service::{Reply, Service, ranged},
    },
    user::{TRAIN, User, keys},
};

fn listing(objects: &[(&str, usize, &str)]) -> Reply {
    let entry = |(key, size, more): &(&str, usize, &str)| {
        format!("<Contents><Key>{key}</Key><Size>{size}</Size><ETag>\"a\"</ETag>{more}</Contents>")
    };
    Reply::new(
        200,
        format!(
            "<ListBucketResult>{}</ListBucketResult>",
            objects.iter().map(entry).collect::<String>()
        ),
    )
}

#[test]
fn an_object_that_google_decompresses_is_fetched_whole_and_never_cut() {
    let text = "{\"text\": \"a row\"}\n".repeat(1000);
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(text.as_bytes()).unwrap();
    let (stored, served) = (packed.finish().unwrap().len(), text.clone());
    let store = Service::start(move |request| match request.bucket_and_key().1.as_str() {
        "" => listing(&[("m/_empty", 20, ""), ("m/plain", 5, ""), ("m/rows.jsonl", stored, "")]),
        "m/_empty" => Reply::new(200, "0\r\n\r\n")
            .with("Transfer-Encoding", "chunked")
            .with("x-goog-stored-content-encoding", "gzip")
            .with("x-goog-stored-content-length", "20"),
        "m/plain" => ranged(request, b"bytes").with("ETag", "\"a\""),
        "m/rows.jsonl" => Reply::new(200, served.clone())
            .with("ETag", "W/\"a\"")
            .with("x-goog-stored-content-encoding", "gzip")
            .with("x-goog-stored-content-length", stored.to_string()),
        _ => Reply::error(404, "NoSuchKey", ""),
    });
    let user = User::new().with("GOOGLE_BASE_URL", &store.endpoint());
    for _ in 0..2 {
        let files = state_in(user.run("fetch gs://bucket/m").succeeds().stdout.trim().as_ref());
        assert!(files["rows.jsonl"] == text.as_bytes() && files["plain"] == b"bytes");
        assert!(files["_empty"].is_empty());
    }
    for format in ["files --exclude _empty", "jsonl --include *.jsonl"] {
        user.run(&format!("epoch gs://bucket/m --format {format}"))
            .fails(1, &["rows.jsonl", "gzip", "--keys"]);
    }
    user.write("keys", "rows.jsonl");
    assert_eq!(user.run("ls gs://bucket/m --keys keys").succeeds().lines().len(), 1000);
}

#[test]
fn an_archived_object_is_named_when_its_folder_is_opened() {
    let cold = "<StorageClass>GLACIER</StorageClass>";
    let restored = format!(
        "{cold}<RestoreStatus><RestoreExpiryDate>2099-01-01T00:00:00Z</RestoreExpiryDate></RestoreStatus>"
    );
    for is_refused in [true, false] {
        let (restored, mut probes) = (restored.clone(), 0);
        let store = Service::start(move |request| match request.bucket_and_key().1.as_str() {
            "" if request.header("x-amz-optional-object-attributes") == Some("RestoreStatus") => {
                listing(&[
                    ("d/back.bin", 5, &restored),
                    ("d/cold.bin", 5, cold),
                    ("d/warm.bin", 5, "<StorageClass>GLACIER_IR</StorageClass>"),
                ])
            }
            "d/cold.bin" if is_refused => {
                probes += 1;
                if probes == 1 {
                    Reply::error(500, "", "")
                } else {
                    Reply::error(403, "InvalidObjectState", "")
                }
            }
            _ => ranged(request, b"bytes"),
        });
        let user = User::new().with("AWS_ENDPOINT_URL", &store.endpoint());
        if !is_refused {
            assert_eq!(user.run("ls s3://bucket/d").succeeds().lines().len(), 3);
            continue;
        }
        user.run("ls s3://bucket/d").fails(1, &["d/cold.bin is archived", "restore", "--exclude"]);
        assert_eq!(
            user.run("ls s3://bucket/d --exclude cold.bin").succeeds().lines(),
            ["back.bin", "warm.bin"]
        );
        let said =
            user.run("fetch s3://bucket/d/cold.bin").fails(1, &["archived", "restore"]).stderr;
        assert!(!said.contains("credentials"), "{said}");
    }
}

#[test]
fn a_manifest_is_written_to_a_store_and_replaces_nothing_else() {
    let user = User::new();
    user.upload(8, 10);
    for url in ["s3a://bucket/train/all.manifest", "gs://bucket/m", "az://bucket/m"] {
        let (scheme, _) = url.split_once(':').unwrap();
        user.run(&format!("index {scheme}://bucket/train -o {url}")).succeeds();
        assert_eq!(user.run(&format!("ls {url}")).succeeds().lines(), keys(8));
    }
    for text in ["mine", "the user's own notes"] {
        user.store.put("notes", text);
        user.run(&format!("index {TRAIN} -o s3://bucket/notes"))
            .fails(2, &["notes", "not a manifest"]);
        assert_eq!(user.store.get("notes").unwrap(), text);
    }
    user.run(&format!("index {TRAIN} -o {TRAIN}")).fails(2, &["names no file"]);
    assert_eq!(user.store.get("train"), None);
    user.folder("local", 2, 10);
    user.run("index local -o s3://bucket/m").fails(2, &["local folder"]);
    user.proxy.reset();
    user.run(&format!("index {TRAIN} -o s3://bucket/folder/")).fails(2, &["names no file"]);
    user.run(&format!("index {TRAIN} -o {}/m", user.web())).fails(2, &["can only be read"]);
    assert_eq!(user.proxy.listings(), 0);
}

#[test]
#[ignore = "needs MinIO; run scripts/test"]
fn wrong_credentials_a_wrong_region_and_a_missing_bucket_each_have_their_own_error() {
    let minio = Minio::in_region("us-east-1");
    let user = || User::new().with("AWS_ENDPOINT_URL", &minio.endpoint());
    for (user, bucket, words) in [
        (user().with("AWS_SECRET_ACCESS_KEY", "wrong"), "bucket", "credentials are valid"),
        (user().with("AWS_REGION", "eu-north-1"), "bucket", "set AWS_REGION=us-east-1"),
        (user(), "absent", "bucket does not exist"),
    ] {
        user.write("model.pt", "weights");
        for line in [
            "ls URL",
            "fetch URL",
            "checkpoint put URL 1 model.pt",
            "checkpoint get URL latest out",
        ] {
            let ran = user.run(&line.replace("URL", &format!("s3://{bucket}/run")));
            assert!(ran.status != Some(0) && ran.stderr.contains(words), "{line}: {ran:?}");
        }
    }
}

#[test]
#[ignore = "needs Azurite; run scripts/test"]
fn azurite_serves_datasets_models_and_checkpoints_by_a_key_or_a_connection_string() {
    let azurite = Azurite::start();
    keys(8).iter().for_each(|key| azurite.put(&format!("train/{key}"), "", &bytes_of(key, 100)));
    azurite.put("train/class0", "x-ms-meta-hdi_isfolder: true\r\n", b"");
    let by_key = User::new().with("AZURE_STORAGE_ENDPOINT", &azurite.endpoint());
    let string =
        format!("BlobEndpoint={};SharedAccessSignature={}", azurite.endpoint(), Azurite::sas());
    let hidden =
        ["AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY"];
    let by_string = hidden.iter().fold(User::new(), |user, name| user.with(name, ""));
    let by_string = by_string.with("AZURE_STORAGE_CONNECTION_STRING", &string);
    for (user, root, run) in [
        (&by_key, "abfss://bucket@dummy.dfs.core.windows.net", "a"),
        (&by_string, "abfs://bucket", "b"),
    ] {
        user.run(&format!("index {root}/train -o {root}/train.manifest")).succeeds();
        user.run(&format!("epoch {root}/train.manifest --samples served")).succeeds();
        assert_eq!(user.served("served").len(), 8);
        assert_eq!(
            state_in(user.run(&format!("fetch {root}/train")).succeeds().stdout.trim().as_ref())
                .len(),
            8
        );
        let (saved, store) = (state(user, "one", 20 << 20), format!("{root}/{run}"));
        for name in ["1", "2", "3"] {
            user.run(&format!("checkpoint put {store} {name} one --keep 2")).succeeds();
        }
        user.run(&format!("checkpoint delete {store} 3")).succeeds();
        assert!(listed(user, &store) == "2:committed" && load(user, &store, "latest") == saved);
    }
    azurite.put("train/class0/cold.bin", "x-ms-access-tier: Archive\r\n", b"bytes");
    by_key.run("ls az://bucket/train").fails(1, &["cold.bin is archived"]);
    by_key.run("ls az://absent/train").fails(1, &["bucket does not exist"]);
    by_key
        .with("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
        .run("ls az://bucket/train")
        .fails(1, &["credentials are valid"]);
}
