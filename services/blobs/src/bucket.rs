//! A region's folder in a bucket of S3. Keys are relative to that folder, and objects are whole in memory.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::signer::{Method, SignedUrlOptions, Signer};
use object_store::{
    BackoffConfig, ClientConfigKey, GetOptions, GetResult, ObjectStore, ObjectStoreExt, RetryConfig,
};
use sandfleet_bus::internal::is_loopback;
use sandfleet_events::{ApiError, Digest, RegionId, excerpt};
use tokio::time::timeout;
use url::Url;

use crate::errors::root_cause;
use crate::signed::{ANSWER_TIMEOUT, CHECKSUM_HEADER, checksum, install_tls, transfer_timeout};

/// How long a signed URL works.
const URL_LIFETIME: Duration = Duration::from_mins(5);
/// For all pages of a list, or all objects of a folder.
const FOLDER_TIMEOUT: Duration = Duration::from_mins(1);
/// The library's retries end well within [`ANSWER_TIMEOUT`], so that an error has its cause and is no mere timeout.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(100),
        max_backoff: Duration::from_secs(1),
        base: 3.0,
    },
    max_retries: 5,
    retry_timeout: Duration::from_secs(4),
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Object {
    pub key: String,
    pub bytes: u64,
}

pub(crate) struct FolderPage {
    pub names: Vec<String>,
    /// The token of the next page.
    pub next: Option<String>,
}

#[derive(Clone)]
pub struct Bucket {
    s3: AmazonS3,
    url: Arc<str>,
    root: Path,
    has_static_keys: bool,
}

/// What a request for a range finds.
enum Found {
    Part(Box<GetResult>),
    /// The object ends before the range begins.
    ShorterObject,
    Nothing,
}

/// The parts of `s3://BUCKET/PREFIX`.
fn parse_url(url: &str) -> Option<(&str, Path)> {
    let rest = url.strip_prefix("s3://")?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    let is_name =
        bucket.starts_with(|first: char| first.is_ascii_alphanumeric()) && bucket.bytes().all(is_plain);
    is_name.then_some((bucket, Path::parse(prefix).ok()?))
}

