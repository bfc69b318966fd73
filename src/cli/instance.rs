//! A running gateway: its parts wired together, its two listeners, reloading and draining.

use std::net::SocketAddr;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Context;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use pingora_core::server::{Fds, ListenFds};
use pingora_core::services::Service;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{resources, state};
use crate::admin::{self, Admin};
use crate::cache::Cache;
use crate::config::Config;
use crate::fleet::{Fleet, Plan, SavedFleet};
use crate::observe::Observer;
use crate::proxy::{self, Gateway, ReloadableTls, TlsConfig};
use crate::store::{Message, Notice, Store};
use crate::tenant::{BudgetKeeper, Tenants};

/// Dropping it closes its listeners and stops its background work.
pub struct Instance {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub(super) gateway: Arc<Gateway>,
    /// The listening sockets, by address.
    pub(super) sockets: ListenFds,
    identity: Option<Arc<ReloadableTls>>,
    /// Stop the gateway's listener, and the admin port's.
    stops: [watch::Sender<bool>; 2],
    _tasks: JoinSet<()>,
}

/// Replicas and the store get this long to be found before the first request is taken. It waits in the backlog meanwhile.
const DISCOVERY_PATIENCE: Duration = Duration::from_secs(2);

const POLL: Duration = Duration::from_millis(10);

impl Instance {
    /// Returns once it is serving. A port of 0 takes a free one.
    pub async fn start(config: Config) -> anyhow::Result<Self> {
        Self::start_on(config, Fds::new(), async { None }).await
    }

    /// Uses those of `sockets` that are at its addresses, and binds the rest. `handed_over` is what a
    /// predecessor has learned. It is asked for as late as can be, since that one is still placing requests.
    pub(super) async fn start_on(
        config: Config,
        mut sockets: Fds,
        handed_over: impl Future<Output = Option<SavedFleet>>,
    ) -> anyhow::Result<Self> {
        pingora_core::tls::install_default_crypto_provider();
        config.check_admin().map_err(anyhow::Error::msg)?;
        let config = Arc::new(config);
        let plan = Plan::new(config.clone())?;
        let identity = config.tls.as_ref().map(TlsConfig::load).transpose()?.map(ReloadableTls::new);
        let address = listen(config.server.listen, &mut sockets).context("server.listen (--listen)")?;
        let admin_address = listen(config.server.admin_listen, &mut sockets)
            .context("server.admin_listen (--admin-listen)")?;
        sockets.close_unclaimed(&[address.to_string(), admin_address.to_string()].into());

        let (store, messages) = config.store.as_ref().map(Store::start).transpose()?.unzip();
        let store = store.map(Arc::new);
        let observer = Arc::new(Observer::new(&config)?);
        let gateway = Arc::new(Gateway {
            fleet: Fleet::start(store.clone()),
            tenants: Arc::new(Tenants::new(store.clone())),
            cache: Cache::new(&observer.status.budget),
            observer,
            config: Arc::new(ArcSwap::new(config.clone())),
        });
        apply(&gateway, config, plan);
        let budgets = BudgetKeeper::load(gateway.tenants.clone(), gateway.observer.ledger.clone()).await;
        let mut tasks = JoinSet::new();
        tasks.spawn(proxy::keep_warm(Arc::downgrade(&gateway)));
        tasks.spawn(resources::give_back(gateway.cache.clone()));
        if let Some(messages) = messages {
            tasks.spawn(listen_to_others(gateway.clone(), messages));
        }
        let connected = async {
            if let Some(store) = &store {
                store.tried(DISCOVERY_PATIENCE).await;
            }
        };
        tokio::join!(gateway.fleet.settle(DISCOVERY_PATIENCE), connected);
        tasks.spawn(budgets.run());
        let saved = match handed_over.await {
            Some(saved) => Some(saved),
            None => state::load(&gateway).await,
        };
        if let Some(saved) = saved {
            gateway.fleet.restore(saved);
        }
        tasks.spawn(state::keep_saving(gateway.clone()));

        let admin = Admin {
            config: gateway.config.clone(),
            fleet: gateway.fleet.clone(),
            tenants: gateway.tenants.clone(),
            cache: gateway.cache.clone(),
            observer: gateway.observer.clone(),
            store,
        };
        let services: [Box<dyn Service>; 2] = [
            Box::new(proxy::service(gateway.clone(), &address.to_string(), identity.clone())),
            Box::new(admin::service(admin, &admin_address.to_string())),
        ];
        let sockets = Arc::new(Mutex::new(sockets));
        let stops = services.map(|mut service| {
            let ((stop, stopped), sockets) = (watch::channel(false), sockets.clone());
            tokio::spawn(async move { service.start_service(Some(sockets), stopped, 1).await });
            stop
        });
        Ok(Self { address, admin_address, gateway, sockets, identity, stops, _tasks: tasks })
    }

