//! The connection to an expander, which is always TLS.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use sandfleet_model::GrpcSettings;
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};

const MAX_PEM_BYTES: u64 = 4 << 20;

pub(crate) fn endpoint(settings: &GrpcSettings) -> anyhow::Result<Endpoint> {
    let url = format!("https://{}", settings.url.trim_start_matches("https://"));
    let endpoint = Endpoint::from_shared(url).context("url is malformed: write https://HOST:PORT")?;
    let mut tls = ClientTlsConfig::new();
    if let Some((certificate, key)) = settings.cert_file.as_ref().zip(settings.key_file.as_ref()) {
        tls = tls.identity(Identity::from_pem(read("cert_file", certificate)?, read("key_file", key)?));
    }
    let verifier = Arc::new(Verifier::trusting(&settings.ca_file)?);
    endpoint.tls_config_with_verifier(tls, verifier).context("url, cert_file or key_file cannot be used")
}

fn read(key: &str, path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_PEM_BYTES).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {key} {}", path.display()))?;
    Ok(bytes)
}

/// The usual checks, with one addition: the server may present a certificate of `ca_file` itself.
/// `openssl req -x509` marks a self-signed one as an authority, which Go accepts from a server and rustls does not.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl Verifier {
    fn trusting(ca_file: &Path) -> anyhow::Result<Self> {
        let trusted: Vec<_> = CertificateDer::pem_slice_iter(&read("ca_file", ca_file)?).flatten().collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        ensure!(!roots.is_empty(), "ca_file {} holds no certificate in PEM form", ca_file.display());
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, and NATS and tonic use it already"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        Ok(Self {
            usual: WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?,
            trusted,
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // A certificate's dates are checked before its authority flag, and give other errors.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.contains(certificate) =>
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, Certificate, CertificateParams, IsCa, KeyPair, date_time_ymd};

    use super::*;

    fn authority(until_year: i32) -> Certificate {
        let mut parameters = CertificateParams::new(["expander".to_owned()]).unwrap();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.not_after = date_time_ymd(until_year, 1, 1);
        parameters.self_signed(&KeyPair::generate().unwrap()).unwrap()
    }

    fn is_accepted(trusted: &Certificate, presented: &Certificate, name: &'static str) -> bool {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, trusted.pem()).unwrap();
        let verifier = Verifier::trusting(file.path()).unwrap();
        verifier
            .verify_server_cert(presented.der(), &[], &name.try_into().unwrap(), &[], UnixTime::now())
            .is_ok()
    }

    #[test]
    fn a_self_signed_authority_may_serve_only_if_it_is_trusted_current_and_rightly_named() {
        let trusted = authority(3000);
        let other = authority(3000);
        let expired = authority(2000);
        assert!(is_accepted(&trusted, &trusted, "expander"));
        assert!(!is_accepted(&trusted, &trusted, "elsewhere"));
        assert!(!is_accepted(&trusted, &other, "expander"));
        assert!(!is_accepted(&expired, &expired, "expander"));
    }
}
