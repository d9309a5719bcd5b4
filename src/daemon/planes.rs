//! The proxy and the packet path, which the daemon changes together.

use crate::{
    config::{Config, ServiceConfig, affinity::Usage},
    kernel::PacketPath,
    plane::{DataPlane, Fault, Feedback, PlaneTraffic, RemovedBackend, add_drops},
    proxy::Proxy,
    snapshot::Snapshot,
};
use std::sync::Arc;

pub struct Planes {
    pub packet_path: Arc<PacketPath>,
    pub proxy: Arc<Proxy>,
}

impl Planes {
    pub fn start(config: &Config, feedback: Feedback) -> anyhow::Result<Self> {
        let proxy = Arc::new(Proxy::start(&config.proxy, feedback.clone())?);
        let packet_path = Arc::new(PacketPath::new(feedback));
        Ok(Self { packet_path, proxy })
    }

    fn all(&self) -> impl Iterator<Item = &dyn DataPlane> {
        [&*self.packet_path as &dyn DataPlane, &*self.proxy].into_iter()
    }

    /// Makes `next` live in every plane, or leaves them all serving `current`. It calls
    /// `on_listening` once the proxy's listeners are bound.
    pub fn switch(
        &self,
        current: &Arc<Snapshot>,
        next: &Arc<Snapshot>,
        on_listening: impl FnOnce(),
    ) -> anyhow::Result<()> {
        let proxy = self.proxy.prepare(next)?;
        on_listening();
        // The commit that can fail comes first.
        let result = self.packet_path.prepare(next)?().and_then(|()| proxy());
        if result.is_err()
            && let (_, Err(error)) = self.update(current, current)
        {
            tracing::error!("cannot restore the previous state: {error:#}");
        }
        result
    }

    /// Offers `next` to each plane separately, so that an error in one does not keep a dead backend
    /// in the other. Returns what they serve afterwards: a plane that refuses still serves
    /// `current`.
    pub fn update(
        &self,
        current: &Arc<Snapshot>,
        next: &Arc<Snapshot>,
    ) -> (Arc<Snapshot>, anyhow::Result<()>) {
        let give = |plane: &dyn DataPlane| plane.prepare(next)?();
        let (packet_path, proxy) = (give(&*self.packet_path), give(&*self.proxy));
        let served = served(current, next, packet_path.is_ok(), proxy.is_ok());
        (served, packet_path.and(proxy))
    }

    pub fn faults(&self) -> Vec<Fault> {
        self.all().flat_map(|plane| plane.faults()).collect()
    }

    pub fn traffic(&self, only: Option<&str>) -> PlaneTraffic {
        let mut all = PlaneTraffic::default();
        for traffic in self.all().map(|plane| plane.traffic(only)) {
            all.services.extend(traffic.services);
            add_drops(&mut all.drops, &traffic.drops);
            all.flow_table = all.flow_table.or(traffic.flow_table);
        }
        all
    }

    /// Whether a service has flows, in either plane.
    pub fn usage(&self, service: &ServiceConfig) -> Usage {
        let proxied = self.proxy.traffic(Some(&service.name)).services;
        match proxied.iter().any(|report| report.total.live_flows > Some(0)) {
            true => Usage::InUse,
            false => self.packet_path.usage(service),
        }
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

/// A snapshot that shows each service as its own plane serves it. `current` and `next` must come
/// from the same config.
fn served(
    current: &Snapshot,
    next: &Arc<Snapshot>,
    packet_path_took_it: bool,
    proxy_took_it: bool,
) -> Arc<Snapshot> {
    if packet_path_took_it && proxy_took_it {
        return next.clone();
    }
    let services = current.services.iter().zip(&next.services).map(|(old, new)| {
        let took_it =
            if new.config.mode().is_packet() { packet_path_took_it } else { proxy_took_it };
        Arc::clone(if took_it { new } else { old })
    });
    Arc::new(Snapshot { services: services.collect(), ..Snapshot::clone(next) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Control;
    use maglev_api::{Action, BackendCommand};
    use std::time::Instant;

    #[test]
    fn a_service_is_shown_as_its_own_plane_serves_it() {
        let service = |name, port, forward| {
            format!(
                "[[service]]\nname = '{name}'\nlisten = '10.0.0.1:{port}'\nforward = '{forward}'\n\
                 allow = 'everyone'\nbackends = '10.0.0.2:80'\nhealth.kind = 'none'\n"
            )
        };
        let config = Config::parse(&(service("a", 1, "nat") + &service("b", 2, "proxy"))).unwrap();
        let now = Instant::now();
        let mut control = Control::new(config, Default::default(), now).unwrap();
        let current = control.publish(now).unwrap();
        for name in ["a", "b"] {
            let drain = BackendCommand::new(Action::Drain, name, "10.0.0.2:80");
            control = control.commanded(&drain, now).unwrap().0;
        }
        let next = control.publish(now).unwrap();
        for took in [[true, true], [true, false], [false, true], [false, false]] {
            let shown = served(&current, &next, took[0], took[1]);
            assert_eq!([0, 1].map(|n| shown.services[n].backends[0].draining), took);
        }
    }
}
