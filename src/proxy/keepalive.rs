//! The waits for a first token and for each later one, in which a silent stream is kept from being taken for dead.

use std::pin::{Pin, pin};
use std::time::{Duration, Instant};

use super::abort::Abort;
use super::downstream::response_head::HeadWriter;
use super::responder::Responder;
use crate::cache::Stage;

/// The longest silence after a head was sent early.
const INTERVAL: Duration = Duration::from_secs(15);

/// How often a stream that is overdue for its head looks whether it has left the ordinary queue.
const RECHECK: Duration = Duration::from_secs(1);

impl Responder<'_> {
    /// Runs `work` while watching the client. A stream that has waited long, on a replica, for one or for
    /// cache space, gets its head early, and comments. Any other wait is short enough to end in a true status.
    pub async fn await_first_token<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Abort> {
        let (mut work, status) = (pin!(work), &self.gateway.observer.status);
        // An early head promises server-sent events, which only the routes that generate text are sure to send.
        if !self.streamed || self.endpoint.is_ollama() || self.endpoint.is_opaque() {
            return self.downstream.wait(status, work).await;
        }
        let silence = self.config.server.keepalive_after.0;
        let mut due = self.arrived + silence;
        loop {
            if let Ok(done) =
                tokio::time::timeout_at(due.into(), self.downstream.wait(status, work.as_mut())).await
            {
                return done;
            }
            let is_kept_alive = self.downstream.begun || self.stage() != Stage::Queued;
            due = Instant::now() + silence.min(if is_kept_alive { INTERVAL } else { RECHECK });
            if is_kept_alive {
                self.keep_alive().await?;
            }
        }
    }

    /// Runs `work`, which brings more of an answer, and keeps a stream alive between its events. Silence is timed by the
    /// connection's tick, so an event that comes in time costs neither a timer nor a look at the clock.
    pub async fn await_output<T>(&mut self, mut work: Pin<&mut impl Future<Output = T>>) -> Result<T, Abort> {
        let mut silent_since = None;
        loop {
            let status = &self.gateway.observer.status;
            if let Some(done) = self.downstream.wait_for_tick(status, work.as_mut()).await? {
                return Ok(done);
            }
            let now = Instant::now();
            let silence = now - *silent_since.get_or_insert(now);
            // Ollama's lines of JSON have no comments.
            if self.inside_event == Some(false)
                && !self.endpoint.is_ollama()
                && silence >= self.config.server.keepalive_after.0.min(INTERVAL)
            {
                silent_since = Some(now);
                Box::pin(self.send_keepalive(None, b": waiting for the next token\n")).await?;
            }
        }
    }

    async fn keep_alive(&mut self) -> Result<(), Abort> {
        let mut head = None;
        if !self.downstream.begun {
            self.record.lock().timeline.catch_up();
            head = Some(self.head(200, None, b"content-type: text/event-stream\r\n", true, false));
        }
        let comment: &[u8] = match self.stage() {
            Stage::Held if !self.hide_timing => b": held for cache space\n",
            Stage::AwaitingReplica if !self.hide_timing => b": waiting for a replica\n",
            _ => b": waiting for the first token\n",
        };
        self.send_keepalive(head, comment).await
    }

    /// No blank line follows a comment, since some decoders would take it for the end of an event with empty data.
    async fn send_keepalive(&mut self, head: Option<HeadWriter>, comment: &[u8]) -> Result<(), Abort> {
        self.downstream.send(head, &[comment, self.keepalive_event].concat(), false).await
    }
}
