//! Google's and Azure's kinds of identity, against token services that the tests play.

use std::{collections::BTreeMap, fs};

use serde_json::json;
use tailcut::Request;

use crate::{
    assert_fails, open, samples,
    support::{
        service::{Reply, Service},
        store::Store,
    },
    try_open,
    writing::Setup,
};

/// A store that takes only requests with this text, and variables with these changes.
fn demanding(text: &str, changes: &[(&str, &str)]) -> (Store, BTreeMap<String, String>) {
    let store = Store::start();
    store.put("a", "bytes");
    store.change(|switches| switches.demand = Some(text.into()));
    let mut options = store.variables();
    options.extend(changes.iter().map(|(name, value)| (name.to_string(), value.to_string())));
    (store, options)
}

#[tokio::test]
async fn a_federated_or_impersonated_google_account_is_found_where_gcloud_keeps_it() {
    let tokens = Service::start(|request| match request.words[1].as_str() {
        "/v1/token" => Reply::new(
            200,
            r#"{"access_token":"federated","token_type":"Bearer","issued_token_type":"urn:ietf:params:oauth:token-type:access_token","expires_in":3600}"#,
        ),
        "/refused" => Reply::new(400, r#"{"error":"invalid_grant","error_description":"hunter2"}"#),
        _ => {
            Reply::new(200, r#"{"accessToken":"impersonated","expireTime":"2099-01-01T00:00:00Z"}"#)
        }
    });
    let (folder, at) = (tempfile::tempdir().unwrap(), tokens.endpoint());
    let (subject, file) =
        (folder.path().join("subject"), folder.path().join("application_default_credentials.json"));
    fs::write(&subject, "hunter2").unwrap();
    let federated = |path: &str| {
        json!({
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/q",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": format!("{at}{path}"),
            "credential_source": { "file": subject },
        })
    };
    let impersonated = json!({
        "type": "impersonated_service_account",
        "service_account_impersonation_url": format!("{at}/v1/projects/-/serviceAccounts/job@p.iam.gserviceaccount.com:generateAccessToken"),
        "source_credentials": federated("/v1/token"),
    });
    let (in_folder, named) = (folder.path().to_str().unwrap(), file.to_str().unwrap());
    for (account, token, [config, credentials]) in [
        (federated("/v1/token"), "Bearer federated", ["", named]),
        (impersonated, "Bearer impersonated", [in_folder, ""]),
        (federated("/refused"), "", [in_folder, ""]),
    ] {
        fs::write(&file, account.to_string()).unwrap();
        let changes = [
            ("GOOGLE_BEARER_TOKEN", ""),
            ("CLOUDSDK_CONFIG", config),
            ("GOOGLE_APPLICATION_CREDENTIALS", credentials),
        ];
        let (_store, options) = demanding(token, &changes);
        let source = open("gs://bucket", options);
        if token.is_empty() {
            let message =
                assert_fails!(source.read(Request::new("a")).await, PermissionDenied, named, "400");
            assert!(!message.contains("hunter2"));
        } else {
            assert_eq!(source.read(Request::new("a")).await.unwrap().bytes, "bytes");
            assert_eq!(samples(&*source).await, ["a"]);
        }
    }
    assert_eq!((tokens.asked("POST /v1/token"), tokens.asked("Bearer federated")), (2, 1));
}

#[tokio::test]
async fn the_project_that_pays_goes_with_every_request_to_google() {
    let (store, options) =
        demanding("x-goog-user-project: lab\r\n", &[("GOOGLE_CLOUD_QUOTA_PROJECT", "lab")]);
    Setup::new(options.clone()).open("gs://bucket").put("b", "more".into()).await.unwrap();
    let source = open("gs://bucket", options);
    assert_eq!((samples(&*source).await.len(), store.keys().len()), (2, 2));
    source.read(Request::new("a")).await.unwrap();

    let refusing = Service::start(|_| Reply::error(400, "UserProjectMissing", ""));
    let source = open("gs://bucket", crate::support::variables(&refusing.endpoint()));
    assert_fails!(
        source.read(Request::new("a")).await,
        PermissionDenied,
        "GOOGLE_CLOUD_QUOTA_PROJECT"
    );
}

#[tokio::test]
async fn the_identity_of_an_azure_machine_learning_compute_is_used() {
    let tokens = Service::start(|request| match request.header("secret") {
        Some("hunter2") => {
            Reply::new(200, r#"{"access_token":"of-the-compute","expires_on":"4070908800"}"#)
        }
        _ => Reply::new(401, ""),
    });
    let at = tokens.endpoint() + "/MSI/token";
    let changes = [
        ("AZURE_STORAGE_ACCOUNT_KEY", ""),
        ("MSI_ENDPOINT", &at),
        ("MSI_SECRET", "hunter2"),
        ("DEFAULT_IDENTITY_CLIENT_ID", "cluster"),
        ("AZURE_CLIENT_ID", ""),
    ];
    let (_store, mut options) = demanding("Bearer of-the-compute", &changes);
    let source = open("az://bucket", options.clone());
    assert_eq!(samples(&*source).await, ["a"]);
    source.read(Request::new("a")).await.unwrap();
    let query =
        "?api-version=2017-09-01&resource=https%3A%2F%2Fstorage.azure.com&clientid=cluster ";
    assert_eq!((tokens.asked(query), tokens.asked("")), (1, 1));
    options.insert("MSI_SECRET".into(), "wrong".into());
    assert_fails!(
        open("az://bucket", options).read(Request::new("a")).await,
        PermissionDenied,
        "managed identity",
        "401"
    );
}

#[test]
fn an_account_in_a_url_is_not_given_anothers_endpoint_and_a_connection_string_names_its_own() {
    let name = |url: &str, changes: &[(&str, &str)]| {
        // Opening sends no request.
        try_open(url, demanding("", changes).1).unwrap().name().to_owned()
    };
    assert!(
        name("abfss://box@dummy.dfs.core.windows.net/a", &[])
            .starts_with("az://box/a at http://127.0.0.1:")
    );
    assert_eq!(name("abfss://box@other.dfs.core.windows.net/a", &[]), "az://box/a at other");
    let in_china = name("wasbs://box@other.blob.core.chinacloudapi.cn", &[]);
    assert_eq!(in_china, "az://box at https://other.blob.core.chinacloudapi.cn");
    let string =
        "BlobEndpoint=https://lab.blob.core.windows.net/;SharedAccessSignature=sv=1&sig=hunter2";
    let hidden =
        ["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ENDPOINT"]
            .map(|it| (it, ""));
    let changes = [&hidden[..], &[("AZURE_STORAGE_CONNECTION_STRING", string)]].concat();
    assert_eq!(name("abfs://box", &changes), "az://box at https://lab.blob.core.windows.net");
    assert_eq!(name("abfs://box@other.dfs.core.windows.net", &changes), "az://box at other");

    // The variables are for one account, and the string for another.
    let both = [("AZURE_STORAGE_CONNECTION_STRING", string)];
    let at = |account| name(&format!("abfs://box@{account}.dfs.core.windows.net"), &both);
    assert!(at("dummy").starts_with("az://box at http://127.0.0.1:"));
    assert_eq!(at("lab"), "az://box at https://lab.blob.core.windows.net");
    assert_eq!(at("other"), "az://box at other");
    let error = try_open("az://box", demanding("", &both).1).err().unwrap();
    assert!(error.to_string().contains("different accounts"), "{error}");

    let proxy =
        [("AZURE_STORAGE_ACCOUNT_NAME", ""), ("AZURE_STORAGE_ENDPOINT", "https://proxy.test")];
    assert_eq!(
        name("abfs://box@lab.dfs.core.windows.net", &proxy),
        "az://box at https://proxy.test"
    );
}
