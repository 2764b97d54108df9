//! Where credentials come from, and that they go nowhere else. All of them are made up.

use std::{collections::BTreeMap, fs, process::Command, sync::Arc, time::Duration};

use futures::future::try_join_all;
use tailcut::{Request, Result, Source};
use tempfile::TempDir;

use crate::{
    assert_fails, list, open, samples,
    support::{
        AZURE_KEY, GOOGLE_TOKEN, SECRET_KEY,
        proxy::{Action, Faults, Proxy, Rule},
        service::{Reply, Service},
        store::{Canned, Store},
    },
    try_open,
};

/// A user with an empty home folder, and a store that takes only the access key `right`.
struct User {
    home: TempDir,
    store: Store,
    options: BTreeMap<String, String>,
}

impl User {
    fn new() -> Self {
        let (home, store) = (tempfile::tempdir().unwrap(), Store::start());
        fs::create_dir(home.path().join(".aws")).unwrap();
        store.put("a", "bytes");
        store.change(|switches| switches.access_key = Some("right".into()));
        let path = home.path().to_str().unwrap().to_owned();
        let mut user = Self { home, options: store.variables(), store };
        for name in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"]
        {
            user.set(&format!("AWS_{name}"), "");
        }
        user.set("HOME", &path);
        user.set("PATH", &path);
        user
    }

    fn set(&mut self, name: &str, value: &str) {
        self.options.insert(name.into(), value.into());
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.home.path().join(name), text).unwrap();
    }

    fn write_token(&self, token: &str) {
        let keys = "[default]\naws_access_key_id = right\naws_secret_access_key = hunter2";
        self.write(".aws/credentials", &format!("{keys}\naws_session_token = {token}\n"));
    }

    fn open(&self) -> Arc<dyn Source> {
        open("s3://bucket", self.options.clone())
    }

    async fn read(&self) -> Result<bytes::Bytes> {
        Ok(try_open("s3://bucket", self.options.clone())?.read(Request::new("a")).await?.bytes)
    }
}

const PRINT_KEYS: &str = r#"echo '{"Version":1,"AccessKeyId":"right","SecretAccessKey":"s"}'"#;

