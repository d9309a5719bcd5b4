//! Second chance: who else may hold a flow of each slot.
//!
//! Balancers make a change at different moments, and a flow can move between them at any time.
//! So a slot's chain also names its likely next owner, and a slot whose owner is still serving
//! names its new owner for a while before it moves.

use maglev_packet::{backend::Id, chain};

/// A chain has room for these and for the next owner.
const REMEMBERED: usize = chain::MAX_LEN - 1;

/// How likely a backend is to pass a packet on, from most to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Serving,
    /// Draining, or a backup.
    Resting,
    /// Nobody checks it any more.
    Removed,
    Down,
    /// It has no flows left to find.
    Gone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot {
    pub owner: Id,
    /// The latest first, distinct, then none.
    earlier: [Id; REMEMBERED],
    /// Who will own it once every balancer has had time to learn that.
    coming: Id,
    /// It moves at the next settling, not at the one after.
    ripe: bool,
}

/// Where a service stands in waiting for the other balancers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// No slot was waiting; a wait begins now.
    Idle,
    Running,
    Over,
}

impl Slot {
    pub fn earlier(&self) -> impl Iterator<Item = Id> {
        self.earlier.into_iter().take_while(|&id| id != Id::NONE)
    }

    pub fn is_waiting(&self) -> bool {
        self.coming != Id::NONE
    }

    /// Remembers `ids`, the latest first, ahead of what it knew. Returns whether an owner that
    /// may still have flows was forgotten to make room.
    pub fn remember(
        &mut self,
        ids: impl Iterator<Item = Id>,
        standing: impl Fn(Id) -> Standing,
    ) -> bool {
        let mut all = Vec::new();
        for id in ids.chain(self.earlier()) {
            if id != Id::NONE
                && id != self.owner
                && standing(id) != Standing::Gone
                && !all.contains(&id)
            {
                all.push(id);
            }
        }
        let overflowed = all.len() > REMEMBERED;
        while all.len() > REMEMBERED {
            let least = (0..all.len()).max_by_key(|&n| standing(all[n]).max(Standing::Resting));
            all.remove(least.expect("it is not empty"));
        }
        all.resize(REMEMBERED, Id::NONE);
        self.earlier.copy_from_slice(&all);
        overflowed
    }

    /// Moves towards `wanted`, the owner in the snapshot. Returns as [`Self::remember`] does.
    pub fn follow(&mut self, wanted: Id, wait: Wait, standing: impl Fn(Id) -> Standing) -> bool {
        let announced = self.coming == wanted;
        let is_due = announced && self.ripe && wait == Wait::Over;
        if wanted != self.owner && !is_due && standing(self.owner) == Standing::Serving {
            self.ripe = announced && self.ripe || wait != Wait::Running;
            self.coming = wanted;
            return false;
        }
        self.coming = Id::NONE;
        let before = std::mem::replace(&mut self.owner, wanted);
        before != wanted && self.remember([before].into_iter(), standing)
    }

    /// The backends to try after the owner. `successor` would own the slot if the owner failed.
    ///
    /// A backend that is not running ends a chain, so the doubtful ones come last.
    pub fn chain(&self, successor: Id, standing: impl Fn(Id) -> Standing, into: &mut Vec<Id>) {
        let next = if self.is_waiting() { self.coming } else { successor };
        into.clear();
        into.extend(self.earlier().filter(|&id| standing(id) != Standing::Gone));
        if next != Id::NONE && !into.contains(&next) {
            into.push(next);
        }
        into.sort_by_key(|&id| standing(id).max(Standing::Resting));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(slot: &Slot, successor: u16, standing: impl Fn(Id) -> Standing) -> Vec<u16> {
        let mut ids = Vec::new();
        slot.chain(Id(successor), standing, &mut ids);
        ids.into_iter().map(|id| id.0).collect()
    }

    #[test]
    fn a_new_owner_is_named_before_it_takes_the_slot() {
        let serving = |_| Standing::Serving;
        let mut slot = Slot { owner: Id(1), ..Slot::default() };
        slot.follow(Id(2), Wait::Idle, serving);
        assert_eq!((slot.owner, chain(&slot, 9, serving)), (Id(1), vec![2]));
        // A second change starts its own wait.
        slot.follow(Id(3), Wait::Running, serving);
        slot.follow(Id(3), Wait::Over, serving);
        assert_eq!((slot.owner, chain(&slot, 9, serving)), (Id(1), vec![3]));
        slot.follow(Id(3), Wait::Over, serving);
        assert_eq!((slot.owner, chain(&slot, 9, serving)), (Id(3), vec![1, 9]));
    }

    #[test]
    fn earlier_owners_are_distinct_with_the_doubtful_last_and_overflow_is_reported() {
        let standing = |id: Id| match id.0 {
            2 => Standing::Down,
            3 => Standing::Removed,
            _ => Standing::Resting,
        };
        let mut slot = Slot::default();
        for owner in [1, 2, 1, 3, 4, 5, 6, 7] {
            assert!(!slot.follow(Id(owner), Wait::Idle, standing));
        }
        assert_eq!(chain(&slot, 9, standing), [6, 5, 4, 1, 9, 3, 2]);
        assert!(slot.follow(Id(8), Wait::Idle, standing));
        assert_eq!(chain(&slot, 9, standing), [7, 6, 5, 4, 1, 9, 3]);
    }
}
