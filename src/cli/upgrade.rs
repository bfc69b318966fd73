//! Handing the listening sockets to a new process. The old one stops accepting only when the new
//! one says that it is serving, so a successor that fails to start changes nothing.
//!
//! The two speak over a Unix socket named after the gateway's address: the successor sends `ASK`,
//! gets the sockets by Pingora's transfer, and sends `SERVING`. If that comes too late it is told
//! `STAYING`, and goes. A process that is already draining answers `STOPPING` in place of the sockets,
//! and frees its ports. What was learned passes over a second socket, which either side may know nothing of.

use std::cell::Cell;
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use pingora_core::server::Fds;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::{Instance, state, supervisor};
use crate::config::Config;

/// These also name the version of the exchange.
const ASK: u8 = 1;
const SERVING: u8 = 2;
const STAYING: u8 = 3;
const STOPPING: u8 = 4;

const PATIENCE: Duration = Duration::from_secs(30);

/// Starts on the sockets of the gateway at `config`'s address, and tells that one to go.
pub async fn take_over(config: Config) -> anyhow::Result<Instance> {
    let address = config.server.listen;
    let path = control_path(&config, address)?;
    let mut control = match UnixStream::connect(&path).await {
        Ok(control) => control,
        Err(_) if has_just_departed(&path) => {
            await_free_ports(&config).await?;
            return Instance::start(config).await;
        }
        Err(error) => {
            return Err(error)
                .context(format!("found no gateway on {address} to take over from at {}", path.display()));
        }
    };
    let sockets = ask_for_sockets(&config, &mut control, &path).await?;
    let instance = Instance::start_on(config, sockets, state::receive(&state_path(&path))).await?;
    let mut reply = [0];
    if control.try_read(&mut reply).is_err() {
        // Before the old process can exit, which a service manager would take for the end of the service.
        supervisor::announce();
        // If it has died meanwhile, there is nobody left to tell.
        let _ = control.write_u8(SERVING).await;
        let _ = timeout(PATIENCE, control.read(&mut reply)).await;
    }
    if reply == [STAYING] {
        instance.retire().await;
        anyhow::bail!("the running gateway gave up waiting for this one, and carries on");
    }
    Ok(instance)
}

/// Gives none if the old process is stopping, once its ports are free to be bound.
async fn ask_for_sockets(config: &Config, control: &mut UnixStream, path: &Path) -> anyhow::Result<Fds> {
    let source = transfer_path(path);
    let mut received = spawn_blocking(move || {
        let mut sockets = Fds::new();
        sockets.get_from_sock(source.as_str()).map(|()| sockets)
    });
    // If it has gone, the read below says so.
    let _ = control.write_u8(ASK).await;
    tokio::select! {
        sockets = &mut received => return sockets?.context("the sockets did not come"),
        reply = control.read_u8() => ensure!(reply.ok() != Some(STAYING), "the sockets did not come"),
    }
    // They may have been on their way when it stopped, and then the ports never come free.
    tokio::select! {
        Ok(Ok(sockets)) = received => Ok(sockets),
        freed = await_free_ports(config) => freed.map(|()| Fds::new()),
    }
}

async fn await_free_ports(config: &Config) -> anyhow::Result<()> {
    tracing::info!("the old gateway was stopped before it could hand over, so this one binds its ports");
    let is_taken =
        |address| TcpListener::bind(address).is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    let freed = async {
        while is_taken(config.server.listen) || is_taken(config.server.admin_listen) {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(PATIENCE, freed).await.context("the old gateway's ports are still taken")
}

/// Leaves word that a gateway was here, for a successor that is too slow to find it running.
pub fn note_departure(instance: &Instance) {
    let config = instance.config();
    // Nobody succeeds to a port that was picked at random.
    if config.server.listen.port() != 0
        && let Ok(path) = control_path(&config, instance.address)
    {
        let _ = std::fs::write(departure_path(&path), std::process::id().to_string());
    }
}

fn has_just_departed(control: &Path) -> bool {
    let noted_at = std::fs::metadata(departure_path(control)).and_then(|file| file.modified());
    noted_at.is_ok_and(|at| at.elapsed().unwrap_or_default() < PATIENCE)
}

/// Resolves once a successor is serving on this instance's ports.
pub async fn await_successor(instance: &Instance, is_handing_over: &Cell<bool>) {
    let listening = control_path(&instance.config(), instance.address).and_then(SocketFile::bind);
    let socket = match listening {
        Ok(socket) => socket,
        Err(error) => {
            tracing::info!("--upgrade will not work unless server.upgrade_dir is set: {error:#}");
            return std::future::pending().await;
        }
    };
    loop {
        let Ok((mut control, _)) = socket.listener.accept().await else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        is_handing_over.set(true);
        let handed_over = timeout(PATIENCE, hand_over(instance, &mut control, &socket.path)).await;
        is_handing_over.set(false);
        match handed_over.context("it took too long").flatten() {
            // The path goes first: the successor binds it as soon as `control` closes.
            Ok(()) => return drop(socket),
            Err(error) => {
                tracing::warn!("a successor did not start, so this process carries on: {error:#}");
                let _ = control.write_u8(STAYING).await;
            }
        }
    }
}

async fn hand_over(instance: &Instance, control: &mut UnixStream, path: &Path) -> anyhow::Result<()> {
    ensure!(control.read_u8().await? == ASK, "it speaks another version of the handover");
    let state_socket = SocketFile::bind(state_path(path))?;
    if instance.is_draining() {
        // The drain closes the gateway's socket, so there may be none to pass.
        instance.stop_listening();
        control.write_u8(STOPPING).await?;
    } else {
        let (sockets, target) = (instance.sockets.clone(), transfer_path(path));
        spawn_blocking(move || sockets.lock().send_to_sock(target.as_str())).await??;
    }
    let offer_state = async {
        if let Err(error) = state::send(&instance.gateway, &state_socket.listener).await {
            tracing::warn!("cannot pass what was learned to the successor: {error:#}");
        }
        std::future::pending().await
    };
    let reply = tokio::select! {
        reply = control.read_u8() => reply?,
        never = offer_state => never,
    };
    ensure!(reply == SERVING, "it speaks another version of the handover");
    Ok(())
}

/// Whoever can open this path can take the gateway's traffic, so its folder must be this user's alone.
fn control_path(config: &Config, address: SocketAddr) -> anyhow::Result<PathBuf> {
    let user = UnixStream::pair()?.0.peer_cred()?.uid();
    let folder = config
        .server
        .upgrade_dir
        .clone()
        .unwrap_or_else(|| std::env::temp_dir().join(format!("hopwise-{user}")));
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .with_context(|| format!("cannot make {}", folder.display()))?;
    let found = std::fs::symlink_metadata(&folder)?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{} must be this user's, with mode 0700",
        folder.display()
    );
    Ok(folder.join(format!("{address}.sock")))
}

/// No longer than the control path, so that it too fits in a socket address.
fn transfer_path(control: &Path) -> String {
    control.with_extension("fds").display().to_string()
}

fn state_path(control: &Path) -> PathBuf {
    control.with_extension("snap")
}

fn departure_path(control: &Path) -> PathBuf {
    control.with_extension("left")
}

/// A listener whose path goes with it, unless a later process has taken the path.
struct SocketFile {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    fn bind(path: PathBuf) -> anyhow::Result<Self> {
        // Holding the port shows that whoever left a socket here is gone, or going.
        let _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        Ok(Self { listener, inode: std::fs::metadata(&path)?.ino(), path })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if std::fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
