//! Second chance: who else may hold a flow of each slot.
//!
//! Balancers make a change at different moments, and a flow can move between them at any time. So a
//! slot's chain also names its likely next owner, and a slot waits before it moves to a new owner.
//! During the wait its chain names that new owner, and new flows go to the old one. If the old owner
//! has stopped serving, they go to the next owner that the chain named before.

use maglev_packet::state::{backend::BackendId, chain};

/// A chain has room for these and for the next owner.
const REMEMBERED: usize = chain::MAX_LEN - 1;

/// The latest owners hold the most flows, so these are never the ones to be forgotten.
const ALWAYS_KEPT: usize = 3;

/// How likely a backend is to pass a packet on, from most to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Serving,
    /// Draining, or a backup.
    NotServing,
    Removed,
    /// Its check fails, but its host answers.
    Down,
    /// Its host does not answer at all.
    Silent,
    /// It has no flows left to find.
    Gone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlotOwners {
    pub owner: BackendId,
    /// The latest first, distinct, then none.
    earlier: [BackendId; REMEMBERED],
    /// Who will own it once every balancer has had time to learn that.
    coming: BackendId,
    /// The next owner that packets name.
    pub named: BackendId,
    /// It moves when the present wait ends. Otherwise it waits once more.
    moves_next: bool,
}

/// The wait that gives the other balancers time to make the same change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// No slot was waiting; a wait begins now.
    Idle,
    Running,
    Over,
}

impl SlotOwners {
    pub fn earlier(&self) -> impl Iterator<Item = BackendId> {
        self.earlier.into_iter().take_while(|&id| id != BackendId::NONE)
    }

    pub fn is_waiting(&self) -> bool {
        self.coming != BackendId::NONE
    }

    /// Remembers `ids`, the latest first, ahead of what it knew. Returns whether an owner that
    /// may still have flows was forgotten to make room.
    pub fn remember(
        &mut self,
        ids: impl Iterator<Item = BackendId>,
        standing: impl Fn(BackendId) -> Standing,
    ) -> bool {
        let mut all = Vec::new();
        for id in ids.chain(self.earlier()) {
            if id != BackendId::NONE
                && id != self.owner
                && standing(id) != Standing::Gone
                && !all.contains(&id)
            {
                all.push(id);
            }
        }
        let overflowed = all.len() > REMEMBERED;
        while all.len() > REMEMBERED {
            let least = (ALWAYS_KEPT..all.len())
                .max_by_key(|&n| standing(all[n]).max(Standing::NotServing));
            all.remove(least.expect("it is not empty"));
        }
        all.resize(REMEMBERED, BackendId::NONE);
        self.earlier.copy_from_slice(&all);
        overflowed
    }

    /// Moves towards `wanted`, the owner in the snapshot. Returns as [`Self::remember`] does.
    pub fn follow(
        &mut self,
        wanted: BackendId,
        wait: Wait,
        standing: impl Fn(BackendId) -> Standing,
    ) -> bool {
        let serves = |id| standing(id) == Standing::Serving;
        let announced = self.coming == wanted;
        let is_due = announced && self.moves_next && wait == Wait::Over;
        let known = [self.owner, self.named].into_iter().find(|&id| serves(id));
        let owner = known.filter(|_| !is_due).unwrap_or(wanted);
        self.moves_next = announced && self.moves_next || wait != Wait::Running;
        self.coming = if owner == wanted { BackendId::NONE } else { wanted };
        let before = std::mem::replace(&mut self.owner, owner);
        before != owner && self.remember([before].into_iter(), standing)
    }

