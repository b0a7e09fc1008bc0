//! What joins the devices of several ranks.

use std::sync::Arc;

use crate::types::{Matrix, Rank, Result};

/// An exchange of a contiguous matrix, in place. All ranks must start the same ones in the same order.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// Every rank gets the sum of all their f32 values, with the same bits.
    AllReduce(Matrix),
    /// Only the rank with this index gets it.
    Reduce(Matrix, u32),
    /// Every rank gets the bytes of the one with this index.
    Broadcast(Matrix, u32),
}

impl Collective {
    pub(crate) fn matrix(&mut self) -> &mut Matrix {
        let (Self::AllReduce(matrix) | Self::Reduce(matrix, _) | Self::Broadcast(matrix, _)) = self;
        matrix
    }
}

/// A library that connects ranks.
pub trait Transport {
    /// Makes the id that rank 0 hands to the others.
    fn new_id(&self) -> Result<Vec<u8>>;

    /// Waits until all ranks have called it with that id.
    fn connect(&self, id: &[u8], rank: Rank) -> Result<Box<dyn Communicator>>;
}

/// One rank's connection to the others.
pub trait Communicator {
    /// The CUDA stream that its collectives run on, which lives as long as it does, or 0 if they end before they return.
    fn stream(&self) -> u64;

    /// Starts some collectives, after those before them.
    ///
    /// # Safety
    ///
    /// Their matrices are contiguous, and allocated on this rank's device until the stream has passed them.
    unsafe fn start(&self, collectives: &[Collective]) -> Result<()>;

    /// The bytes of one rank after another. All give equally many.
    fn gather(&self, own: &[u8]) -> Result<Vec<u8>>;

    /// The part of it that other threads may use.
    fn control(&self) -> Arc<dyn Control>;
}

/// Lets a watchdog end a connection whose collectives would wait for ever.
pub trait Control: Send + Sync {
    /// Fails once the connection is broken or aborted.
    fn check(&self) -> Result<()>;

    /// Ends the collectives that are under way, and makes later ones fail.
    fn abort(&self);
}
