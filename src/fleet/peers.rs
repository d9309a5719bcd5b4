//! Asks the other balancers who has owned each slot.

use crate::{config, kernel::SharedOwners};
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
const TIMEOUT: Duration = Duration::from_secs(3);
/// The most that a reply can hold: eight numbers of five digits a slot, and every backend.
const BYTES_PER_SLOT: usize = 52;
const OTHER_BYTES: usize = 4 << 20;

/// A random id by which a balancer recognises its own reply. So every balancer can have the same
/// list of peers, itself included.
static INSTANCE: LazyLock<u32> = LazyLock::new(|| fastrand::u32(..));

/// The reply of `/v1/owners`.
#[derive(Serialize, Deserialize)]
pub struct OwnersReply {
    instance: u32,
    #[serde(flatten)]
    owners: SharedOwners,
}

impl From<SharedOwners> for OwnersReply {
    fn from(owners: SharedOwners) -> Self {
        Self { instance: *INSTANCE, owners }
    }
}

/// Asks every peer at once about each service in turn, and hands each answer to `learn`, which
/// may block. Returns the result for each peer except this balancer itself.
pub async fn ask(
    peers: Vec<SocketAddr>,
    services: Vec<Arc<config::ServiceConfig>>,
    learn: impl Fn(&config::ServiceConfig, &SharedOwners) -> anyhow::Result<()> + Send + Sync + 'static,
) -> Vec<(SocketAddr, anyhow::Result<()>)> {
    let (shared, mut tasks) = (Arc::new((services, learn)), JoinSet::new());
    for peer in peers {
        let shared = shared.clone();
        tasks.spawn(async move {
            let ((services, learn), mut outcome) = (&*shared, Ok(()));
            for service in services {
                let reply = match timeout(TIMEOUT, fetch(peer, service)).await {
                    Ok(Ok(reply)) if reply.instance == *INSTANCE => return None,
                    Ok(reply) => reply,
                    // A peer that does not answer now would time out for every other service too.
                    Err(error) => return Some((peer, Err(error).context("no answer"))),
                };
                let learned = reply.and_then(|reply| {
                    tokio::task::block_in_place(|| learn(service, &reply.owners))
                });
                outcome =
                    outcome.and(learned.with_context(|| format!("service {:?}", service.name)));
            }
            Some((peer, outcome))
        });
    }
    tasks.join_all().await.into_iter().flatten().collect()
}

async fn fetch(peer: SocketAddr, service: &config::ServiceConfig) -> anyhow::Result<OwnersReply> {
    let limit = service.pool.table_size.get() as usize * BYTES_PER_SLOT + OTHER_BYTES;
    let query = ServiceQuery { service: Some(service.name.to_string()) };
    Ok(maglev_api::get_from(peer, "/v1/owners", &query, limit).await?)
}