    /// The backends to try after the owner. `successor` would own the slot if the owner failed.
    ///
    /// A backend that is not running ends a chain, so the doubtful ones come last.
    pub fn chain(
        &mut self,
        successor: BackendId,
        standing: impl Fn(BackendId) -> Standing,
        into: &mut Vec<BackendId>,
    ) {
        let next = if self.is_waiting() { self.coming } else { successor };
        self.named = next;
        into.clear();
        into.extend(self.earlier().filter(|&id| standing(id) != Standing::Gone));
        if next != BackendId::NONE && !into.contains(&next) {
            into.push(next);
        }
        into.sort_by_key(|&id| standing(id).max(Standing::NotServing));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(
        slot: &mut SlotOwners,
        successor: u16,
        standing: impl Fn(BackendId) -> Standing,
    ) -> Vec<u16> {
        let mut ids = Vec::new();
        slot.chain(BackendId(successor), standing, &mut ids);
        ids.into_iter().map(|id| id.0).collect()
    }

    #[test]
    fn a_new_owner_is_named_before_it_takes_the_slot() {
        let serving = |_| Standing::Serving;
        let mut slot = SlotOwners { owner: BackendId(1), ..SlotOwners::default() };
        slot.follow(BackendId(2), Wait::Idle, serving);
        assert_eq!((slot.owner, chain(&mut slot, 9, serving)), (BackendId(1), vec![2]));
        // A second change starts its own wait.
        slot.follow(BackendId(3), Wait::Running, serving);
        slot.follow(BackendId(3), Wait::Over, serving);
        assert_eq!((slot.owner, chain(&mut slot, 9, serving)), (BackendId(1), vec![3]));
        slot.follow(BackendId(3), Wait::Over, serving);
        assert_eq!((slot.owner, chain(&mut slot, 9, serving)), (BackendId(3), vec![1, 9]));
    }

    #[test]
    fn a_removed_owners_slot_waits_with_the_backend_that_other_balancers_name() {
        let mut slot = SlotOwners { owner: BackendId(1), ..SlotOwners::default() };
        assert_eq!(chain(&mut slot, 2, |_| Standing::Serving), [2]);
        let standing = |id| if id == BackendId(1) { Standing::Removed } else { Standing::Serving };
        slot.follow(BackendId(3), Wait::Idle, standing);
        assert_eq!((slot.owner, chain(&mut slot, 9, standing)), (BackendId(2), vec![3, 1]));
        slot.follow(BackendId(3), Wait::Over, standing);
        assert_eq!((slot.owner, chain(&mut slot, 9, standing)), (BackendId(3), vec![2, 9, 1]));
    }

    #[test]
    fn earlier_owners_are_distinct_with_the_doubtful_last_and_overflow_is_reported() {
        let standing = |id: BackendId| match id.0 {
            2 => Standing::Down,
            3 => Standing::Removed,
            _ => Standing::NotServing,
        };
        let mut slot = SlotOwners::default();
        for owner in [1, 2, 1, 3, 4, 5, 6, 7] {
            assert!(!slot.follow(BackendId(owner), Wait::Idle, standing));
        }
        assert_eq!(chain(&mut slot, 9, standing), [6, 5, 4, 1, 9, 3, 2]);
        assert!(slot.follow(BackendId(8), Wait::Idle, standing));
        assert_eq!(chain(&mut slot, 9, standing), [7, 6, 5, 4, 1, 9, 3]);
    }

    #[test]
    fn a_chain_names_the_three_latest_owners_once_each_whatever_happens() {
        use Standing::{Down, NotServing, Removed, Serving};
        let mut random = fastrand::Rng::with_seed(7);
        let (mut slot, mut latest) = (SlotOwners::default(), Vec::new());
        for _ in 0..20_000 {
            let mut all =
                [(); 12].map(|()| [Serving, NotServing, Removed, Down][random.usize(..4)]);
            let wanted = random.u16(1..12);
            (all[0], all[usize::from(wanted)]) = (Standing::Gone, Serving);
            let standing = |id: BackendId| all[usize::from(id.0)];
            let wait = [Wait::Idle, Wait::Running, Wait::Over][random.usize(..3)];
            slot.follow(BackendId(wanted), wait, standing);
            assert_eq!(standing(slot.owner), Serving);

            let owner = slot.owner.0;
            latest.retain(|&id| id != owner);
            latest.insert(0, owner);
            let named = chain(&mut slot, if owner == wanted { 0 } else { wanted }, standing);
            assert!(named.len() <= chain::MAX_LEN && !named.contains(&owner));
            for id in
                latest[1..].iter().take(ALWAYS_KEPT).chain((owner != wanted).then_some(&wanted))
            {
                assert_eq!(named.iter().filter(|&other| other == id).count(), 1);
            }
        }
    }

    #[test]
    fn a_full_history_keeps_an_owner_that_was_just_removed() {
        let standing =
            |id| if id == BackendId(7) { Standing::Removed } else { Standing::NotServing };
        let mut slot = SlotOwners::default();
        for owner in 1..=8 {
            slot.follow(BackendId(owner), Wait::Idle, standing);
        }
        assert_eq!(chain(&mut slot, 9, standing), [6, 5, 4, 3, 2, 9, 7]);
    }
}
