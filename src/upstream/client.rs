//! Requests and responses as the `http` crate has them, for callers other than the proxy: the trace
//! exporter, `bench` and `probe`. Nothing is sent twice, and time limits are the caller's.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{Method, Request, Response, Uri};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Connection, ConnectionPool};
use crate::config::ReplicaUrl;

/// A client for one server.
pub struct HttpClient {
    pool: Arc<ConnectionPool>,
    /// The value of `Host`.
    authority: String,
    tls: Option<TlsConnector>,
}

impl HttpClient {
    /// Takes the scheme, host and port of `url`. `tls` is called only for `https`, because a machine
    /// may have no certificates.
    pub fn new(
        url: &Uri,
        tls: impl FnOnce() -> anyhow::Result<rustls::ClientConfig>,
    ) -> anyhow::Result<Self> {
        let host = url.host().context("the URL has no host")?.to_owned();
        let is_tls = url.scheme_str() == Some("https");
        let usual_port = if is_tls { 443 } else { 80 };
        let port = url.port_u16().unwrap_or(usual_port);
        let authority = if port == usual_port { host.clone() } else { format!("{host}:{port}") };
        let tls = is_tls.then(tls).transpose()?.map(|config| Arc::new(config).into());
        let url = ReplicaUrl {
            tls: is_tls,
            each_address: false,
            service: None,
            host,
            port,
            prefix: String::new(),
            authorization: None,
        };
        Ok(Self { pool: Arc::new(ConnectionPool::new(url, None)), authority, tls })
    }

    pub fn url(&self) -> &ReplicaUrl {
        &self.pool.url
    }

    /// Sends on an idle connection, or else a new one. Of the request's URI, only the path and query count.
    pub async fn send(&self, request: &Request<Bytes>) -> io::Result<Response<Body>> {
        let connection = match self.pool.checkout() {
            Some(idle) => idle,
            None => self.handshake(self.pool.open_socket().await?).await?,
        };
        let mut response = self.send_on(connection, request).await?;
        response.body_mut().pool = Some(self.pool.clone());
        Ok(response)
    }

    /// Makes a connection of a socket, with TLS if the URL has it.
    pub async fn handshake(&self, socket: TcpStream) -> io::Result<Connection> {
        match &self.tls {
            Some(tls) => Connection::secure(socket, tls, self.url().bare_host()).await,
            None => Ok(Connection::plain(socket)),
        }
    }

    /// Sends on the caller's own connection, which is closed afterwards.
    pub async fn send_on(
        &self,
        mut connection: Connection,
        request: &Request<Bytes>,
    ) -> io::Result<Response<Body>> {
        let head = self.encode_head(request);
        let sent = connection.send(&mut [IoSlice::new(&head), IoSlice::new(request.body())]).await;
        // A server may refuse a request and close before it has taken the whole body.
        match connection.head_as::<Response<()>>().await {
            Ok(head) => {
                Ok(head.map(|()| Body { connection: Some(connection), pool: None, pieces: VecDeque::new() }))
            }
            Err(error) => Err(in_words(sent.err().unwrap_or(error))),
        }
    }

    fn encode_head(&self, request: &Request<Bytes>) -> Vec<u8> {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let mut head = format!("{} {target} HTTP/1.1\r\n", request.method()).into_bytes();
        let mut line = |name: &str, value: &[u8]| {
            for part in [name.as_bytes(), b": ", value, b"\r\n"] {
                head.extend_from_slice(part);
            }
        };
        if !request.headers().contains_key(HOST) {
            line("host", self.authority.as_bytes());
        }
        for (name, value) in request.headers() {
            if name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
                line(name.as_str(), value.as_bytes());
            }
        }
        if request.method() != Method::GET || !request.body().is_empty() {
            line("content-length", itoa::Buffer::new().format(request.body().len()).as_bytes());
        }
        head.extend_from_slice(b"\r\n");
        head
    }
}

