//! `hopwise serve`: where the config comes from, and what signals and changed files do.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use super::{Instance, logging, resources, supervisor, upgrade};
use crate::config::{Config, Secret};
use crate::process::system::MemoryLimit;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// Where to take requests [default: 127.0.0.1:8700]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Where to serve health, metrics and the dashboard [default: 127.0.0.1:8701]
    #[arg(long, value_name = "ADDRESS")]
    admin_listen: Option<SocketAddr>,
    /// Worker threads [default: one for each core, at most 8]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Take over the sockets of the gateway that is running at this address, which then drains and exits
    #[arg(long)]
    upgrade: bool,
}

#[derive(Clone, clap::Args)]
#[command(group = clap::ArgGroup::new("fleet").args(["config", "replica"]).required(true))]
pub struct Source {
    /// A TOML config file
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Replicas to serve with no config file, such as http://127.0.0.1:8000
    #[arg(long, value_name = "URL", num_args = 1..)]
    replica: Vec<String>,
    /// Guards the admin port, which needs it off loopback
    #[arg(long, env = "HOPWISE_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    admin_token: Option<String>,
}

/// A changed file is loaded once it has looked the same twice, so that a half-written one is not.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

impl Source {
    pub fn load(&self) -> anyhow::Result<Config> {
        let mut config = self.read()?;
        let is_one_line = |token: &str| !token.trim().contains(char::is_control);
        anyhow::ensure!(
            self.admin_token.as_deref().is_none_or(is_one_line),
            "the admin token must be one line"
        );
        config.server.admin_token =
            self.admin_token.as_deref().and_then(Secret::new).or(config.server.admin_token);
        Ok(config)
    }

    fn read(&self) -> anyhow::Result<Config> {
        if let Some(path) = &self.config {
            return Ok(Config::load(path)?);
        }
        // Not parsed by clap, whose error would repeat a URL with its password.
        let urls =
            self.replica.iter().zip(1..).map(|(url, place)| {
                url.parse().map_err(anyhow::Error::msg).context(format!("replica {place}"))
            });
        Ok(Config::with_replicas(urls.collect::<anyhow::Result<_>>()?))
    }
}

impl Args {
    /// Flags win over the file.
    fn overlay(&self, mut config: Config) -> Config {
        let server = &mut config.server;
        server.listen = self.listen.unwrap_or(server.listen);
        server.admin_listen = self.admin_listen.unwrap_or(server.admin_listen);
        server.threads = self.threads.or(server.threads);
        config
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    resources::fit_allocator();
    let config = args.overlay(args.source.load()?);
    let _log = logging::start();
    let runtime = runtime(config.server.threads)?;
    let served = runtime.block_on(serve(args, config));
    // A DNS lookup that hangs must not keep the process.
    runtime.shutdown_background();
    served.map(|()| ExitCode::SUCCESS)
}

pub fn runtime(threads: Option<NonZeroUsize>) -> std::io::Result<Runtime> {
    let limit = MemoryLimit::detect();
    let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(limit.worker_threads());
    let mut builder = match threads.map_or_else(cores, usize::from) {
        1 => Builder::new_current_thread(),
        threads => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(threads);
            builder
        }
    };
    builder.max_blocking_threads(limit.blocking_threads()).enable_all().build()
}

