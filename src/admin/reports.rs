//! Sends *reports*: large replies, such as /metrics. Their memory is limited, and no reader waits
//! for another.

use hyper::body::{Body, Bytes, Frame, SizeHint};
use std::{
    io,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, Weak},
    task::{Context, Poll},
    time::Instant,
};
use tokio::{sync::Semaphore, task::spawn_blocking};

/// How many reports are rendered at once.
const MAX_RENDERING: usize = 2;
/// Reports that are not yet sent may take this much memory.
const UNSENT_BYTES: usize = 32 << 20;
/// This many of them are kept, however large they are.
const MIN_UNSENT: usize = 6;
/// A report goes to its connection in pieces, which shows whether its reader is reading.
const PIECE_BYTES: usize = 64 << 10;

/// The reports of one listener.
pub struct Reports {
    rendering: Arc<Semaphore>,
    unsent: Mutex<Vec<Weak<UnsentReport>>>,
}

struct UnsentReport {
    len: usize,
    /// The bytes, or `None` if the reader was cut off, and when the reader last took some.
    progress: Mutex<(Option<Vec<u8>>, Instant)>,
}

impl Default for Reports {
    fn default() -> Self {
        Self { rendering: Arc::new(Semaphore::new(MAX_RENDERING)), unsent: Mutex::default() }
    }
}

impl Reports {
    /// Renders a report off the threads that answer /healthz.
    pub async fn render(
        &self,
        render: impl FnOnce() -> anyhow::Result<Vec<u8>> + Send + 'static,
    ) -> anyhow::Result<ReportBody> {
        let permit = self.rendering.clone().acquire_owned().await?;
        let (bytes, _permit) = spawn_blocking(move || (render(), permit)).await?;
        Ok(self.admit(bytes?))
    }

    /// Makes room by cutting off the readers that have gone longest without reading.
    fn admit(&self, mut bytes: Vec<u8>) -> ReportBody {
        bytes.shrink_to_fit();
        let len = bytes.len();
        let report =
            Arc::new(UnsentReport { len, progress: Mutex::new((Some(bytes), Instant::now())) });
        let mut unsent = lock(&self.unsent);
        let mut others: Vec<_> = unsent.drain(..).filter_map(|other| other.upgrade()).collect();
        others.sort_by_cached_key(|other| lock(&other.progress).1);
        let mut total = 0;
        for one in [&report].into_iter().chain(others.iter().rev()) {
            if unsent.len() < MIN_UNSENT || total + one.len <= UNSENT_BYTES {
                total += one.len;
                unsent.push(Arc::downgrade(one));
            } else {
                lock(&one.progress).0 = None;
            }
        }
        ReportBody { report, sent: 0 }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under this lock")
}

/// A report as a reply's body. If it is cut off, its connection closes short of the stated length.
pub struct ReportBody {
    report: Arc<UnsentReport>,
    sent: usize,
}

impl ReportBody {
    fn next_piece(&mut self) -> io::Result<Bytes> {
        let (bytes, last_read) = &mut *lock(&self.report.progress);
        let rest = &bytes.as_ref().ok_or(io::ErrorKind::TimedOut)?[self.sent..];
        let piece = Bytes::copy_from_slice(&rest[..rest.len().min(PIECE_BYTES)]);
        *last_read = Instant::now();
        self.sent += piece.len();
        Ok(piece)
    }
}

impl Body for ReportBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready((!self.is_end_stream()).then(|| self.next_piece().map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.sent == self.report.len
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact((self.report.len - self.sent) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stalled_readers_are_cut_off_and_one_that_reads_is_not() {
        let (reports, size) = (Reports::default(), UNSENT_BYTES / 8);
        let mut reading = reports.admit(vec![0; size]);
        let mut stalled = Vec::new();
        for _ in 0..20 {
            stalled.push(reports.admit(vec![0; size]));
            reading.next_piece().unwrap();
        }
        let kept = stalled.iter_mut().map(|one| one.next_piece().is_ok());
        assert_eq!(Vec::from_iter(kept), [[false; 13].as_slice(), &[true; 7]].concat());
    }
}
