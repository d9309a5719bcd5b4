//! Saves and restores a connection, for an upgrade.

use super::{Connection, ConnectionStage};
use crate::proxy::{
    flow::{ProxyFlow, SavedFlow},
    tcp::{
        peer::Peer,
        stream::{Progress, Stream},
    },
};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::{Duration, Instant},
};

/// A connection, as one process hands it to the next. Its sockets and held bytes travel beside it.
#[derive(Serialize, Deserialize)]
pub struct SavedConnection {
    pub flow: SavedFlow,
    pub state: SavedState,
}

#[derive(Serialize, Deserialize)]
pub struct SavedState {
    stage: ConnectionStage,
    due_in: Duration,
    tried: Vec<SocketAddr>,
    /// Upstream, then downstream.
    streams: [SavedStream; 2],
}

#[derive(Serialize, Deserialize)]
struct SavedStream {
    progress: Progress,
    held: usize,
    uncounted: u64,
}

impl Connection {
    /// Appends the held bytes to `bytes`. The connection is still usable in this process
    /// afterwards.
    pub fn save(&mut self, bytes: &mut Vec<u8>) -> io::Result<SavedConnection> {
        self.upstream.empty_pipe()?;
        self.downstream.empty_pipe()?;
        let streams = [&self.upstream, &self.downstream].map(|stream| {
            bytes.extend_from_slice(stream.held());
            let Stream { progress, uncounted, .. } = **stream;
            SavedStream { progress, held: stream.held().len(), uncounted }
        });
        let due_in = self.due.duration_since(Instant::now());
        let state = SavedState { stage: self.stage, due_in, tried: self.tried.clone(), streams };
        Ok(SavedConnection { flow: self.flow.save(), state })
    }

    /// Takes this connection's sockets and bytes from the front of `sockets` and `bytes`.
    pub fn restore(
        flow: ProxyFlow,
        saved: SavedState,
        sockets: &mut impl Iterator<Item = Socket>,
        bytes: &mut &[u8],
    ) -> io::Result<Self> {
        let mut socket = || sockets.next().ok_or(ErrorKind::UnexpectedEof);
        let mut connection = Self::accepted(flow, socket()?)?;
        if !matches!(saved.stage, ConnectionStage::Accepted | ConnectionStage::AwaitingHeader) {
            connection.backend = Some(Peer::new(socket()?)?);
        }
        let streams = [&mut connection.upstream, &mut connection.downstream];
        for (stream, saved) in streams.into_iter().zip(saved.streams) {
            stream.hold(bytes.split_off(..saved.held).ok_or(ErrorKind::UnexpectedEof)?.to_vec());
            (stream.progress, stream.uncounted) = (saved.progress, saved.uncounted);
        }
        let due = Instant::now() + saved.due_in;
        Ok(Self { stage: saved.stage, due, tried: saved.tried, ..connection })
    }
}
