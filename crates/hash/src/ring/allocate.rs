//! Choosing each newcomer's tokens so as to even the load.
//!
//! Tokens are placed one at a time. Each splits an arc of one of the busiest backends, and the arc
//! and the place in it are those that most lower Σ load² ÷ tokens over the backends, summed over the
//! replication factors. Only IEEE arithmetic is used, so every platform makes the same choices.

use super::Ring;
use crate::{Backends, placement::scatter};
use std::{collections::BTreeSet, iter::successors};

/// Arcs considered for each token.
const CANDIDATES: usize = 96;
/// How many tokens each way a candidate is judged by. Only very unequal weights reach further.
const HORIZON: usize = 48;
/// The least share of an arc left on either side of a new token. Slivers are of no use later.
const MARGIN: f64 = 0.2;
/// The weight of Σ arc² in the cost. Arcs of like length leave later newcomers good choices.
const EVEN_ARCS: f64 = 0.02;
const CIRCLE: f64 = 4_294_967_296.0;

/// The positions of each backend's tokens, given those already `placed`, in order round the ring.
pub(super) fn allocate(
    mut placed: Vec<(u32, u16)>,
    backends: &Backends,
    tokens: u32,
    replicas: usize,
) -> Vec<Vec<u32>> {
    let wanted = |index: u16| tokens * backends[usize::from(index)].weight();
    let mut held = vec![0; backends.len()];
    placed.retain(|&(_, owner)| {
        held[usize::from(owner)] += 1;
        held[usize::from(owner)] <= wanted(owner)
    });
    if placed.is_empty() {
        // The first backend's tokens lie roughly evenly. Exactly equal arcs would be used up in step.
        let first = backends.listed()[0];
        let spacing = (1 << 32) / u64::from(wanted(first));
        let position = |id| (id * spacing + scatter(0, id) % (spacing / 2)) as u32;
        placed.extend((0..wanted(first).into()).map(|id| (position(id), first)));
    }

    let mut ring = Allocator::new(&placed, backends.len(), replicas);
    for &index in backends.listed() {
        let missing = wanted(index) - ring.nodes[usize::from(index)].tokens.len() as u32;
        (0..missing).rev().for_each(|later| ring.add_token(index, later));
    }
    let positions = |node: &Node| node.tokens.iter().map(|&id| ring.tokens[id].position).collect();
    ring.nodes.iter().map(positions).collect()
}

/// A link in the circular list of tokens. Its arc is the one that ends at it.
#[derive(Clone, Copy)]
struct Token {
    position: u32,
    owner: u16,
    previous: usize,
    next: usize,
}

#[derive(Clone, Default)]
struct Node {
    tokens: Vec<usize>,
    /// How much of the circle it holds when keys have 1, 2, ... replicas.
    loads: [f64; Ring::MAX_REPLICAS],
}

impl Node {
    /// Orders nodes by load for each token: the bits of positive floats sort as they do.
    fn pressure(&self) -> u64 {
        let load: f64 = self.loads.iter().zip(1u8..).map(|(load, r)| load / f64::from(r)).sum();
        (load.max(0.0) / self.tokens.len().max(1) as f64).to_bits()
    }
}

/// What a new token does to one node's load at one replication factor (`level + 1`): it adds
/// `fixed + slope × length`, where `length` is the part of the split arc that the token takes.
struct Change {
    node: u16,
    level: usize,
    fixed: f64,
    slope: f64,
}

struct Allocator {
    replicas: usize,
    tokens: Vec<Token>,
    nodes: Vec<Node>,
    by_load: BTreeSet<(u64, u16)>,
}

impl Allocator {
    fn new(placed: &[(u32, u16)], nodes: usize, replicas: usize) -> Self {
        let count = placed.len();
        let link = |(id, &(position, owner))| Token {
            position,
            owner,
            previous: (id + count - 1) % count,
            next: (id + 1) % count,
        };
        let tokens = placed.iter().enumerate().map(link).collect();
        let mut ring = Self {
            replicas,
            tokens,
            nodes: vec![Node::default(); nodes],
            by_load: BTreeSet::new(),
        };

        // Backwards, each arc's replicas follow from the next arc's. The first lap only finds them.
        let mut holders = Holders::default();
        for step in (0..2 * count).rev() {
            holders.push_front(placed[step % count].1);
            holders.len = holders.len.min(replicas);
            if step < count {
                let length = ring.length(step);
                for (place, &node) in holders.nodes[..holders.len].iter().enumerate() {
                    ring.nodes[usize::from(node)].loads[place..replicas]
                        .iter_mut()
                        .for_each(|load| *load += length);
                }
            }
        }
        for (id, &(_, owner)) in placed.iter().enumerate() {
            ring.update(owner, |node| node.tokens.push(id));
        }
        ring
    }

    /// Places one token, knowing how many of the same backend's will follow.
    fn add_token(&mut self, owner: u16, later: u32) {
        let id = self.tokens.len();
        let mut changes = Vec::new();
        let mut best = (f64::INFINITY, 0, 0.0);
        for arc in self.candidates() {
            self.predict(arc, owner, HORIZON, &mut changes);
            let (cost, length) = self.best_split(arc, owner, later, &changes);
            if cost < best.0 {
                best = (cost, arc, length);
            }
        }

        let (_, next, length) = best;
        self.predict(next, owner, usize::MAX, &mut changes);
        for change in changes {
            self.update(change.node, |node| {
                node.loads[change.level] += change.fixed + change.slope * length
            });
        }
        self.update(owner, |node| node.tokens.push(id));
        let previous = std::mem::replace(&mut self.tokens[next].previous, id);
        self.tokens[previous].next = id;
        let position = self.tokens[previous].position.wrapping_add(length as u32);
        self.tokens.push(Token { position, owner, previous, next });
    }

