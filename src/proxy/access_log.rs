//! The access log: a JSON line for each flow that ends, written by a thread of its own.
//!
//! Workers never wait for it. When the queue is full, lines are lost and counted.

use super::{
    counters::Direction,
    flow::{End, ProxyFlow},
};
use crate::{
    config::{Keyword, Name},
    log::{LineOutput, LineQueue, WriteFailure},
};
use anyhow::Context;
use serde::Serialize;
use std::{
    fs::{self, File},
    io,
    net::SocketAddr,
    os::{
        fd::AsFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, SystemTime},
};

/// The writer pauses this long between batches, so that workers do not have to wake it for each
/// line.
const BATCH_PAUSE: Duration = Duration::from_millis(10);

#[derive(Serialize)]
struct Line {
    /// When the flow ended.
    #[serde(serialize_with = "rfc3339")]
    time: SystemTime,
    service: Name,
    protocol: &'static str,
    client: SocketAddr,
    local: SocketAddr,
    backend: Option<Name>,
    backend_address: Option<SocketAddr>,
    bytes_in: u64,
    bytes_out: u64,
    duration_ms: f64,
    retries: u32,
    end: &'static str,
}

fn rfc3339<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&humantime::format_rfc3339_millis(*time))
}

pub struct AccessLog(LineQueue<Line>);

impl AccessLog {
    /// Appends to `path`, or to standard output for `-`.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let path = (path != "-").then(|| path.to_owned());
        let file = match &path {
            Some(path) => append(path)
                .with_context(|| format!("cannot open the access log {}", path.display()))?,
            None => Some(io::stdout().as_fd().try_clone_to_owned()?.into()),
        };
        let mut writer = Writer { path, output: file.map(LineOutput::new), is_failing: false };
        Ok(Self(LineQueue::start("access-log", move |batch| writer.take(&batch))?))
    }

    pub fn record(&self, flow: &ProxyFlow, end: End) {
        let line = Line {
            time: SystemTime::now(),
            service: flow.service.name.clone(),
            protocol: flow.protocol.word(),
            client: flow.client,
            local: flow.local,
            backend: flow.backend.as_ref().map(|backend| backend.name.clone()),
            backend_address: flow.backend.as_ref().map(|backend| backend.address),
            bytes_in: flow.bytes[Direction::In as usize],
            bytes_out: flow.bytes[Direction::Out as usize],
            duration_ms: flow.started.elapsed().as_micros() as f64 / 1000.0,
            retries: flow.retries,
            end: end.name(),
        };
        self.0.push(line);
    }

    pub fn lost(&self) -> u64 {
        self.0.lost()
    }

    /// Waits a short while for the queued lines to be written.
    pub fn flush(&self) {
        self.0.flush();
    }
}

/// Returns `None` for a named pipe that has no reader yet. A blocking open would wait for one.
fn append(path: &Path) -> io::Result<Option<File>> {
    let mut options = File::options();
    // The log holds clients' addresses, so other users of the host may not read it.
    options.append(true).create(true).mode(0o640).custom_flags(libc::O_NONBLOCK);
    let is_pipe = || fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo());
    match options.open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) && is_pipe() => Ok(None),
        file => file.map(Some),
    }
}

struct Writer {
    path: Option<PathBuf>,
    output: Option<LineOutput>,
    is_failing: bool,
}

impl Writer {
    /// Returns how many lines were lost.
    fn take(&mut self, batch: &[Line]) -> usize {
        self.follow_rotation();
        let failure = self.write(batch).err();
        if let Some(WriteFailure { error, .. }) = failure.as_ref().filter(|_| !self.is_failing) {
            tracing::warn!("cannot write the access log, so lines are lost: {error}");
        }
        self.is_failing = failure.is_some();
        thread::sleep(BATCH_PAUSE);
        failure.map_or(0, |failure| failure.lost)
    }

    fn write(&mut self, batch: &[Line]) -> Result<(), WriteFailure> {
        let lose_all = |error| WriteFailure { lost: batch.len(), error };
        let output = self.output.as_mut();
        let output = output.ok_or_else(|| lose_all(io::Error::other("nobody reads the pipe")))?;
        let encode = |line| {
            let mut text = serde_json::to_vec(line)?;
            text.push(b'\n');
            Ok(text)
        };
        output.write(&batch.iter().map(encode).collect::<io::Result<Vec<_>>>().map_err(lose_all)?)
    }

    /// Starts a new file once the old one has been moved away, so that rotation needs no signal.
    fn follow_rotation(&mut self) {
        let Some(path) = &self.path else { return };
        let identity = |file: io::Result<fs::Metadata>| file.map(|f| (f.dev(), f.ino())).ok();
        let is_current =
            |open: &LineOutput| identity(fs::metadata(path)) == identity(open.file().metadata());
        if !self.output.as_ref().is_some_and(is_current)
            && let Ok(Some(file)) = append(path)
        {
            self.output = Some(LineOutput::new(file));
        }
    }
}
