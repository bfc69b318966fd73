//! Reading a request's body, within its own limit, the limit for all bodies, and a least rate.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::api::{ApiError, Code};
use crate::config::Server;
use crate::process::Held;
use crate::proxy::abort::Abort;
use crate::proxy::downstream::Downstream;
use crate::proxy::gateway::Gateway;
use crate::proxy::header_lines::text;

/// A body, and its share of `max_body_memory`.
pub struct Body {
    pub bytes: Bytes,
    pub memory: Held,
}

/// An upload may take `body_timeout`, and a second more for each this many bytes.
const LEAST_BYTES_PER_SECOND: f64 = 8192.0;

/// Bodies longer than this leave a quarter of the memory to shorter ones.
const LARGE: usize = 1 << 20;

pub async fn read(downstream: &mut Downstream, gateway: &Gateway, server: &Server) -> Result<Body, Abort> {
    let headers = &downstream.request()?.headers;
    let stated =
        headers.get(http::header::CONTENT_LENGTH).and_then(|length| text(length).parse().ok()).unwrap_or(0);
    let expects =
        headers.get(http::header::EXPECT).is_some_and(|what| text(what).eq_ignore_ascii_case("100-continue"));
    let mut memory = gateway.observer.status.body_bytes.hold(0);
    // All at once, so that uploads which will not fit are refused before they crowd out each other.
    reserve(&mut memory, stated, stated, server)?;
    if expects {
        downstream.invite_body().await?;
    }
    let (start, mut body) = (Instant::now(), Vec::new());
    let bytes = loop {
        let earned = Duration::from_secs_f64(body.len() as f64 / LEAST_BYTES_PER_SECOND);
        let limit = Instant::now().min(start + earned) + server.body_timeout.0;
        let read = tokio::time::timeout_at(limit.into(), downstream.read_body()).await;
        let (piece, is_last) = read.map_err(|_| too_slow(body.len(), server))??;
        let length = body.len() + piece.len();
        if length > body.capacity() {
            let room = if length <= stated {
                stated
            } else {
                (2 * length).min(server.max_body.0 as usize).max(length)
            };
            reserve(&mut memory, length, room, server)?;
            if is_last && body.is_empty() {
                break piece;
            }
            body.reserve_exact(room - body.len());
        }
        body.extend_from_slice(&piece);
        if is_last {
            break body.into();
        }
        if length / LARGE > (length - piece.len()) / LARGE {
            // A fast upload is always ready, and would keep this thread from its streams.
            tokio::task::yield_now().await;
        }
    };
    Ok(Body { bytes, memory })
}

fn reserve(memory: &mut Held, length: usize, room: usize, server: &Server) -> Result<(), ApiError> {
    let (most, all) = (server.max_body, server.max_body_memory);
    if length as u64 > most.0 {
        return Err(Code::BodyTooLarge
            .because(format!("The request body is over the limit of {most} ({} bytes, max_body).", most.0)));
    }
    let limit = if room > LARGE { (all.0 / 4 * 3).max(most.0) } else { all.0 };
    if !memory.grow_to(room, limit as usize) {
        let message = format!(
            "The gateway holds all the request bodies that max_body_memory ({all}) allows. Try again shortly."
        );
        return Err(Code::QueueFull.because(message));
    }
    Ok(())
}

fn too_slow(received: usize, server: &Server) -> ApiError {
    let limit = server.body_timeout;
    Code::ClientTimeout.because(format!(
        "The request body came too slowly: {received} bytes when body_timeout ({limit}) ran out."
    ))
}
