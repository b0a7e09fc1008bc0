//! Work that comes again and again on the same matrices, such as a decode step or a training step.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::engine::{Engine, Recording};
use crate::types::Result;

/// The recordings of one piece of work, for each number of tokens that has come up.
pub struct Replays(Option<RefCell<HashMap<u64, Recording>>>);

impl Replays {
    /// Work that `needs_host` on the way, for a copy, cannot be recorded, and runs anew each time.
    pub fn new(needs_host: bool) -> Self {
        Self((!needs_host).then(RefCell::default))
    }

    /// Starts what `work` ran when this number of tokens first came.
    pub fn run(&self, engine: &Engine, tokens: u64, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(recordings) = &self.0 else { return work() };
        engine.replay(match recordings.borrow_mut().entry(tokens) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(engine.record(work)?),
        })
    }
}
