//! Pulls from a registry, as OCI's distribution specification has it.

use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::StatusCode;
use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderName, LOCATION, WWW_AUTHENTICATE};
use reqwest::redirect::Policy;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};
use sandfleet_events::{Digest, RegistryLogin, excerpt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::credentials::basic;
use super::oci::{read_small, verified};
use super::reference::{Reference, WORKERS_LOOPBACK, is_loopback, is_on_worker};
use super::store::Store;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
     application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_REDIRECTS: usize = 10;
/// For an answer's head, and then for each read of its body.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Where the registry is called from.
pub(super) enum Caller {
    /// The user's own machine, with Docker's logins.
    Machine,
    /// `authorities` are trusted beside the worker's, and are in DER.
    Sandbox { login: Option<RegistryLogin>, authorities: Vec<Vec<u8>> },
}

impl Caller {
    fn is_local(&self, url: &Url) -> bool {
        match self {
            Self::Machine => is_loopback(url),
            Self::Sandbox { .. } => is_on_worker(url),
        }
    }

    /// To a sandbox, loopback means its worker's. `localhost` keeps its name for TLS, and is resolved to that.
    fn reachable(&self, mut url: Url) -> Url {
        if matches!(self, Self::Sandbox { .. }) && is_loopback(&url) && url.domain().is_none() {
            let _ = url.set_ip_host(WORKERS_LOOPBACK.into());
        }
        url
    }

    fn login_advice(&self, host: &str) -> String {
        match self {
            Self::Machine => format!("check the name, or run `docker login {host}`"),
            Self::Sandbox { login: Some(_), .. } => "check the name and the login".to_owned(),
            Self::Sandbox { .. } => {
                format!("check the name, or send a login, as the CLI does after `docker login {host}`")
            }
        }
    }

    fn network_advice(&self) -> &'static str {
        match self {
            Self::Machine => "check the name, and HTTPS_PROXY and SSL_CERT_FILE if you need them",
            Self::Sandbox { .. } => {
                "check the name. A pull has a sandbox's network, so a private address or the worker's \
                 loopback needs the agent's --allow-outbound"
            }
        }
    }
}

pub(super) struct Registry {
    pub reference: Reference,
    caller: Caller,
    /// Obeys `HTTPS_PROXY` and `NO_PROXY`.
    proxied: Client,
    /// For loopback.
    direct: Client,
    /// What answered the last challenge.
    authorization: Mutex<Option<String>>,
}

#[derive(Default, Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    /// OAuth's name for the same.
    access_token: Option<String>,
}

/// `oci-spec` has this type too, but refuses the codes that registries add to the specification's.
#[derive(Default, Deserialize)]
struct Refusal {
    errors: Vec<RefusalReason>,
}

#[derive(Deserialize)]
struct RefusalReason {
    message: String,
}

fn json_or_default<T: DeserializeOwned + Default>(response: Response) -> anyhow::Result<T> {
    Ok(serde_json::from_slice(&read_small(response)?).unwrap_or_default())
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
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
    pub fn new(
        mut reference: Reference,
        caller: Caller,
        crypto: Arc<CryptoProvider>,
    ) -> anyhow::Result<Self> {
        reference.api = caller.reachable(reference.api);
        let mut roots = RootCertStore::empty();
        if let Caller::Sandbox { authorities, .. } = &caller {
            roots.add_parsable_certificates(authorities.iter().map(|der| CertificateDer::from_slice(der)));
        }
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let tls = ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(roots).with_no_client_auth();
        let builder = || {
            Client::builder()
                .tls_backend_preconfigured(tls.clone())
                .user_agent(concat!("sandfleet/", env!("CARGO_PKG_VERSION")))
                .redirect(Policy::none())
                .timeout(READ_TIMEOUT)
        };
        let direct = match caller {
            Caller::Machine => builder(),
            Caller::Sandbox { .. } => builder().resolve("localhost", (WORKERS_LOOPBACK, 0).into()),
        };
        Ok(Self {
            reference,
            caller,
            proxied: builder().build()?,
            direct: direct.no_proxy().build()?,
            authorization: Mutex::default(),
        })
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
            StatusCode::OK => return Ok(Box::new(response)),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => &self.caller.login_advice(host),
            StatusCode::NOT_FOUND => "check the name and the tag",
            _ => "try again later",
        };
        let status = response.status();
        let refusal: Refusal = json_or_default(response).unwrap_or_default();
        let said = refusal.errors.first().map(|error| format!(" ({})", excerpt(&error.message)));
        bail!("{host} answered {status}{} for {repository}/{path}: {fix}", said.unwrap_or_default())
    }

    fn answer(&self, challenge: &str) -> anyhow::Result<Option<String>> {
        let Reference { host, repository, .. } = &self.reference;
        let basic = match &self.caller {
            Caller::Machine => self.reference.docker_login()?.as_ref().map(basic),
            Caller::Sandbox { login, .. } => login.as_ref().map(basic),
        };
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
        ensure!(status.is_success(), "{host} gave no token ({status}): {}", self.caller.login_advice(host));
        let answer: TokenAnswer = json_or_default(response)?;
        let token = answer.token.or(answer.access_token);
        Ok(Some(format!(
            "Bearer {}",
            token.with_context(|| format!("{host} gave an answer with no token in it"))?
        )))
    }

    /// Credentials go to the first URL's origin alone. Also gives the URL that answered.
    fn follow(&self, url: Url, authorization: Option<&str>) -> anyhow::Result<(Response, Url)> {
        let api = &self.reference.api;
        let mut url = self.caller.reachable(url);
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            // The rest of a URL may be a secret.
            let place = url.origin().ascii_serialization();
            let is_local = self.caller.is_local(&url);
            // Off loopback, only a mirror that the operator has named has no TLS.
            let may_be_plain = (is_local && self.caller.is_local(api))
                || (api.scheme() == "http" && url.host() == api.host());
            ensure!(
                url.scheme() == "https" || (url.scheme() == "http" && may_be_plain),
                "the registry points to {}, which has no TLS: plain HTTP is for loopback alone",
                excerpt(&place)
            );
            let client = if is_local { &self.direct } else { &self.proxied };
            let mut request = client.get(url.clone()).header(ACCEPT, MANIFEST_TYPES);
            if let Some(authorization) = authorization.filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = request.send().map_err(|error| {
                let error = anyhow!(error.without_url());
                anyhow!("cannot reach {place} ({}): {}", error.root_cause(), self.caller.network_advice())
            })?;
            match header(&response, LOCATION).filter(|_| response.status().is_redirection()) {
                Some(location) => {
                    url = self
                        .caller
                        .reachable(url.join(location).context("the registry redirects to no URL")?);
                }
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
