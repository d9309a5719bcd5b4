//! The data planes, changed together.

use crate::{
    config::Config,
    kernel::PacketPath,
    plane::{DataPlane, Feedback, Traffic, add_drops},
    proxy::Proxy,
    snapshot::Snapshot,
};
use std::sync::Arc;

pub struct Planes {
    /// In the order in which they commit: the one whose commit can fail comes first.
    all: Vec<Arc<dyn DataPlane>>,
    pub packet_path: Arc<PacketPath>,
    pub proxy: Arc<Proxy>,
}

impl Planes {
    pub fn start(config: &Config, feedback: Feedback) -> anyhow::Result<Self> {
        let proxy = Arc::new(Proxy::start(&config.proxy, feedback)?);
        let packet_path = Arc::new(PacketPath::default());
        Ok(Self { all: vec![packet_path.clone(), proxy.clone()], packet_path, proxy })
    }

    /// Makes `next` live in every plane, or leaves them all serving `current`.
    pub fn switch(&self, current: &Arc<Snapshot>, next: &Arc<Snapshot>) -> anyhow::Result<()> {
        let commits: Vec<_> = self.all.iter().map(|p| p.prepare(next)).collect::<Result<_, _>>()?;
        let result = commits.into_iter().try_for_each(|commit| commit());
        if result.is_err()
            && let Err(error) = self.update(current)
        {
            tracing::error!("cannot restore the previous state: {error:#}");
        }
        result
    }

    /// Gives `next` to every plane that will take it: one's trouble must not keep a dead backend
    /// in the other.
    pub fn update(&self, next: &Arc<Snapshot>) -> anyhow::Result<()> {
        let results: Vec<_> = self.all.iter().map(|plane| plane.prepare(next)?()).collect();
        results.into_iter().collect()
    }

    pub fn traffic(&self) -> Traffic {
        let mut all = Traffic::default();
        for traffic in self.all.iter().map(|plane| plane.traffic()) {
            all.services.extend(traffic.services);
            add_drops(&mut all.drops, &traffic.drops);
            all.flow_table = all.flow_table.or(traffic.flow_table);
        }
        all
    }

    pub fn stop(&self) {
        self.all.iter().for_each(|plane| plane.stop());
    }

    pub fn lend(&self) {
        self.all.iter().for_each(|plane| plane.lend());
    }

    pub fn reclaim(&self) {
        self.all.iter().for_each(|plane| plane.reclaim());
    }

    pub fn are_idle(&self) -> bool {
        self.all.iter().all(|plane| plane.is_idle())
    }
}
