//! What the balancer and the agent both do with signals.

use nix::sys::signal::{SigSet, Signal::*};
use std::io;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Blocks the signals that would end or pause the process by default, and that people and tools
/// send out of habit or the kernel sends because of a log. Threads inherit this, so it comes
/// before the first one starts. Rust ignores SIGPIPE already.
pub fn block_strays() -> io::Result<()> {
    let strays = [SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGIO, SIGPWR, SIGXFSZ, SIGTTOU];
    Ok(SigSet::from_iter(strays).thread_block()?)
}

/// Catches SIGHUP, including one that came while it was blocked.
pub fn hangups() -> io::Result<Signal> {
    let hangups = signal(SignalKind::hangup())?;
    SigSet::from(SIGHUP).thread_unblock()?;
    Ok(hangups)
}

/// The signals that ask for a stop. SIGQUIT is among them since it stops nginx gracefully.
pub struct Stops([Signal; 3]);

impl Stops {
    /// From here on, these signals wait for [`Self::next`] and no longer end the process.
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
