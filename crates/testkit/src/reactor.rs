//! A thread that runs async tasks on a host until it is dropped.

use std::thread::JoinHandle;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::Host;
use crate::process::allow_all_files;

pub struct Reactor {
    pub handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Reactor {
    pub fn start(host: &Host) -> Self {
        allow_all_files();
        let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime");
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = host.run(|| std::thread::spawn(move || _ = runtime.block_on(stopped)));
        Self { handle, running: Some((stop, thread)) }
    }
}

impl Drop for Reactor {
    /// Returns once every task's sockets are closed.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
