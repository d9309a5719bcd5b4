//! From a key's text to its backend, in each crate with its own default hash.

use super::{Bench, addresses};
use maglev::ConsistentHasher;
use maglev_hash::{Backends, Jump, Placement, Rendezvous, Ring, Table, TableSize};
use std::{hint::black_box, net::Ipv4Addr};
use xxhash_rust::xxh64::xxh64;

/// Enough that the processor cannot learn the answers.
const KEYS: usize = 50_000;

pub fn run(bench: &mut Bench, pools: &[u16]) -> anyhow::Result<()> {
    let random = || (0..KEYS).map(|index| xxh64(&index.to_le_bytes(), 0));
    let clients: Vec<_> = random().map(|n| Ipv4Addr::from(n as u32).to_string()).collect();
    let paths: Vec<_> = random().map(|n| format!("/assets/images/{n:016x}/large.jpg")).collect();
    for (kind, keys) in [("IPv4 addresses as text", clients), ("41-byte paths", paths)] {
        println!("\nNanoseconds a lookup, on {kind} (target: 2× or more)");
        println!(
            "{:<22}{:>9}{:>9}{:>9}  {:<16}{:>7}",
            "algorithm", "backends", "ours", "peer", "", "ratio"
        );
        for &count in pools {
            Contest { bench, keys: &keys }.pool(count)?;
        }
    }
    Ok(())
}

struct Contest<'a> {
    bench: &'a mut Bench,
    keys: &'a [String],
}

impl Contest<'_> {
    fn pool(&mut self, count: u16) -> anyhow::Result<()> {
        let names = addresses(count);
        let backends = Backends::new(&names)?;

        let peer = maglev::Maglev::with_capacity(&names, TableSize::DEFAULT.get() as usize);
        let ours = Table::maglev(&backends, TableSize::DEFAULT)?;
        self.pair("maglev", &ours, "maglev", |key| peer.get(key));

        let mut peer = hashring::HashRing::new();
        let nodes = |name| (0..Ring::DEFAULT_POINTS).map(move |node| (name, node));
        peer.batch_add(names.iter().flat_map(nodes).collect());
        let ours = Ring::new(&backends, Ring::DEFAULT_POINTS)?;
        self.pair("ring", &ours, "hashring", |key| peer.get(&key));

        let buckets = names.iter().map(|name| Ok(pingora_ketama::Bucket::new(name.parse()?, 1)));
        let peer = pingora_ketama::Continuum::new(&buckets.collect::<anyhow::Result<Vec<_>>>()?);
        self.pair("ring", &ours, "pingora-ketama", |key| peer.node(key.as_bytes()));
        self.pair("nginx", &Ring::nginx(&backends)?, "pingora-ketama", |key| {
            peer.node(key.as_bytes())
        });

        let peer = jumphash::JumpHasher::new_with_keys(0, 0);
        let ours = Jump::new(&backends)?;
        self.pair("jump", &ours, "jumphash", |key| &names[peer.slot(&key, count.into()) as usize]);

        // The peer sorts every backend for every key, so it gets fewer keys.
        self.keys = &self.keys[..KEYS / usize::from(count)];
        for (label, spread) in [("rendezvous", 1), ("rendezvous, weighted", 10)] {
            let weighted = || names.iter().zip((1..=spread).cycle());
            let peer = hrw_hash::HrwNodes::new(weighted().map(|(name, weight)| Node(name, weight)));
            let ours = Rendezvous::new(&Backends::weighted(weighted())?);
            self.pair(label, &ours, "hrw-hash", |key| peer.sorted(&key).next());
        }
        Ok(())
    }

    fn pair<T>(
        &mut self,
        algorithm: &str,
        ours: &impl Placement,
        name: &str,
        peer: impl Fn(&str) -> T,
    ) {
        let keys = self.keys;
        let times = self.bench.race([
            &mut || keys.iter().for_each(|key| _ = black_box(ours.lookup(key))),
            &mut || keys.iter().for_each(|key| _ = black_box(peer(key))),
        ]);
        let count = ours.backends().len();
        let [ours, peer] = times.map(|seconds| seconds * 1e9 / keys.len() as f64);
        let ratio = peer / ours;
        let verdict = self.bench.verdict(ratio >= 2.0);
        println!(
            "{algorithm:<22}{count:>9}{ours:>9.1}{peer:>9.1}  {name:<16}{ratio:>6.1}×{verdict}"
        );
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Node<'a>(&'a str, u32);

impl hrw_hash::HrwNode for Node<'_> {
    fn capacity(&self) -> usize {
        self.1 as usize
    }
}
