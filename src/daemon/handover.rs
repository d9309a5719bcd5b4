//! The daemon's own state, as it passes from the old process to the new one in an upgrade. The
//! whole exchange is drawn in `crate::upgrade`.

use super::{
    View,
    admin_server::{AdminServer, InheritedSockets, SavedAdminSockets},
    planes::Planes,
};
use crate::{
    control::{Control, SavedControl},
    upgrade::{Parcel, Predecessor, Successor},
};
use maglev_api::LogEntry;
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, io, os::fd::AsFd, sync::Arc, time::Instant};

/// What the new process must know before it builds its tables. Earlier releases send this too, so
/// the fields must keep their JSON names.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    #[serde(rename = "memory")]
    pub control: SavedControl,
    ready: bool,
    history: VecDeque<Arc<LogEntry>>,
    admin: SavedAdminSockets,
}

impl Handover {
    /// Asks the old process for its state and its admin sockets.
    pub fn receive(predecessor: &Predecessor) -> io::Result<(Self, InheritedSockets)> {
        predecessor.greet()?;
        let Parcel { value, descriptors, .. } = predecessor.channel.receive::<Self>()?;
        let sockets = InheritedSockets::new(value.admin.clone(), descriptors);
        Ok((value, sockets))
    }

    /// The view that the new process starts from.
    pub fn view(&self) -> View {
        View { ready: self.ready, history: self.history.clone(), ..View::default() }
    }
}

/// Gives the new process the state, the listeners and then the flows, and tells it to serve.
pub fn send(
    successor: &mut Successor,
    control: &Control,
    view: &View,
    admin: &AdminServer,
    Planes { proxy, .. }: &Planes,
) -> anyhow::Result<()> {
    let (admin, sockets) = admin.save()?;
    let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
    let control = control.save(Instant::now());
    let handover = Handover { control, ready: view.ready, history: view.history.clone(), admin };
    let (channel, explain) = (&successor.channel, |error| successor.explain(error));
    channel.send(&handover, &[], &sockets).map_err(explain)?;
    proxy.give_listeners(channel).map_err(explain)?;
    successor.await_prepared()?;
    proxy.give_flows(channel).map_err(explain)?;
    successor.go()
}
