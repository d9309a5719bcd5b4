//! The allocator's settings, and how much more memory the process may take.

use rustix::process::{Resource, getrlimit};
use std::{fs, path::Path};

/// Makes glibc use `mmap` for every allocation as large as a table, so that freeing it returns the
/// memory to the system. By default, glibc puts such allocations on the heap after the first one is
/// freed. Replaced tables then leave holes there, and the process grows.
pub fn return_freed_tables() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// The bytes that are left under one limit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct FreeMemory {
    pub free: u64,
    pub limit: &'static str,
}

/// Where one version of cgroups keeps its figures.
struct Hierarchy {
    controller: &'static str,
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys in `memory.stat` for cached files, which the kernel drops to make room.
    cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        root: "/sys/fs/cgroup",
        // Above `memory.high` the kernel stalls the process.
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        root: "/sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

impl FreeMemory {
    /// What is free under the tightest limit on this process.
    pub fn own() -> Option<Self> {
        let status = read("/proc/self/status");
        let under = |resource, used, limit| {
            let free = getrlimit(resource).current?.saturating_sub(field(&status, used)? << 10);
            Some(Self { free, limit })
        };
        let data = under(Resource::Data, "VmData:", "RLIMIT_DATA");
        let space = under(Resource::As, "VmSize:", "RLIMIT_AS");
        [data, space, Self::shared()].into_iter().flatten().min()
    }

    /// What is free under the tightest limit that this process shares with its children.
    pub fn shared() -> Option<Self> {
        let host = field(&read("/proc/meminfo"), "MemAvailable:");
        let host = host.map(|kib| Self { free: kib << 10, limit: "the host" });
        let cgroups = HIERARCHIES.iter().filter_map(Hierarchy::free);
        cgroups.map(|free| Self { free, limit: "the cgroup's limit" }).chain(host).min()
    }
}

impl Hierarchy {
    /// The least that this process's cgroup, or any above it, has left.
    fn free(&self) -> Option<u64> {
        let groups = read("/proc/self/cgroup");
        let mut groups = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let (_, own) = groups.find(|(names, _)| names.split(',').any(|n| n == self.controller))?;
        let folders = Path::new(own).ancestors().map(|group| Path::new(self.root).join(group));
        folders.filter_map(|folder| self.free_in(&folder)).min()
    }

    fn free_in(&self, folder: &Path) -> Option<u64> {
        let number = |name: &str| read(folder.join(name)).trim().parse::<u64>().ok();
        let limit = self.limits.iter().filter_map(|name| number(name)).min()?;
        let stat = read(folder.join("memory.stat"));
        let cache = self.cache.iter().filter_map(|key| field(&stat, key)).sum();
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(cache)))
    }
}

/// A missing file reads as empty.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number after `key`, on the line that starts with it.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok()))?
}
