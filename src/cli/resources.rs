//! Fitting the process to the descriptors and the memory that the system allows, and giving memory back.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_arena_reserve};

use crate::cache::Cache;
use crate::config::{Server, Size};
use crate::process::Limits;
use crate::process::system::MemoryLimit;

/// Descriptors kept back for probes, the admin port, logs and connections that are being turned away.
const RESERVED_DESCRIPTORS: u64 = 256;

const ARENA_SIZE: &str = "MIMALLOC_ARENA_RESERVE";

const GIVE_BACK_INTERVAL: Duration = Duration::from_secs(1);

pub fn limits(server: &Server) -> Limits {
    // Each connection may need a second descriptor, for its replica.
    let descriptors = rlimit::increase_nofile_limit(1 << 20).unwrap_or(1024);
    let connections = ((descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2)) / 2).min(65_536) as usize;
    let system = MemoryLimit::detect();
    let memory = server.max_memory.unwrap_or(Size(system.budget()));
    if let MemoryLimit(Some(allowed)) = system
        && memory.0 > system.budget()
    {
        tracing::warn!(
            "server.max_memory is {memory}, but the process may use {}, of which {} is safe to give it",
            Size(allowed),
            Size(system.budget())
        );
    }
    Limits {
        connections: server.max_connections.map_or(connections, Into::into),
        memory: memory.0 as usize,
        bodies: server.max_body_memory.0 as usize,
    }
}

/// Sets the allocator up. Under `RLIMIT_DATA` it first starts this program again in the same process, so call it
/// before there are threads or sockets.
pub fn fit_allocator() {
    // In KiB. By default only whole huge pages go back, which kept 42 MiB after the soak test's burst, against 10.
    mimalloc::option_set(mi_option_arena_purge_min_size, 64);
    let Some(allowed) = rlimit::Resource::DATA.get_soft().ok().filter(|bytes| *bytes != rlimit::INFINITY)
    else {
        return;
    };
    // That limit counts arenas in full and for ever, used or not. So there is one small arena, and what does not fit
    // in it is mapped and unmapped as needed. The first is made before `main`, with 128 MiB or more unless the
    // environment says otherwise.
    mimalloc::option_set(mi_option_arena_reserve, 0);
    let mut args = std::env::args_os();
    if std::env::var_os(ARENA_SIZE).is_none()
        && let (Ok(program), Some(name)) = (std::env::current_exe(), args.next())
    {
        let size = format!("{}KiB", (allowed / 8 / 1024).min(1 << 20));
        // It returns only if it fails, and then the larger arena has to do.
        let _ = Command::new(program).arg0(name).args(args).env(ARENA_SIZE, size).exec();
    }
}

/// The cache and the allocator free what is due only when they are called, which in an idle process is never.
pub async fn give_back(cache: Arc<Cache>) {
    loop {
        tokio::time::sleep(GIVE_BACK_INTERVAL).await;
        cache.expire();
        mimalloc::collect(false);
    }
}
