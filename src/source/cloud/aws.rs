//! S3's settings, from the variables and `~/.aws`.

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use url::{Host, Url};

use super::{
    account::{CloudAccount, Signature},
    credentials::{
        Renewable, Renewing,
        aws::{KeySource, SOURCES, of_the_container, of_the_user},
        aws_profile::Profile,
    },
    transport::{Transport, no_retries},
    variables::{Variables, endpoint, label},
};
use crate::{Error, Result, source::address::BucketUrl};

const USUAL_DOMAIN: &str = "amazonaws.com";
/// How the names of regions start that have another domain, and buckets of their own.
const PARTITIONS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov"),
];

pub(super) fn account(
    address: &BucketUrl,
    variables: &Variables,
    idle_connections: usize,
) -> Result<CloudAccount> {
    let anonymous = variables.is_on("AWS_SKIP_SIGNATURE");
    let has_keys = anonymous || variables.get("AWS_ACCESS_KEY_ID").is_some();
    let named_endpoint =
        variables.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
    let profile = match Profile::read(variables) {
        // A job that brings all it needs should not depend on the state of a home folder. Any other
        // might go to Amazon, with keys and data that the profile meant for another store.
        Err(_) if has_keys && named_endpoint.is_some() => Profile::default(),
        Err(error) if has_keys => {
            let way_out = "to do without the profile, set AWS_ENDPOINT_URL";
            return Err(Error::new(error.kind(), format_args!("{error}; {way_out}")));
        }
        profile => profile?,
    };
    let bundle = (variables.get("AWS_CA_BUNDLE").map(|path| ("AWS_CA_BUNDLE", path)))
        .or(profile.get("ca_bundle").map(|path| ("the AWS profile's ca_bundle", path)));
    let transport = Transport::with_bundle(idle_connections, variables, bundle)?;
    let mut builder = AmazonS3Builder::new();
    for (key, value) in variables.known::<Key>("AWS_")? {
        // Keys are checked where they are found.
        if !matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token) {
            builder = builder.with_config(key, value);
        }
    }
    let named_region =
        variables.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(profile.get("region"));
    let region = label(named_region.unwrap_or("us-east-1"), "AWS_REGION")?;
    let own = named_endpoint
        .map(|text| endpoint(text, "AWS_ENDPOINT_URL"))
        .or_else(|| Some(endpoint(profile.get("endpoint_url")?, "the AWS profile's endpoint_url")))
        .transpose()?;
    let addressing = Addressing::new(region, variables, &profile);
    let at = own.clone().or((addressing.domain != USUAL_DOMAIN).then(|| addressing.domain.into()));
    if own.is_none() && address.bucket.ends_with("--x-s3") {
        builder = builder.with_s3_express(true);
    } else {
        let (url, holds_the_bucket) = addressing.endpoint(own.as_deref(), &address.bucket);
        builder = (builder.with_config(Key::S3Endpoint, url))
            .with_virtual_hosted_style_request(holds_the_bucket);
    }
    if variables.get("AWS_ENDPOINT_URL_STS").is_none() {
        builder = builder.with_config(Key::StsEndpoint, addressing.token_service());
    }
    if let Some(text) =
        variables.first(&["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"])
    {
        builder = builder.with_metadata_endpoint(endpoint(text, "the metadata endpoint")?);
    }
    builder = builder
        .with_region(region)
        .with_bucket_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());

    let build = |builder: AmazonS3Builder| {
        builder.build().map_err(|cause| variables.rejected(&address.url, cause))
    };
    let role = || {
        Ok::<_, Error>(Renewing::around(
            build(builder.clone())?.credentials().clone(),
            &transport,
            SOURCES,
        ))
    };
    let has_identity = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"]
        .iter()
        .all(|it| variables.get(it).is_some());
    let keys = if anonymous || KeySource::find(variables, &profile).is_some() {
        of_the_user(variables)
    } else if has_identity {
        role()?
    } else if let Some(keys) = of_the_container(variables, &transport)? {
        keys
    } else if variables.is_on("AWS_EC2_METADATA_DISABLED") {
        of_the_user(variables)
    } else {
        role()?
    };
    let checksums = (variables.get("AWS_REQUEST_CHECKSUM_CALCULATION"))
        .or(profile.get("request_checksum_calculation"))
        .is_none_or(|when| !when.eq_ignore_ascii_case("when_required"));
    Ok(CloudAccount {
        signer: Box::new(build(builder.with_credentials(keys.clone()))?),
        at,
        transport,
        signature: Signature::Aws { credentials: keys.clone(), region: region.into() },
        credentials: (!anonymous).then_some(keys as Arc<dyn Renewable>),
        checksums,
        has_a_region: named_region.is_some(),
    })
}

