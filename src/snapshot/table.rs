//! Slot tables.

#[derive(Debug)]
pub struct Table {
    slots: Vec<u16>,
}

impl Table {
    /// Each slot's backend, as an index into the service's backends. Only serving ones appear.
    pub fn slots(&self) -> &[u16] {
        &self.slots
    }
}
