//! The thread that keeps a running packet path in step with the host and the clock.

use super::{Shared, flow_count::FlowCount, sessions};
use crate::{
    host::netlink::{HostChange, Monitor},
    plane::Fault,
};
use maglev_packet::state::{Map, recent};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    os::unix::net::UnixDatagram,
    sync::Weak,
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_secs(1);
/// The least time between two passes that changes on the host cause. A failed repair is such a change.
const REST: Duration = Duration::from_millis(10);
/// How often unused ids are freed and expired entries cleared.
const TIDY: Duration = Duration::from_secs(30);
/// Counting flows waits this many times as long as it last took, so it uses 2% of a CPU at most.
const COUNT_PAUSE: u32 = 50;

/// Runs until the packet path is dropped. A datagram on `waker` says that a snapshot was published.
pub fn run(shared: &Weak<Shared>, monitor: &Monitor, waker: &UnixDatagram) {
    let (mut next_tick, mut next_tidy) = (Instant::now() + TICK, Instant::now() + TIDY);
    let (mut missed, mut next_count) = (false, Instant::now());
    loop {
        let wait = Timespec::try_from(next_tick - Instant::now()).ok();
        let _ = poll(
            &mut [PollFd::new(monitor, PollFlags::IN), PollFd::new(waker, PollFlags::IN)],
            wait.as_ref(),
        );
        while waker.recv(&mut [0]).is_ok() {}
        let Some(shared) = shared.upgrade() else { return };

        let start = Instant::now();
        let mut news = monitor.drain();
        let is_tick = next_tick <= start;
        if is_tick {
            next_tick = start + TICK;
            // The kernel removes some routes without reporting it.
            if std::mem::take(&mut missed) || next_tidy <= start {
                news = HostChange::Anything;
            }
            shared.with_engine(|e| e.errors.report(&e.programs.maps, &e.store, &shared.feedback));
        }
        end_connections(&shared);
        // HostChange of neighbours alone makes a short pass, so a tick needs one of its own.
        let passes = [
            (news != HostChange::None).then_some(news),
            (is_tick && news != HostChange::Anything).then_some(HostChange::None),
        ];
        let repaired = passes.into_iter().flatten().try_for_each(|news| {
            shared.with_engine(|engine| engine.repair(news)).unwrap_or(Ok(()))
        });
        missed |= repaired.is_err();
        if let Err(error) = repaired.and(reclaim(&shared)) {
            let fault = Fault::warning(&error.context("the packet path cannot follow the host"));
            shared.with_engine(|engine| engine.faults.retain(|known| *known != fault));
            shared.with_engine(|engine| engine.faults.push(fault));
        }
        if news != HostChange::None {
            // A host with a busy routing table must not keep the lock from changes.
            std::thread::sleep(start.elapsed().clamp(REST, TICK));
        }
        if next_count <= start {
            next_count = start + count_flows(&shared) * COUNT_PAUSE;
        }
        if next_tidy <= start {
            next_tidy = start + TIDY;
            tidy(&shared);
        }
    }
}

/// The scan is outside the lock.
fn end_connections(shared: &Shared) {
    let due = shared.with_engine(|engine| {
        std::mem::take(&mut engine.store.backend_ids.has_connections_to_end)
            .then(|| engine.maps().clone())
    });
    due.flatten().inspect(|maps| sessions::end_evicted(maps));
}

/// Returns how long the count took.
fn count_flows(shared: &Shared) -> Duration {
    let parts = shared.with_engine(|e| (e.flow_counter.clone(), e.programs.barrier.clone()));
    let Some((counter, barrier)) = parts else { return Duration::ZERO };
    // The programs that were replaced may still be adding flows.
    if !counter.is_marked() && barrier.wait().is_ok() {
        counter.mark_all();
    }
    let start = Instant::now();
    counter.refresh();
    start.elapsed()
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
    recent::sweep(&*maps, maps.words(Map::Recent));
    let count = FlowCount::of_all_rows(&maps);
    shared.with_engine(|engine| {
        if std::sync::Arc::ptr_eq(engine.maps(), &maps) {
            engine.store.tidy(&maps, &count);
        }
    });
}
