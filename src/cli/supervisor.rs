//! What a service manager needs: word of which process is serving, and an upgrade by signal, whose
//! successor is this process's child and so belongs to the same service.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::Context;
use tokio::process::Command;

/// Tells systemd, if that started it, that this process is ready and is now the main one.
pub fn announce() {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let send = || {
        let address = match name.as_bytes() {
            #[cfg(target_os = "linux")]
            [b'@', name @ ..] => {
                <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(name)?
            }
            _ => SocketAddr::from_pathname(&name)?,
        };
        let message = format!("MAINPID={}\nREADY=1", std::process::id());
        UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)
    };
    if let Err(error) = send() {
        tracing::warn!("cannot tell the service manager that the gateway is ready: {error}");
    }
}

/// Runs this process's command line again, with `--upgrade`. Resolves only if that process ends.
pub async fn run_successor() {
    let run = async {
        // By the name that started this process: the file behind it is the one that was replaced.
        let mut words = std::env::args_os().filter(|word| word != "--upgrade");
        let program = words.next().context("this process has no name")?;
        let status = Command::new(&program).args(words).arg("--upgrade").status().await;
        status.with_context(|| format!("cannot run {}", program.display()))
    };
    match run.await {
        Ok(status) => tracing::error!("the successor ended ({status}), so this process carries on"),
        Err(error) => tracing::error!("there is no successor, so this process carries on: {error:#}"),
    }
}
