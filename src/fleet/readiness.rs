//! The probe that asks a replica whether it can serve.

use std::time::{Duration, Instant};

use super::Settings;
use crate::engine::Dialect;
use crate::upstream::{ConnectError, ConnectionPool};

/// What earlier probes of one replica have shown.
#[derive(Default)]
pub(super) struct Readiness {
    /// It has answered 404 at its dialect's health path, so its slow one is used.
    needs_slow_path: bool,
    /// When the slow path last passed, unless it has failed since.
    passed_at: Option<Instant>,
}

/// The slow path makes an idle engine generate. In between, the probe shows only that it answers.
const SLOW_INTERVAL: Duration = Duration::from_secs(3);

impl Readiness {
    /// Any answer below 500 shows life: a server without the path has at least answered.
    pub async fn probe(
        &mut self,
        connections: &ConnectionPool,
        settings: &Settings,
        dialect: &Dialect,
    ) -> Result<(), ConnectError> {
        let get =
            async |path: &str| match connections.call("GET", path, &settings.client, b"").await?.0.status {
                status @ (500 | 502..) => Err(not_ready(path, status)),
                status => Ok(status),
            };
        let Some(slow_path) = dialect.slow_health_path else {
            return get(dialect.health_path).await.map(drop);
        };
        if !self.needs_slow_path && get(dialect.health_path).await? != 404 {
            return Ok(());
        }
        self.needs_slow_path = true;
        if self.passed_at.is_some_and(|passed| passed.elapsed() < SLOW_INTERVAL) {
            return get("/v1/models").await.map(drop);
        }
        self.passed_at = None;
        get(slow_path).await?;
        self.passed_at = Some(Instant::now());
        Ok(())
    }
}

pub(super) fn not_ready(path: &str, status: u16) -> ConnectError {
    ConnectError::Other(std::io::Error::other(format!("{path} answers {status}")))
}
