//! Work that comes again and again on the same matrices, such as a decode step or a training step.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::engine::{Engine, Recording};
use crate::types::Result;

/// The recordings of one piece of work, for each number of tokens that has come up.
#[derive(Default)]
pub struct Replays(RefCell<HashMap<u64, Recording>>);

impl Replays {
    /// Starts what `work` ran when this number of tokens first came. It must copy nothing.
    pub fn run(&self, engine: &Engine, tokens: u64, work: impl FnOnce() -> Result<()>) -> Result<()> {
        engine.replay(match self.0.borrow_mut().entry(tokens) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(engine.record(work)?),
        })
    }
}
