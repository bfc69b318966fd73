//! Writing an answer, in as few writes as it can go in.

use std::pin::pin;
use std::time::Instant;

use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::connection::{Downstream, Wire};
use super::response_head::HeadWriter;
use crate::proxy::abort::Abort;

/// The most that one write must get rid of within `write_timeout`.
const MAX_WRITE: usize = 64 << 10;

impl Downstream {
    /// Sends the head, if any, and `body` with it. A head with no length begins a streamed body, which `last` ends.
    pub async fn send(&mut self, head: Option<HeadWriter>, body: &[u8], last: bool) -> Result<(), Abort> {
        let mut out = Vec::new();
        if let Some(head) = head {
            self.detach().await;
            self.begun = true;
            if let Wire::Session(session) = &mut self.wire {
                let sent =
                    timeout(self.write_timeout, session.write_response_header(head.into_http2()?)).await;
                sent.ok().and_then(Result::ok).ok_or(Abort::ClientLeft)?;
            } else {
                self.chunked &= head.length.is_none();
                out = head.into_http1(self.chunked, self.keep_alive);
            }
        }
        let mut body = if self.head_only { &[] } else { body };
        loop {
            let piece = body.split_off(..body.len().min(MAX_WRITE)).unwrap_or_default();
            out.reserve(piece.len() + 16);
            if self.chunked && !piece.is_empty() {
                let digits = (0..5).rev().map(|place| piece.len() >> (4 * place)).filter(|rest| *rest > 0);
                out.extend(digits.map(|rest| b"0123456789abcdef"[rest & 15]));
                for part in [b"\r\n", piece, b"\r\n"] {
                    out.extend_from_slice(part);
                }
            } else {
                out.extend_from_slice(piece);
            }
            if self.chunked && last && body.is_empty() {
                out.extend_from_slice(b"0\r\n\r\n");
            }
            self.write(std::mem::take(&mut out), last && body.is_empty()).await?;
            if body.is_empty() {
                return Ok(());
            }
        }
    }

    async fn write(&mut self, bytes: Vec<u8>, last: bool) -> Result<(), Abort> {
        if matches!(self.wire, Wire::Session(_)) {
            self.alarm.raise();
        }
        let wire = &mut self.wire;
        let mut write = pin!(async {
            match wire {
                Wire::Stream(stream) => {
                    stream.write_all(&bytes).await.is_ok() && stream.flush().await.is_ok()
                }
                Wire::Session(session) => {
                    Box::pin(session.write_response_body(bytes.into(), last)).await.is_ok()
                }
                Wire::Closed => false,
            }
        });
        // Nearly every write completes at once, and then needs neither a clock nor a timer.
        let written = match (&mut write).now_or_never() {
            Some(written) => Some(written),
            None => {
                let start = Instant::now();
                let evicted = self.open.slot.evicted();
                let written = Box::pin(async {
                    tokio::select! {
                        biased;
                        written = timeout(self.write_timeout, write) => written.ok(),
                        _ = evicted => None,
                    }
                });
                let written = written.await;
                self.alarm.raise();
                self.blocked += start.elapsed();
                written
            }
        };
        self.keep_alive &= written == Some(true);
        match written {
            Some(true) => Ok(()),
            Some(false) => Err(Abort::ClientLeft),
            None => Err(Abort::ClientStalled),
        }
    }
}
