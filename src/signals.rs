//! What the balancer and the agent both do with signals.

use nix::sys::signal::{SigSet, Signal::*};
use std::io;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Blocks signals that would end or pause the process by accident. Tools such as logrotate send
/// some of them, and the kernel sends others when a log cannot be written. Threads inherit the
/// block, so call this before starting any. Rust already ignores SIGPIPE.
pub fn block_unwanted() -> io::Result<()> {
    let signals = [SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGIO, SIGPWR, SIGXFSZ, SIGTTOU];
    Ok(SigSet::from_iter(signals).thread_block()?)
}

/// Catches SIGHUP, including one that came while it was blocked.
pub fn hangups() -> io::Result<Signal> {
    let hangups = signal(SignalKind::hangup())?;
    SigSet::from(SIGHUP).thread_unblock()?;
    Ok(hangups)
}

/// The signals that ask for a stop. SIGQUIT is among them since it stops nginx gracefully.
pub struct StopSignals([Signal; 3]);

impl StopSignals {
    /// From now on these signals do not end the process. They wait for [`Self::next`].
    pub fn catch() -> io::Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::quit()];
        let [interrupt, terminate, quit] = kinds.map(signal);
        Ok(Self([interrupt?, terminate?, quit?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate, quit] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = quit.recv() => {}
        }
    }
}
