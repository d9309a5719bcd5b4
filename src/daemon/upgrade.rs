//! The daemon's steps in an upgrade, as the old process and as the new. The conversation between
//! them is drawn in `crate::upgrade`.

use super::{Daemon, Event, Reply, notify, signals};
use crate::{
    admin::{Inherited, SavedListeners},
    control::{Control, SavedControl},
    upgrade::{Identity, Parcel, Predecessor, Successor},
};
use anyhow::{Context, ensure};
use maglev_api::LogEntry;
use rustix::process::{Pid, Signal, kill_process};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, io, os::fd::AsFd, sync::Arc, time::Instant};

/// What a successor must know before it builds its tables.
#[derive(Serialize, Deserialize)]
pub(super) struct Estate {
    memory: SavedControl,
    ready: bool,
    history: VecDeque<Arc<LogEntry>>,
    admin: SavedListeners,
}

impl Estate {
    /// Returns it with the admin sockets.
    pub fn claim(predecessor: &Predecessor) -> io::Result<(Self, Inherited)> {
        predecessor.greet()?;
        let Parcel { value, descriptors, .. } = predecessor.channel.receive::<Self>()?;
        let sockets = Inherited::new(value.admin.clone(), descriptors);
        Ok((value, sockets))
    }
}

impl Daemon {
    /// As the old process: hands everything over and ends the daemon's loop, or changes nothing.
    pub(super) fn upgrade(&mut self, successor: anyhow::Result<Successor>, reply: Reply<Identity>) {
        let outcome = match successor.and_then(|successor| self.hand_over(successor)) {
            Ok(successor) => self.retire(&successor),
            Err(error) => {
                let error = error.context("upgrade failed, and the old process serves on");
                self.note(true, format!("{error:#}"));
                self.show();
                Err(error)
            }
        };
        drop(reply.send(outcome));
    }

    fn hand_over(&mut self, mut successor: Successor) -> anyhow::Result<Successor> {
        ensure!(!self.view.stopping, "the balancer is shutting down");
        self.publish();
        self.handle.planes.lend();
        let Err(error) = self.give_all(&mut successor) else { return Ok(successor) };
        // It is dead before anything is touched again.
        drop(successor);
        self.handle.planes.reclaim();
        self.retry_at = Some(Instant::now());
        Err(error)
    }

    fn give_all(&self, successor: &mut Successor) -> anyhow::Result<()> {
        let (proxy, channel) = (&self.handle.planes.proxy, &successor.channel);
        let (admin, sockets) = self.listeners.save()?;
        let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
        let memory = self.control.save(Instant::now());
        let estate =
            Estate { memory, ready: self.view.ready, history: self.view.history.clone(), admin };
        (channel.send(&estate, &[], &sockets).and_then(|()| proxy.give_listeners(channel)))
            .map_err(|error| successor.explain(error))?;
        successor.await_prepared()?;
        proxy.give_flows(channel).map_err(|error| successor.explain(error))?;
        successor.go()
    }

    fn retire(&mut self, successor: &Successor) -> anyhow::Result<Identity> {
        self.retired = true;
        self.listeners.let_go();
        self.handle.planes.proxy.release_sockets();
        let pid = successor.identity.pid;
        notify(NotifyState::MainPid(pid));
        // Changes that were live before the handover still are.
        self.settling.drain(..).for_each(|(_, reply)| reply());
        successor.await_serving()?;
        tracing::info!("handed over to process {pid}");
        // Signals that came during the handover were meant for whoever serves.
        let pass_on = |signal| {
            anyhow::Ok(kill_process(Pid::from_raw(pid as i32).context("no such process")?, signal)?)
        };
        if self.inbox.try_iter().any(|event| matches!(event, Event::Stop)) {
            pass_on(Signal::TERM)?;
        } else if signals::has_hangup() {
            pass_on(Signal::HUP)?;
        }
        Ok(successor.identity.clone())
    }

    /// As the new process: makes `control` live on the inherited listeners, then takes the flows.
    pub(super) fn take_over(
        &mut self,
        predecessor: &Predecessor,
        estate: Estate,
        mut control: Control,
    ) -> anyhow::Result<()> {
        let proxy = self.handle.planes.proxy.clone();
        control.restore(estate.memory, Instant::now());
        (self.view.ready, self.view.history) = (estate.ready, estate.history);
        proxy.take_listeners(&predecessor.channel)?;
        self.adopt(control)?;
        predecessor.ask_for_flows()?;
        proxy.take_flows(&predecessor.channel)?;
        predecessor.await_go()?;
        proxy.thaw();
        // Offered the snapshot again, the proxy adds listeners for any further threads.
        self.retry_at = Some(Instant::now());
        self.note(false, format!("upgraded to maglev {}", env!("CARGO_PKG_VERSION")));
        Ok(())
    }
}
