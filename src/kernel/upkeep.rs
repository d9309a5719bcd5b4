//! The thread that keeps a running packet path in step with the host and the clock.

use super::{
    Shared,
    census::Census,
    host::netlink::{Monitor, News},
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    os::unix::net::UnixDatagram,
    sync::Weak,
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_secs(1);
/// How often unused ids are freed and expired entries cleared.
const TIDY: Duration = Duration::from_secs(30);

/// Runs until the packet path is dropped. A datagram on `bell` says that tables were retired.
pub fn run(shared: &Weak<Shared>, monitor: &Monitor, bell: &UnixDatagram) {
    let (mut next_tick, mut next_tidy) = (Instant::now() + TICK, Instant::now() + TIDY);
    let (mut missed, mut last_error) = (false, String::new());
    loop {
        let wait = Timespec::try_from(next_tick - Instant::now()).ok();
        let _ = poll(
            &mut [PollFd::new(monitor, PollFlags::IN), PollFd::new(bell, PollFlags::IN)],
            wait.as_ref(),
        );
        while bell.recv(&mut [0]).is_ok() {}
        let Some(shared) = shared.upgrade() else { return };

        let start = Instant::now();
        let mut news = monitor.drain();
        let mut result = Ok(());
        if next_tick <= start {
            next_tick = start + TICK;
            if std::mem::take(&mut missed) {
                news = News::Anything;
            }
            result = shared.with_engine(|engine| engine.tick(&shared.steering)).unwrap_or(Ok(()));
        }
        if news != News::None {
            let followed = shared.with_engine(|engine| engine.follow_host(news, &shared.steering));
            missed |= matches!(followed, Some(Err(_)));
            result = result.and(followed.unwrap_or(Ok(())));
            // A host with a busy routing table must not keep the lock from changes.
            std::thread::sleep(start.elapsed().min(TICK));
        }
        if let Err(error) = result.and(reclaim(&shared)) {
            let error = format!("{error:#}");
            if error != last_error {
                tracing::warn!(
                    "the packet path cannot follow the host, and will keep trying: {error}"
                );
                last_error = error;
            }
        }
        if next_tidy <= start {
            next_tidy = start + TIDY;
            tidy(&shared);
        }
    }
}

/// Frees retired tables once no packet can be reading them. The wait is outside the lock.
fn reclaim(shared: &Shared) -> anyhow::Result<()> {
    let waiting = shared.with_engine(|e| (e.store.retired(), e.programs.barrier.clone()));
    let Some((count @ 1.., barrier)) = waiting else { return Ok(()) };
    barrier.wait()?;
    shared.with_engine(|engine| {
        // The same barrier means the same engine, whose list has only grown.
        if std::sync::Arc::ptr_eq(&engine.programs.barrier, &barrier) {
            engine.store.reclaim(count);
        }
    });
    Ok(())
}

/// Holds the lock only briefly at a time.
fn tidy(shared: &Shared) {
    let Some((maps, listeners)) = shared.with_engine(|e| (e.maps().clone(), e.store.listeners()))
    else {
        return;
    };
    for listener in listeners {
        shared.with_engine(|engine| engine.store.age(engine.maps(), &listener));
    }
    let census = Census::take(&maps);
    shared.with_engine(|engine| {
        if std::sync::Arc::ptr_eq(engine.maps(), &maps) {
            engine.store.tidy(&maps, &census);
        }
    });
}
