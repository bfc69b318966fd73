//! HTTP/1.1 to a server, over TCP or TLS.
//!
//! Pingora's own client session keeps a 64 KiB buffer for as long as a response lasts, writes the
//! head and the body separately, and yields one chunk a call. A stream lasts minutes and is
//! thousands of tiny chunks, so this keeps a small buffer, writes once, and yields all that came.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use futures_util::FutureExt;
use pingora_core::protocols::l4::ext::get_tcp_info;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::framing::Framing;
use super::head::{FromHead, is_hop_by_hop};
use super::{TcpStats, UpstreamHead};

pub struct Connection {
    stream: Box<dyn Transport>,
    /// The socket under `stream`, which owns it.
    socket: RawFd,
    input: BytesMut,
    /// How much room the next read gets.
    next_read: usize,
    framing: Framing,
    keep_alive: bool,
    /// It has carried a request before.
    pub(super) reused: bool,
    retransmits: u32,
}

trait Transport: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Transport for T {}

const MAX_HEAD: usize = 64 << 10;

/// The read buffer starts small, which is all that tokens need, and grows for bulk.
const SMALL_READ: usize = 2 << 10;

/// The most that one read takes, which is what a client that does not read keeps in memory.
pub const MAX_READ: usize = 8 << 10;

/// A fast replica takes any amount in one write, which would keep this thread from its streams.
const MAX_WRITE: usize = 512 << 10;

impl Connection {
    pub(super) fn plain(socket: TcpStream) -> Self {
        Self::new(socket.as_raw_fd(), Box::new(socket))
    }

