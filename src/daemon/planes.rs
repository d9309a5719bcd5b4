//! The data planes, changed together.

use super::Handle;
use crate::{
    config::Config,
    kernel::PacketPath,
    plane::{DataPlane, Feedback, RemovedBackend, Traffic, add_drops},
    proxy::Proxy,
    snapshot::Snapshot,
};
use std::sync::Arc;

pub struct Planes {
    pub packet_path: Arc<PacketPath>,
    pub proxy: Arc<Proxy>,
}

impl Handle {
    pub fn proxy(&self) -> &Proxy {
        &self.planes.proxy
    }
}

impl Planes {
    pub fn start(config: &Config, feedback: Feedback) -> anyhow::Result<Self> {
        let proxy = Arc::new(Proxy::start(&config.proxy, feedback)?);
        let packet_path = Arc::new(PacketPath::default());
        Ok(Self { packet_path, proxy })
    }

    fn all(&self) -> impl Iterator<Item = &dyn DataPlane> {
        [&*self.packet_path as &dyn DataPlane, &*self.proxy].into_iter()
    }

    /// Makes `next` live in every plane, or leaves them all serving `current`. It calls `listening`
    /// once the proxy's listeners are bound.
    pub fn switch(
        &self,
        current: &Arc<Snapshot>,
        next: &Arc<Snapshot>,
        listening: impl FnOnce(),
    ) -> anyhow::Result<()> {
        let proxy = self.proxy.prepare(next)?;
        listening();
        // The commit that can fail comes first.
        let result = self.packet_path.prepare(next)?().and_then(|()| proxy());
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
        let results: Vec<_> = self.all().map(|plane| plane.prepare(next)?()).collect();
        results.into_iter().collect()
    }

    pub fn traffic(&self, only: Option<&str>) -> Traffic {
        let mut all = Traffic::default();
        for traffic in self.all().map(|plane| plane.traffic(only)) {
            all.services.extend(traffic.services);
            add_drops(&mut all.drops, &traffic.drops);
            all.flow_table = all.flow_table.or(traffic.flow_table);
        }
        all
    }

    pub fn removed_backends(&self) -> Vec<RemovedBackend> {
        self.all().flat_map(|plane| plane.removed_backends()).collect()
    }

    pub fn stop(&self) {
        self.all().for_each(|plane| plane.stop());
    }

    pub fn lend(&self) {
        self.all().for_each(|plane| plane.lend());
    }

    pub fn reclaim(&self) {
        self.all().for_each(|plane| plane.reclaim());
    }

    pub fn are_idle(&self) -> bool {
        self.all().all(|plane| plane.is_idle())
    }
}