/// A response's body. Read to its end, it frees its connection for reuse; dropped sooner, it hangs up.
pub struct Body {
    /// `None` once the end has come.
    connection: Option<Connection>,
    pool: Option<Arc<ConnectionPool>>,
    /// What is left of one read from the socket.
    pieces: VecDeque<Bytes>,
}

impl Body {
    /// The next chunk, or as much of it as has come. `None` at the end. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        if self.pieces.is_empty()
            && let Some(connection) = &mut self.connection
        {
            let read = connection.read(|piece| self.pieces.push_back(Bytes::copy_from_slice(piece))).await;
            // What came before a flaw is handed over first. The next read meets the flaw again.
            if self.pieces.is_empty() {
                read.map_err(in_words)?;
            }
        }
        if let Some(done) = self.connection.take_if(|connection| connection.is_done())
            && let Some(pool) = &self.pool
        {
            pool.release(done);
        }
        Ok(self.pieces.pop_front())
    }

    /// All of it, unless it is cut short or longer than `limit`.
    pub async fn collect(mut self, limit: usize) -> Option<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(piece) = self.next().await.ok()? {
            if all.len() + piece.len() > limit {
                return None;
            }
            all.extend_from_slice(&piece);
        }
        Some(all)
    }
}

/// Words for the failures that a connection reports by their kind alone.
fn in_words(error: io::Error) -> io::Error {
    let words = match error.kind() {
        _ if error.get_ref().is_some() => return error,
        io::ErrorKind::UnexpectedEof => "connection closed before message completed",
        io::ErrorKind::InvalidData => "the answer is not valid HTTP/1.1",
        _ => return error,
    };
    io::Error::new(error.kind(), words)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// A server that takes one connection, gives these answers and closes. It returns the heads that it read.
    async fn serve(answers: &'static [&str]) -> (HttpClient, tokio::task::JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let server = tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await.unwrap();
            drop(listener);
            let mut heads = Vec::new();
            for answer in answers {
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") {
                    head.push(socket.read_u8().await.unwrap().into());
                }
                heads.push(head);
                socket.write_all(answer.as_bytes()).await.unwrap();
            }
            heads
        });
        (HttpClient::new(&url, || anyhow::bail!("plain HTTP needs no TLS")).unwrap(), server)
    }

    fn post(body: Vec<u8>) -> Request<Bytes> {
        Request::post("http://ignored/a?b").header("content-length", 7).body(body.into()).unwrap()
    }

    #[tokio::test]
    async fn every_header_is_shown_and_a_connection_is_used_again() {
        const ANSWER: &str =
            "HTTP/1.1 200 OK\r\nX-Hopwise-A: 1\r\nx-hopwise-a: 2\r\ncontent-length: 2\r\n\r\nhi";
        let (client, server) = serve(&[ANSWER, ANSWER]).await;
        for (limit, body) in [(2, Some(b"hi".to_vec())), (1, None)] {
            let response = client.send(&post(Vec::new())).await.unwrap();
            assert!(response.headers().get_all("x-hopwise-a").iter().eq(["1", "2"]));
            assert_eq!(response.into_body().collect(limit).await, body);
        }
        let head =
            format!("POST /a?b HTTP/1.1\r\nhost: {}\r\ncontent-length: 0\r\n\r\n", client.url().name());
        assert_eq!(server.await.unwrap(), [head.as_str(); 2]);
    }

    #[tokio::test]
    async fn chunks_come_one_by_one_and_then_the_flaw_that_followed_them() {
        let (client, _server) =
            serve(&["HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\nzz\r\n"]).await;
        let mut body = client.send(&post(Vec::new())).await.unwrap().into_body();
        for chunk in ["a", "b"] {
            assert_eq!(body.next().await.unwrap().unwrap(), chunk);
        }
        assert!(body.next().await.is_err());
    }

    #[tokio::test]
    async fn a_refusal_is_read_though_the_server_took_none_of_the_body() {
        let (client, _server) = serve(&["HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n"]).await;
        assert_eq!(client.send(&post(vec![0; 32 << 20])).await.unwrap().status(), 413);
    }
}
