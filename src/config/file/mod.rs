//! Reads a config file. Every error names its line and column.
//!
//! The code here knows the keys and their syntax. It refuses keys that are unknown, or that the
//! service's mode has no place for. The other rules are in `validate`.

mod forwarding;
mod health;
mod reader;
mod service;
mod settings;

use super::{Config, limits};
use anyhow::{Context, ensure};
use reader::{ReadError, Section};
use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

impl Config {
    /// Reads a config that has no file. Relative paths stay as they are.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        ConfigText { path: None, text: text.into() }.check()
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        ConfigText::read(path)?.check()
    }
}

/// The default settings, with no services.
impl Default for Config {
    fn default() -> Self {
        let empty = Section::new("file", 0..0, None, Path::new(""));
        empty.read(settings::read).expect("every setting has a default")
    }
}

fn read_config(file: &mut Section) -> reader::Result<Config> {
    file.refuse(true, &["health"], "it belongs to one service: write [service.health]")?;
    let settings = settings::read(file)?;
    let services = file.require("service", |list| service::read_all(list, settings.admin.http))?;
    Ok(Config { services, ..settings })
}

/// A config's text, and the file that it came from.
#[derive(Clone, Debug)]
pub struct ConfigText {
    pub path: Option<PathBuf>,
    pub text: String,
}

impl ConfigText {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            bytes.len() as u64 <= limits::FILE_BYTES,
            "{} is larger than the limit of {} MiB",
            path.display(),
            limits::FILE_BYTES >> 20
        );
        let text = String::from_utf8(bytes)
            .with_context(|| format!("{} must be saved as UTF-8", path.display()))?;
        Ok(Self { path: Some(std::path::absolute(path)?), text })
    }

    /// Parses and validates the text. A failure is a [`ConfigError`].
    pub fn check(&self) -> anyhow::Result<Config> {
        let folder = self.path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        let read = || {
            let file = toml::de::DeTable::parse(&self.text).map_err(ReadError::from)?;
            Section::new("file", 0..0, Some(file.get_ref()), folder).read(read_config)
        };
        read().map_err(|error| self.locate(error).into())
    }

    fn locate(&self, error: ReadError) -> ConfigError {
        let before = &self.text[..self.text.floor_char_boundary(error.span.start)];
        let line_start = before.rsplit('\n').next().unwrap_or_default();
        ConfigError {
            file: self.path.clone().unwrap_or_else(|| "config".into()),
            line: before.matches('\n').count() + 1,
            column: line_start.trim_start_matches('\u{feff}').chars().count() + 1,
            message: error.message,
        }
    }
}

/// Why a config was refused, and where.
#[derive(Debug)]
pub struct ConfigError {
    pub file: PathBuf,
    pub line: usize,
    pub column: usize,
    pub message: String,
}

impl std::fmt::Display for ConfigError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}:{}:{}: {}", self.file.display(), self.line, self.column, self.message)
    }
}

impl std::error::Error for ConfigError {}
