//! EC2's Query API: where it is, who calls, the signature, and the retries.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use backon::Retryable;
use object_store::aws::{AmazonS3Builder, AwsAuthorizer, AwsCredentialProvider};
use object_store::client::HttpRequest;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Client, Method, StatusCode, Url, redirect};
use sandfleet_bus::internal::{crypto_provider, is_loopback, retry_policy};
use sandfleet_events::excerpt;
use serde::de::DeserializeOwned;

use super::answers::{Errors, parse};
use super::settings::is_plain;
use crate::provider::Refusal;

const API_VERSION: &str = "2016-11-15";
const FORM: &str = "application/x-www-form-urlencoded; charset=utf-8";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);
const RETRIES: usize = 5;
const MAX_ANSWER_BYTES: usize = 64 << 20;

const THROTTLED: [&str; 4] =
    ["RequestLimitExceeded", "RequestResourceCountExceeded", "Throttling", "EC2ThrottledException"];
/// Beside the codes that start with `Insufficient`. Another zone may have what this one lacks.
const ZONE_SOLD_OUT: [&str; 4] =
    ["UnfulfillableCapacity", "Unsupported", "SpotMaxPriceTooLow", "ReservationCapacityExceeded"];
const AT_QUOTA: [&str; 6] = [
    "VcpuLimitExceeded",
    "InstanceLimitExceeded",
    "MaxSpotInstanceCountExceeded",
    "VolumeLimitExceeded",
    "MaxIOPSLimitExceeded",
    "NetworkInterfaceLimitExceeded",
];

#[derive(Clone)]
pub(super) struct Call(Vec<(String, String)>);

impl Call {
    pub fn new(action: &str) -> Self {
        Self(Vec::new()).with("Action", action).with("Version", API_VERSION)
    }

    pub fn with(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.0.push((name.into(), value.to_string()));
        self
    }

    pub fn with_some(self, name: &str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |call, value| call.with(name, value))
    }
}

pub(super) enum Failure {
    Refused(Refused),
    /// No answer of EC2's came, so the call may have worked.
    Unanswered(anyhow::Error),
}

pub(super) struct Refused {
    status: StatusCode,
    pub code: String,
    message: String,
}

impl Refused {
    fn is_throttled(&self) -> bool {
        THROTTLED.contains(&self.code.as_str()) || self.status == StatusCode::TOO_MANY_REQUESTS
    }

    pub fn is_zone_sold_out(&self) -> bool {
        self.code.starts_with("Insufficient") || ZONE_SOLD_OUT.contains(&self.code.as_str())
    }

    pub fn is_sold_out(&self) -> bool {
        self.is_zone_sold_out() || AT_QUOTA.contains(&self.code.as_str())
    }
}

impl Failure {
    fn may_pass(&self) -> bool {
        match self {
            // A lack of capacity is a 500 too.
            Self::Refused(refused) => {
                refused.is_throttled() || (refused.status.is_server_error() && !refused.is_sold_out())
            }
            Self::Unanswered(_) => true,
        }
    }
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        let refused = match failure {
            Failure::Refused(refused) => refused,
            Failure::Unanswered(error) => return error,
        };
        let words = format!("{}: {}", refused.code, refused.message).replace(char::is_control, " ");
        Self::new(if refused.is_throttled() {
            Refusal::Throttled(words)
        } else if refused.is_sold_out() {
            Refusal::SoldOut(words)
        } else {
            Refusal::Other(words)
        })
    }
}