/// Says whether the endpoint is plain HTTP.
fn check_endpoint(endpoint: &str, allow_plaintext: bool) -> Result<bool, ApiError> {
    let is_sound = |url: &Url| {
        let has_more = !url.username().is_empty() || url.password().is_some() || url.query().is_some();
        // The parser passes over white space, which the signed path would keep.
        let is_plain = endpoint.bytes().all(|byte| byte.is_ascii_graphic()) && url.fragment().is_none();
        ["http", "https"].contains(&url.scheme()) && is_plain && !has_more
    };
    // The value is not shown, since it may hold a password.
    let url = Url::parse(endpoint).ok().filter(is_sound).ok_or_else(|| {
        ApiError::invalid(
            "blobs.endpoint: write https://HOST[:PORT], or http://HOST[:PORT] on loopback, and nothing more. Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        )
    })?;
    let is_http = url.scheme() == "http";
    if is_http && !allow_plaintext && !url.host_str().is_some_and(is_loopback) {
        return Err(ApiError::invalid(format!(
            "blobs.endpoint: sandboxes' files would reach {endpoint} in the clear: use https, or pass --allow-plaintext"
        )));
    }
    Ok(is_http)
}

impl Bucket {
    /// Sends nothing yet. Keys and all other settings come from the usual `AWS_` variables.
    pub fn open(
        url: &str,
        endpoint: Option<&str>,
        region: &RegionId,
        allow_plaintext: bool,
    ) -> Result<Self, ApiError> {
        let (name, prefix) = parse_url(url).ok_or_else(|| {
            ApiError::invalid(format!(
                "blobs.url is {}: write s3://BUCKET or s3://BUCKET/PREFIX",
                excerpt(url)
            ))
        })?;
        let client = AmazonS3ConfigKey::Client;
        // Each call has a deadline of its own.
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(name)
            .with_retry(RETRIES)
            .with_config(client(ClientConfigKey::Timeout), "1h");
        let endpoint = endpoint
            .map(str::to_owned)
            .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::S3Endpoint))
            .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint));
        let has_static_keys = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some();
        if let Some(endpoint) = endpoint {
            let is_http = check_endpoint(&endpoint, allow_plaintext)?;
            builder = builder.with_allow_http(is_http).with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
            if is_http && has_static_keys {
                builder = builder.with_config(client(ClientConfigKey::NoSystemCertificates), "true");
            }
        }
        install_tls();
        let s3 = builder.build().map_err(|error| {
            ApiError::invalid(format!(
                "blobs: cannot use S3 ({}): check the AWS variables",
                root_cause(&error)
            ))
        })?;
        let url = format!("s3://{name}/{prefix}").trim_end_matches('/').into();
        Ok(Self { s3, url, root: prefix.join(region.as_str()), has_static_keys })
    }

    /// As in the configuration.
    pub fn url(&self) -> &str {
        &self.url
    }

    fn path(&self, key: &str) -> Path {
        let mut path = self.root.clone();
        path.extend(key.split('/').filter(|part| !part.is_empty()));
        path
    }

    async fn call<T>(
        &self,
        what: &str,
        limit: Duration,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, ApiError> {
        let cause = match timeout(limit, call).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => root_cause(&error),
            Err(_) => format!("timed out after {} s", limit.as_secs()),
        };
        let fix = match self.has_static_keys {
            true => "check the service, [blobs] and the keys",
            false => {
                "check the service and [blobs]. AWS_ACCESS_KEY_ID is not set, so the keys must come from a role"
            }
        };
        Err(ApiError::unavailable(format!("S3 could not {what} in {} ({cause}): {fix}", self.url)))
    }

    pub async fn put(&self, key: &str, object: Bytes) -> Result<(), ApiError> {
        let limit = transfer_timeout(object.len() as u64);
        self.call("store an object", limit, self.s3.put(&self.path(key), object.into())).await.map(drop)
    }

    /// The first `max_bytes` of an object. None if there is no such object.
    pub async fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Bytes>, ApiError> {
        self.get_range(key, 0..max_bytes).await
    }

    /// As much of `range` as the object has.
    pub async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>, ApiError> {
        const WHAT: &str = "read an object";
        let path = self.path(key);
        let options = GetOptions::new().with_range(Some(range));
        let asking = async {
            match self.s3.get_opts(&path, options).await {
                Err(error) if root_cause(&error).contains("InvalidRange") => Ok(Found::ShorterObject),
                outcome => Ok(if_found(outcome)?.map_or(Found::Nothing, |part| Found::Part(Box::new(part)))),
            }
        };
        let answer = match self.call(WHAT, ANSWER_TIMEOUT, asking).await? {
            Found::Part(answer) => *answer,
            Found::ShorterObject => return Ok(Some(Bytes::new())),
            Found::Nothing => return Ok(None),
        };
        let bytes = answer.range.end - answer.range.start;
        let reading = async {
            let mut chunks = answer.into_stream();
            let mut object = Vec::with_capacity(bytes as usize);
            // The body's length is the service's word too.
            while (object.len() as u64) < bytes
                && let Some(chunk) = chunks.try_next().await?
            {
                object.extend_from_slice(&chunk);
            }
            object.truncate(bytes as usize);
            Ok(Some(Bytes::from(object)))
        };
        self.call(WHAT, transfer_timeout(bytes), reading).await
    }

    /// Everything under `folder`, at any depth, in the order of the keys.
    pub async fn list(&self, folder: &str) -> Result<Vec<Object>, ApiError> {
        let root = format!("{}/", self.root);
        let listing = self.s3.list(Some(&self.path(folder))).map_ok(move |found| {
            let path: &str = found.location.as_ref();
            Object { key: path.strip_prefix(&root).unwrap_or(path).to_owned(), bytes: found.size }
        });
        let mut objects: Vec<_> =
            self.call("list objects", FOLDER_TIMEOUT, listing.boxed().try_collect()).await?;
        objects.sort();
        Ok(objects)
    }

    /// The names of the folders directly in `folder`.
    pub async fn folders(&self, folder: &str) -> Result<Vec<String>, ApiError> {
        let path = self.path(folder);
        let found =
            self.call("list objects", FOLDER_TIMEOUT, self.s3.list_with_delimiter(Some(&path))).await?;
        Ok(found.common_prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect())
    }

    /// As [`Self::folders`], for a folder that is too large to list at once.
    pub(crate) async fn page_of_folders(
        &self,
        folder: &str,
        token: Option<String>,
    ) -> Result<FolderPage, ApiError> {
        let prefix = format!("{}/", self.path(folder));
        let options =
            PaginatedListOptions { delimiter: Some("/".into()), page_token: token, ..Default::default() };
        let page =
            self.call("list objects", ANSWER_TIMEOUT, self.s3.list_paginated(Some(&prefix), options)).await?;
        let names =
            page.result.common_prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect();
        Ok(FolderPage { names, next: page.page_token })
    }

    pub async fn delete_folder(&self, folder: &str) -> Result<(), ApiError> {
        let paths = self.s3.list(Some(&self.path(folder))).map_ok(|found| found.location).boxed();
        let deleting = async {
            let mut deleted = self.s3.delete_stream(paths);
            while let Some(outcome) = deleted.next().await {
                if_found(outcome)?;
            }
            Ok(())
        };
        self.call("delete objects", FOLDER_TIMEOUT, deleting).await
    }

    pub(crate) async fn url_for_get(&self, key: &str) -> Result<String, ApiError> {
        self.sign(Method::GET, key, SignedUrlOptions::new()).await
    }

    pub(crate) async fn url_for_put(&self, key: &str, content: Digest) -> Result<String, ApiError> {
        let options = SignedUrlOptions::new().with_signed_header(CHECKSUM_HEADER, checksum(content));
        self.sign(Method::PUT, key, options).await
    }

    async fn sign(&self, method: Method, key: &str, options: SignedUrlOptions) -> Result<String, ApiError> {
        let path = self.path(key);
        let signing = self.s3.signed_url_opts(method, &path, URL_LIFETIME, &options);
        self.call("sign a URL", ANSWER_TIMEOUT, signing).await.map(String::from)
    }
}

