//! The certificates that the gateway shows, and the check of its clients'. Both can be replaced
//! while it runs.

use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use pingora_core::listeners::tls::TlsSettings;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::config;
use crate::fleet::trust::{crypto, read_certificates, roots};

/// The files of a `[tls]` table, read and found to fit together.
#[derive(Debug)]
pub struct Credentials {
    certificates: Vec<Arc<CertifiedKey>>,
    verifier: Arc<dyn ClientCertVerifier>,
}

/// The credentials that new connections get.
#[derive(Debug)]
pub struct Identity(ArcSwap<Credentials>);

impl Credentials {
    pub fn load(tls: &config::Tls) -> anyhow::Result<Self> {
        let provider = crypto()?;
        let certificates = tls.certificates.iter().map(|config::Certificate { cert, key }| {
            let private = PrivateKeyDer::from_pem_file(key)
                .ok()
                .with_context(|| format!("{} holds no PEM private key", key.display()))?;
            let pair = CertifiedKey::from_der(read_certificates(cert)?, private, &provider);
            pair.map(Arc::new)
                .with_context(|| format!("{} does not go with {}", key.display(), cert.display()))
        });
        let certificates = certificates.collect::<anyhow::Result<_>>().context("tls.certificates")?;
        let mut verifier = WebPkiClientVerifier::no_client_auth();
        if let Some(path) = &tls.client_ca {
            let roots = roots(Some(path)).context("tls.client_ca")?;
            let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            verifier = if tls.allow_anonymous { builder.allow_unauthenticated() } else { builder }
                .build()
                .context("tls.client_ca")?;
        }
        Ok(Self { certificates, verifier })
    }
}

impl Identity {
    pub fn new(credentials: Credentials) -> Arc<Self> {
        Arc::new(Self(ArcSwap::from_pointee(credentials)))
    }

    pub fn replace(&self, credentials: Credentials) {
        self.0.store(Arc::new(credentials));
    }

    pub(super) fn settings(self: Arc<Self>) -> anyhow::Result<TlsSettings> {
        let mut settings = TlsSettings::intermediate("", "")?;
        settings.set_cert_resolver(self.clone());
        settings.set_client_cert_verifier(self);
        settings.enable_h2();
        Ok(settings)
    }

    fn verifier(&self) -> Arc<dyn ClientCertVerifier> {
        self.0.load().verifier.clone()
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let covers = |pair: &&Arc<CertifiedKey>| {
            let leaf = pair.cert.first().and_then(|leaf| ParsedCertificate::try_from(leaf).ok());
            leaf.zip(name.as_ref())
                .is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, name).is_ok())
        };
        let certificates = &self.0.load().certificates;
        certificates.iter().find(covers).or(certificates.first()).cloned()
    }
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl ClientCertVerifier for Identity {
    fn offer_client_auth(&self) -> bool {
        self.verifier().offer_client_auth()
    }

    fn client_auth_mandatory(&self) -> bool {
        self.verifier().client_auth_mandatory()
    }

    /// With no hints, a client offers whatever certificate it has.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verifier().verify_client_cert(leaf, chain, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        self.verifier().verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        self.verifier().verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto()
            .map(|provider| provider.signature_verification_algorithms.supported_schemes())
            .unwrap_or_default()
    }
}
