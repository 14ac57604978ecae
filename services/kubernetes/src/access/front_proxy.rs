//! Tells the cluster's front proxy by its certificate, and reads the user that it names.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use axum::http::HeaderMap;
use k8s_openapi::api::authentication::v1::UserInfo;
use percent_encoding::percent_decode_str;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use sandfleet_bus::internal::crypto_provider;
use x509_parser::certificate::X509Certificate;
use x509_parser::parse_x509_certificate;

/// What the ConfigMap `extension-apiserver-authentication` says.
pub struct FrontProxy {
    authorities: Vec<CertificateDer<'static>>,
    verifier: Arc<dyn ClientCertVerifier>,
    /// With none, any.
    allowed_names: Vec<String>,
    user_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl FrontProxy {
    pub fn new(data: &BTreeMap<String, String>) -> anyhow::Result<Self> {
        let list = |key: &str| {
            let text = data.get(&format!("requestheader-{key}")).map_or("[]", String::as_str);
            let words = serde_json::from_str::<Option<Vec<String>>>(text);
            words.map(Option::unwrap_or_default).with_context(|| format!("requestheader-{key} is not a list"))
        };
        let headers =
            |key| list(key).map(|names| names.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>());
        let pem = data.get("requestheader-client-ca-file").context(
            "it has no requestheader-client-ca-file: start kube-apiserver with the flags of the aggregation layer",
        )?;
        let authorities = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        Ok(Self {
            authorities,
            verifier: WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider()).build()?,
            allowed_names: list("allowed-names")?,
            user_headers: headers("username-headers")?,
            uid_headers: headers("uid-headers")?,
            group_headers: headers("group-headers")?,
            extra_prefixes: headers("extra-headers-prefix")?,
        })
    }

    /// The client has proved that it holds the key of the chain's first certificate.
    pub fn has(&self, chain: &[CertificateDer<'_>]) -> bool {
        let Some((leaf, intermediates)) = chain.split_first() else { return false };
        let Ok((_, parsed)) = parse_x509_certificate(leaf) else { return false };
        // Of several, Kubernetes takes the last.
        let name = parsed.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        let is_allowed = self.allowed_names.is_empty()
            || self.allowed_names.iter().any(|allowed| Some(allowed.as_str()) == name);
        is_allowed
            && (self.verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).is_ok()
                || self.has_signed_itself(&parsed))
    }

    /// `openssl` by default makes certificates of version 1, or ones that are marked as authorities. Kubernetes takes
    /// both from a client, and the web's rules take neither.
    fn has_signed_itself(&self, leaf: &X509Certificate<'_>) -> bool {
        let is_for_clients = leaf
            .extended_key_usage()
            .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.client_auth || usage.value.any));
        let algorithms = crypto_provider().signature_verification_algorithms.all;
        let has_signed = |authority: &CertificateDer<'_>| {
            let Ok((_, authority)) = parse_x509_certificate(authority) else { return false };
            let key = &authority.public_key().subject_public_key.data;
            let signed = leaf.tbs_certificate.as_ref();
            authority.subject().as_raw() == leaf.issuer().as_raw()
                && authority.validity().is_valid()
                && algorithms
                    .iter()
                    .any(|each| each.verify_signature(key, signed, &leaf.signature_value.data).is_ok())
        };
        (leaf.extensions().is_empty() || leaf.is_ca())
            && is_for_clients
            && leaf.validity().is_valid()
            && self.authorities.iter().any(has_signed)
    }

    pub fn user_in(&self, headers: &HeaderMap) -> Option<UserInfo> {
        let values = |names: &[String]| -> Vec<String> {
            let values = names
                .iter()
                .flat_map(|name| headers.get_all(name.as_str()))
                .filter(|value| !value.is_empty());
            values.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()).collect()
        };
        let mut extra = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in headers {
            if let Some(key) =
                self.extra_prefixes.iter().find_map(|prefix| name.as_str().strip_prefix(prefix.as_str()))
            {
                let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
                extra.entry(key).or_default().push(String::from_utf8_lossy(value.as_bytes()).into_owned());
            }
        }
        Some(UserInfo {
            username: Some(values(&self.user_headers).into_iter().next()?),
            uid: values(&self.uid_headers).into_iter().next(),
            groups: Some(values(&self.group_headers)),
            extra: Some(extra),
        })
    }
}
