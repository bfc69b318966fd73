//! Whom TLS trusts, and the one crypto provider that every TLS user here shares with Pingora.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore};

pub fn crypto() -> anyhow::Result<Arc<CryptoProvider>> {
    pingora_core::tls::install_default_crypto_provider();
    CryptoProvider::get_default().cloned().context("TLS is not available")
}

/// The certificates in a PEM file, of which there must be one at least.
fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.ok().filter(|certificates| !certificates.is_empty());
    certificates.with_context(|| format!("cannot read a PEM certificate from {}", path.display()))
}

/// A certificate chain and its private key, which must go together.
pub fn read_pair(cert: &Path, key: &Path) -> anyhow::Result<CertifiedKey> {
    let private = PrivateKeyDer::from_pem_file(key)
        .ok()
        .with_context(|| format!("{} holds no PEM private key", key.display()))?;
    CertifiedKey::from_der(read_certificates(cert)?, private, &*crypto()?)
        .with_context(|| format!("{} does not go with {}", key.display(), cert.display()))
}

/// The authorities in `ca_file`, or else the system's.
pub fn roots(ca_file: Option<&Path>) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(!roots.is_empty(), "found no certificate authority to trust");
    Ok(roots)
}

pub fn client_config(roots: RootCertStore) -> anyhow::Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(crypto()?).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
