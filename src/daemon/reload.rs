//! Prepares a new config for a reload, a plan or an upgrade.
//!
//! Reading, checking, DNS lookups and first health checks can be slow. They run here, on the admin
//! threads, so that the daemon's thread keeps handling changes of health meanwhile.

use super::{DaemonEvent, Handle, handle::answer};
use crate::{
    config::{
        Config, ConfigText,
        affinity::{self, FlowNeeds},
        limits,
    },
    control::{Probe, SourceUpdate, replacements},
    dns, footprint,
    sys::memory::FreeMemory,
    upgrade::{ProcessInfo, Successor},
};
use anyhow::{Context, anyhow, bail};
use maglev_api::Plan;
use std::{
    path::Path,
    time::{Duration, Instant},
};
use tokio::{
    sync::oneshot,
    task::{block_in_place, spawn_blocking},
};

/// The longest that a reload waits for the first checks of backends that replace others.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_millis(250);

/// A checked config, and what has been learned about its new backends.
pub struct LoadedConfig {
    pub config: Config,
    /// The results of looking up the DNS names that the running config does not have.
    pub endpoints: Vec<SourceUpdate>,
    /// The health checks that have passed already.
    pub passed: Vec<Probe>,
}

impl Handle {
    /// Reads the file again, and returns once it is live and its new backends are checked.
    pub async fn reload(&self) -> anyhow::Result<()> {
        answer(self.begin_reload().await).await
    }

    /// Reads the file again and queues it.
    pub(super) async fn begin_reload(&self) -> oneshot::Receiver<anyhow::Result<()>> {
        let _in_order = self.config_lock.lock().await;
        let loaded = self.load_for_reload().await;
        self.send(|reply| DaemonEvent::Reload(loaded.map(Box::new), reply))
    }

    /// What would move under this config. It works on a copy, so the control plane keeps running.
    pub async fn plan(&self, file: ConfigText) -> anyhow::Result<Plan> {
        let _alone = self.config_lock.lock().await;
        let LoadedConfig { config, endpoints, .. } = self.load(file).await?;
        let refusal = self.check_reload(&config).err();
        let current = self.copy_control().await?;
        let compare = move || {
            let now = Instant::now();
            current.reloaded(config, endpoints, now).map(|next| current.plan(next, now))
        };
        let mut plan = block_in_place(compare).map_err(|why| anyhow!(why))?;
        plan.warnings.extend(refusal.map(|why| format!("a reload would be refused: {why}")));
        Ok(plan)
    }

    /// Starts the installed binary, and returns once it serves in this process's place.
    pub async fn upgrade(&self) -> anyhow::Result<ProcessInfo> {
        let _no_unqueued_change = self.save_lock.lock().await;
        let _in_order = self.config_lock.lock().await;
        // If this version cannot read the file, the new one still may. It will do the checks.
        let next = block_in_place(|| parse(&read(self.file.as_deref()?).ok()?).ok());
        next.iter().try_for_each(|next| self.check_connections(next))?;
        let current = self.view().snapshot.config.clone();
        let needed = footprint::of_upgrade(&current, next.as_ref().unwrap_or(&current));
        footprint::ensure_fits("the new process", needed, FreeMemory::shared)?;
        let successor = spawn_blocking(Successor::start).await?;
        answer(self.send(|reply| DaemonEvent::Upgrade(successor, reply))).await
    }

    async fn load_for_reload(&self) -> anyhow::Result<LoadedConfig> {
        let path = self.file.clone().context("this balancer was started without a file")?;
        let loaded = self.load(spawn_blocking(move || read(&path)).await??).await?;
        self.check_reload(&loaded.config)?;
        let probes = replacements(&self.view().snapshot, &loaded.config);
        Ok(LoadedConfig {
            passed: self.prober.passing(probes, FIRST_CHECK_TIMEOUT).await,
            ..loaded
        })
    }

    async fn load(&self, file: ConfigText) -> anyhow::Result<LoadedConfig> {
        let config = block_in_place(|| parse(&file))?;
        let view = self.view();
        let needed = block_in_place(|| footprint::of_change(&view.snapshot.config, &config));
        if needed > footprint::SMALL {
            // Reloads that are still queued will use memory too, so wait until they are built.
            self.copy_control().await?;
        }
        footprint::ensure_fits("this config", needed, FreeMemory::own)?;
        let new_sources = &config.sources() - &view.snapshot.config.sources();
        let endpoints = dns::resolve_all(new_sources, &config.name_servers).await;
        Ok(LoadedConfig { config, endpoints, passed: Vec::new() })
    }

    fn check_reload(&self, next: &Config) -> anyhow::Result<()> {
        check_settings(&self.view().snapshot.config, next)?;
        self.check_connections(next)
    }

    fn check_connections(&self, next: &Config) -> anyhow::Result<()> {
        let current = self.view().snapshot.config.clone();
        let running: Vec<_> =
            current.services.iter().map(|service| FlowNeeds::of(service)).collect();
        affinity::keeps_flows(&running, next, |old| {
            let index = running.iter().position(|one| one == old).expect("it is one of them");
            block_in_place(|| self.planes.usage(&current.services[index]))
        })
    }
}

/// Refuses a config that differs in what only a new process can change.
fn check_settings(old: &Config, new: &Config) -> anyhow::Result<()> {
    let in_kernel = |config: &Config| config.services.iter().any(|s| s.mode().is_packet());
    let same_size = crate::config::PacketSettings { flows: old.packet.flows, ..new.packet.clone() };
    let fixed = [
        ("[admin]", old.admin != new.admin),
        ("`threads`", old.proxy.threads != new.proxy.threads),
        ("`access_log`", old.proxy.access_log != new.proxy.access_log),
        ("`route_table`", old.fleet.route_table != new.fleet.route_table),
        (
            "[packet], except for `flows`",
            old.packet != same_size && in_kernel(old) && in_kernel(new),
        ),
    ];
    match fixed.into_iter().find(|&(_, changed)| changed) {
        Some((what, _)) => bail!("a reload cannot change {what}: restart, or use `maglev upgrade`"),
        None => Ok(()),
    }
}

fn read(path: &Path) -> anyhow::Result<ConfigText> {
    let size = path.metadata().map_or(0, |file| file.len().min(limits::FILE_BYTES));
    footprint::ensure_fits("reading this config", 2 * size, FreeMemory::own)?;
    ConfigText::read(path)
}

fn parse(file: &ConfigText) -> anyhow::Result<Config> {
    footprint::ensure_fits(
        "reading this config",
        footprint::of_parsing(&file.text),
        FreeMemory::own,
    )?;
    file.check()
}
