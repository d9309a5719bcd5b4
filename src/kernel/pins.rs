//! The folder in a BPF file system that keeps the packet path's state while no daemon runs.

use super::{
    programs::{TC, XDP},
    store::LONGEST_FLOW,
};
use crate::sys::mapping::namespace_cookie;
use anyhow::{Context, bail};
use aya::programs::ProgramInfo;
use rustix::{
    fs::statfs,
    mount::{MountFlags, mount},
};
use std::{
    fs::{self, DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

const BPF_FS: &str = "/sys/fs/bpf";
const NAMESPACE: &str = "/proc/thread-self/ns/net";
const ABANDONED_AFTER: Duration = Duration::from_secs(LONGEST_FLOW as u64);
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

/// Marks the folder of a balancer that has exited cleanly. A BPF file system has no plain files.
const STOPPED: &str = "stopped";

/// One network namespace's pins, and the sole right to run its packet path.
pub struct Pins {
    pin_dir: Option<PathBuf>,
    folder: PathBuf,
    /// Keeps balancers of other namespaces from clearing the folder.
    _folder_lock: File,
    /// Keeps out a second balancer, whatever its `pin_dir`.
    _namespace_lock: File,
}

/// The error of [`Pins::open`] when the packet path is in use.
#[derive(Debug)]
pub struct InUse;

impl std::fmt::Display for InUse {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a running balancer has this host's packet path: stop it first")
    }
}

fn locked(path: &Path) -> anyhow::Result<File> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(InUse),
        result => Ok(result.map(|()| file)?),
    }
}

/// Makes the folder, and a BPF file system for it at the usual place, and locks it.
fn make_folder(pin_dir: Option<&Path>, folder: &Path) -> anyhow::Result<File> {
    if pin_dir.is_none() && !is_bpf_fs(folder) {
        mount("bpf", BPF_FS, "bpf", MountFlags::empty(), Some(c"mode=700")).with_context(|| {
            format!("cannot mount a BPF file system at {BPF_FS}: mount one, or set pin_dir")
        })?;
    }
    if !is_bpf_fs(folder) {
        bail!("{} is not in a BPF file system: `mount -t bpf bpf DIR` makes one", folder.display());
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot use {}", folder.display()))?;
    locked(folder)
}

impl Pins {
    pub fn open(pin_dir: Option<&Path>) -> anyhow::Result<Self> {
        let (_namespace_lock, folder) = (locked(NAMESPACE.as_ref())?, pin_folder(pin_dir)?);
        let _folder_lock = make_folder(pin_dir, &folder)?;
        Ok(Self { pin_dir: pin_dir.map(Into::into), folder, _folder_lock, _namespace_lock })
    }

    /// Makes the folder again, if it has gone.
    pub fn repair(&mut self) -> anyhow::Result<()> {
        if !self.folder.exists() {
            self._folder_lock = make_folder(self.pin_dir.as_deref(), &self.folder)?;
        }
        Ok(())
    }

    /// Whether an XDP program is pinned there, which needs no lock to tell.
    pub fn holds_xdp(pin_dir: Option<&Path>) -> bool {
        pin_folder(pin_dir).is_ok_and(|folder| folder.join(XDP).exists())
    }

    /// The program that is pinned as `name`, if it has this id.
    pub fn program(&self, name: &str, id: u32) -> Option<ProgramInfo> {
        ProgramInfo::from_pin(self.path(name)).ok().filter(|program| program.id() == id)
    }

    pub fn set_stopped(&self, is_stopped: bool) {
        drop(if is_stopped { fs::create_dir } else { fs::remove_dir }(self.path(STOPPED)));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Has `pin` make a pin, and puts it in place of any earlier one in one step.
    pub fn replace<E: std::error::Error + Send + Sync + 'static>(
        &self,
        name: &str,
        pin: impl FnOnce(&Path) -> Result<(), E>,
    ) -> anyhow::Result<()> {
        let next = self.path("next");
        self.remove("next");
        pin(&next).with_context(|| format!("cannot pin {name} in {}", self.folder.display()))?;
        Ok(fs::rename(next, self.path(name))?)
    }

    pub fn remove(&self, name: &str) {
        drop(fs::remove_file(self.path(name)));
    }

    /// Frees what balancers of other namespaces left on a clean exit, once every flow in it must
    /// have expired. Their namespaces may be gone, as a container's is.
    pub fn clear_abandoned(&self) {
        let others = self.folder.parent().and_then(|base| fs::read_dir(base).ok());
        for folder in others.into_iter().flatten().flatten().map(|entry| entry.path()) {
            // A clean exit is the folder's last change.
            let age = fs::metadata(&folder)
                .and_then(|about| about.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            let is_ours =
                folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with("netns-"));
            let is_attached = [XDP, TC].iter().any(|program| folder.join(program).exists())
                && !folder.join(STOPPED).exists();
            if is_ours
                && !is_attached
                && age > Some(ABANDONED_AFTER)
                && let Ok(lock) = File::open(&folder)
                && lock.try_lock().is_ok()
            {
                drop(fs::remove_dir_all(&folder));
            }
        }
    }

    pub fn clear(self) -> anyhow::Result<()> {
        fs::remove_dir_all(&self.folder)
            .with_context(|| format!("cannot remove {}", self.folder.display()))
    }
}

/// Whether `path` is in a BPF file system, or would be once made.
pub fn is_bpf_fs(path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|folder| statfs(folder).ok());
    nearest.is_some_and(|file_system| file_system.f_type as u32 == BPF_FS_MAGIC)
}

/// Where this namespace's pins go, under the config's `pin_dir` or the usual place.
pub fn pin_folder(pin_dir: Option<&Path>) -> anyhow::Result<PathBuf> {
    let namespace = namespace_cookie().context("the packet path needs Linux 6.1 or later")?;
    let base = pin_dir.map_or_else(|| Path::new(BPF_FS).join("maglev"), Into::into);
    Ok(base.join(format!("netns-{namespace}")))
}
