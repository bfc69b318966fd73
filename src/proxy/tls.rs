//! The listening service, and TLS towards clients with certificates that can be replaced while the gateway runs.
//!
//! The handshake is made here and not by Pingora's listener, so that it counts as a connection and
//! has a time limit of ours, and so that new credentials forget the sessions that the old ones let in.

use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use async_trait::async_trait;
use pingora_core::apps::ServerApp;
use pingora_core::listeners::tls::Acceptor;
use pingora_core::listeners::{L4BufferSettings, ListenerConfig};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::{ALPN, Ssl, Stream, l4};
use pingora_core::server::ShutdownWatch;
use pingora_core::services::listening::Service;
use rustls::ServerConfig;
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use tokio::time::timeout;

use super::gateway::Gateway;
use super::{http2, listener};
use crate::config;
use crate::process::OpenSlot;
use crate::upstream::trust::{crypto, read_pair, roots};

/// The files of a `[tls]` table, read and found to fit together.
pub struct TlsConfig(Acceptor);

/// The credentials that new connections get.
pub struct ReloadableTls(ArcSwap<TlsConfig>);

/// Serves connections, after a handshake if TLS is on.
pub struct TlsApp {
    gateway: Arc<Gateway>,
    tls: Option<Arc<ReloadableTls>>,
}

/// A record on its way in, and one on its way out.
const TLS_BYTES: usize = 48 << 10;

/// The gateway as a Pingora service at `address`.
pub fn service(gateway: Arc<Gateway>, address: &str, tls: Option<Arc<ReloadableTls>>) -> Service<TlsApp> {
    // Requests are read in large pieces and events written whole, so a buffer would only hold memory.
    let listener = ListenerConfig::tcp(address).l4_buffer(L4BufferSettings::unbuffered());
    let mut service = Service::new("gateway".into(), TlsApp { gateway, tls });
    service.add_listener(listener);
    service
}

impl TlsConfig {
    pub fn load(tls: &config::Tls) -> anyhow::Result<Self> {
        let provider = crypto()?;
        let certificates = tls.certificates.iter().map(|pair| read_pair(&pair.cert, &pair.key).map(Arc::new));
        let certificates = certificates.collect::<anyhow::Result<_>>().context("tls.certificates")?;
        let mut verifier = WebPkiClientVerifier::no_client_auth();
        if let Some(path) = &tls.client_ca {
            let roots = roots(Some(path)).context("tls.client_ca")?;
            let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            verifier = if tls.allow_anonymous { builder.allow_unauthenticated() } else { builder }
                .build()
                .context("tls.client_ca")?;
        }
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(ByName(certificates)));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self(Acceptor::from_server_config(config.into())))
    }
}

impl ReloadableTls {
    pub fn new(credentials: TlsConfig) -> Arc<Self> {
        Arc::new(Self(ArcSwap::from_pointee(credentials)))
    }

    pub fn replace(&self, credentials: TlsConfig) {
        self.0.store(Arc::new(credentials));
    }
}

#[async_trait]
impl ServerApp for TlsApp {
    async fn process_new(self: &Arc<Self>, stream: Stream, shutdown: &ShutdownWatch) -> Option<Stream> {
        let open = self.gateway.observer.status.budget.open(listener::CONNECTION_BYTES, None);
        match &self.tls {
            Some(tls) => Box::pin(self.secure(tls, stream, open, shutdown)).await?,
            None => listener::serve(self.gateway.clone(), ServerSession::new_http1(stream), open).await,
        }
        None
    }
}

impl TlsApp {
    async fn secure(
        &self,
        tls: &ReloadableTls,
        stream: Stream,
        open: OpenSlot,
        shutdown: &ShutdownWatch,
    ) -> Option<()> {
        open.resize(listener::CONNECTION_BYTES + TLS_BYTES);
        let socket = *stream.into_any().downcast::<l4::stream::Stream>().ok()?;
        let (credentials, patience) = (tls.0.load_full(), self.gateway.config.load().server.header_timeout.0);
        let handshake = tokio::select! {
            handshake = timeout(patience, Box::pin(credentials.0.tls_handshake(socket))) => handshake.ok()?,
            _ = open.slot.evicted() => return None,
        };
        // Scanners and TCP health checks fail here all day, so it is no warning.
        let stream = Box::new(handshake.inspect_err(|error| tracing::debug!("{error}")).ok()?);
        drop(credentials);
        if stream.selected_alpn_proto() == Some(ALPN::H2) {
            Box::pin(http2::serve(&self.gateway, stream, open, shutdown.clone())).await;
        } else {
            Box::pin(listener::serve(self.gateway.clone(), ServerSession::new_http1(stream), open)).await;
        }
        Some(())
    }
}

/// Picks the first certificate that is valid for the name options for, or else the first of all.
#[derive(Debug)]
struct ByName(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| ServerName::try_from(name).ok());
        let covers = |pair: &&Arc<CertifiedKey>| {
            let leaf = pair.cert.first().and_then(|leaf| ParsedCertificate::try_from(leaf).ok());
            leaf.zip(name.as_ref())
                .is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, name).is_ok())
        };
        self.0.iter().find(covers).or(self.0.first()).cloned()
    }
}
