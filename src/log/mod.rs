//! The log on standard error, and the parts that it shares with the access log.
//!
//! No thread that logs ever waits for a reader or a disk. It queues its line, and a thread of the
//! log's own writes it. When the queue is full, lines are lost and counted.

mod output;
mod queue;

pub use output::{LineOutput, WriteFailure};
pub use queue::LineQueue;

use std::{
    io::{self, IsTerminal, Write},
    os::fd::AsFd,
    sync::OnceLock,
};
use tracing_subscriber::EnvFilter;

static LOG: OnceLock<LineQueue<Vec<u8>>> = OnceLock::new();

/// Sends `tracing`'s events to standard error.
pub fn start() -> io::Result<()> {
    let mut output = LineOutput::new(io::stderr().as_fd().try_clone_to_owned()?.into());
    let mut reported = 0;
    let queue = LineQueue::start("log", move |lines: Vec<Vec<u8>>| {
        let Err(failure) = output.write(&lines) else {
            let lost = LOG.get().map_or(0, LineQueue::lost);
            if lost > reported {
                let lines = lost - std::mem::replace(&mut reported, lost);
                tracing::warn!("{lines} lines of this log were lost: its reader was too slow");
            }
            return 0;
        };
        failure.lost
    })?;
    LOG.get_or_init(|| queue);
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("MAGLEV_LOG").unwrap_or("maglev=info".into()))
        .with_writer(|| Stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    Ok(())
}

/// Waits a short while for the last lines to be written.
pub fn flush() {
    LOG.get().inspect(|queue| queue.flush());
}

/// Standard error, through the queue once the log has started. Each write must be whole lines.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let Some(queue) = LOG.get() else { return io::stderr().write(lines) };
        queue.push(lines.to_vec());
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
