//! The files in `state_dir`, which keep overrides and a withdrawal through crashes and reboots.

use crate::control::Overrides;
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

const OVERRIDES: &str = "overrides.json";
const OVERRIDES_VERSION: u32 = 1;
/// An empty file that exists while the balancer is withdrawn.
const WITHDRAWN: &str = "withdrawn";

#[derive(Serialize, Deserialize)]
struct OverridesFile<T> {
    version: u32,
    overrides: T,
}

#[derive(Deserialize)]
struct VersionOnly {
    version: u32,
}

/// New contents for one of the files.
#[derive(PartialEq)]
pub(super) struct FileChange {
    name: &'static str,
    /// `None` removes the file.
    contents: Option<Vec<u8>>,
}

impl FileChange {
    pub fn overrides(overrides: &Overrides) -> anyhow::Result<Self> {
        let file = OverridesFile { version: OVERRIDES_VERSION, overrides };
        Ok(Self { name: OVERRIDES, contents: Some(serde_json::to_vec_pretty(&file)?) })
    }

    pub fn withdrawn(withdrawn: bool) -> Self {
        Self { name: WITHDRAWN, contents: withdrawn.then(Vec::new) }
    }
}

/// Each method that saves returns once the change is complete and on disk.
pub struct StateDir {
    path: PathBuf,
    /// The change that [`Self::save_ahead`] has just written.
    saved_ahead: Mutex<Option<FileChange>>,
}

impl StateDir {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), saved_ahead: Mutex::default() }
    }

    /// A file that cannot be read is an error, since ignoring it would undo a drain.
    pub fn overrides(&self) -> anyhow::Result<Overrides> {
        let path = self.path.join(OVERRIDES);
        let read = || {
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Ok(Overrides::default());
                }
                bytes => bytes?,
            };
            let VersionOnly { version } = serde_json::from_slice(&bytes)?;
            ensure!(
                version == OVERRIDES_VERSION,
                "it is version {version}, and this maglev reads {OVERRIDES_VERSION}"
            );
            Ok(serde_json::from_slice::<OverridesFile<_>>(&bytes)?.overrides)
        };
        read().with_context(|| {
            format!("cannot read {} (fix it, or delete it to drop every override)", path.display())
        })
    }

    pub(super) fn is_withdrawn(&self) -> anyhow::Result<bool> {
        let path = self.path.join(WITHDRAWN);
        path.try_exists().with_context(|| format!("cannot look for {}", path.display()))
    }

    pub(super) fn save_overrides(&self, overrides: &Overrides) -> anyhow::Result<()> {
        self.save(&FileChange::overrides(overrides)?)
    }

    pub(super) fn save_withdrawn(&self, withdrawn: bool) -> anyhow::Result<()> {
        self.save(&FileChange::withdrawn(withdrawn))
    }

    /// Writes a change on the caller's thread. When the daemon's thread then saves the same change,
    /// it does not touch the disk, so a slow disk cannot delay changes of health.
    pub(super) fn save_ahead(&self, change: FileChange) -> anyhow::Result<()> {
        self.saved_ahead().take();
        self.write(&change)?;
        *self.saved_ahead() = Some(change);
        Ok(())
    }

    fn save(&self, change: &FileChange) -> anyhow::Result<()> {
        let ahead = self.saved_ahead().take();
        if ahead.as_ref() == Some(change) { Ok(()) } else { self.write(change) }
    }

    fn saved_ahead(&self) -> MutexGuard<'_, Option<FileChange>> {
        self.saved_ahead.lock().expect("nothing panics under this lock")
    }

    fn write(&self, change: &FileChange) -> anyhow::Result<()> {
        let (folder, path) = (&self.path, self.path.join(change.name));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            if let Some(contents) = &change.contents {
                let mut file = tempfile::NamedTempFile::new_in(folder)?;
                file.write_all(contents)?;
                file.as_file().sync_all()?;
                file.persist(&path)?;
            } else if path.try_exists()? {
                fs::remove_file(&path)?;
            }
            File::open(folder)?.sync_all()
        };
        write().with_context(|| {
            format!("cannot save {} (see `state_dir` under [admin])", path.display())
        })
    }
}
