//! A sandbox's own certificate authority, under which its proxy speaks for the hosts that get headers.
//!
//! The key is in the sandbox's folder on the host, and travels beside its saved memory, since programs remember whom
//! they trust. For that reason the authority of a copy, which is new, is also certified by its source's.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

pub(super) const FILE_NAME: &str = "authority";
/// A program that has run since before this many copies trusts none of the chain. Clients bound its length too.
const MAX_ANCESTORS: usize = 4;

/// Its keys and certificates are in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Authority {
    name: String,
    key: String,
    pub certificate: String,
    /// This authority as its source's has certified it, then that one as its own source's has, and so on.
    chain: Vec<String>,
}

/// What a server needs to speak for one host.
pub(super) struct Identity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

/// The default dates span centuries, so no clock matters.
fn params_named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.use_authority_key_identifier_extension = true;
    params
}

fn params_of_authority(name: &str) -> CertificateParams {
    let mut params = params_named(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

impl Authority {
    /// Makes one if the sandbox has none yet.
    pub fn of(sandbox_folder: &Path) -> anyhow::Result<Self> {
        Self::read(sandbox_folder)?.map_or_else(|| Self::create(sandbox_folder, None), Ok)
    }

    /// Replaces the authority that came with the memory of a copy's source, if one did.
    pub fn renew(sandbox_folder: &Path) -> anyhow::Result<()> {
        match Self::read(sandbox_folder)? {
            Some(source) => Self::create(sandbox_folder, Some(&source)).map(drop),
            None => Ok(()),
        }
    }

    fn read(sandbox_folder: &Path) -> anyhow::Result<Option<Self>> {
        match fs::read(sandbox_folder.join(FILE_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => Ok(Some(serde_json::from_slice(&json?).context("its authority cannot be read")?)),
        }
    }

    fn create(sandbox_folder: &Path, source: Option<&Self>) -> anyhow::Result<Self> {
        let name = format!("sandfleet sandbox {:016x}", rand::random::<u64>());
        let (params, key) = (params_of_authority(&name), KeyPair::generate()?);
        let mut chain = Vec::new();
        if let Some(source) = source {
            chain.push(params.signed_by(&key, &source.issuer()?)?.pem());
            chain.extend(source.chain.iter().take(MAX_ANCESTORS - 1).cloned());
        }
        let authority =
            Self { name, certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem(), chain };
        fs::write(sandbox_folder.join(FILE_NAME), serde_json::to_vec(&authority)?)
            .context("cannot write its authority")?;
        Ok(authority)
    }

    fn issuer(&self) -> anyhow::Result<Issuer<'static, KeyPair>> {
        Ok(Issuer::new(params_of_authority(&self.name), KeyPair::from_pem(&self.key)?))
    }

    pub fn certify(&self, host: &str) -> anyhow::Result<Identity> {
        // A common name has at most 64 bytes, and clients go by the other field.
        let mut params = params_named("sandfleet uplink");
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let mut chain = vec![params.signed_by(&key, &self.issuer()?)?.into()];
        for certificate in &self.chain {
            chain.push(CertificateDer::from_pem_slice(certificate.as_bytes())?);
        }
        Ok(Identity { chain, key: key.into() })
    }
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;
    use sandfleet_bus::internal::crypto_provider;

    use super::*;

    fn is_trusted(speaker: &Authority, trusted: &Authority) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(trusted.certificate.as_bytes()).unwrap()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto_provider());
        let (chain, host) = (speaker.certify("a.test").unwrap().chain, "a.test".try_into().unwrap());
        verifier
            .build()
            .unwrap()
            .verify_server_cert(&chain[0], &chain[1..], &host, &[], UnixTime::now())
            .is_ok()
    }

    #[test]
    fn a_copy_is_trusted_by_what_trusts_it_or_its_nearest_sources_and_no_source_by_what_trusts_a_copy() {
        let folder = tempfile::tempdir().unwrap();
        let copy = |_| Authority::renew(folder.path()).and_then(|()| Authority::of(folder.path())).unwrap();
        let line: Vec<_> = (0..MAX_ANCESTORS + 2).map(copy).collect();
        let last = line.last().unwrap();
        assert_eq!(Authority::of(folder.path()).unwrap().certificate, last.certificate);
        assert!(line[1..].iter().all(|trusted| is_trusted(last, trusted)));
        assert!(!is_trusted(last, &line[0]) && !is_trusted(&line[MAX_ANCESTORS], last));
    }
}
