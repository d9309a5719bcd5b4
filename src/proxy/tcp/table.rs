//! The table in which a worker keeps its connections.
//!
//! A connection's state lives here and its task only drives it, so that a job can end or hand over
//! any connection at any stage without the task's help, and the task is as small as tasks come.

use super::{Connection, stream::Buffers};
use crate::proxy::{
    descriptors::Descriptors,
    flow::{End, ProxyFlow},
    worker::Worker,
};
use slab::Slab;
use std::{
    cell::RefCell,
    collections::BTreeSet,
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};
use tokio::{
    task::{AbortHandle, spawn_local},
    time::sleep_until,
};

/// The keeper's longest sleep. Alarms further off than this need not disturb it.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Connections(RefCell<ConnectionTable>);

struct ConnectionTable {
    /// Boxed, so that spare room costs little, even where the kernel rounds it up to huge pages.
    entries: Slab<Box<ConnectionSlot>>,
    buffers: Buffers,
    /// When to wake whom. One timer serves them all, since a timer each would outweigh the entry.
    alarms: BTreeSet<(Instant, usize)>,
    /// Connections that have read a message and left the writing to the keeper. A burst of reads
    /// and then a burst of writes wakes the receivers far less often than taking turns does.
    outbox: Vec<usize>,
    /// The task that rings the alarms and empties the outbox, and when it next wakes unasked.
    keeper: Waker,
    keeper_due: Instant,
}

struct ConnectionSlot {
    connection: Connection,
    task: AbortHandle,
    waker: Waker,
    alarm: Option<Instant>,
}

impl Connections {
    pub fn new(descriptors: Descriptors) -> Self {
        Self(RefCell::new(ConnectionTable {
            entries: Slab::new(),
            buffers: Buffers::new(descriptors),
            alarms: BTreeSet::new(),
            outbox: Vec::new(),
            keeper: Waker::noop().clone(),
            keeper_due: Instant::now(),
        }))
    }

    /// The keeper's task, which never ends.
    pub async fn keep(worker: Rc<Worker>) {
        let mut timer = pin!(sleep_until(Instant::now().into()));
        poll_fn(|cx| {
            let table = &mut *worker.connections.0.borrow_mut();
            table.keeper.clone_from(cx.waker());
            table.empty_outbox();
            loop {
                if timer.is_elapsed() {
                    table.ring_alarms();
                }
                if timer.deadline() != table.keeper_due.into() {
                    timer.as_mut().reset(table.keeper_due.into());
                }
                ready!(timer.as_mut().poll(cx));
            }
        })
        .await
    }

    pub fn insert(worker: &Rc<Worker>, connection: Connection) {
        let entries = &mut worker.connections.0.borrow_mut().entries;
        let (key, worker) = (entries.vacant_key(), worker.clone());
        let task = spawn_local(poll_fn(move |cx| {
            let table = &mut *worker.connections.0.borrow_mut();
            table
                .drive(&worker, key, cx)
                .map(|end| table.remove(key).connection.close(&worker, end))
        }));
        let (task, waker) = (task.abort_handle(), Waker::noop().clone());
        entries.insert(Box::new(ConnectionSlot { connection, task, waker, alarm: None }));
    }

    /// Closes the connections that `condition` picks.
    pub fn end_where(&self, worker: &Worker, end: End, condition: impl Fn(&ProxyFlow) -> bool) {
        let table = &mut *self.0.borrow_mut();
        let picked = table.entries.iter().filter(|(_, entry)| condition(&entry.connection.flow));
        for key in picked.map(|(key, _)| key).collect::<Vec<_>>() {
            let ConnectionSlot { connection, task, .. } = table.remove(key);
            // An aborted task is never polled again, so its key is free for another.
            task.abort();
            connection.close(worker, end);
        }
    }

    /// Lends every connection to `visit`.
    pub fn with_all<T>(&self, visit: impl FnOnce(Vec<&mut Connection>) -> T) -> T {
        let entries = &mut self.0.borrow_mut().entries;
        visit(entries.iter_mut().map(|(_, entry)| &mut entry.connection).collect())
    }
}

impl ConnectionTable {
    fn drive(&mut self, worker: &Worker, key: usize, cx: &mut Context) -> Poll<End> {
        let ConnectionSlot { connection, waker, alarm, .. } = &mut *self.entries[key];
        waker.clone_from(cx.waker());
        loop {
            if let Poll::Ready(end) = connection.poll(worker, &mut self.buffers, cx) {
                return Poll::Ready(end);
            }
            if alarm.is_some() || connection.deadline() > Instant::now() {
                break;
            }
            if let Err(end) = connection.expire(worker) {
                return Poll::Ready(end);
            }
        }
        if connection.has_deferred() {
            if self.outbox.is_empty() {
                self.keeper.wake_by_ref();
            }
            self.outbox.push(key);
        }
        // Traffic keeps putting the deadline off. The alarm follows only once it has rung.
        let deadline = connection.deadline();
        if alarm.is_none_or(|alarm| deadline < alarm) {
            alarm.replace(deadline).map(|later| self.alarms.remove(&(later, key)));
            self.alarms.insert((deadline, key));
            if deadline < self.keeper_due {
                self.keeper_due = deadline;
                self.keeper.wake_by_ref();
            }
        }
        Poll::Pending
    }

    fn remove(&mut self, key: usize) -> ConnectionSlot {
        let entry = *self.entries.remove(key);
        entry.alarm.map(|alarm| self.alarms.remove(&(alarm, key)));
        entry
    }

    fn empty_outbox(&mut self) {
        for key in self.outbox.drain(..) {
            if let Some(entry) = self.entries.get_mut(key)
                && !entry.connection.write_deferred(&mut self.buffers)
            {
                entry.waker.wake_by_ref();
            }
        }
    }

    fn ring_alarms(&mut self) {
        let now = Instant::now();
        for (_, key) in self.alarms.extract_if(..=(now, usize::MAX), |_| true) {
            self.entries[key].alarm = None;
            self.entries[key].waker.wake_by_ref();
        }
        let latest = now + HEARTBEAT;
        self.keeper_due = self.alarms.first().map_or(latest, |&(next, _)| next.min(latest));
    }
}