    /// Makes the TLS handshake with `host`, a name or a bare address.
    pub(super) async fn secure(socket: TcpStream, tls: &TlsConnector, host: &str) -> io::Result<Self> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let descriptor = socket.as_raw_fd();
        // Boxed, or every request's future would have room for a handshake.
        let stream = Box::pin(tls.connect(name, socket)).await?;
        Ok(Self::new(descriptor, Box::new(stream)))
    }

    fn new(socket: RawFd, stream: Box<dyn Transport>) -> Self {
        let input = BytesMut::with_capacity(SMALL_READ);
        Self {
            stream,
            socket,
            input,
            next_read: SMALL_READ,
            framing: Framing::Done,
            keep_alive: false,
            reused: false,
            retransmits: 0,
        }
    }

    pub async fn send(&mut self, mut pieces: &mut [IoSlice<'_>]) -> io::Result<()> {
        self.keep_alive = false;
        while !pieces.is_empty() {
            let short = pieces.iter().take_while(|piece| piece.len() <= MAX_WRITE).count();
            let written = match short {
                0 => {
                    tokio::task::yield_now().await;
                    self.stream.write(&pieces[0][..MAX_WRITE]).await?
                }
                _ => self.stream.write_vectored(&pieces[..short]).await?,
            };
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut pieces, written);
        }
        self.stream.flush().await?;
        self.keep_alive = true;
        Ok(())
    }

    /// Reads the next head that is not informational.
    pub async fn head(&mut self) -> io::Result<UpstreamHead> {
        let head = self.head_as().await?;
        Ok(UpstreamHead { until_close: self.framing == Framing::UntilClose, ..head })
    }

    pub(super) async fn head_as<H: FromHead>(&mut self) -> io::Result<H> {
        loop {
            match self.parse_head()? {
                Some((200.., head)) => return Ok(head),
                Some(_) => (),
                None if self.input.len() > MAX_HEAD => return Err(io::ErrorKind::InvalidData.into()),
                None if self.fill().await? == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                None => (),
            }
        }
    }

    /// Waits for more of the body and hands all that has come to `body`. Safe to cancel.
    pub async fn read(&mut self, mut body: impl FnMut(&[u8])) -> io::Result<()> {
        loop {
            let mut progressed = false;
            self.framing.decode(&mut self.input, |bytes| {
                progressed = true;
                body(bytes);
            })?;
            if progressed || self.is_done() {
                return Ok(());
            }
            match (self.fill().await?, self.framing) {
                (0, Framing::UntilClose) => self.framing = Framing::Done,
                (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ => (),
            }
        }
    }

    /// Reads the body to its end, or until more than `limit` bytes of it have come.
    pub async fn read_up_to(&mut self, limit: usize, body: &mut Vec<u8>) -> io::Result<()> {
        while !self.is_done() && body.len() <= limit {
            self.read(|bytes| body.extend_from_slice(bytes)).await?;
        }
        Ok(())
    }

    /// Whether a failure to get a head may be only that the replica had closed it for idleness.
    pub fn may_be_stale(&self) -> bool {
        self.reused && self.input.is_empty()
    }

    /// How much of the body is still to come, if its length was stated.
    pub fn remaining(&self) -> Option<usize> {
        let Framing::Length(bytes) = self.framing else { return None };
        Some(bytes.min(u32::MAX.into()) as usize)
    }

    /// Whether the whole body has been read.
    pub fn is_done(&self) -> bool {
        self.framing == Framing::Done
    }

    /// Whether another request may be sent: nothing is left over, and no close has come since.
    pub(super) fn is_reusable(&mut self) -> bool {
        self.keep_alive
            && self.is_done()
            && self.input.is_empty()
            && tokio::task::unconstrained(self.stream.read(&mut [0])).now_or_never().is_none()
    }

    /// Reads what follows a stream's terminator, which should be only the end of the body.
    pub(super) async fn finish(&mut self) {
        let _ =
            tokio::time::timeout(Duration::from_millis(250), self.read_up_to(SMALL_READ, &mut Vec::new()))
                .await;
    }

    /// Adds the kernel's view of this connection to `link`.
    pub fn measure(&mut self, link: &mut TcpStats) {
        link.measure(get_tcp_info(self.socket).ok(), &mut self.retransmits);
    }

    async fn fill(&mut self) -> io::Result<usize> {
        // With the buffer used up, this takes back its front without allocating.
        self.input.reserve(if self.input.is_empty() { self.next_read } else { SMALL_READ / 4 });
        let count = self.stream.read_buf(&mut (&mut self.input).limit(MAX_READ)).await?;
        self.next_read = (2 * count).clamp(SMALL_READ, MAX_READ);
        Ok(count)
    }

    /// Takes a whole head from the input, if there is one, and gives it with its status.
    fn parse_head<H: FromHead>(&mut self) -> io::Result<Option<(u16, H)>> {
        let malformed = || io::Error::from(io::ErrorKind::InvalidData);
        let mut slots = [httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut slots);
        let httparse::Status::Complete(length) = response.parse(&self.input).map_err(|_| malformed())? else {
            return Ok(None);
        };
        fn text<'a>(header: &httparse::Header<'a>) -> &'a str {
            std::str::from_utf8(header.value).unwrap_or("")
        }
        let lines =
            |name| response.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        let connection = &lines("connection").map(text).collect::<Vec<_>>().join(",");
        // Whoever sent both may not agree with us on where the body ends.
        let is_ambiguous = lines("transfer-encoding").next().and(lines("content-length").next()).is_some();
        let status = response.code.unwrap_or(0);
        let mut head = H::begin(status, length);
        let (mut framing, mut name) = (Framing::UntilClose, String::with_capacity(32));
        for header in response.headers.iter() {
            header.name.clone_into(&mut name);
            name.make_ascii_lowercase();
            match name.as_str() {
                "transfer-encoding" if header.value.eq_ignore_ascii_case(b"chunked") => {
                    framing = Framing::ChunkSize
                }
                "transfer-encoding" => return Err(malformed()),
                "content-length" if !header.value.iter().all(u8::is_ascii_digit) => return Err(malformed()),
                "content-length" if framing != Framing::ChunkSize => {
                    let stated = Framing::Length(text(header).parse().map_err(|_| malformed())?);
                    if ![Framing::UntilClose, stated].contains(&std::mem::replace(&mut framing, stated)) {
                        return Err(malformed());
                    }
                }
                _ => head.add(&name, header.value, connection),
            }
        }
        if status >= 200 {
            self.framing = if matches!(status, 204 | 304) { Framing::Done } else { framing };
            let closes = response.version != Some(1) || is_hop_by_hop("close", connection);
            self.keep_alive &= !closes && !is_ambiguous && self.framing != Framing::UntilClose;
        }
        self.input.advance(length);
        Ok(Some((status, head)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::api::tests::{damaged, seeded};

    const ANSWERS: &[&str] = &[
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\nx-a: 1\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: x-b\r\nx-b: 1\r\nx-a: 1\r\n\r\nhi",
        "HTTP/1.0 200 OK\r\nserver-timing: a;dur=1\r\nx-a: 1\r\n\r\nhi",
    ];

    fn read(answer: &[u8]) -> io::Result<(UpstreamHead, Vec<u8>)> {
        let mut connection = Connection::new(-1, Box::new(io::Cursor::new(answer.to_vec())));
        let exchange = async {
            let (head, mut body) = (connection.head().await?, Vec::new());
            connection.read_up_to(1024, &mut body).await.map(|()| (head, body))
        };
        exchange.now_or_never().unwrap()
    }

    #[test]
    fn every_framing_gives_the_body_and_only_end_to_end_headers() {
        for answer in ANSWERS {
            let (head, body) = read(answer.as_bytes()).unwrap();
            assert_eq!((head.status, &head.passed[..], &body[..]), (200, &b"x-a: 1\r\n"[..], &b"hi"[..]));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_answer_is_an_error_or_has_well_formed_lines(answer in damaged(select(ANSWERS).prop_map(Vec::from))) {
            if let Ok((head, _)) = read(&answer) {
                let block = [&head.passed[..], b"\r\n"].concat();
                let mut slots = [httparse::EMPTY_HEADER; 16];
                prop_assert_eq!(httparse::parse_headers(&block, &mut slots).unwrap().unwrap().0, block.len());
            }
        }
    }
}
