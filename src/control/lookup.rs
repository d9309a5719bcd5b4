//! What is known of each DNS name, and how much of it an answer may overturn.

use crate::config::Name;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

pub type Lookups = BTreeMap<Name, Lookup>;

/// The results of asking for a name's A and AAAA records.
#[derive(Clone, Debug)]
pub struct Answer {
    pub v4: Result<Vec<IpAddr>, String>,
    pub v6: Result<Vec<IpAddr>, String>,
}

impl Answer {
    pub fn of(addresses: &BTreeSet<IpAddr>) -> Self {
        let (v4, v6) = addresses.iter().copied().partition(IpAddr::is_ipv4);
        Self { v4: Ok(v4), v6: Ok(v6) }
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        [&self.v4, &self.v6].into_iter().flatten().flatten().copied().collect()
    }

    /// Why it gives no address, if it gives none.
    pub fn failure(&self) -> Option<&str> {
        let families = [&self.v4, &self.v6];
        let error = families.into_iter().find_map(|family| family.as_ref().err());
        let empty = families.into_iter().flatten().all(Vec::is_empty);
        empty.then(|| error.map_or("it has no addresses", String::as_str))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    /// The last good answer, sorted.
    pub addresses: Vec<IpAddr>,
    /// Why the latest lookup failed.
    pub failure: Option<String>,
}

impl Lookup {
    pub fn is_pending(&self) -> bool {
        self.addresses.is_empty() && self.failure.is_none()
    }

    /// A family whose query failed keeps its addresses, and so does a name left with none.
    pub fn updated(&self, answer: Answer) -> Self {
        if let Some(why) = answer.failure() {
            return Self { addresses: self.addresses.clone(), failure: Some(why.into()) };
        }
        let (v4, v6) = self.addresses.iter().copied().partition(IpAddr::is_ipv4);
        let mut addresses = [answer.v4.unwrap_or(v4), answer.v6.unwrap_or(v6)].concat();
        addresses.sort_unstable();
        addresses.dedup();
        Self { addresses, failure: None }
    }
}
