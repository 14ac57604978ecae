//! TLS: a certificate that is read again when it is renewed, and the request for a client's.

use std::path::PathBuf;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{
    WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature_with_raw_key,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};
use sandfleet_bus::internal::crypto_provider;
use tokio_rustls::TlsAcceptor;
use x509_parser::parse_x509_certificate;

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The server's certificate chain and its key, in PEM.
pub enum Identity {
    Files { certificate: PathBuf, key: PathBuf },
    Texts { certificate: String, key: String },
}

#[derive(Debug)]
pub struct Certificate(RwLock<Arc<CertifiedKey>>);

impl Identity {
    fn read(&self) -> anyhow::Result<[Vec<u8>; 2]> {
        let read = |flag: &str, path: &PathBuf| {
            std::fs::read(path).with_context(|| format!("cannot read {flag} {}", path.display()))
        };
        match self {
            Self::Files { certificate, key } => {
                Ok([read("--tls-cert", certificate)?, read("--tls-key", key)?])
            }
            Self::Texts { certificate, key } => Ok([certificate.clone().into(), key.clone().into()]),
        }
    }

    fn load(&self) -> anyhow::Result<CertifiedKey> {
        let [chain, key] = self.read()?;
        let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        ensure!(!chain.is_empty(), "--tls-cert holds no certificate in PEM form");
        let key =
            PrivateKeyDer::from_pem_slice(&key).context("--tls-key holds no private key in PEM form")?;
        CertifiedKey::from_der(chain, key, &crypto_provider())
            .context("--tls-key is not the key of --tls-cert, or cannot be used")
    }
}

impl Certificate {
    pub fn new(identity: &Identity) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self(RwLock::new(Arc::new(identity.load()?)))))
    }

    /// Never returns. While the files do not fit each other, as halfway through a renewal, the old pair stays.
    pub async fn follow(&self, identity: &Identity) {
        let mut last_read = None;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let read = Some(identity.read().ok());
            if read == last_read {
                continue;
            }
            last_read = read;
            match identity.load() {
                Ok(loaded) => *self.0.write().expect("nothing panics under this lock") = Arc::new(loaded),
                Err(error) => tracing::warn!("the earlier certificate stays in use: {error:#}"),
            }
        }
    }

    pub fn acceptor(self: &Arc<Self>, asks_for_certificates: bool) -> anyhow::Result<TlsAcceptor> {
        let provider = crypto_provider();
        let algorithms = provider.signature_verification_algorithms;
        let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = match asks_for_certificates {
            true => builder.with_client_cert_verifier(Arc::new(ProofOfKey(algorithms))),
            false => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(Arc::<Self>::clone(self));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().ok().map(|current| Arc::clone(&current))
    }
}

/// Checks only that a client holds its certificate's key. Who issued the certificate is checked for requests, since
/// the trusted authorities change while connections last, and a client with a token needs no certificate.
#[derive(Debug)]
struct ProofOfKey(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for ProofOfKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    /// By the bare key, since the library reads no certificate of version 1.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let (_, parsed) = parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
        let key = SubjectPublicKeyInfoDer::from(parsed.public_key().raw);
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