#[tokio::test]
async fn keys_in_the_default_profile_are_used_before_the_metadata_service() {
    let (mut user, metadata) = (User::new(), Store::start());
    user.set("AWS_EC2_METADATA_DISABLED", "false");
    user.set("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.endpoint());
    user.write_token("any");
    assert_eq!(user.read().await.unwrap(), "bytes");
    assert_eq!(metadata.requests(), 0);
}

#[tokio::test]
async fn with_no_credentials_the_error_lists_their_sources() {
    let (mut user, metadata) = (User::new(), Store::start());
    user.set("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata.endpoint());
    for (disabled, requests) in [("true", 0), ("false", 1)] {
        user.set("AWS_EC2_METADATA_DISABLED", disabled);
        assert_fails!(
            user.read().await,
            PermissionDenied,
            "bucket/a",
            "AWS_ACCESS_KEY_ID",
            "~/.aws"
        );
        assert_eq!((metadata.requests(), user.store.requests()), (requests, 0));
    }
}

#[tokio::test]
async fn a_container_role_is_used_with_a_token_from_a_file_or_a_variable_or_none() {
    let keys = r#"{"AccessKeyId":"right","SecretAccessKey":"s","Token":"t","Expiration":"2099-01-01T00:00:00Z"}"#;
    let (service, mut user) = (Service::start(move |_| Reply::new(200, keys)), User::new());
    user.write("token", "from-a-file\n");
    let file = user.home.path().join("token");
    user.set("AWS_CONTAINER_CREDENTIALS_FULL_URI", &service.endpoint());
    for (variable, value, sent) in [
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "", "GET /"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "given", "authorization: given\r\n"),
        (
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            file.to_str().unwrap(),
            "authorization: from-a-file\r\n",
        ),
    ] {
        user.set(variable, value);
        assert_eq!(user.read().await.unwrap(), "bytes");
        assert_eq!(service.asked(sent), 1, "{sent}");
    }
    // Opening sends no request.
    user.set("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://elsewhere.invalid/keys");
    assert_fails!(try_open("s3://bucket", user.options), InvalidInput, "FULL_URI", "loopback");
}

#[tokio::test]
async fn keys_that_are_still_valid_serve_while_their_renewal_fails() {
    let user = User::new();
    let soon =
        humantime::format_rfc3339_seconds(std::time::SystemTime::now() + Duration::from_secs(110));
    let keys = PRINT_KEYS.replace("}", &format!(",\"Expiration\":\"{soon}\"}}"));
    user.write(
        "keys",
        &format!(
            "[ -e \"$HOME/ran\" ] && : > \"$HOME/failed\" && exit 1\n: > \"$HOME/ran\"\n{keys}"
        ),
    );
    user.write(".aws/config", "[default]\ncredential_process = /bin/sh \"$HOME/keys\"");
    let (source, mut after_the_failure) = (user.open(), 0);
    while after_the_failure < 5 {
        source.read(Request::new("a")).await.unwrap();
        after_the_failure += u32::from(user.home.path().join("failed").exists());
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    // Once they are refused, the program's failure is one to wait out.
    user.store.change(|switches| switches.access_key = Some("other".into()));
    assert_fails!(
        source.read(Request::new("a")).await,
        Unavailable,
        "could not be renewed",
        "credential_process"
    );
}

#[tokio::test]
async fn a_refusal_that_the_next_try_passes_is_no_error_in_any_cloud() {
    let store = Store::start();
    let proxy = Proxy::start(store.address(), 0, Faults::default());
    store.put("a", "bytes");
    for url in ["s3://bucket", "gs://bucket", "az://bucket"] {
        let source = open(url, proxy.variables());
        for (times, status, code) in [(1, 403, "AccessDenied"), (2, 400, "ExpiredToken")] {
            let rule = proxy.add(Rule::new("GET", "", Action::Refuse(status, code)).times(times));
            assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, "bytes");
            assert_eq!(rule.caught(), times);
        }
    }
}

#[tokio::test]
async fn an_expired_token_is_replaced_from_the_file_or_reported() {
    let mut user = User::new();
    let proxy = Proxy::start(user.store.address(), 0, Faults::default());
    user.set("AWS_ENDPOINT_URL", &proxy.endpoint());
    user.write_token("first-token");
    let source = user.open();
    source.read(Request::new("a")).await.unwrap();

    user.store.change(|switches| switches.session_token = Some("second-token".into()));
    let message = assert_fails!(source.read(Request::new("a")).await, PermissionDenied, "expired");
    assert!(!message.contains("first-token"));
    assert_eq!(proxy.reset().gets, 4, "a refusal in mid-run is tried twice more");

    user.write_token("second-token");
    try_join_all((0..50).map(|_| source.read(Request::new("a")))).await.unwrap();
    assert!(proxy.gets() <= 100);

    user.store.change(|switches| switches.session_token = Some("third-token".into()));
    user.write_token("third-token");
    assert_eq!(samples(&*source).await, ["a"]);
}

#[tokio::test]
async fn a_named_profile_gives_keys_region_and_endpoint() {
    let mut user = User::new();
    let endpoint = user.store.endpoint();
    user.store.change(|switches| switches.region = Some("eu-north-1".into()));
    user.write(
        ".aws/credentials",
        "[lab]\n  # new\naws_access_key_id=right\naws_secret_access_key=a/b=",
    );
    user.set("AWS_PROFILE", "lab");
    user.set("AWS_REGION", "");
    user.set("AWS_DEFAULT_REGION", "");
    user.set("AWS_ENDPOINT_URL", "");
    for setting in ["endpoint_url", "services = own\n[services own]\ns3 =\n  endpoint_url"] {
        user.write(
            ".aws/config",
            &format!("[profile lab]\nregion = eu-north-1\n{setting} = {endpoint}"),
        );
        // Checked first, so that a mistake cannot send a request anywhere else.
        assert_eq!(user.open().name(), format!("s3://bucket at {endpoint}"));
        assert_eq!(user.read().await.unwrap(), "bytes");
    }
    user.set("AWS_ENDPOINT_URL", &endpoint);
    user.set("AWS_PROFILE", "typo");
    assert_fails!(user.read().await, InvalidInput, "\"typo\"");
}

#[tokio::test]
async fn a_profile_that_cannot_be_read_is_an_error_while_it_might_name_the_store() {
    let mut user = User::new();
    user.set("AWS_ACCESS_KEY_ID", "right");
    user.set("AWS_SECRET_ACCESS_KEY", "secret");
    user.set("AWS_PROFILE", "typo");
    assert_eq!(user.read().await.unwrap(), "bytes");
    user.set("AWS_ENDPOINT_URL", "");
    // Opening sends no request.
    let opened = try_open("s3://bucket", user.options).map(drop);
    assert_fails!(opened, InvalidInput, "\"typo\"", "AWS_ENDPOINT_URL");
}

#[tokio::test]
async fn a_credential_process_runs_once_for_many_reads() {
    let user = User::new();
    user.write("keys", &format!("echo run >> \"$HOME/runs\"\n{PRINT_KEYS}"));
    user.write(".aws/config", "[default]\ncredential_process = /bin/sh \"$HOME/keys\"");
    let source = user.open();
    try_join_all((0..50).map(|_| source.read(Request::new("a")))).await.unwrap();
    assert_eq!(fs::read_to_string(user.home.path().join("runs")).unwrap(), "run\n");
    drop(source);

    for script in ["echo hunter2", "echo hunter2 >&2; exit 3"] {
        user.write("keys", script);
        let message = assert_fails!(user.read().await, PermissionDenied, "credential_process");
        assert!(!message.contains("hunter2"));
    }
}

#[tokio::test]
async fn single_sign_on_goes_through_the_aws_program() {
    let user = User::new();
    user.write(".aws/config", "[default]\nsso_session = lab");
    assert_fails!(user.read().await, PermissionDenied, "install the AWS CLI");
    user.write("script", &format!("#!/bin/sh\n[ \"$2\" = export-credentials ] && {PRINT_KEYS}"));
    // Copied by a child: a file that this process wrote may still be open in another test's fork,
    // and then cannot be run.
    let copy = Command::new("install").args(["script", "aws"]).current_dir(&user.home).status();
    assert!(copy.unwrap().success());
    assert_eq!(user.read().await.unwrap(), "bytes");
}

#[tokio::test]
async fn a_public_bucket_needs_no_credentials() {
    let mut user = User::new();
    user.store.change(|switches| switches.access_key = None);
    user.set("AWS_SKIP_SIGNATURE", "true");
    assert_eq!(user.read().await.unwrap(), "bytes");
}

#[tokio::test]
async fn damaged_settings_are_errors_and_not_panics() {
    let mut user = User::new();
    user.write(".aws/credentials", "[default\nhunter2");
    assert!(!assert_fails!(user.read().await, InvalidInput, "credentials").contains("hunter2"));
    user.set("AWS_ACCESS_KEY_ID", "right\n");
    assert_fails!(user.read().await, PermissionDenied, "AWS_SECRET_ACCESS_KEY");
    user.set("AWS_SECRET_ACCESS_KEY", "s");
    assert_eq!(user.read().await.unwrap(), "bytes");
    for name in ["AWS_SESSION_TOKEN", "AWS_REGION", "AWS_CA_BUNDLE"] {
        user.set(name, "a\nb");
        assert_fails!(user.read().await, InvalidInput, name);
        user.set(name, "");
    }
}

#[tokio::test]
async fn secrets_in_a_url_are_sent() {
    let store = Store::start();
    store.put("a", "bytes");
    for (url, sent) in [
        (format!("http://me:hunter2@{}/bucket/a", store.address()), "Basic bWU6aHVudGVyMg=="),
        (format!("{}/bucket/a?token=hunter2", store.endpoint()), "/bucket/a?token=hunter2"),
        ("az://bucket/a?sv=1&sig=hunter2".into(), "sig=hunter2"),
    ] {
        store.change(|switches| switches.demand = Some(sent.into()));
        let (parent, key) = tailcut::internal::Location::parse(&url).unwrap().split_last().unwrap();
        let settings = tailcut::internal::Settings { threads: 1, options: store.variables() };
        assert_eq!(
            parent.open(&settings).unwrap().read(Request::new(key)).await.unwrap().bytes,
            "bytes"
        );
    }
}

#[tokio::test]
async fn no_error_or_name_holds_a_secret() {
    let (refusing, broken) = (Store::start(), Canned::start(""));
    refusing.change(|switches| switches.demand = Some("the impossible".into()));
    for endpoint in [refusing.endpoint(), broken.endpoint()] {
        let mut options = crate::support::variables(&endpoint);
        options.insert("AWS_SESSION_TOKEN".into(), "hunter2".into());
        let web = endpoint.replace("://", "://me:hunter2@") + "/bucket?token=hunter2";
        let urls = ["s3://bucket", "gs://bucket", "az://bucket", "az://bucket?sig=hunter2", &web];
        let texts = futures::future::join_all(urls.map(|url| async {
            let source = open(url, options.clone());
            let read = source.read(Request::new("a")).await.unwrap_err();
            let listed = list(&*source).await.unwrap_err();
            format!("{} {read:?} {listed:?}", source.name())
        }));
        for text in texts.await {
            for secret in
                ["hunter2", "bWU6", "Signature", "SharedKey", SECRET_KEY, GOOGLE_TOKEN, AZURE_KEY]
            {
                assert!(!text.contains(secret), "{text}");
            }
        }
    }
}

#[tokio::test]
async fn prefixes_of_one_bucket_that_are_opened_together_ask_for_credentials_together() {
    let user = User::new();
    user.write("keys", &format!("echo >> \"$HOME/asked\"\n{PRINT_KEYS}"));
    user.write(".aws/config", "[default]\ncredential_process = /bin/sh \"$HOME/keys\"");
    let prefix = |nth| {
        user.store.put(format!("{nth}/a"), "bytes");
        open(&format!("s3://bucket/{nth}"), user.options.clone())
    };
    for source in Vec::from_iter((0..40).map(prefix)) {
        assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, "bytes");
    }
    assert!(fs::read(user.home.path().join("asked")).unwrap().len() < 20);
}
