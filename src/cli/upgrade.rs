//! Handing the listening sockets to a new process. The old one stops accepting only when the new
//! one says that it is serving, so a successor that fails to start changes nothing.
//!
//! The two speak over a Unix socket named after the gateway's address: the successor sends `ASK`,
//! gets the sockets by Pingora's transfer, and sends `SERVING`. If that comes too late it is told
//! `STAYING`, and goes.

use std::fs::DirBuilder;
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use pingora_core::server::Fds;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Instance, supervisor};
use crate::config::Config;

/// These also name the version of the exchange.
const ASK: u8 = 1;
const SERVING: u8 = 2;
const STAYING: u8 = 3;

const PATIENCE: Duration = Duration::from_secs(30);

/// Starts on the sockets of the gateway at `config`'s address, and tells that one to go.
pub async fn take_over(config: Config) -> anyhow::Result<Instance> {
    let address = config.server.listen;
    let path = control_path(&config, address)?;
    let mut control = UnixStream::connect(&path)
        .await
        .with_context(|| format!("found no gateway on {address} to take over from at {}", path.display()))?;
    let received = spawn_blocking(move || {
        let mut sockets = Fds::new();
        sockets.get_from_sock(transfer_path(&path).as_str()).map(|()| sockets)
    });
    control.write_u8(ASK).await?;
    let instance = Instance::start_on(config, received.await?.context("the sockets did not come")?).await?;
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

/// Resolves once a successor is serving on this instance's sockets.
pub async fn await_successor(instance: &Instance) {
    let listening = control_path(&instance.config(), instance.address).and_then(|path| {
        // Holding the port shows that whoever left a socket here is gone.
        let _ = std::fs::remove_file(&path);
        Ok((UnixListener::bind(&path)?, Unlink(path)))
    });
    let (listener, path) = match listening {
        Ok(listening) => listening,
        Err(error) => {
            tracing::info!("--upgrade will not work unless server.upgrade_dir is set: {error:#}");
            return std::future::pending().await;
        }
    };
    loop {
        let Ok((mut control, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        match timeout(PATIENCE, hand_over(instance, &mut control, &path.0))
            .await
            .context("it took too long")
            .flatten()
        {
            // The path goes first: the successor binds it as soon as `control` closes.
            Ok(()) => return drop(path),
            Err(error) => {
                tracing::warn!("a successor did not start, so this process carries on: {error:#}");
                let _ = control.write_u8(STAYING).await;
            }
        }
    }
}

async fn hand_over(instance: &Instance, control: &mut UnixStream, path: &Path) -> anyhow::Result<()> {
    ensure!(control.read_u8().await? == ASK, "it speaks another version of the handover");
    let (sockets, target) = (instance.sockets.clone(), transfer_path(path));
    spawn_blocking(move || sockets.lock().send_to_sock(target.as_str())).await??;
    ensure!(control.read_u8().await? == SERVING, "it speaks another version of the handover");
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

struct Unlink(PathBuf);

impl Drop for Unlink {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
