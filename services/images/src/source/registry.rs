//! Pulls from a registry, as OCI's distribution specification has it.

use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use rustls::crypto::CryptoProvider;
use sandfleet_events::{Digest, excerpt};
use serde_json::Value;
use ureq::http::header::{ACCEPT, AUTHORIZATION, HeaderName, LOCATION, WWW_AUTHENTICATE};
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::oci::{read_small, verified};
use super::reference::{Reference, is_loopback};
use super::{Store, credentials};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
     application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 10;
/// For a connection, and then for each read.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Registry {
    pub reference: Reference,
    agent: Agent,
    /// What answered the last challenge.
    authorization: Mutex<Option<String>>,
}

fn header(response: &Response<Body>, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// A parameter of a challenge such as `Bearer realm="…",scope="repository:a:pull,push"`.
fn parameter<'a>(challenge: &'a str, wanted: &str) -> Option<&'a str> {
    let mut rest = challenge.split_once(' ')?.1;
    loop {
        let (name, after) = rest.split_once('=')?;
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        if name.trim_matches([' ', ',']).eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
        rest = after;
    }
}

impl Registry {
    pub fn new(reference: Reference, crypto: Arc<CryptoProvider>) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(crypto);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("sandfleet/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(PATIENCE))
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE));
        Self { reference, agent: config.build().new_agent(), authorization: Mutex::default() }
    }

    /// What the reference names: an index or a manifest.
    pub fn top_manifest(&self) -> anyhow::Result<Vec<u8>> {
        match (self.reference.digest, self.reference.tag.as_deref()) {
            (Some(digest), _) => verified(digest, self.manifest(digest)?),
            (None, tag) => read_small(self.get(&format!("manifests/{}", tag.unwrap_or("latest")))?),
        }
    }

    fn get(&self, path: &str) -> anyhow::Result<Box<dyn Read + Send>> {
        let Reference { host, api, repository, .. } = &self.reference;
        let url = api.join(&format!("./{repository}/{path}"))?;
        let mut authorization = self.authorization.lock().expect("a panic ends the process");
        let (mut response, answered_by) = self.follow(url.clone(), authorization.as_deref())?;
        // A token lasts only minutes, so any request may be challenged. Only the registry itself may ask.
        let is_challenged =
            response.status() == StatusCode::UNAUTHORIZED && answered_by.origin() == api.origin();
        if let Some(challenge) = header(&response, WWW_AUTHENTICATE).filter(|_| is_challenged) {
            *authorization = self.answer(challenge)?;
            response = self.follow(url, authorization.as_deref())?.0;
        }
        let fix = match response.status() {
            StatusCode::OK => return Ok(Box::new(response.into_body().into_reader())),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                &format!("check the name, or run `docker login {host}`")
            }
            StatusCode::NOT_FOUND => "check the name and the tag",
            _ => "try again later",
        };
        let status = response.status();
        let said = read_small(response.into_body().into_reader()).unwrap_or_default();
        let said: Value = serde_json::from_slice(&said).unwrap_or_default();
        let said = said["errors"][0]["message"].as_str().map(|said| format!(" ({})", excerpt(said)));
        bail!("{host} answered {status}{} for {repository}/{path}: {fix}", said.unwrap_or_default())
    }

    fn answer(&self, challenge: &str) -> anyhow::Result<Option<String>> {
        let Reference { host, repository, .. } = &self.reference;
        let basic = credentials::basic_for(host)?;
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return Ok(basic);
        }
        let realm = parameter(challenge, "realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm.with_context(|| format!("{host} does not say where to get a token"))?;
        let service = parameter(challenge, "service").map(|service| ("service", service));
        realm
            .query_pairs_mut()
            .extend_pairs(service)
            .append_pair("scope", &format!("repository:{repository}:pull"));
        let response = self.follow(realm, basic.as_deref())?.0;
        let status = response.status();
        ensure!(
            status.is_success(),
            "{host} gave no token ({status}): check the name, or run `docker login {host}`"
        );
        let answer: Value =
            serde_json::from_slice(&read_small(response.into_body().into_reader())?).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        Ok(Some(format!(
            "Bearer {}",
            token.with_context(|| format!("{host} gave an answer with no token in it"))?
        )))
    }

    /// Credentials go to the first URL's origin alone. Also gives the URL that answered.
    fn follow(&self, mut url: Url, authorization: Option<&str>) -> anyhow::Result<(Response<Body>, Url)> {
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            // The rest of a URL may be a secret.
            let (place, is_local) = (url.origin().ascii_serialization(), is_loopback(&url));
            ensure!(
                url.scheme() == "https"
                    || (url.scheme() == "http" && is_local && is_loopback(&self.reference.api)),
                "the registry points to {}, which has no TLS: plain HTTP is for loopback alone",
                excerpt(&place)
            );
            let mut request = self.agent.get(url.as_str()).header(ACCEPT, MANIFEST_TYPES);
            if let Some(authorization) = authorization.filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, authorization);
            }
            if is_local {
                request = request.config().proxy(None).build();
            }
            let response = request.call().map_err(|error| {
                anyhow!("cannot reach {place} ({error}): check the name, and HTTPS_PROXY and SSL_CERT_FILE if you need them")
            })?;
            match header(&response, LOCATION).filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location).context("the registry redirects to no URL")?,
                None => return Ok((response, url)),
            }
        }
        bail!("the registry redirects more than {MAX_REDIRECTS} times")
    }
}

impl Store for Registry {
    fn blob(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
        self.get(&format!("blobs/sha256:{digest}"))
    }

    fn manifest(&self, digest: Digest) -> anyhow::Result<Box<dyn Read + Send>> {
        self.get(&format!("manifests/sha256:{digest}"))
    }
}
