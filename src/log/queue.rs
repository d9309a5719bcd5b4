//! A bounded queue of lines, and the thread that writes them.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{SyncSender, sync_channel},
    },
    thread,
    time::{Duration, Instant},
};

const LINES: usize = 16_384;

/// How long an exiting process waits for a log that is blocked.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct LineQueue<T> {
    lines: SyncSender<T>,
    counts: Arc<LineCounts>,
}

#[derive(Default)]
struct LineCounts {
    /// Lines queued or being written.
    pending: AtomicU64,
    lost: AtomicU64,
}

impl<T: Send + 'static> LineQueue<T> {
    /// Starts a thread that calls `write` with each batch. `write` returns how many lines it lost.
    pub fn start(
        name: &str,
        mut write: impl FnMut(Vec<T>) -> usize + Send + 'static,
    ) -> io::Result<Self> {
        let (lines, queued) = sync_channel(LINES);
        let queue = Self { lines, counts: Arc::default() };
        let counts = queue.counts.clone();
        thread::Builder::new().name(name.into()).spawn(move || {
            while let Ok(first) = queued.recv() {
                let batch: Vec<_> =
                    [first].into_iter().chain(queued.try_iter().take(LINES)).collect();
                let count = batch.len() as u64;
                counts.lost.fetch_add(write(batch) as u64, Relaxed);
                counts.pending.fetch_sub(count, Relaxed);
            }
        })?;
        Ok(queue)
    }

    /// Never waits.
    pub fn push(&self, line: T) {
        self.counts.pending.fetch_add(1, Relaxed);
        if self.lines.try_send(line).is_err() {
            self.counts.pending.fetch_sub(1, Relaxed);
            self.counts.lost.fetch_add(1, Relaxed);
        }
    }

    pub fn lost(&self) -> u64 {
        self.counts.lost.load(Relaxed)
    }

    /// Waits a short while for the queued lines to be written.
    pub fn flush(&self) {
        let start = Instant::now();
        while self.counts.pending.load(Relaxed) > 0 && start.elapsed() < FLUSH_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
