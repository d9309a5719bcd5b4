//! The files in the state folder that keep overrides and a withdrawal through crashes and reboots.

use crate::control::Overrides;
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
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
        format!("cannot read {} (mend it, or delete it to drop every override)", path.display())
    })
}

/// Returns once the new file is whole and on disk.
pub fn save(folder: &Path, overrides: &Overrides) -> anyhow::Result<()> {
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&Stored { version: VERSION, overrides })?)?;
        file.as_file().sync_all()?;
        file.persist(folder.join(FILE))?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| {
        format!("cannot save overrides in {} (see `state_dir` under [admin])", folder.display())
    })
}

pub fn is_withdrawn(folder: &Path) -> anyhow::Result<bool> {
    let path = folder.join(WITHDRAWN);
    path.try_exists().with_context(|| format!("cannot look for {}", path.display()))
}

/// Returns once the change is on disk.
pub fn set_withdrawn(folder: &Path, withdrawn: bool) -> anyhow::Result<()> {
    let path = folder.join(WITHDRAWN);
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        if withdrawn {
            File::create(&path)?;
        } else if path.try_exists()? {
            fs::remove_file(&path)?;
        }
        File::open(folder)?.sync_all()
    };
    write().with_context(|| {
        format!("cannot change {} (see `state_dir` under [admin])", path.display())
    })
}
