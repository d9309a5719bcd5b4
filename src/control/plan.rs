//! `maglev plan`: what share of each service's flows a new config would move, and between which
//! backends.

use super::Control;
use crate::{config::Name, snapshot::ServiceSnapshot};
use either::Either;
use maglev_api::{Plan, PlannedMove, ServiceChange, ServicePlan, ShareChange};
use rayon::{ThreadPoolBuilder, prelude::*};
use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Instant,
};

/// How many random clients are tried when two tables cannot be compared slot by slot. The standard
/// error is at most 0.25%.
const SAMPLES: usize = 40_000;
/// Used instead of a backend's index for a flow that would be refused.
const REFUSED: u16 = u16::MAX;

impl Control {
    /// Compares `next` with this state. It assumes that every new backend passes its first check.
    ///
    /// It uses its own thread pool. On the shared pool, it would delay the building of a table that
    /// takes a failed backend out of service.
    pub fn plan(&self, next: Self, now: Instant) -> Plan {
        match ThreadPoolBuilder::new().build() {
            Ok(threads) => threads.install(|| self.compare_with(next, now)),
            Err(_) => self.compare_with(next, now),
        }
    }

    fn compare_with(&self, mut next: Self, now: Instant) -> Plan {
        let probes: Vec<_> = next.probes().map(|(_, probe)| probe.clone()).collect();
        probes.iter().for_each(|probe| next.passed_already(probe, now));
        next.publish(now);

        let find = |control: &Self, name: &Name| {
            control.by_name.get(name).and_then(|&index| control.services[index].published.clone())
        };
        let kept = next.by_name.keys().chain(self.by_name.keys());
        let pairs: BTreeMap<_, _> =
            kept.map(|name| (name, (find(self, name), find(&next, name)))).collect();
        let services = pairs.into_par_iter().map(|(name, (old, new))| compare(name, old, new));
        let warnings = next.services.iter().flat_map(|service| {
            let about = |text| format!("service {:?}: {text}", service.config.name);
            service.list.warnings.iter().map(about)
        });
        let unused = self.overrides.iter().filter(|(service, ..)| {
            self.by_name.contains_key(*service) && !next.by_name.contains_key(*service)
        });
        let unused = unused.map(|(service, backend, change)| {
            format!(
                "service {service:?} is removed, so its override of {backend:?} ({change}) will \
                 no longer apply"
            )
        });
        Plan { services: services.collect(), warnings: warnings.chain(unused).collect() }
    }
}

fn compare(
    name: &Name,
    old: Option<Arc<ServiceSnapshot>>,
    new: Option<Arc<ServiceSnapshot>>,
) -> ServicePlan {
    let mut shares: BTreeMap<&Name, [Option<f64>; 2]> = BTreeMap::new();
    for (side, service) in [&old, &new].into_iter().enumerate() {
        let Some(service) = service else { continue };
        for (index, backend) in service.backends.iter().enumerate() {
            shares.entry(&backend.name).or_default()[side] = Some(service.share(index));
        }
    }
    let backends = shares.into_iter().map(|(name, [before, after])| ShareChange {
        name: name.clone(),
        before,
        after,
    });
    let (change, (moves, estimated)) = match (&old, &new) {
        (None, _) => (ServiceChange::Added, Default::default()),
        (_, None) => (ServiceChange::Removed, Default::default()),
        (Some(old), Some(new)) if Arc::ptr_eq(old, new) => {
            (ServiceChange::Unchanged, Default::default())
        }
        (Some(old), Some(new)) => (ServiceChange::Changed, moves(old, new)),
    };
    ServicePlan {
        name: name.clone(),
        change,
        moved: moves.iter().fold(0.0, |sum, step| sum + step.share),
        estimated,
        moves,
        backends: backends.collect(),
    }
}

/// The moves between two states of a service, and whether they are estimated.
fn moves(old: &ServiceSnapshot, new: &ServiceSnapshot) -> (Vec<PlannedMove>, bool) {
    let key = |s: &ServiceSnapshot| (s.config.pool.hash_on, s.config.listener, s.slots().len());
    let exact = key(old) == key(new) && !old.slots().is_empty();
    let renumbered = new.renumber(old);
    // A backend that `new` lacks is mapped to an unused index, so all its flows count as moved. A
    // flow that is refused before and after has not moved.
    let successors = renumbered.iter().map(|&index| index.min(REFUSED - 1));
    let successors: Vec<_> = successors.chain([REFUSED]).collect();
    let stays = |from: u16, to| successors[usize::from(from).min(renumbered.len())] == to;
    let mut random = fastrand::Rng::with_seed(0);
    let sample = |_| {
        let client = SocketAddr::from((Ipv4Addr::from(random.u32(..)), random.u16(..)));
        let choose = |s: &ServiceSnapshot| {
            s.choose(client, s.config.listener.address).map_or(REFUSED, |i| i as u16)
        };
        (choose(old), choose(new))
    };
    let (total, flows) = if exact {
        (
            old.slots().len(),
            Either::Left(old.slots().iter().copied().zip(new.slots().iter().copied())),
        )
    } else {
        (SAMPLES, Either::Right((0..SAMPLES).map(sample)))
    };
    // A branch here would often be mispredicted. So every flow is written, and `len` advances only
    // for one that moves.
    let (mut moved, mut len) = (vec![0; total], 0);
    flows.for_each(|(from, to)| {
        moved[len] = u32::from(from) << 16 | u32::from(to);
        len += usize::from(!stays(from, to));
    });
    moved.truncate(len);
    moved.sort_unstable();
    let name = |service: &ServiceSnapshot, index: u32| {
        service.backends.get(index as usize).map(|backend| backend.name.clone())
    };
    let moves = moved.chunk_by(|a, b| a == b).map(|same| PlannedMove {
        from: name(old, same[0] >> 16),
        to: name(new, same[0] & 0xffff),
        share: same.len() as f64 / total as f64,
    });
    let mut moves: Vec<_> = moves.collect();
    moves.sort_by(|a, b| b.share.total_cmp(&a.share));
    (moves, !exact)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use std::{
        sync::{RwLock, mpsc},
        thread,
        time::Duration,
    };

    #[test]
    fn a_plan_does_not_use_the_threads_that_build_live_tables() {
        static GATE: RwLock<()> = RwLock::new(());
        let service = |n| {
            format!(
                "[[service]]\nname = 's{n}'\nlisten = '10.0.0.1:{n}'\nbackends = '10.0.0.2:{n}'\n"
            )
        };
        let (config, now) = (Config::parse(&(service(1) + &service(2))).unwrap(), Instant::now());
        let next = Control::new(config, Default::default(), now).unwrap();

        let (closed, (arrive, arrivals)) = (GATE.write(), mpsc::channel());
        rayon::spawn_broadcast(move |_| drop((arrive.send(()), GATE.read())));
        arrivals.iter().take(rayon::current_num_threads()).for_each(drop);
        let (finish, finished) = mpsc::channel();
        thread::spawn(move || finish.send(Control::default().plan(next, now)));
        let plan = finished.recv_timeout(Duration::from_secs(30));
        drop(closed);
        assert_eq!(plan.unwrap().services.len(), 2);
    }
}