    /// Arcs of the busiest nodes. A node with many offers a different run of them each time.
    fn candidates(&self) -> impl Iterator<Item = usize> {
        let turn = scatter(1, self.tokens.len() as u64);
        let arcs = self.by_load.iter().rev().flat_map(move |&(_, node)| {
            let tokens = &self.nodes[usize::from(node)].tokens;
            let (early, late) = tokens.split_at((turn % tokens.len().max(1) as u64) as usize);
            late.iter().chain(early).flat_map(|&id| self.arcs_held(id)).take(CANDIDATES / 2)
        });
        arcs.take(CANDIDATES)
    }

    /// The arcs that this token makes its owner a replica of: its own, and some before it.
    fn arcs_held(&self, id: usize) -> impl Iterator<Item = usize> {
        let mut between = Holders::default();
        let earlier = move |&arc: &usize| {
            let arc = self.tokens[arc].previous;
            let owner = self.tokens[arc].owner;
            between.push_back(owner);
            (owner != self.tokens[id].owner && between.len < self.replicas).then_some(arc)
        };
        successors(Some(id), earlier)
    }

    /// Lists the changes of load if `newcomer` put a token in this arc.
    fn predict(&self, arc: usize, newcomer: u16, horizon: usize, changes: &mut Vec<Change>) {
        changes.clear();
        let mut holders = Holders::default();
        let mut id = arc;
        for _ in 0..horizon {
            let Token { owner, next, .. } = self.tokens[id];
            holders.push_back(owner);
            id = next;
            if owner == newcomer || holders.len == self.replicas || id == arc {
                break;
            }
        }

        // The newcomer joins an arc's replicas after the `between` nodes that lie on the way to
        // it, unless it is there already, and the last of them leaves.
        let mut take = |holders: &Holders, between: usize, fixed: f64, slope: f64| {
            for level in
                between..holders.position(newcomer).unwrap_or(self.replicas).min(self.replicas)
            {
                record(changes, Change { node: newcomer, level, fixed, slope });
                if let Some(&node) = holders.nodes[..holders.len].get(level) {
                    record(changes, Change { node, level, fixed: -fixed, slope: -slope });
                }
            }
        };
        take(&holders, 0, 0.0, 1.0);
        let mut between = Holders::default();
        let mut id = arc;
        for _ in 0..horizon {
            id = self.tokens[id].previous;
            let owner = self.tokens[id].owner;
            between.push_back(owner);
            if owner == newcomer || between.len == self.replicas {
                break;
            }
            holders.push_front(owner);
            if id == arc {
                // All the way round, and back at the rest of the split arc.
                return take(&holders, between.len, self.length(id), -1.0);
            }
            take(&holders, between.len, self.length(id), 0.0);
        }
    }

    /// The change of cost at the best place in this arc, and how far into the arc that is.
    fn best_split(&self, arc: usize, newcomer: u16, later: u32, changes: &[Change]) -> (f64, f64) {
        let whole = self.length(arc);
        let mean = CIRCLE / (self.tokens.len() as f64 + 1.0 + f64::from(later));
        let (mut square, mut linear, mut constant) = (2.0 * EVEN_ARCS, -whole * EVEN_ARCS, 0.0);
        for change in changes {
            let node = &self.nodes[usize::from(change.node)];
            let copies = (change.level + 1) as f64;
            let (mut tokens, mut load) = (node.tokens.len() as f64, node.loads[change.level]);
            if change.node == newcomer {
                // Its later tokens are expected to bring the mean load.
                tokens += 1.0 + f64::from(later);
                load += f64::from(later) * mean * copies;
            }
            let scale = 1.0 / (tokens * copies * copies);
            square += scale * change.slope * change.slope;
            linear += scale * change.slope * (load + change.fixed);
            constant += scale * change.fixed * (2.0 * load + change.fixed);
        }
        let length = (-linear / square).clamp(whole * MARGIN, whole * (1.0 - MARGIN)).floor();
        ((square * length + 2.0 * linear) * length + constant, length)
    }

    fn length(&self, arc: usize) -> f64 {
        let Token { position, previous, .. } = self.tokens[arc];
        if previous == arc {
            CIRCLE
        } else {
            position.wrapping_sub(self.tokens[previous].position).into()
        }
    }

    fn update(&mut self, index: u16, change: impl FnOnce(&mut Node)) {
        let node = &mut self.nodes[usize::from(index)];
        self.by_load.remove(&(node.pressure(), index));
        change(node);
        self.by_load.insert((node.pressure(), index));
    }
}

fn record(changes: &mut Vec<Change>, new: Change) {
    match changes.iter_mut().find(|old| (old.node, old.level) == (new.node, new.level)) {
        Some(old) => (old.fixed, old.slope) = (old.fixed + new.fixed, old.slope + new.slope),
        None => changes.push(new),
    }
}

/// Distinct nodes in the order of a replica list, with room for those met on both sides of an arc.
#[derive(Default)]
struct Holders {
    nodes: [u16; 2 * Ring::MAX_REPLICAS],
    len: usize,
}

impl Holders {
    fn position(&self, node: u16) -> Option<usize> {
        self.nodes[..self.len].iter().position(|&held| held == node)
    }

    /// Adds the node unless it is there, and returns its place.
    fn push_back(&mut self, node: u16) -> usize {
        self.position(node).unwrap_or_else(|| {
            self.nodes[self.len] = node;
            self.len += 1;
            self.len - 1
        })
    }

    fn push_front(&mut self, node: u16) {
        let place = self.push_back(node);
        self.nodes[..=place].rotate_right(1);
    }
}