async fn serve(args: &Args, config: Config) -> anyhow::Result<()> {
    let (mut hangup, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut replace = signal(SignalKind::user_defined2())?;
    let mut watch = Watch::new(&config);
    let instance =
        if args.upgrade { upgrade::take_over(config).await? } else { Instance::start(config).await? };
    supervisor::announce();
    let scheme = if instance.config().tls.is_some() { "https" } else { "http" };
    tracing::info!(
        "serving {scheme}://{}/v1, with the admin port at http://{}",
        instance.address,
        instance.admin_address
    );

    let is_handing_over = Cell::new(false);
    let mut is_stop_put_off = false;
    let mut succeeded = Box::pin(upgrade::await_successor(&instance, &is_handing_over));
    let mut successor = std::pin::pin!(Fuse::terminated());
    let mut tick = tokio::time::interval(WATCH_INTERVAL);
    tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let has_successor = loop {
        if is_stop_put_off && !is_handing_over.get() && successor.is_terminated() {
            tracing::warn!(
                "the handover failed, so this process has not stopped; signal it again to stop it"
            );
            is_stop_put_off = false;
        }
        let stop = async {
            tokio::select! {
                _ = terminate.recv() => (),
                _ = interrupt.recv() => (),
            }
        };
        tokio::select! {
            // An upgrade that is asked for just before a stop must not be lost to it.
            biased;
            _ = replace.recv() => if successor.is_terminated() {
                successor.set(supervisor::run_successor().fuse());
            },
            () = stop => {
                if is_stop_put_off || !is_handing_over.get() && successor.is_terminated() {
                    break false;
                }
                tracing::info!("this process stops once its successor is serving, or at a second signal");
                is_stop_put_off = true;
            }
            () = &mut succeeded => break true,
            () = &mut successor, if !successor.is_terminated() => (),
            _ = hangup.recv() => {
                instance.gateway.observer.reopen();
                watch.reload(args, &instance, true).await;
            }
            _ = tick.tick() => match watch.has_changed() {
                Some(true) => watch.reload(args, &instance, true).await,
                Some(false) if watch.unloadable => watch.reload(args, &instance, false).await,
                _ => (),
            },
        }
    };
    if !has_successor {
        upgrade::note_departure(&instance);
    }
    // One that was started just before the signal comes only now.
    let late_successor = async {
        succeeded.await;
        instance.stop_listening();
        std::future::pending().await
    };
    tracing::info!(
        "draining {} requests; Ctrl-C stops at once",
        instance.gateway.observer.status.requests.get()
    );
    tokio::select! {
        () = instance.retire(), if has_successor => Ok(()),
        () = instance.drain(), if !has_successor => Ok(()),
        never = late_successor, if !has_successor => never,
        _ = interrupt.recv() => anyhow::bail!("stopped before all requests had ended"),
    }
}

/// The files that the config came from, and how they have looked.
struct Watch {
    files: Vec<PathBuf>,
    loaded: Stamps,
    last_seen: Stamps,
    /// The config does not load. It may name a file that is not there yet, and so is not watched.
    unloadable: bool,
}

/// What tells one version of each file from another.
type Stamps = Vec<Option<(u64, u64, SystemTime)>>;

impl Watch {
    fn new(config: &Config) -> Self {
        let files = config.files.clone();
        Self { loaded: stamps(&files), last_seen: stamps(&files), files, unloadable: false }
    }

    /// `None` while a file is still changing.
    fn has_changed(&mut self) -> Option<bool> {
        let before = std::mem::replace(&mut self.last_seen, stamps(&self.files));
        (before == self.last_seen).then(|| self.last_seen != self.loaded)
    }

    /// Unless it was `asked` for, a config that still does not load is not reported again.
    async fn reload(&mut self, args: &Args, instance: &Instance, asked: bool) {
        self.loaded = stamps(&self.files);
        let source = args.source.clone();
        let config = tokio::task::spawn_blocking(move || source.load()).await.map_err(Into::into).flatten();
        if let Some(config) = config.as_ref().ok().filter(|config| config.files != self.files) {
            // A file that was watched before keeps its earlier stamp, so a change during the load is not missed.
            let before: HashMap<_, _> = self.files.drain(..).zip(self.loaded.drain(..)).collect();
            *self = Self::new(config);
            for (file, stamp) in self.files.iter().zip(&mut self.loaded) {
                *stamp = before.get(file).copied().unwrap_or(*stamp);
            }
        }
        self.unloadable = config.is_err();
        if asked || config.is_ok() {
            // It reports its own failure, and the gateway carries on.
            let _ = instance.reload(config.map(|config| args.overlay(config)));
        }
    }
}

/// Links are followed, as Kubernetes swaps one.
fn stamps(files: &[PathBuf]) -> Stamps {
    let stamp = |path| {
        std::fs::metadata(path).ok().and_then(|file| Some((file.ino(), file.len(), file.modified().ok()?)))
    };
    files.iter().map(stamp).collect()
}