/// A bucket that is missing gets the same status as an object, and is an error.
fn if_found<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(error @ object_store::Error::NotFound { .. }) if !root_cause(&error).contains("NoSuchBucket") => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_bucket_and_a_prefix_that_stays_inside_it() {
        for (url, prefix) in [("s3://b", ""), ("s3://b/", ""), ("s3://b/a/c/", "a/c")] {
            assert_eq!(parse_url(url), Some(("b", Path::from(prefix))));
        }
        for url in
            ["b", "https://b/a", "s3://", "s3:///a", "s3://../a", "s3://k:s@b", "s3://b/../a", "s3://b/a//c"]
        {
            assert_eq!(parse_url(url), None, "{url}");
        }
    }

    #[test]
    fn an_endpoint_has_no_password_and_is_plain_only_on_loopback_or_when_allowed() {
        assert_eq!(check_endpoint("https://s3.example.com", false), Ok(false));
        assert_eq!(check_endpoint("http://127.0.0.1:9000", false), Ok(true));
        assert_eq!(check_endpoint("http://s3.example.com", true), Ok(true));
        assert!(
            check_endpoint("http://s3.example.com", false).unwrap_err().message.contains("--allow-plaintext")
        );
        for endpoint in ["s3.example.com:9000", "https://key:secret@a", "https://a?b", " https://a", ""] {
            let refusal = check_endpoint(endpoint, true).unwrap_err().message;
            assert!(refusal.contains("write https://") && !refusal.contains("secret"), "{endpoint}");
        }
    }
}
