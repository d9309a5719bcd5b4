//! The access log: a JSON line for each flow that ends, written by a thread of its own.
//!
//! Workers never wait for it. When the queue is full, lines are lost and counted.

use super::{
    counters::Way,
    flow::{End, Flow},
};
use crate::config::{Keyword, Name};
use anyhow::Context;
use serde::Serialize;
use std::{
    fs::{self, File},
    io::{self, Write},
    net::SocketAddr,
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

const QUEUE: usize = 16_384;

/// The writer's rest between batches, which spares workers a wake-up call for each line.
const REST: Duration = Duration::from_millis(10);

/// How long an exiting process waits for a log that is blocked.
const FLUSH_PATIENCE: Duration = Duration::from_millis(500);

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

#[derive(Default)]
struct Tally {
    /// Lines queued or being written.
    pending: AtomicU64,
    lost: AtomicU64,
}

pub struct AccessLog {
    queue: SyncSender<Line>,
    tally: Arc<Tally>,
}

impl AccessLog {
    /// Appends to `path`, or to standard output for `-`.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let path = (path != "-").then(|| path.to_owned());
        let file = match &path {
            Some(path) => append(path)
                .with_context(|| format!("cannot open the access log {}", path.display()))?,
            None => io::stdout().as_fd().try_clone_to_owned()?.into(),
        };
        let (queue, lines) = sync_channel(QUEUE);
        let tally = Arc::<Tally>::default();
        let writer = Writer { path, file, tally: tally.clone() };
        thread::Builder::new().name("access-log".into()).spawn(move || writer.run(&lines))?;
        Ok(Self { queue, tally })
    }

    pub fn record(&self, flow: &Flow, end: End) {
        let line = Line {
            time: SystemTime::now(),
            service: flow.service.name.clone(),
            protocol: flow.protocol.word(),
            client: flow.client,
            local: flow.local,
            backend: flow.backend.as_ref().map(|backend| backend.name.clone()),
            backend_address: flow.backend.as_ref().map(|backend| backend.address),
            bytes_in: flow.bytes[Way::In as usize],
            bytes_out: flow.bytes[Way::Out as usize],
            duration_ms: flow.started.elapsed().as_micros() as f64 / 1000.0,
            retries: flow.retries,
            end: end.name(),
        };
        self.tally.pending.fetch_add(1, Relaxed);
        if self.queue.try_send(line).is_err() {
            self.tally.pending.fetch_sub(1, Relaxed);
            self.tally.lost.fetch_add(1, Relaxed);
        }
    }

    pub fn lost(&self) -> u64 {
        self.tally.lost.load(Relaxed)
    }

    /// Waits a short while for the queued lines to be written.
    pub fn flush(&self) {
        let start = Instant::now();
        while self.tally.pending.load(Relaxed) > 0 && start.elapsed() < FLUSH_PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Clients' addresses are not for every user of the host to read.
fn append(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o640).open(path)
}

struct Writer {
    path: Option<PathBuf>,
    file: File,
    tally: Arc<Tally>,
}

impl Writer {
    fn run(mut self, lines: &Receiver<Line>) {
        let mut failing = false;
        while let Ok(first) = lines.recv() {
            let batch: Vec<_> = [first].into_iter().chain(lines.try_iter().take(QUEUE)).collect();
            let written = self.write(&batch);
            if let Err(error) = &written {
                self.tally.lost.fetch_add(batch.len() as u64, Relaxed);
                if !failing {
                    tracing::warn!("cannot write the access log, so lines are lost: {error}");
                }
            }
            failing = written.is_err();
            self.tally.pending.fetch_sub(batch.len() as u64, Relaxed);
            thread::sleep(REST);
        }
    }

    fn write(&mut self, batch: &[Line]) -> io::Result<()> {
        self.follow_rotation();
        let mut text = Vec::new();
        for line in batch {
            serde_json::to_writer(&mut text, line)?;
            text.push(b'\n');
        }
        self.file.write_all(&text)
    }

    /// Starts a new file once the old one has been moved away, so that rotation needs no signal.
    fn follow_rotation(&mut self) {
        let Some(path) = &self.path else { return };
        let identity = |file: io::Result<fs::Metadata>| file.map(|f| (f.dev(), f.ino())).ok();
        if identity(fs::metadata(path)) != identity(self.file.metadata())
            && let Ok(file) = append(path)
        {
            self.file = file;
        }
    }
}
