//! The `[fleet]` section: how a balancer works beside others.

use super::{
    limits::SECOND,
    reader::{Result, Section, Value},
};
use std::{net::SocketAddr, time::Duration};

#[derive(Clone, Debug, PartialEq)]
pub struct Fleet {
    /// The kernel routing table in which BIRD finds the addresses to announce.
    pub route_table: Option<u32>,
    /// How long routers take to act on a withdrawal.
    pub withdraw_delay: Duration,
    /// The balancers' read-only admin addresses. This one's own may be among them.
    pub peers: Vec<SocketAddr>,
}

impl Fleet {
    pub(super) fn read(section: &mut Section) -> Result<Self> {
        let table = |value: Value| match value.number(1..=u32::MAX)? {
            253..=255 => Err(value.fault("the host routes by tables 253 to 255: choose another")),
            table => Ok(table),
        };
        let peer = |text: &str| {
            text.parse().map_err(|_| format!("{text:?} is not IP:PORT, such as \"10.0.0.2:9900\""))
        };
        let route_table = section.get("route_table", table)?;
        section.refuse(route_table.is_none(), &["withdraw_delay"], "needs `route_table`")?;
        let delay = section.get("withdraw_delay", |v| v.duration(Duration::ZERO..=60 * SECOND))?;
        Ok(Self {
            route_table,
            withdraw_delay: delay.unwrap_or(3 * SECOND),
            peers: section.get("peers", |v| v.list(|v| v.parsed(peer)))?.unwrap_or_default(),
        })
    }
}