    pub fn config(&self) -> Arc<Config> {
        self.gateway.config.load_full()
    }

    /// Takes on a new config, all of it or none, and reports which.
    pub fn reload(&self, config: anyhow::Result<Config>) -> anyhow::Result<()> {
        let result = config.and_then(|config| self.try_reload(config));
        let observer = &self.gateway.observer;
        match &result {
            Ok(()) => tracing::info!("the config is reloaded"),
            Err(error) => {
                tracing::error!("the config is not reloaded, and the last good one stays: {error:#}")
            }
        }
        observer.metrics.reloads.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
        *observer.status.reload_error.lock() = result.as_ref().err().map(|error| format!("{error:#}"));
        result
    }

    fn try_reload(&self, mut config: Config) -> anyhow::Result<()> {
        let old = self.config();
        anyhow::ensure!(
            config.tls.is_some() == old.tls.is_some(),
            "turning [tls] on or off needs a restart or an upgrade"
        );
        // A file that was cut short must not open the fleet to everyone.
        anyhow::ensure!(
            !old.has_tenants() || config.has_tenants(),
            "removing the last tenant turns keys off, which needs a restart or an upgrade"
        );
        anyhow::ensure!(
            old.server.admin_token.is_none() || config.server.admin_token.is_some(),
            "removing server.admin_token needs a restart or an upgrade"
        );
        let (new, was) = (&mut config.server, &old.server);
        keep("server.listen", &mut new.listen, &was.listen);
        keep("server.admin_listen", &mut new.admin_listen, &was.admin_listen);
        keep("server.threads", &mut new.threads, &was.threads);
        keep("server.access_log", &mut new.access_log, &was.access_log);
        keep("server.upgrade_dir", &mut new.upgrade_dir, &was.upgrade_dir);
        keep("server.state_dir", &mut new.state_dir, &was.state_dir);
        keep("[store]", &mut config.store, &old.store);
        keep("[tracing]", &mut config.tracing, &old.tracing);
        config.check_admin().map_err(anyhow::Error::msg)?;
        let config = Arc::new(config);
        let plan = Plan::new(config.clone())?;
        let credentials = config.tls.as_ref().map(TlsConfig::load).transpose()?;
        // Nothing from here on can fail.
        if let Some((identity, credentials)) = self.identity.as_ref().zip(credentials) {
            identity.replace(credentials);
        }
        apply(&self.gateway, config, plan);
        Ok(())
    }

