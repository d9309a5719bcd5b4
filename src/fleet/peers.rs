//! Asks the other balancers who has owned each slot.

use crate::{config, kernel::Owners};
use anyhow::Context;
use maglev_api::ServiceQuery;
use serde::{Deserialize, Serialize};
use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};
use tokio::{task::JoinSet, time::timeout};

/// How long a peer has for each service.
const PATIENCE: Duration = Duration::from_secs(3);
/// The most that a reply can hold: eight numbers of five digits a slot, and every backend.
const BYTES_A_SLOT: usize = 52;
const BYTES_BESIDE: usize = 4 << 20;

/// Lets a balancer know its own reply, so that all can have the same list of peers.
static INSTANCE: LazyLock<u32> = LazyLock::new(|| fastrand::u32(..));

/// The reply of `/v1/owners`.
#[derive(Serialize, Deserialize)]
pub struct Reply {
    instance: u32,
    #[serde(flatten)]
    owners: Owners,
}

impl From<Owners> for Reply {
    fn from(owners: Owners) -> Self {
        Self { instance: *INSTANCE, owners }
    }
}

/// Asks every peer at once about each service in turn, and hands each answer to `learn`, which
/// may block. Returns what became of each peer but this balancer itself.
pub async fn ask(
    peers: Vec<SocketAddr>,
    services: Vec<Arc<config::ServiceConfig>>,
    learn: impl Fn(&config::ServiceConfig, &Owners) -> anyhow::Result<()> + Send + Sync + 'static,
) -> Vec<(SocketAddr, anyhow::Result<()>)> {
    let (shared, mut tasks) = (Arc::new((services, learn)), JoinSet::new());
    for peer in peers {
        let shared = shared.clone();
        tasks.spawn(async move {
            let ((services, learn), mut outcome) = (&*shared, Ok(()));
            for service in services {
                let reply = match timeout(PATIENCE, fetch(peer, service)).await {
                    Ok(Ok(reply)) if reply.instance == *INSTANCE => return None,
                    Ok(reply) => reply,
                    // One that is silent now would be silent for every other service too.
                    Err(error) => return Some((peer, Err(error).context("no answer"))),
                };
                let learnt = reply.and_then(|reply| {
                    tokio::task::block_in_place(|| learn(service, &reply.owners))
                });
                outcome =
                    outcome.and(learnt.with_context(|| format!("service {:?}", service.name)));
            }
            Some((peer, outcome))
        });
    }
    tasks.join_all().await.into_iter().flatten().collect()
}

async fn fetch(peer: SocketAddr, service: &config::ServiceConfig) -> anyhow::Result<Reply> {
    let limit = service.pool.table_size.get() as usize * BYTES_A_SLOT + BYTES_BESIDE;
    let query = ServiceQuery { service: Some(service.name.to_string()) };
    Ok(maglev_api::get_from(peer, "/v1/owners", &query, limit).await?)
}
