//! TLS towards clients and towards replicas.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use super::*;

/// What `hopwise certs` makes.
pub(super) struct Certs(TempDir);

impl Certs {
    pub async fn new(name: &str) -> Self {
        let certs = Self(TempDir::new().unwrap());
        certs.renew(name).await;
        certs
    }

    async fn renew(&self, name: &str) {
        assert!(Process::run(&["certs", self.0.path().to_str().unwrap(), "--name", name, "--force"]).await.0);
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn pair(&self, role: &str) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let certificate = CertificateDer::from_pem_file(self.path(&format!("{role}.pem"))).unwrap();
        (vec![certificate], PrivateKeyDer::from_pem_file(self.path(&format!("{role}-key.pem"))).unwrap())
    }

    /// An entry of `tls.certificates`.
    fn entry(&self) -> String {
        format!(
            "{{ cert = {}, key = {} }}",
            json!(self.path("server.pem")),
            json!(self.path("server-key.pem"))
        )
    }

    pub fn config(&self, replica: &Mock) -> String {
        pool("main", &[replica]) + &format!("tls.certificates = [{}]\n", self.entry())
    }

    /// A client that trusts only this CA, shows the certificate of `identity`, and resumes its sessions.
    pub fn client(&self, identity: Option<&Self>) -> Client {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.path("ca.pem")).unwrap()).unwrap();
        let builder = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        Client(match identity.map(|identity| identity.pair("client")) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        })
    }

    /// Puts `replica` behind TLS for the rest of the test.
    fn terminate(&self, replica: &Mock) -> SocketAddr {
        let ((chain, key), port, behind) = (self.pair("server"), Port::reserve(), replica.address());
        let config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap();
        let (acceptor, listener) = (TlsAcceptor::from(Arc::new(config)), port.listen());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let accepted = acceptor.accept(socket);
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(
                        &mut accepted.await?,
                        &mut TcpStream::connect(behind).await?,
                    )
                    .await
                });
            }
        });
        port.address
    }
}

fn crypto() -> Arc<CryptoProvider> {
    pingora_core::tls::install_default_crypto_provider();
    CryptoProvider::get_default().unwrap().clone()
}

pub(super) struct Client(ClientConfig);

impl Client {
    pub async fn connect(&self, to: &Endpoints, name: &str, protocol: &str) -> Option<TlsStream<TcpStream>> {
        let mut config = self.0.clone();
        config.alpn_protocols = vec![protocol.into()];
        let (name, socket) = (name.to_owned().try_into().unwrap(), to.connect().await.socket);
        within("a handshake", TlsConnector::from(Arc::new(config)).connect(name, socket)).await.ok()
    }

    /// Whether a request on a new connection is answered.
    pub async fn is_served(&self, gateway: &Endpoints, name: &str) -> bool {
        let Some(socket) = self.connect(gateway, name, "http/1.1").await else { return false };
        let mut connection = Connection::over(socket);
        connection.write(Request::chat("Hi").bytes()).await;
        connection.try_response().await.map(Response::ok).is_some()
    }