    /// Fails `/readyz`, stops taking connections, and returns as soon as the last request has ended.
    pub async fn drain(&self) {
        self.gateway.observer.status.draining.store(true, Relaxed);
        let finish = async {
            sleep(self.config().server.drain_delay.0).await;
            self.finish(Duration::from_millis(250)).await;
        };
        // Now as well as at the end, since a long drain may be cut short.
        tokio::join!(state::save(&self.gateway), finish);
        let has_successor = *self.stops[1].borrow();
        if !has_successor {
            state::save(&self.gateway).await;
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.gateway.observer.status.draining.load(Relaxed)
    }

    /// Closes this process's hold on both ports.
    pub(super) fn stop_listening(&self) {
        for stop in &self.stops {
            stop.send_replace(true);
        }
    }

    /// Leaves both sockets to a successor, and returns when the last request here has ended.
    pub(super) async fn retire(&self) {
        self.stops[1].send_replace(true);
        self.gateway.observer.status.draining.store(true, Relaxed);
        self.finish(Duration::from_secs(3)).await;
    }

    /// Idle connections get `linger` to send one more request, which is then told to close: cutting
    /// them at once could cross with a request on its way. It counts from the last answer, because one
    /// whose head left before the drain has promised to keep its connection.
    async fn finish(&self, linger: Duration) {
        let (status, start) = (&self.gateway.observer.status, Instant::now());
        let limit = self.config().server.drain_timeout.0;
        self.stops[0].send_replace(true);
        let mut last_busy = start;
        // After the cut-off, requests need a moment to tell their clients.
        while start.elapsed() < limit + Duration::from_secs(3) {
            sleep(POLL).await;
            if status.busy.get() > 0 {
                last_busy = Instant::now();
            } else if last_busy.elapsed() > 5 * POLL
                && (status.budget.open_connections() == 0 || last_busy.elapsed() > linger)
            {
                // The pause lets HTTP/2 flush its last frames.
                break;
            }
            status.cut_off.store(start.elapsed() > limit, Relaxed);
        }
        self.gateway.observer.flush().await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.stop_listening();
        // Here, so that a stop which did not wait for the drain also saves what has been booked.
        if let Some(ledger) = &self.gateway.observer.ledger {
            ledger.close();
        }
    }
}

fn apply(gateway: &Gateway, config: Arc<Config>, plan: Plan) {
    for warning in config.warnings() {
        tracing::warn!("{warning}");
    }
    gateway.fleet.apply(plan);
    gateway.tenants.apply(&config);
    let shares = gateway.tenants.all().into_iter().map(|tenant| tenant.share.clone());
    gateway.observer.status.budget.configure(resources::limits(&config.server), shares);
    gateway.cache.apply(config.cache.as_ref());
    gateway.observer.apply(&config);
    gateway.config.store(config);
}

fn keep<T: Clone + PartialEq>(key: &str, new: &mut T, old: &T) {
    if new != old {
        tracing::warn!("{key} has changed, which takes effect at the next restart or upgrade");
        new.clone_from(old);
    }
}

async fn listen_to_others(gateway: Arc<Gateway>, mut messages: mpsc::Receiver<Message>) {
    while let Some(Message { from, notice }) = messages.recv().await {
        match notice {
            Notice::Purged(purge) => {
                let cache = gateway.cache.clone();
                let _ = tokio::task::spawn_blocking(move || cache.purge(&purge)).await;
            }
            notice => gateway.fleet.apply_notice(from, notice),
        }
    }
}

/// Binds here, not in Pingora, so that a taken port is an error with a message and port 0 can be known.
fn listen(address: SocketAddr, sockets: &mut Fds) -> anyhow::Result<SocketAddr> {
    if sockets.get(&address.to_string()).is_some() {
        return Ok(address);
    }
    let bind = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // Accepted sockets inherit these. The first finds clients that vanished; the second keeps
        // megabytes of unread tokens from hiding a stalled one.
        socket.set_tcp_keepalive(
            &TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5)),
        )?;
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(64 << 10)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(65_535)?;
        let listener = std::net::TcpListener::from(socket);
        std::io::Result::Ok((listener.local_addr()?, listener))
    };
    let (bound, listener) = bind().with_context(|| format!("cannot listen on {address}"))?;
    sockets.add(bound.to_string(), listener.into_raw_fd());
    Ok(bound)
}