pub(super) struct Ec2 {
    client: Client,
    endpoint: Url,
    region: String,
    credentials: AwsCredentialProvider,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Ec2 {
    pub fn from_env(region: Option<String>, allow_plaintext: bool) -> anyhow::Result<Self> {
        let region = region.or_else(|| variable("AWS_REGION")).or_else(|| variable("AWS_DEFAULT_REGION"));
        let region = region.context("no AWS region is named: set aws_region in the config, or AWS_REGION")?;
        ensure!(is_plain(&region), "{} is not an AWS region: name one such as eu-west-1", excerpt(&region));
        let endpoint = endpoint(&region, allow_plaintext)?;
        // reqwest takes its TLS from the process's default. It is no fault if that has been set already.
        let _ = Arc::unwrap_or_clone(crypto_provider()).install_default();
        let mut client = Client::builder().redirect(redirect::Policy::none()).timeout(CALL_TIMEOUT);
        if endpoint.scheme() == "http" {
            client = client.no_proxy().tls_certs_only([]);
        }
        Ok(Self { client: client.build()?, endpoint, credentials: credentials(&region)?, region })
    }

    /// Repeats what may pass, so every call must be safe to repeat.
    pub async fn call<T: DeserializeOwned>(&self, call: &Call) -> Result<T, Failure> {
        let policy = retry_policy(FIRST_RETRY_DELAY, MAX_RETRY_DELAY).with_max_times(RETRIES);
        (|| self.call_once(call)).retry(policy).when(Failure::may_pass).await
    }

    async fn call_once<T: DeserializeOwned>(&self, call: &Call) -> Result<T, Failure> {
        let (status, body) = self.send(call).await.map_err(Failure::Unanswered)?;
        let endpoint = &self.endpoint;
        if status == StatusCode::OK {
            let unread = |error| anyhow!("{endpoint} does not answer as EC2 does: {error}");
            return parse(&body).map_err(|error| Failure::Unanswered(unread(error)));
        }
        Err(match parse::<Errors>(&body).ok().and_then(|errors| errors.errors.error.into_iter().next()) {
            Some(error) => Failure::Refused(Refused { status, code: error.code, message: error.message }),
            None if status == StatusCode::TOO_MANY_REQUESTS => {
                Failure::Refused(Refused { status, code: status.to_string(), message: endpoint.to_string() })
            }
            None => Failure::Unanswered(anyhow!("{endpoint} answers {status}, and names no error of EC2's")),
        })
    }

    async fn send(&self, call: &Call) -> anyhow::Result<(StatusCode, Vec<u8>)> {
        let credential = self.credentials.get_credential().await;
        let credential =
            credential.context("cannot get AWS credentials: set the keys, or give this a role")?;
        let form = serde_urlencoded::to_string(&call.0)?;
        let mut signed = HttpRequest::new(form.clone().into());
        *signed.method_mut() = Method::POST;
        *signed.uri_mut() = self.endpoint.as_str().parse()?;
        signed.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(FORM));
        AwsAuthorizer::new(&credential, "ec2", &self.region).try_authorize(&mut signed, None)?;

        let request = self.client.post(self.endpoint.clone()).headers(signed.into_parts().0.headers);
        let mut answer = request.body(form).send().await?;
        let mut body = Vec::new();
        while let Some(chunk) = answer.chunk().await? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= MAX_ANSWER_BYTES, "{} answers with over 64 MiB", self.endpoint);
        }
        Ok((answer.status(), body))
    }
}

fn endpoint(region: &str, allow_plaintext: bool) -> anyhow::Result<Url> {
    let names = ["AWS_ENDPOINT_URL_EC2", "AWS_ENDPOINT_URL"];
    let Some((name, text)) = names.into_iter().find_map(|name| Some((name, variable(name)?))) else {
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        return Ok(format!("https://ec2.{region}.{domain}").parse()?);
    };
    let is_bare = |url: &Url| {
        let has_more = !url.username().is_empty() || url.password().is_some() || url.query().is_some();
        ["http", "https"].contains(&url.scheme()) && !has_more
    };
    // The value is not shown, since it may hold a password.
    let url = Url::parse(&text).ok().filter(is_bare);
    let url = url.with_context(|| format!("{name}: write https://HOST[:PORT], and nothing more"))?;
    ensure!(
        url.scheme() == "https" || allow_plaintext || url.host_str().is_some_and(is_loopback),
        "{name}: join tokens would reach {url} in the clear: use https, or pass --allow-plaintext"
    );
    Ok(url)
}

/// Keys in variables, a web identity, a container's role, or else the instance's. object_store has that chain, and
/// gives it out only with a bucket, which is never called.
fn credentials(region: &str) -> anyhow::Result<AwsCredentialProvider> {
    let sources: [&[&str]; 4] = [
        &["AWS_ACCESS_KEY_ID"],
        &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
        &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
        &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ];
    if !sources.iter().any(|names| names.iter().all(|name| variable(name).is_some())) {
        // The instance's role may be of another account than the one that is meant.
        ensure!(
            variable("AWS_PROFILE").is_none(),
            "AWS_PROFILE is set, and profiles are not read: run eval \"$(aws configure export-credentials --format env)\""
        );
        ensure!(
            variable("AWS_EC2_METADATA_DISABLED").is_none_or(|value| !value.eq_ignore_ascii_case("true")),
            "there are no AWS credentials, and AWS_EC2_METADATA_DISABLED rules out the instance's role: \
             set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
    }
    ensure!(
        variable("AWS_ACCESS_KEY_ID").is_some() == variable("AWS_SECRET_ACCESS_KEY").is_some(),
        "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set: set both, or neither"
    );
    let mut builder = AmazonS3Builder::from_env().with_region(region).with_bucket_name("unused");
    if let Some(metadata) = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        builder = builder.with_metadata_endpoint(metadata.trim_end_matches('/'));
    }
    Ok(Arc::clone(builder.build().context("check the AWS variables")?.credentials()))
}