    pub async fn http2(&self, gateway: &Endpoints) -> Http2 {
        let socket = self.connect(gateway, "localhost", "h2").await.unwrap();
        assert_eq!(socket.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
        let (sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);
        Http2(sender)
    }
}

pub(super) struct Http2(SendRequest<Full<Bytes>>);

impl Http2 {
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Sends the body of `request` as a chat, and returns at the head of the answer.
    pub async fn open(&self, request: &Request) -> http::Response<Incoming> {
        let head = http::Request::post("https://localhost/v1/chat/completions")
            .header("content-type", "application/json");
        let head = request
            .header_value("authorization")
            .into_iter()
            .fold(head, |head, key| head.header("authorization", key));
        let request = head.body(Full::from(request.body.clone())).unwrap();
        within("an answer's head", self.0.clone().send_request(request)).await.unwrap()
    }
}

pub(super) async fn rest(response: http::Response<Incoming>) -> Response {
    let status = response.status().as_u16();
    let body = within("an answer's end", response.into_body().collect()).await.unwrap().to_bytes().into();
    Response { status, headers: Headers::default(), body, complete: true }
}

#[tokio::test]
async fn the_name_that_a_client_asks_for_picks_the_certificate() {
    let (replica, a, b) = (Mock::start(), Certs::new("a.test").await, Certs::new("*.b.test").await);
    let gateway =
        Gateway::start(&[&replica], &format!("tls.certificates = [{}, {}]", a.entry(), b.entry())).await;
    assert!(a.client(None).is_served(&gateway, "a.test").await);
    assert!(b.client(None).is_served(&gateway, "api.b.test").await);
    assert!(!b.client(None).is_served(&gateway, "a.test").await);
    let mut nameless = a.client(None);
    nameless.0.enable_sni = false;
    assert!(nameless.is_served(&gateway, "a.test").await, "the first certificate is the default");
}

#[tokio::test]
async fn http2_streams_share_a_connection_and_are_cancelled_one_by_one() {
    let (replica, gate, certs) = (Mock::start(), Gate::new(), Certs::new("localhost").await);
    replica.always(held(&gate));
    let gateway = Gateway::ready(&(certs.config(&replica) + "pools.main.max_in_flight = 2")).await;
    let (client, request) = (certs.client(None).http2(&gateway).await, Request::stream("Hi"));
    let (mut kept, cancelled) = (client.open(&request).await, client.open(&request).await);
    let first = within("a token", kept.frame()).await.unwrap().unwrap().into_data().unwrap();
    assert_eq!(first, token("first"), "a token must not wait for the end of its stream");
    Timing::parse(kept.headers()["server-timing"].to_str().unwrap()).assert_sums_to_ttft();

    tokio::select! {
        _ = client.open(&request) => panic!("the replica has no room for a third"),
        () = gateway.await_queued(1) => (),
    }
    gateway.await_queued(0).await;
    drop(cancelled);
    replica.await_abandoned(1).await;
    gate.open();
    assert_eq!(rest(kept).await.ok().content(), " last");
    assert_eq!(replica.deliveries(), 2);
    gateway.await_idle().await;
}

#[tokio::test]
async fn http2_takes_large_uploads_and_ends_failures_with_an_error() {
    let (replica, certs) = (Mock::start(), Certs::new("localhost").await);
    let gateway = Gateway::ready(&(certs.config(&replica) + "server.max_body = '6MiB'")).await;
    let client = certs.client(None).http2(&gateway).await;
    // Over both flow-control windows.
    let chat = |mebibytes: usize| {
        let text = prose(1, 1 << 10).repeat(mebibytes << 10);
        Request::chat_body(format!(
            r#"{{"model":"{MODEL}","messages":[{{"role":"user","content":"{text}"}}]}}"#
        ))
    };
    rest(client.open(&chat(5)).await).await.ok();
    assert!(replica.last().body == chat(5).body);
    rest(client.open(&chat(7)).await).await.error(413, "body_too_large");

    replica.next(Script::stream().token("first").close());
    let broken = rest(client.open(&Request::stream("Hi")).await).await;
    assert_eq!(
        (broken.content().as_str(), &broken.stream_error()["code"]),
        ("first", &json!("replica_failed"))
    );
    gateway.await_idle().await;
}

#[tokio::test]
async fn an_http2_stream_outlasts_sigterm() {
    let (replica, gate, certs) = (Mock::start(), Gate::new(), Certs::new("localhost").await);
    replica.always(held(&gate));
    let mut gateway = Served::start(&certs.config(&replica)).await;
    gateway.await_all_up().await;
    let client = certs.client(None).http2(&gateway).await;
    let stream = client.open(&Request::stream("Hi")).await;
    gateway.process.signal("TERM");
    gateway.await_metric("draining", &[], 1.0).await;
    gate.open();
    assert_eq!(rest(stream).await.ok().content(), "first last");
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn client_certificates_are_required_or_optional_and_a_replaced_ca_lets_nobody_back_in() {
    let (replica, ours, other) =
        (Mock::start(), Certs::new("localhost").await, Certs::new("other.test").await);
    let config =
        |ca: &Certs| ours.config(&replica) + &format!("tls.client_ca = {}\n", json!(ca.path("ca.pem")));
    let gateway = Gateway::ready(&config(&ours)).await;
    let clients = [Some(&ours), Some(&other), None].map(|identity| ours.client(identity));
    let served = async || {
        futures_util::future::join_all(clients.iter().map(|client| client.is_served(&gateway, "localhost")))
            .await
    };
    assert_eq!(served().await, [true, false, false]);
    // The first client holds a session, which must not be resumed.
    gateway.reload(&config(&other)).unwrap();
    assert_eq!(served().await, [false, true, false]);
    gateway.reload(&(config(&other) + "tls.allow_anonymous = true")).unwrap();
    assert_eq!(served().await, [false, true, true]);
}

#[tokio::test]
async fn certificates_are_replaced_without_a_restart_and_only_by_a_pair_that_fits() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let (old, new) = (Certs::new("localhost").await, Certs::new("localhost").await);
    let mut gateway = Served::start(&old.config(&replica)).await;
    gateway.await_all_up().await;
    replica.next(held(&gate));
    let client = old.client(None).http2(&gateway).await;
    let stream = client.open(&Request::stream("Hi")).await;

    let install = |file| replace(&old.path(file), std::fs::read(new.path(file)).unwrap());
    install("server.pem");
    gateway.process.line("does not go with").await;
    assert!(old.client(None).is_served(&gateway, "localhost").await);
    install("server-key.pem");
    eventually("the new certificate", async || new.client(None).is_served(&gateway, "localhost").await).await;
    gate.open();
    assert_eq!(rest(stream).await.ok().content(), "first last");
}

#[tokio::test]
async fn silent_tls_clients_are_counted_and_closed() {
    let (replica, certs) = (Mock::start(), Certs::new("localhost").await);
    let gateway = Gateway::ready(&(certs.config(&replica) + "server.header_timeout = '1h'")).await;
    let _before_hello = gateway.connect().await;
    let _before_preface = certs.client(None).connect(&gateway, "localhost", "h2").await.unwrap();
    gateway.await_metric("connections", &[], 2.0).await;

    gateway.reload(&(certs.config(&replica) + "server.header_timeout = '50ms'")).unwrap();
    gateway.connect().await.closed().await;
    gateway.reload(&(certs.config(&replica) + "server.idle_timeout = '50ms'")).unwrap();
    Connection::over(certs.client(None).connect(&gateway, "localhost", "h2").await.unwrap()).closed().await;
}

#[tokio::test]
async fn a_replica_is_trusted_only_with_the_pools_ca_and_its_own_name() {
    let (replica, certs, other) =
        (Mock::start(), Certs::new("127.0.0.1").await, Certs::new("other.test").await);
    let config = |address: SocketAddr, ca: &Certs| {
        format!("pools.main = {{ replicas = ['https://{address}'], ca_file = {} }}", json!(ca.path("ca.pem")))
    };
    let (good, misnamed) = (certs.terminate(&replica), other.terminate(&replica));
    let gateway = Gateway::from_toml(&config(misnamed, &other)).await;
    let await_reason = async |text| {
        eventually(text, async || replicas(&gateway).await[0]["reason"].to_string().contains(text)).await;
        gateway.send(&Request::chat("Hi")).await.error(503, "no_replica");
    };
    await_reason("not valid for name").await;
    gateway.reload(&config(good, &other)).unwrap();
    await_reason("invalid peer certificate").await;
    assert!(replica.probes().is_empty() && replica.requests().is_empty());

    gateway.reload(&config(good, &certs)).unwrap();
    gateway.await_all_up().await;
    let response = gateway.send(&Request::stream("Hi")).await.ok();
    assert_eq!(response.content(), "Hello");
    assert!(response.timing().get("tls").is_some());
}

#[tokio::test]
async fn development_keys_are_private_and_not_overwritten_by_accident() {
    let certs = Certs::new("localhost").await;
    let key = certs.path("server-key.pem");
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&key.metadata().unwrap()) & 0o777, 0o600);
    let before = std::fs::read(&key).unwrap();
    assert!(!Process::run(&["certs", certs.0.path().to_str().unwrap()]).await.0);
    assert_eq!(std::fs::read(&key).unwrap(), before);
    certs.renew("localhost").await;
    assert_ne!(std::fs::read(&key).unwrap(), before);
}
