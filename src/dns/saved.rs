//! Saves each name's last good addresses in a file, so that the balancer can start while DNS is
//! down.

use crate::config::Name;
use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, DirBuilder},
    io::{self, Write},
    net::IpAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};
use tokio::task::spawn_blocking;

#[derive(Clone)]
pub struct SavedAddresses(PathBuf);

impl SavedAddresses {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("dns"))
    }

    /// A missing or damaged file holds no addresses.
    pub async fn load(&self, host: &str) -> BTreeSet<IpAddr> {
        let text = tokio::fs::read_to_string(self.0.join(host)).await.unwrap_or_default();
        text.lines().map(str::parse).collect::<Result<_, _>>().unwrap_or_default()
    }

    pub async fn save(&self, host: &str, addresses: &BTreeSet<IpAddr>) {
        let (folder, path) = (self.0.clone(), self.0.join(host));
        let text: String = addresses.iter().map(|address| format!("{address}\n")).collect();
        let write = move || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(text.as_bytes())?;
            Ok(file.persist(path).map(drop)?)
        };
        if let Ok(Err(error)) = spawn_blocking(write).await {
            tracing::warn!("cannot save the addresses of {host} in {}: {error}", self.0.display());
        }
    }

    /// Deletes the files of all other names. If such a name were used again, its addresses would be
    /// out of date.
    pub fn keep_only(&self, hosts: &HashSet<Name>) {
        // A file whose name starts with a dot is being written.
        let is_kept = |name: &str| name.starts_with('.') || hosts.contains(name);
        for file in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if !is_kept(&file.file_name().to_string_lossy()) {
                drop(fs::remove_file(file.path()));
            }
        }
    }
}
