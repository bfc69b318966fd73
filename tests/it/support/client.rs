//! An HTTP/1.1 client that does only what it is told, so that it can misbehave. Dropping it hangs up.

use std::net::SocketAddr;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Headers, Request, Response, pause, within};

pub struct Connection<S = TcpStream> {
    pub socket: S,
    unread: BytesMut,
    /// The response being read.
    current: Option<Response>,
}

/// Reads every client's response at once, and asserts that each is a whole 200.
pub async fn all_ok(clients: &mut [Connection]) -> Vec<Response> {
    let responses = futures_util::future::join_all(clients.iter_mut().map(Connection::response)).await;
    responses.into_iter().map(Response::ok).collect()
}

impl Connection {
    pub async fn to(address: SocketAddr) -> Self {
        let socket = within("a connection", TcpStream::connect(address)).await.unwrap();
        socket.set_nodelay(true).unwrap();
        Self::over(socket)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub fn over(socket: S) -> Self {
        Self { socket, unread: BytesMut::new(), current: None }
    }

    /// Whether the peer took it all. A server may answer and close before a bad request is over.
    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        within("a write", self.socket.write_all(bytes.as_ref())).await.is_ok()
            && self.socket.flush().await.is_ok()
    }

    /// Sends a byte every `millis`, until all are sent or the peer answers or closes.
    pub async fn drip(&mut self, bytes: &[u8], millis: u64) {
        for byte in bytes {
            self.write([*byte]).await;
            tokio::select! {
                () = pause(millis) => (),
                _ = self.fill() => return,
            }
        }
    }

    pub async fn send(&mut self, request: &Request) -> Response {
        self.write(request.bytes()).await;
        self.response().await
    }

    /// Reads the next head. The body is as far as it has been read.
    pub async fn head(&mut self) -> &Response {
        assert!(self.read_head().await, "the connection closed before a response: {:?}", self.unread);
        self.current.as_ref().unwrap()
    }

    /// Reads the body until it contains `text`.
    pub async fn until(&mut self, text: &str) -> &Response {
        while memchr::memmem::find(&self.head().await.body, text.as_bytes()).is_none() {
            assert!(self.read_piece().await, "the body ended without {text:?}: {:?}", self.current);
        }
        self.head().await
    }

    /// Reads the rest of the response. One that breaks off has `complete` false.
    pub async fn response(&mut self) -> Response {
        self.head().await;
        while self.read_piece().await {}
        self.current.take().unwrap()
    }

    /// As `response`, but `None` if the peer closes without one.
    pub async fn try_response(&mut self) -> Option<Response> {
        if self.read_head().await { Some(self.response().await) } else { None }
    }

    /// Waits for the peer to close, and returns what it still sent.
    pub async fn closed(&mut self) -> Vec<u8> {
        while self.fill().await {}
        self.unread.split().to_vec()
    }

    async fn fill(&mut self) -> bool {
        self.unread.reserve(16 << 10);
        within("bytes from the server", self.socket.read_buf(&mut self.unread))
            .await
            .is_ok_and(|count| count > 0)
    }

    async fn read_head(&mut self) -> bool {
        while self.current.is_none() {
            let mut headers = [httparse::EMPTY_HEADER; 128];
            let mut head = httparse::Response::new(&mut headers);
            if let httparse::Status::Complete(length) = head.parse(&self.unread).expect("a well-formed head")
            {
                let (status, headers) = (head.code.unwrap(), Headers::of(head.headers));
                let complete = status < 200 || status == 204;
                self.current = Some(Response { status, headers, body: Vec::new(), complete });
                self.unread.advance(length);
            } else if !self.fill().await {
                return false;
            }
        }
        true
    }

    /// Whether there may be more to read.
    async fn read_piece(&mut self) -> bool {
        let (response, unread) = (self.current.as_mut().unwrap(), &mut self.unread);
        if response.complete {
            return false;
        }
        let length = response.headers.get("content-length").map(|length| length.parse::<usize>().unwrap());
        let is_chunked = response.headers.get("transfer-encoding").is_some();
        if is_chunked {
            if let httparse::Status::Complete((start, size)) = httparse::parse_chunk_size(unread).unwrap()
                && unread.len() >= start + size as usize + 2
            {
                response.body.extend_from_slice(&unread[start..start + size as usize]);
                unread.advance(start + size as usize + 2);
                response.complete = size == 0;
                return true;
            }
        } else {
            let count = length.map_or(usize::MAX, |length| length - response.body.len()).min(unread.len());
            response.body.extend_from_slice(&unread.split_to(count));
            response.complete = length == Some(response.body.len());
            if count > 0 || response.complete {
                return true;
            }
        }
        let is_open = self.fill().await;
        self.current.as_mut().unwrap().complete = !is_open && !is_chunked && length.is_none();
        is_open
    }
}