/// How host names are made.
struct Addressing<'a> {
    region: &'a str,
    domain: &'static str,
    is_fips: bool,
    is_dual_stack: bool,
    is_virtual: bool,
}

impl<'a> Addressing<'a> {
    fn new(region: &'a str, variables: &Variables, profile: &Profile) -> Self {
        let is_on = |variable: &str, setting: &str, value: &str| match variables.get(variable) {
            Some(_) => variables.is_on(variable),
            None => profile.get(setting).is_some_and(|it| it.eq_ignore_ascii_case(value)),
        };
        let partition = PARTITIONS.iter().find(|(start, _)| region.starts_with(start));
        Self {
            region,
            domain: partition.map_or(USUAL_DOMAIN, |(_, domain)| domain),
            is_fips: is_on("AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint", "true"),
            is_dual_stack: is_on("AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint", "true"),
            is_virtual: is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "addressing_style", "virtual"),
        }
    }

    /// The URL, and whether its host names the bucket. An IP address cannot.
    fn endpoint(&self, own: Option<&str>, bucket: &str) -> (String, bool) {
        let Self { region, domain, .. } = self;
        let fips = if self.is_fips { "-fips" } else { "" };
        let dual = if self.is_dual_stack { ".dualstack" } else { "" };
        let url =
            own.map_or_else(|| format!("https://s3{fips}{dual}.{region}.{domain}"), Into::into);
        // FIPS endpoints take no other form.
        let is_virtual = self.is_virtual || (self.is_fips && own.is_none());
        match Url::parse(&url).ok().as_ref().and_then(Url::host).filter(|_| is_virtual) {
            Some(Host::Domain(host))
                if own.is_some() && host.starts_with(&format!("{bucket}.")) =>
            {
                (url, true)
            }
            Some(Host::Domain(_)) => (url.replacen("://", &format!("://{bucket}."), 1), true),
            _ => (url, false),
        }
    }

    fn token_service(&self) -> String {
        // GovCloud's usual one is validated already.
        let fips = if self.is_fips && !self.region.starts_with("us-gov-") { "-fips" } else { "" };
        format!("https://sts{fips}.{}.{}", self.region, self.domain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addressing<'a>(region: &'a str, on: &[&str]) -> Addressing<'a> {
        let variables =
            Variables(on.iter().map(|name| (name.to_string(), "true".into())).collect());
        Addressing::new(region, &variables, &Profile::default())
    }

    #[test]
    fn each_partition_and_variant_has_its_host() {
        let (fips, dual) = ("AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT");
        for (region, on, store, tokens) in [
            ("eu-west-1", &[][..], "s3.eu-west-1.amazonaws.com", "sts.eu-west-1.amazonaws.com"),
            (
                "cn-north-1",
                &[],
                "s3.cn-north-1.amazonaws.com.cn",
                "sts.cn-north-1.amazonaws.com.cn",
            ),
            (
                "us-east-2",
                &[fips],
                "b.s3-fips.us-east-2.amazonaws.com",
                "sts-fips.us-east-2.amazonaws.com",
            ),
            (
                "us-gov-west-1",
                &[fips, dual],
                "b.s3-fips.dualstack.us-gov-west-1.amazonaws.com",
                "sts.us-gov-west-1.amazonaws.com",
            ),
        ] {
            let addressing = addressing(region, on);
            let expected = (format!("https://{store}"), store.starts_with("b."));
            assert_eq!(addressing.endpoint(None, "b"), expected);
            assert_eq!(addressing.token_service(), format!("https://{tokens}"));
        }
    }

    #[test]
    fn a_virtual_host_names_the_bucket_once() {
        let addressing = addressing("r", &["AWS_VIRTUAL_HOSTED_STYLE_REQUEST"]);
        for (own, url, is_virtual) in [
            ("https://store.example:9", "https://b.store.example:9", true),
            ("https://b.store.example", "https://b.store.example", true),
            ("http://127.0.0.1:9", "http://127.0.0.1:9", false),
        ] {
            assert_eq!(addressing.endpoint(Some(own), "b"), (url.to_owned(), is_virtual));
        }
    }
}
