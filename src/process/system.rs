//! How much memory the system allows this process, and what follows from that.

use std::path::{Path, PathBuf};

const MIB: u64 = 1 << 20;

/// The least of the cgroup's limit and `RLIMIT_DATA`, if either is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimit(pub Option<u64>);

/// The program's own data, its threads' stacks, and what it knows of the fleet.
const BASELINE: u64 = 64 * MIB;

const LEAST_BUDGET: u64 = 8 * MIB;

/// For a process with no limit, unless half of the machine's memory is less.
const UNLIMITED_BUDGET: u64 = 4096 * MIB;

impl MemoryLimit {
    pub fn detect() -> Self {
        let read = |path: &Path| std::fs::read_to_string(path).ok();
        let data = rlimit::Resource::DATA.get_soft().ok();
        // Each source has its own huge number for "none".
        Self(data.into_iter().chain(cgroup_limit(read)).min().filter(|bytes| *bytes < 1 << 60))
    }

    /// The default of `max_memory`. The other half is for what the allocator and the kernel's sockets take beside it.
    pub fn budget(self) -> u64 {
        let half = |bytes: u64| (bytes.saturating_sub(BASELINE) / 2 / MIB * MIB).max(LEAST_BUDGET);
        self.0.map_or(UNLIMITED_BUDGET, half).min(machine_memory().map_or(u64::MAX, half))
    }

    /// Each thread has a stack of 2 MiB, and pages of its own in the allocator.
    pub fn worker_threads(self) -> usize {
        self.0.map_or(8, |bytes| (bytes / (64 * MIB)).clamp(1, 8) as usize)
    }

    pub fn blocking_threads(self) -> usize {
        self.0.map_or(64, |bytes| (bytes / (48 * MIB)).clamp(2, 64) as usize)
    }
}

fn machine_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: u64 = text.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    kibibytes.checked_mul(1024)
}

/// The least limit of this process's cgroup and those above it, in version 1 or 2.
pub(super) fn cgroup_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let (groups, mounts) = (read(Path::new("/proc/self/cgroup"))?, read(Path::new("/proc/self/mountinfo"))?);
    let files = mounts.lines().filter_map(|mount| limit_files(mount, &groups)).flatten();
    files.filter_map(|file| read(&file)?.trim().parse().ok()).min()
}

/// Where the limits are, if this line of `mountinfo` is of a hierarchy that may limit memory.
fn limit_files(mount: &str, groups: &str) -> Option<Vec<PathBuf>> {
    let has_memory = |controllers: &str| controllers.split(',').any(|name| name == "memory");
    let (place, filesystem) = mount.split_once(" - ")?;
    let mut place = place.split(' ').skip(3);
    let (root, mount_point) = (place.next()?, Path::new(place.next()?));
    let (is_version_2, names): (bool, &[&str]) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => (true, &["memory.max", "memory.high"]),
        ["cgroup", _, options] if has_memory(options) => (false, &["memory.limit_in_bytes"]),
        _ => return None,
    };
    let group = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_this = if is_version_2 { controllers.is_empty() } else { has_memory(controllers) };
        is_this.then_some(Path::new(path))
    })?;
    // A container may have only its own part of the hierarchy mounted.
    let folders = group.strip_prefix(root).unwrap_or(Path::new("")).ancestors();
    Some(
        folders
            .flat_map(|folder| names.iter().map(move |name| mount_point.join(folder).join(name)))
            .collect(),
    )
}
