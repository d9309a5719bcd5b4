//! The table in which a worker keeps its connections.
//!
//! A connection's state is in this table, and its task only polls it. So a job can end or hand over
//! a connection at any stage without the task's help. It also keeps each task small.
//!
//! One more task, the housekeeper, runs the timers and the deferred writes of all connections.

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

/// The housekeeper wakes at least this often, so setting a later alarm does not have to wake it.
const MAX_SLEEP: Duration = Duration::from_secs(1);

pub struct Connections(RefCell<ConnectionTable>);

struct ConnectionTable {
    /// The entries are boxed, so that the slab's unused capacity is small even if the kernel gives
    /// it huge pages.
    entries: Slab<Box<ConnectionSlot>>,
    buffers: Buffers,
    /// Each connection's next deadline. They share one timer, because a timer is larger than an
    /// entry.
    alarms: BTreeSet<(Instant, usize)>,
    /// Connections that have read a message and left it for the housekeeper to write. Doing all
    /// reads first and then all writes wakes the receivers far less often than alternating does.
    deferred_writes: Vec<usize>,
    /// The housekeeper's task, and when its timer next expires.
    housekeeper: Waker,
    housekeeper_due: Instant,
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
            deferred_writes: Vec::new(),
            housekeeper: Waker::noop().clone(),
            housekeeper_due: Instant::now(),
        }))
    }

    /// The housekeeper's task. It never ends.
    pub async fn run_housekeeper(worker: Rc<Worker>) {
        let mut timer = pin!(sleep_until(Instant::now().into()));
        poll_fn(|cx| {
            let table = &mut *worker.connections.0.borrow_mut();
            table.housekeeper.clone_from(cx.waker());
            table.write_deferred();
            loop {
                if timer.is_elapsed() {
                    table.wake_expired();
                }
                if timer.deadline() != table.housekeeper_due.into() {
                    timer.as_mut().reset(table.housekeeper_due.into());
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
            if self.deferred_writes.is_empty() {
                self.housekeeper.wake_by_ref();
            }
            self.deferred_writes.push(key);
        }
        // Traffic moves the deadline later all the time. To save work, the alarm is moved later
        // only after it has expired.
        let deadline = connection.deadline();
        if alarm.is_none_or(|alarm| deadline < alarm) {
            alarm.replace(deadline).map(|later| self.alarms.remove(&(later, key)));
            self.alarms.insert((deadline, key));
            if deadline < self.housekeeper_due {
                self.housekeeper_due = deadline;
                self.housekeeper.wake_by_ref();
            }
        }
        Poll::Pending
    }

    fn remove(&mut self, key: usize) -> ConnectionSlot {
        let entry = *self.entries.remove(key);
        entry.alarm.map(|alarm| self.alarms.remove(&(alarm, key)));
        entry
    }

    fn write_deferred(&mut self) {
        for key in self.deferred_writes.drain(..) {
            if let Some(entry) = self.entries.get_mut(key)
                && !entry.connection.write_deferred(&mut self.buffers)
            {
                entry.waker.wake_by_ref();
            }
        }
    }

    fn wake_expired(&mut self) {
        let now = Instant::now();
        for (_, key) in self.alarms.extract_if(..=(now, usize::MAX), |_| true) {
            self.entries[key].alarm = None;
            self.entries[key].waker.wake_by_ref();
        }
        let latest = now + MAX_SLEEP;
        self.housekeeper_due = self.alarms.first().map_or(latest, |&(next, _)| next.min(latest));
    }
}
