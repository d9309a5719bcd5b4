//! The files in the state folder that keep overrides and a withdrawal through crashes and reboots.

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

const FILE: &str = "overrides.json";
/// Says all that it has to by being there.
const WITHDRAWN: &str = "withdrawn";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    overrides: T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

/// A file that cannot be read is an error, since ignoring it would undo a drain.
pub fn load(folder: &Path) -> anyhow::Result<Overrides> {
    let path = folder.join(FILE);
    let read = || {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Overrides::default());
            }
            bytes => bytes?,
        };
        let Header { version } = serde_json::from_slice(&bytes)?;
        ensure!(version == VERSION, "it is version {version}, and this maglev reads {VERSION}");
        Ok(serde_json::from_slice::<Stored<_>>(&bytes)?.overrides)
    };
    read().with_context(|| {
        format!("cannot read {} (fix it, or delete it to drop every override)", path.display())
    })
}

/// Returns once the new file is whole and on disk.
pub fn save(folder: &Path, overrides: &Overrides) -> anyhow::Result<()> {
    Change::overrides(folder, overrides)?.write_unless_written()
}

pub fn is_withdrawn(folder: &Path) -> anyhow::Result<bool> {
    let path = folder.join(WITHDRAWN);
    path.try_exists().with_context(|| format!("cannot look for {}", path.display()))
}

/// Returns once the change is on disk.
pub fn set_withdrawn(folder: &Path, withdrawn: bool) -> anyhow::Result<()> {
    Change::withdrawn(folder, withdrawn).write_unless_written()
}

/// The change that [`Change::write_ahead`] has just written.
static WRITTEN: Mutex<Option<Change>> = Mutex::new(None);

/// New contents for one of the files, or its removal.
#[derive(PartialEq)]
pub(super) struct Change {
    folder: PathBuf,
    name: &'static str,
    contents: Option<Vec<u8>>,
}

impl Change {
    pub fn overrides(folder: &Path, overrides: &Overrides) -> anyhow::Result<Self> {
        let contents = Some(serde_json::to_vec_pretty(&Stored { version: VERSION, overrides })?);
        Ok(Self { folder: folder.into(), name: FILE, contents })
    }

    pub fn withdrawn(folder: &Path, withdrawn: bool) -> Self {
        Self { folder: folder.into(), name: WITHDRAWN, contents: withdrawn.then(Vec::new) }
    }

    /// Writes it on the caller's thread. When the control plane's thread then saves the same
    /// change, it does not touch the disk, so a slow disk cannot hold up health changes.
    pub fn write_ahead(self) -> anyhow::Result<()> {
        written().take();
        self.write()?;
        *written() = Some(self);
        Ok(())
    }

    fn write_unless_written(self) -> anyhow::Result<()> {
        let ahead = written().take();
        if ahead.as_ref() == Some(&self) { Ok(()) } else { self.write() }
    }

    fn write(&self) -> anyhow::Result<()> {
        let (folder, path) = (&self.folder, self.folder.join(self.name));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            if let Some(contents) = &self.contents {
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

fn written() -> MutexGuard<'static, Option<Change>> {
    WRITTEN.lock().expect("nothing panics under this lock")
}
