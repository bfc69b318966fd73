//! Replicas that are the endpoints of a Kubernetes Service, followed by list and watch.

mod api;
mod slices;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use crate::config::{Kubernetes, Service};
use crate::fleet::Pool;
use api::Api;
pub use slices::{Endpoints, Pod};
use slices::{Expired, Slices};

/// The least time between two watches or two lists, and the first wait after a failure.
const MIN_GAP: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// What is known of a Service that has been asked for.
#[derive(Default)]
pub struct Known {
    /// The last good set.
    pub endpoints: Endpoints,
    /// Why that may be out of date.
    pub error: Option<String>,
}

/// One task for each Service that a pool names. Dropping it stops them.
#[derive(Default)]
pub struct Watchers {
    config: Kubernetes,
    running: BTreeMap<Service, AbortHandle>,
    tasks: JoinSet<()>,
}

impl Watchers {
    pub fn poll(&mut self, pool: &Arc<Pool>) {
        let settings = pool.settings();
        let wanted = {
            let mut sources = pool.sources.lock();
            let wanted = sources.service_names(&settings.config);
            sources.services.retain(|service, _| wanted.contains(service));
            wanted
        };
        let has_moved = self.config != settings.kubernetes;
        for (_, task) in self.running.extract_if(.., |service, _| has_moved || !wanted.contains(service)) {
            task.abort();
        }
        while self.tasks.try_join_next().is_some() {}
        self.config.clone_from(&settings.kubernetes);
        for service in wanted {
            self.running.entry(service.clone()).or_insert_with(|| {
                let (pool, config) = (Arc::downgrade(pool), self.config.clone());
                self.tasks.spawn(Watcher { pool, config, service, backoff: MIN_GAP, mistake: None }.run())
            });
        }
    }
}

/// One look, for `hopwise check`.
pub async fn lookup(config: &Kubernetes, service: &Service) -> Result<Known, String> {
    let list = async { Api::new(config, service)?.list().await };
    let slices = list.await.map_err(|error| format!("{error:#}"))?;
    match slices.mistake(&service.port) {
        Some(mistake) => Err(mistake),
        None => Ok(Known { endpoints: slices.endpoints(&service.port), error: None }),
    }
}

struct Watcher {
    pool: Weak<Pool>,
    config: Kubernetes,
    service: Service,
    backoff: Duration,
    /// The one that was last logged.
    mistake: Option<String>,
}

impl Watcher {
    async fn run(mut self) {
        loop {
            let began = Instant::now();
            let Err(error) = self.follow().await;
            if error.is::<Expired>() {
                sleep_until(began + MIN_GAP).await;
                continue;
            }
            self.set_error(Some(format!("{error:#}")));
            if began.elapsed() > 2 * MAX_BACKOFF {
                self.backoff = MIN_GAP;
            }
            // With jitter, so that gateways do not all come back to a recovering API at once.
            sleep(self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            self.backoff = MAX_BACKOFF.min(2 * self.backoff);
        }
    }

    /// Lists once, and then watches until something goes wrong.
    async fn follow(&mut self) -> anyhow::Result<std::convert::Infallible> {
        let api = Api::new(&self.config, &self.service)?;
        let mut slices = api.list().await?;
        self.publish(&slices);
        loop {
            let began = Instant::now();
            let mut watch = api.watch(&slices.version).await?;
            self.set_error(None);
            while let Some(lines) = watch.lines().await? {
                for line in lines.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
                    slices.apply(line)?;
                }
                // Events that came together are acted on together, so a pod that moves between slices stays.
                if !lines.is_empty() {
                    self.publish(&slices);
                }
            }
            sleep_until(began + MIN_GAP).await;
        }
    }

    fn publish(&mut self, slices: &Slices) {
        let Some(pool) = self.pool.upgrade() else { return };
        let mistake = slices.mistake(&self.service.port);
        if let Some(new) = mistake.as_ref().filter(|_| mistake != self.mistake) {
            tracing::warn!("pool {} finds nothing at {}: {new}", pool.name, self.service);
        }
        self.mistake = mistake;
        let endpoints = slices.endpoints(&self.service.port);
        pool.change(|sources| {
            sources.services.entry(self.service.clone()).or_default().endpoints = endpoints
        });
    }

    fn set_error(&self, error: Option<String>) {
        let Some(pool) = self.pool.upgrade() else { return };
        if pool.sources.lock().services.get(&self.service).is_some_and(|known| known.error == error) {
            return;
        }
        match &error {
            Some(error) => tracing::warn!("pool {} keeps its replicas: {}: {error}", pool.name, self.service),
            None => tracing::info!("pool {} follows {} again", pool.name, self.service),
        }
        pool.change(|sources| sources.services.entry(self.service.clone()).or_default().error = error);
    }
}
