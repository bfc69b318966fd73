//! Connections to one replica: opening them, and keeping idle ones for reuse.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::dial::dial;
use super::{ClientOptions, Connection, UpstreamHead};
use crate::config::ReplicaUrl;

pub struct ConnectionPool {
    pub url: ReplicaUrl,
    /// Set for a replica that is one address of a name.
    address: Option<IpAddr>,
    /// The most recently used last. At most `MAX_IDLE`; any more are closed.
    idle: Mutex<Vec<Idle>>,
}

struct Idle {
    connection: Connection,
    since: Instant,
}

const MAX_IDLE: usize = 256;

/// Below the 5 s after which most engines close an idle connection.
const IDLE_LIFETIME: Duration = Duration::from_secs(4);

/// The largest answer to one of the gateway's own calls. A longer one comes back cut, just past it.
pub const MAX_ANSWER: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("connection refused")]
    Refused,
    #[error("connecting timed out")]
    TimedOut,
    #[error("TLS failed: {0}")]
    Tls(String),
    /// No fault of the replica's.
    #[error("the gateway is out of file descriptors or ports")]
    Exhausted,
    #[error("{0}")]
    Other(io::Error),
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        // ENFILE and EMFILE have no kind of their own.
        match error.kind() {
            io::ErrorKind::ConnectionRefused => Self::Refused,
            io::ErrorKind::AddrNotAvailable => Self::Exhausted,
            _ if matches!(error.raw_os_error(), Some(23 | 24)) => Self::Exhausted,
            _ => Self::Other(error),
        }
    }
}

impl ConnectionPool {
    pub fn new(url: ReplicaUrl, address: Option<IpAddr>) -> Self {
        Self { url, address, idle: Mutex::default() }
    }

    /// The address or name by which other replicas reach this one.
    pub fn host(&self) -> String {
        match self.address {
            Some(IpAddr::V6(address)) => format!("[{address}]"),
            Some(address) => address.to_string(),
            None => self.url.host.clone(),
        }
    }

    /// An idle connection that still looks open.
    pub fn checkout(&self) -> Option<Connection> {
        loop {
            let Idle { mut connection, since } = self.idle.lock().pop()?;
            if since.elapsed() < IDLE_LIFETIME && connection.is_reusable() {
                connection.reused = true;
                return Some(connection);
            }
        }
    }

    /// Keeps a connection whose answer is over, once the end of its body has come.
    pub fn release(self: &Arc<Self>, mut connection: Connection) {
        if connection.is_done() {
            return self.keep(connection);
        }
        let pool = self.clone();
        tokio::spawn(async move {
            connection.finish().await;
            pool.keep(connection);
        });
    }

    fn keep(&self, mut connection: Connection) {
        if connection.is_reusable() {
            let mut idle = self.idle.lock();
            if idle.len() < MAX_IDLE {
                idle.push(Idle { connection, since: Instant::now() });
            }
        }
    }

    pub fn close_expired(&self) {
        self.idle.lock().retain(|idle| idle.since.elapsed() < IDLE_LIFETIME);
    }

    /// Opens a connection. `on_tls` is called when the handshake begins.
    pub async fn connect(
        &self,
        options: &ClientOptions,
        on_tls: impl FnOnce(),
    ) -> Result<Connection, ConnectError> {
        let connect = async {
            let socket = self.open_socket().await?;
            if !self.url.tls {
                return Ok(Connection::plain(socket));
            }
            on_tls();
            let connector = options.tls().map_err(|error| ConnectError::Tls(error.to_string()))?;
            let secured = Connection::secure(socket, connector, self.url.bare_host()).await;
            secured.map_err(|error| ConnectError::Tls(error.to_string()))
        };
        tokio::time::timeout(options.connect_timeout, connect).await.unwrap_or(Err(ConnectError::TimedOut))
    }

    pub(super) async fn open_socket(&self) -> io::Result<TcpStream> {
        let addresses: Vec<SocketAddr> = match self.address {
            Some(address) => vec![(address, self.url.port).into()],
            None => tokio::net::lookup_host((self.url.bare_host(), self.url.port)).await?.collect(),
        };
        dial(addresses).await
    }

