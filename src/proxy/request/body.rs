//! Reading a request's body, within its own limit, the limit for all bodies, and a least rate.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::HeaderMap;
use tokio::time::timeout_at;

use super::encoding::Encoding;
use crate::api::{ApiError, Code};
use crate::config::{Server, Size};
use crate::process::{Held, Resource};
use crate::proxy::abort::Abort;
use crate::proxy::downstream::Downstream;
use crate::proxy::header_lines::text;

/// A body, and its part of `max_body_memory` and `max_memory`.
pub struct Body {
    pub bytes: Bytes,
    pub memory: Held,
}

/// An upload may take `body_timeout`, and a second more for each this many bytes.
const LEAST_BYTES_PER_SECOND: f64 = 8192.0;

/// A fast upload yields its thread after each this many bytes.
const TURN: usize = 1 << 20;

/// A body no longer than this comes with its head, unless its client waits to be asked for it.
const SHORT: usize = 16 << 10;

/// What a request's head says of its body.
#[derive(Clone, Copy)]
pub struct Announced {
    length: Option<usize>,
    expects_continue: bool,
    encoding: Option<Encoding>,
}

impl Announced {
    pub fn of(headers: &HeaderMap) -> Result<Self, ApiError> {
        let expect = headers.get(http::header::EXPECT).map(text);
        Ok(Self {
            encoding: Encoding::of(headers)?,
            length: headers.get(http::header::CONTENT_LENGTH).and_then(|length| text(length).parse().ok()),
            expects_continue: expect.is_some_and(|what| what.eq_ignore_ascii_case("100-continue")),
        })
    }

    /// Whether refusing the request now would spare its client an upload.
    pub fn is_upload(self) -> bool {
        self.expects_continue || self.length.is_none_or(|length| length > SHORT)
    }
}

pub async fn read(
    downstream: &mut Downstream,
    announced: Announced,
    mut memory: Held,
    server: &Server,
) -> Result<Body, Abort> {
    let stated = announced.length.unwrap_or(0);
    // All at once, so that uploads which will not fit are refused before they crowd out each other.
    reserve(&mut memory, stated, stated, server).await?;
    if announced.expects_continue {
        downstream.invite_body().await?;
    }
    let (start, mut body) = (Instant::now(), Vec::new());
    let bytes = loop {
        let earned = Duration::from_secs_f64(body.len() as f64 / LEAST_BYTES_PER_SECOND);
        let limit = Instant::now().min(start + earned) + server.body_timeout.0;
        let before = body.len();
        let is_last = if (1..stated).contains(&before) && !downstream.is_http2() {
            let read = timeout_at(limit.into(), downstream.read_in_place(&mut body, stated, TURN)).await;
            read.map_err(|_| too_slow(before, server))??
        } else {
            let read = timeout_at(limit.into(), downstream.read_body()).await;
            let (piece, is_last) = read.map_err(|_| too_slow(before, server))??;
            let length = before + piece.len();
            if length > body.capacity() {
                let room = if length <= stated {
                    stated
                } else {
                    (length + length / 2).min(server.max_body.0 as usize).max(length)
                };
                reserve(&mut memory, length, room, server).await?;
                if is_last && body.is_empty() {
                    break piece;
                }
                body.reserve_exact(room - before);
            }
            body.extend_from_slice(&piece);
            is_last
        };
        if is_last {
            break body.into();
        }
        if body.len() / TURN > before / TURN {
            // A fast upload is always ready, and would keep this thread from its streams.
            tokio::task::yield_now().await;
        }
    };
    let bytes = match announced.encoding {
        Some(encoding) => Box::pin(encoding.decode(bytes, &mut memory, server)).await?,
        None => bytes,
    };
    Ok(Body { bytes, memory })
}

async fn reserve(memory: &mut Held, length: usize, room: usize, server: &Server) -> Result<(), ApiError> {
    let most = server.max_body;
    if length as u64 > most.0 {
        return Err(Code::BodyTooLarge
            .because(format!("The request body is over the limit of {most} ({} bytes, max_body).", most.0)));
    }
    let all = Size(memory.budget().limit(Resource::Memory) as u64);
    if length as u64 >= all.0 {
        return Err(Code::BodyTooLarge
            .because(format!("The request body is more than the gateway can hold in max_memory ({all}).")));
    }
    memory.claim(room).await
}

fn too_slow(received: usize, server: &Server) -> ApiError {
    let limit = server.body_timeout;
    Code::ClientTimeout.because(format!(
        "The request body came too slowly: {received} bytes when body_timeout ({limit}) ran out."
    ))
}