    /// Appends a request's first lines: all but the blank one that ends its head.
    pub fn write_head(
        &self,
        method: &str,
        path: &str,
        options: &ClientOptions,
        caller: &[u8],
        out: &mut Vec<u8>,
    ) {
        let mut port = itoa::Buffer::new();
        let port = if self.url.port == if self.url.tls { 443 } else { 80 } {
            ""
        } else {
            port.format(self.url.port)
        };
        let colon = if port.is_empty() { "" } else { ":" };
        let (base, path) = match &options.base_path {
            Some(base) => (base, path.strip_prefix("/v1").unwrap_or(path)),
            None => (&self.url.prefix, path),
        };
        let joint = match &*options.query {
            "" => "",
            _ if path.contains('?') => "&",
            _ => "?",
        };
        let target = [method, " ", base, path, joint, &options.query];
        let rest = [" HTTP/1.1\r\nhost: ", &self.url.host, colon, port, "\r\n", &options.header_lines];
        for part in target.into_iter().chain(rest) {
            out.extend_from_slice(part.as_bytes());
        }
        match (&options.api_key, &self.url.authorization) {
            (Some(key), _) => out.extend(["authorization: Bearer ", key.expose(), "\r\n"].concat().bytes()),
            (None, Some(basic)) => out.extend(["authorization: ", basic.expose(), "\r\n"].concat().bytes()),
            (None, None) if options.takes_callers_key => out.extend_from_slice(caller),
            (None, None) => (),
        }
    }

    /// Makes a call with no body. `caller` holds credential header lines, used if the pool has none.
    pub async fn call(
        &self,
        method: &str,
        path: &str,
        options: &ClientOptions,
        caller: &[u8],
    ) -> Result<(UpstreamHead, Vec<u8>), ConnectError> {
        self.call_with(method, path, options, caller, b"").await
    }

    /// As [`ConnectionPool::call`], with a body of JSON.
    pub async fn call_with(
        &self,
        method: &str,
        path: &str,
        options: &ClientOptions,
        caller: &[u8],
        json: &[u8],
    ) -> Result<(UpstreamHead, Vec<u8>), ConnectError> {
        let mut request = Vec::new();
        self.write_head(method, path, options, caller, &mut request);
        self.finish_call(method, request, options, json).await
    }

    /// Posts JSON with further header `lines`, and no caller's credentials.
    pub async fn post(
        &self,
        path: &str,
        options: &ClientOptions,
        lines: &[u8],
        json: &[u8],
    ) -> Result<(UpstreamHead, Vec<u8>), ConnectError> {
        let mut request = Vec::new();
        self.write_head("POST", path, options, b"", &mut request);
        request.extend_from_slice(lines);
        self.finish_call("POST", request, options, json).await
    }

    /// `request` has the first lines of the head.
    async fn finish_call(
        &self,
        method: &str,
        mut request: Vec<u8>,
        options: &ClientOptions,
        json: &[u8],
    ) -> Result<(UpstreamHead, Vec<u8>), ConnectError> {
        if !json.is_empty() {
            request.extend_from_slice(b"content-type: application/json\r\n");
        }
        if method == "POST" {
            request.extend(format!("content-length: {}\r\n", json.len()).bytes());
        }
        request.extend_from_slice(b"user-agent: hopwise\r\n\r\n");
        request.extend_from_slice(json);
        let exchange = async |mut connection: Connection| {
            connection.send(&mut [IoSlice::new(&request)]).await?;
            let (head, mut body) = (connection.head().await?, Vec::new());
            connection.read_up_to(MAX_ANSWER, &mut body).await?;
            self.keep(connection);
            io::Result::Ok((head, body))
        };
        if let Some(idle) = self.checkout()
            && let Ok(answer) = exchange(idle).await
        {
            return Ok(answer);
        }
        Ok(exchange(self.connect(options, || ()).await?).await?)
    }
}
